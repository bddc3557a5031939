"""Turn question and passage pairs into examples with hard negatives and a teacher's scores."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import torch
import ujson
import xxhash
from accelerate import PartialState

from flint_colbert.data.examples import EXAMPLES_FILE, Examples, open_examples, read_passage_pool
from flint_colbert.errors import FlintError, require_count
from flint_colbert.folders import StrPath, absolute, is_occupied, new_folder, require_free
from flint_colbert.index.index import Index
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.progress import note, progress
from flint_colbert.training.recipe import Recipe
from flint_colbert.training.teachers import Teacher, load_teacher

_ORIGIN = "origin.json"
_PAIRS_AT_ONCE = 128
_SPARE_CANDIDATES = 4


def with_negatives(
    examples: Examples, source: StrPath, out: StrPath, recipe: Recipe, miner: StrPath, teacher: StrPath | None
) -> Examples:
    """The examples to train on: these, or for bare pairs the ones mined into OUT.examples, once."""
    if recipe.ways == 1 or any(len(example.passages) > 1 for example in islice(examples, 1000)):
        return examples
    folder = Path(f"{absolute(out)}.examples")
    with PartialState(cpu=not torch.cuda.is_available()).main_process_first():
        if not is_occupied(folder):
            note(f"The examples have no negatives, so mining some into {folder}; --set ways=1 trains without")
            mine(source, folder, recipe.ways - 1, miner, teacher, examples)
    origin = folder / _ORIGIN
    if not origin.exists() or origin.read_text() != _origin(examples, recipe.ways - 1, miner, teacher):
        raise FlintError(
            f"{folder} was mined from different data or settings; remove it, or choose another output path"
        )
    return open_examples(folder)


def mine(
    source: StrPath,
    out: StrPath,
    negatives: int = 7,
    miner: StrPath = DEFAULT_CHECKPOINT,
    teacher: StrPath | None = None,
    pairs: Examples | None = None,
) -> None:
    """Write a folder in ColBERT's layout. `pairs` are `source`'s, where the caller has opened them."""
    require_count("negatives", negatives)
    require_free(out)
    pairs = pairs or open_examples(source)
    scorer = load_teacher(teacher or miner)
    answers: dict[str, set[str]] = defaultdict(set)
    for pair in pairs:
        answers[_id(pair.query)].add(_id(pair.passages[0]))
    with new_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _write_texts(folder / "queries.jsonl", (pair.query for pair in pairs))
        passages = chain((text for pair in pairs for text in pair.passages), read_passage_pool(source))
        _write_texts(folder / "collection.jsonl", passages)
        with Index.build(Path(scratch, "index"), folder, miner) as index, (folder / EXAMPLES_FILE).open("w") as file:
            file.writelines(ujson.dumps(row) + "\n" for row in _rows(pairs, answers, index, scorer, negatives))
        (folder / _ORIGIN).write_text(_origin(pairs, negatives, miner, teacher))


def _rows(
    pairs: Examples, answers: dict[str, set[str]], index: Index, teacher: Teacher, negatives: int
) -> Iterator[list]:
    remaining = iter(pairs)
    with progress("Mining negatives", pairs.count) as advance:
        while some := list(islice(remaining, _PAIRS_AT_ONCE)):
            depth = negatives + _SPARE_CANDIDATES + max(len(answers[_id(pair.query)]) for pair in some)
            queries, lists = [pair.query for pair in some], []
            for pair, hits in zip(some, index.search_many(queries, depth), strict=True):
                others = [hit.text for hit in hits if hit.id not in answers[_id(pair.query)]]
                lists.append([pair.passages[0], *others[: negatives + _SPARE_CANDIDATES]])
            for query, texts, scores in zip(queries, lists, teacher(queries, lists), strict=True):
                positive, *wrong = zip(map(_id, texts), scores, strict=True)
                # One that the teacher prefers to the positive may be right too, so those come last.
                wrong.sort(key=lambda scored: scored[1] >= positive[1])
                yield [_id(query), positive, *wrong[:negatives]]
            advance(len(some))


def _write_texts(path: Path, texts: Iterable[str]) -> None:
    seen = set()
    with path.open("w") as file:
        for text in texts:
            if (key := _id(text)) not in seen:
                seen.add(key)
                file.write(ujson.dumps({"_id": key, "text": text}) + "\n")


def _id(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _origin(pairs: Examples, negatives: int, miner: StrPath, teacher: StrPath | None) -> str:
    return ujson.dumps(
        {"data": pairs.digest, "negatives": negatives, "miner": str(miner), "teacher": str(teacher or miner)}
    )
