"""Training examples in the layouts that people have them in, behind one interface."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import ujson

from flint_colbert.data.collection import find_file, read_documents, stream_queries
from flint_colbert.data.columns import PAIRS
from flint_colbert.data.dataset import Dataset
from flint_colbert.data.files import at, lines, parse_json
from flint_colbert.data.lookup import Lines, Texts
from flint_colbert.data.table import read_table
from flint_colbert.data.text import check_id, check_query, check_text, with_title
from flint_colbert.errors import FlintError, first_line
from flint_colbert.folders import StrPath

EXAMPLES_FILE = "examples.jsonl"

_ID = re.compile(r'[^\s,;"]+')


class Example(NamedTuple):
    query: str
    passages: list[str]  # the first is the positive
    scores: list[float] | None  # a teacher's, one for each passage
    where: str


@dataclass(frozen=True)
class Examples:
    count: int
    get: Callable[[int], Example]
    digest: str  # of all the data, so that a run resumes only on what it began with

    def __iter__(self) -> Iterator[Example]:
        return map(self.get, range(self.count))


def open_examples(source: StrPath, queries: StrPath | None = None, collection: StrPath | None = None) -> Examples:
    """Open a file of ids with its `queries` and `collection`, a file of texts, a folder, or a hub data set."""
    path = Path(source).expanduser()
    if (queries is None) != (collection is None):
        raise FlintError("examples made of ids need both the queries and the collection")
    if queries is not None and collection is not None:
        examples = _colbert(path, queries, collection)
    elif (path / EXAMPLES_FILE).exists():
        examples = _colbert(path / EXAMPLES_FILE, path, path)
    elif (path / "qrels").is_dir():
        examples = _stored(_beir_pairs(path), path)
    elif path.is_dir() or not (path.exists() or path.suffix or path.is_absolute()):
        examples = _hub(str(source))
    else:
        examples = _stored(_text_rows(path), path)
    if not examples.count:
        raise FlintError(f"{source} is empty: it has no examples")
    return examples


def read_passage_pool(source: StrPath) -> Iterator[str]:
    """Passages that negatives may come from besides the examples' own: a BEIR folder's whole corpus."""
    if (Path(source) / "qrels").is_dir():
        yield from (document.text for document in read_documents(find_file(Path(source), "corpus", "collection")))


def _colbert(path: Path, queries: StrPath, collection: StrPath) -> Examples:
    rows = Lines(path)
    asked, passages = Texts(stream_queries(queries), str(queries)), Texts(read_documents(collection), str(collection))

    def get(position: int) -> Example:
        number, line = rows[position]
        where = at(path, number)
        if b"\r" in line.strip():
            raise FlintError(f"{where}: lines end in carriage returns alone; save the file with newlines")
        is_json = line.lstrip().startswith(b"[")
        row = parse_json(line, where) if is_json else _ID.findall(line.decode(errors="replace"))
        scored = [entry for entry in row[1:] if isinstance(entry, list)]
        if len(row) < 2 or (scored and (len(scored) != len(row) - 1 or any(len(pair) != 2 for pair in scored))):
            raise FlintError(f"{where}: expected a query id, then passage ids or [passage id, score] pairs")
        ids = [pair[0] for pair in scored] or row[1:]
        return _resolve(row[0], ids, [pair[1] for pair in scored] or None, asked, passages, where)

    return Examples(len(rows), get, rows.digest + asked.digest + passages.digest)


def _hub(name: str) -> Examples:
    """The layout of lightonai/ms-marco-en-bge: the configurations train, queries and documents."""
    import datasets

    def load(part: str, *needed: str) -> Any:
        try:
            saved = Path(name, part)
            is_saved = (saved / "state.json").exists() or (saved / "dataset_dict.json").exists()
            data = datasets.load_from_disk(saved) if is_saved else datasets.load_dataset(name, part)
        except Exception as error:  # datasets raises many types, some of them its HTTP client's
            raise FlintError(f"{name} is not a file, nor a data set with a {part} part: {first_line(error)}") from None
        data = next(iter(data.values())) if isinstance(data, dict) else data
        if lacking := set(needed) - set(data.column_names):
            raise FlintError(f"the {part} part of {name} has no column {lacking.pop()}")
        return data

    def texts(part: str, key: str) -> Texts:
        batches = load(part, key, "text").iter(10_000)
        pairs = (pair for batch in batches for pair in zip(batch[key], batch["text"], strict=True))
        return Texts(((n, check_text(text, f"{name}: {key} {n}")) for n, text in pairs), f"the {part} of {name}")

    rows = load("train", "query_id", "document_ids", "scores")
    asked, passages = texts("queries", "query_id"), texts("documents", "document_id")

    def get(position: int) -> Example:
        row, where = rows[position], f"{name}, row {position}"
        # Some copies store each list as its text.
        ids, scores = (
            parse_json(value.replace("'", '"'), where) if isinstance(value, str) else value
            for value in (row["document_ids"], row["scores"])
        )
        if not ids or len(ids) != len(scores or ()):
            raise FlintError(f"{where}: expected as many scores as document_ids, and at least one")
        return _resolve(row["query_id"], ids, scores, asked, passages, where)

    return Examples(len(rows), get, rows._fingerprint + asked.digest + passages.digest)


def _resolve(query: Any, ids: list[Any], scores: list[Any] | None, asked: Texts, texts: Texts, where: str) -> Example:
    if not all(isinstance(score, int | float) and math.isfinite(score) for score in scores or ()):
        raise FlintError(f"{where}: a score is not a finite number")
    passages = [texts.get(check_id(key, where), where) for key in ids]
    return Example(asked.get(check_id(query, where), where), passages, scores, where)


def _text_rows(path: Path) -> Iterator[Example]:
    for line in islice(filter(str.strip, lines(path)), 1):
        if line.lstrip().startswith("[") or all(map(str.isdigit, _ID.findall(line))):
            raise FlintError(f"{path} holds ids; name the queries and the collection that they refer to")
    for number, fields in read_table(path, PAIRS):
        where = at(path, number)
        # Some layouts give a list of positives or of negatives.
        positives, negatives = (
            value if isinstance(value, list) else [value]
            for value in (fields["positive"], fields.get("negative") or [])
        )
        for positive in positives or [None]:
            if not (text := with_title(fields.get("title"), positive, where)):
                raise FlintError(f"{where}: the passage is empty")
            others = [check_text(negative, f"{where}: a negative") for negative in negatives]
            yield Example(check_query(fields["query"], f"{where}: the query").strip(), [text, *others], None, where)


def _beir_pairs(folder: Path) -> Iterator[Example]:
    dataset = Dataset.open(folder, "train")
    texts = Texts(dataset.documents(), str(dataset.corpus))
    for query, grades in dataset.judgments.items():
        where = f"{folder}, the judgments of query {query}"
        for key in (key for key, grade in grades.items() if grade > 0):
            yield Example(dataset.queries[query], [texts.get(key, where)], None, where)


def _stored(examples: Iterator[Example], source: Path) -> Examples:
    # The path stays out of the digest: a resumed run may name the same file another way.
    rows = (ujson.dumps([e.query, e.passages, e.where.removeprefix(str(source))]) for e in examples)
    stored = Texts(enumerate(rows), str(source))

    def get(position: int) -> Example:
        query, passages, place = ujson.loads(stored.get(position, str(source)))
        return Example(query, passages, None, f"{source}{place}")

    return Examples(len(stored), get, stored.digest)
