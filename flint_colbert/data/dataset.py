"""Judgments, and a judged data set in BEIR's layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flint_colbert.data.collection import Document, find_file, read_documents, read_queries
from flint_colbert.data.columns import JUDGMENTS
from flint_colbert.data.files import at, lines
from flint_colbert.data.table import Row, read_table
from flint_colbert.data.text import check_id
from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath

Judgments = dict[str, dict[str, int]]


@dataclass(frozen=True)
class Dataset:
    corpus: Path
    queries: dict[str, str]  # the judged ones
    judgments: Judgments

    @classmethod
    def open(cls, path: StrPath, split: str = "test") -> "Dataset":
        """Read a folder with a corpus or collection, queries, and qrels/SPLIT.tsv or qrels.tsv."""
        folder = Path(path).expanduser()
        if not folder.is_dir():
            raise FlintError(f"{folder} is not a data set's folder" if folder.exists() else f"{folder} does not exist")
        corpus = find_file(folder, "corpus", "collection")
        qrels = folder / "qrels"
        judgments = read_judgments(find_file(qrels, split) if qrels.is_dir() else find_file(folder, "qrels"))
        queries = read_queries(folder)
        if unknown := [key for key in judgments if key not in queries]:
            raise FlintError(
                f"{len(unknown)} of the {len(judgments)} judged queries are not among those of {folder}: "
                f"the judgments have ids like {unknown[0]}, the queries like {next(iter(queries))}"
            )
        ids = {document.id for document in read_documents(corpus)}
        judged = [key for grades in judgments.values() for key in grades]
        if ids.isdisjoint(judged):
            raise FlintError(
                f"no judged document is in {corpus}: "
                f"the judgments have ids like {judged[0]}, the documents like {min(ids)}"
            )
        return cls(corpus, {key: queries[key] for key in judgments}, judgments)

    def documents(self) -> Iterator[Document]:
        return read_documents(self.corpus)


def read_judgments(path: Path) -> Judgments:
    """Read BEIR's three columns or TREC's four."""
    first = next(filter(None, map(str.split, lines(path))), [])
    is_trec = len(first) == 4 and first[1] in ("0", "Q0")
    judgments: Judgments = {}
    for line, fields in _trec_rows(path) if is_trec else read_table(path, JUDGMENTS):
        where = at(path, line)
        query, document = (check_id(fields[name], where).strip() for name in ("query", "document"))
        grade = _grade(fields["grade"], where)
        if judgments.setdefault(query, {}).setdefault(document, grade) != grade:
            raise FlintError(f"{where}: document {document} already has another grade for query {query}")
    if not judgments:
        raise FlintError(f"{path} is empty: it has no judgments")
    return judgments


def _trec_rows(path: Path) -> Iterator[Row]:
    for number, cells in enumerate(map(str.split, lines(path)), start=1):
        if len(cells) == 4:
            yield number, {"query": cells[0], "document": cells[2], "grade": cells[3]}
        elif cells:
            raise FlintError(f"{at(path, number)}: expected a query id, 0, a document id and a grade")


def _grade(value: str | float, where: str) -> int:
    try:
        if (grade := float(value)).is_integer():
            return int(grade)
    except (TypeError, ValueError):
        pass
    raise FlintError(f"{where}: the grade {value!r:.40} is not a whole number")
