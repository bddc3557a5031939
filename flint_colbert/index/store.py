"""The ids, texts and metadata of a whole index: a shelf beside each chunk of vectors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import ujson
import xxhash

from flint_colbert.data.collection import Document
from flint_colbert.data.metadata import Condition, filterable
from flint_colbert.index.shelf import Entry, Passage, Shelf, Span, write_shelf
from flint_colbert.plaid.packed import starts

CHUNK_ROWS = 25_000

Split = Callable[[str], Sequence[Span]]


def shelf_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.documents.sqlite"


@dataclass
class Written:
    chunks: int = 0
    documents: int = 0
    digest: str = ""  # of the ids, texts and metadata
    fields: set[str] = field(default_factory=set)


def write_store(folder: Path, documents: Iterable[Document | None], split: Split | None = None) -> Written:
    """None stands for a deleted row. `split` cuts a text into passages."""
    written, digest, remaining = Written(), xxhash.xxh3_128(), iter(documents)

    def one_chunk(first: Document | None) -> Iterator[Entry | int]:
        rows = 0
        for document in chain([first], remaining):
            spans = split(document.text) if split and document else [None]
            if document:
                digest.update(f"{document.id}\0{document.text}\0".encode())
                written.documents += 1
                if document.metadata:
                    digest.update(ujson.dumps(document.metadata).encode())
                    written.fields.update(name for name, _, _ in filterable(document.metadata))
                yield document, rows, spans
            if (rows := rows + len(spans)) >= CHUNK_ROWS:
                break
        yield rows

    for first in remaining:
        write_shelf(shelf_path(folder, written.chunks), one_chunk(first))
        written.chunks += 1
    written.digest = digest.hexdigest()
    return written


class Store:
    """Threads can share one."""

    def __init__(self, folder: Path, chunks: int) -> None:
        self.shelves = [Shelf(shelf_path(folder, number)) for number in range(chunks)]
        self.first_rows = starts(np.array([shelf.size for shelf in self.shelves], np.int64))

    def __len__(self) -> int:
        """Rows, the deleted ones included."""
        return int(self.first_rows[-1])

    def passages(self, rows: Sequence[int] | np.ndarray) -> list[Passage]:
        """What each row stands for. A deleted row has no id and no text."""
        found = {one.row: one for shelf, first, local in self._spread(rows) for one in shelf.passages(local, first)}
        return [found.get(row) or Passage(row, "", "", {}, None) for row in np.asarray(rows).tolist()]

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """For each row, a number that only the rows of its document share."""
        found = {first + n: first + m for shelf, first, local in self._spread(rows) for n, m in shelf.owners(local)}
        return np.array([found[row] for row in rows.tolist()], np.int64)

    def documents(self, ids: list[str]) -> list[Document]:
        """Those that are here."""
        return [document for shelf in self.shelves for document in shelf.documents(ids)]

    def rows_of(self, ids: list[str]) -> tuple[np.ndarray, set[str]]:
        """The rows that these documents own, and which of them are here."""
        found = [(first + row, key) for shelf, first in self._placed() for row, key in shelf.rows_of(ids)]
        return np.array([row for row, _ in found], np.int64), {key for _, key in found}

    def rows_where(self, conditions: Sequence[Condition]) -> np.ndarray:
        found = [first + np.array(shelf.rows_where(conditions), np.int64) for shelf, first in self._placed()]
        return np.sort(np.concatenate(found))

    def _placed(self) -> Iterator[tuple[Shelf, int]]:
        return zip(self.shelves, self.first_rows.tolist(), strict=False)

    def _spread(self, rows: Sequence[int] | np.ndarray) -> Iterator[tuple[Shelf, int, list[int]]]:
        wanted = np.asarray(rows, np.int64)
        chunks = np.searchsorted(self.first_rows, wanted, side="right") - 1
        for chunk in set(chunks.tolist()):
            first = int(self.first_rows[chunk])
            yield self.shelves[chunk], first, (wanted[chunks == chunk] - first).tolist()
