"""Ids and texts: one SQLite file beside each chunk of vectors, and like it never changed in place."""

import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import ujson
import xxhash

from flint_colbert.data.collection import Document
from flint_colbert.errors import FlintError
from flint_colbert.plaid.packed import starts

STORE_FILES = re.compile(r"\d+\.documents\.sqlite")
CHUNK_DOCUMENTS = 50_000

# A document may own several rows, each a span of its text; a null span is the whole text.
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE documents (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, text TEXT NOT NULL, metadata TEXT);
CREATE TABLE rows (
    row INTEGER PRIMARY KEY, document INTEGER NOT NULL REFERENCES documents, start INTEGER, stop INTEGER
);
CREATE INDEX rows_by_document ON rows (document);
"""
_DOCUMENTS_OF_ROWS = """
SELECT row, documents.id, text FROM json_each(?) AS wanted
CROSS JOIN rows ON row = wanted.value CROSS JOIN documents ON number = document
"""
_ROWS_OF_IDS = """
SELECT row, documents.id FROM json_each(?) AS wanted
CROSS JOIN documents ON documents.id = wanted.value CROSS JOIN rows ON document = number
"""


def write_store(folder: Path, documents: Iterable[Document]) -> tuple[int, str]:
    """Returns the number of chunks, and a digest of the ids and texts."""
    digest, chunks, remaining = xxhash.xxh3_128(), 0, iter(documents)

    def numbered(some: Iterable[Document]) -> Iterator[tuple[int, str, str]]:
        for number, (identifier, text) in enumerate(some):
            digest.update(f"{identifier}\0{text}\0".encode())
            yield number, identifier, text

    for first in remaining:
        with closing(sqlite3.connect(folder / f"{chunks}.documents.sqlite")) as database, database:
            database.executescript(_SCHEMA)
            some = chain([first], islice(remaining, CHUNK_DOCUMENTS - 1))
            database.executemany("INSERT INTO documents (number, id, text) VALUES (?, ?, ?)", numbered(some))
            database.execute("INSERT INTO rows (row, document) SELECT number, number FROM documents")
        chunks += 1
    return chunks, digest.hexdigest()


class Store:
    """Keeps its files open, so it goes on answering after the index is replaced. Threads can share one."""

    def __init__(self, folder: Path, chunks: int) -> None:
        self._paths = [folder / f"{number}.documents.sqlite" for number in range(chunks)]
        for path in self._paths:
            if not path.exists():
                raise FlintError(f"the index {folder} is damaged: {path.name} is missing")
        self._databases = [
            sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, check_same_thread=False) for path in self._paths
        ]
        self._lock = threading.Lock()
        counts = [self._select(chunk, "SELECT max(row) + 1 FROM rows")[0][0] or 0 for chunk in range(chunks)]
        self.first_rows = starts(np.array(counts))

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    def documents(self, rows: Sequence[int] | np.ndarray) -> list[Document]:
        """The document that owns each row."""
        wanted, found = np.asarray(rows, np.int64), {}
        chunks = np.searchsorted(self.first_rows, wanted, side="right") - 1
        for chunk in set(chunks.tolist()):
            first = int(self.first_rows[chunk])
            local = ujson.dumps((wanted[chunks == chunk] - first).tolist())
            for row, identifier, text in self._select(chunk, _DOCUMENTS_OF_ROWS, local):
                found[first + row] = Document(identifier, text)
        return [found[row] for row in wanted.tolist()]

    def rows(self, ids: list[str]) -> np.ndarray:
        """The rows that these documents own."""
        wanted, rows, found = ujson.dumps(ids), [], set()
        for chunk, first in enumerate(self.first_rows[:-1].tolist()):
            for row, identifier in self._select(chunk, _ROWS_OF_IDS, wanted):
                rows.append(first + row)
                found.add(identifier)
        for identifier in ids:
            if identifier not in found:
                raise FlintError(f"the index has no document with the id {identifier}")
        return np.array(rows, np.int64)

    def close(self) -> None:
        with self._lock:
            for database in self._databases:
                database.close()

    def _select(self, chunk: int, statement: str, *values: str) -> list[Any]:
        try:
            with self._lock:
                return self._databases[chunk].execute(statement, values).fetchall()
        except sqlite3.ProgrammingError:
            raise FlintError("the index is closed") from None
        except sqlite3.DatabaseError as error:
            raise FlintError(f"{self._paths[chunk]} is damaged: {error}") from None
