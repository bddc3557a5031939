"""One chunk's ids, texts and metadata: a SQLite file that is never changed in place."""

import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

import ujson

from flint_colbert.data.collection import Document
from flint_colbert.data.metadata import OPERATORS, Condition, Metadata, filterable
from flint_colbert.errors import Unavailable

Span = tuple[int, int] | None  # characters of a document's text; None is all of them
Entry = tuple[Document, int, Sequence[Span]]  # a document, its first row, and the span of each of its rows

# A row with no document was deleted. It stays, so that stock's passage ids never shift.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA user_version = 2;
CREATE TABLE documents (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, text TEXT NOT NULL, metadata TEXT);
CREATE TABLE rows (
    row INTEGER PRIMARY KEY, document INTEGER NOT NULL REFERENCES documents, start INTEGER, stop INTEGER
);
CREATE INDEX rows_by_document ON rows (document);
CREATE TABLE passages (row INTEGER PRIMARY KEY, id TEXT NOT NULL, metadata TEXT, text TEXT NOT NULL);
CREATE TABLE fields (name, text, number REAL, document, PRIMARY KEY (name, text, document)) WITHOUT ROWID;
CREATE INDEX fields_by_number ON fields (name, number) WHERE number IS NOT NULL;
CREATE TABLE size (rows INTEGER NOT NULL);
"""
_WHAT_FORMAT_1_LACKS = """
PRAGMA temp_store = MEMORY;
CREATE TEMP TABLE passages (row INTEGER PRIMARY KEY, id, metadata, text);
CREATE TEMP TABLE fields (name, text, number, document);
CREATE TEMP VIEW size AS SELECT max(row) + 1 AS rows FROM rows;
"""
# A passage repeats what a hit shows, so that showing one never reads through the whole of a long document.
_PASSAGES = """
SELECT rows.row, coalesce(p.id, d.id), coalesce(p.text, d.text), coalesce(p.metadata, d.metadata), start, stop
FROM json_each(?) CROSS JOIN rows ON rows.row = value
LEFT JOIN passages AS p ON p.row = rows.row LEFT JOIN documents AS d ON number = iif(start IS NULL, document, NULL)
"""
_WITH_IDS = "FROM json_each(?) CROSS JOIN documents ON documents.id = value"
_DOCUMENTS_AT_ONCE = 256


class Passage(NamedTuple):
    """What one row stands for."""

    row: int
    id: str
    text: str
    metadata: Metadata
    span: Span


def write_shelf(path: Path, entries: Iterable[Entry | int]) -> None:
    """A number among `entries` says that the shelf has at least that many rows."""
    size = 0
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        for some in batched(entries, _DOCUMENTS_AT_ONCE):
            tables: dict[str, list[tuple[Any, ...]]] = {"documents": [], "rows": [], "passages": [], "fields": []}
            for entry in some:
                if isinstance(entry, int):
                    size = max(size, entry)
                    continue
                (identifier, text, metadata), first, spans = entry
                written, size = metadata and ujson.dumps(metadata), first + len(spans)
                tables["documents"].append((first, identifier, text, written))
                tables["fields"] += [(*field, first) for field in dict.fromkeys(filterable(metadata or {}))]
                for row, span in enumerate(spans, start=first):
                    tables["rows"].append((row, first, *(span or (None, None))))
                    tables["passages"] += [(row, identifier, written, text[slice(*span)])] if span else []
            for table, records in tables.items():
                database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", records)
        database.execute("INSERT INTO size VALUES (?)", (size,))


class Shelf:
    """Keeps its file open, so it goes on answering after the index is replaced. Threads can share one."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise Unavailable(f"the index {path.parent} is damaged: {path.name} is missing")
        self.path, self._lock = path, threading.Lock()
        self._database = sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, check_same_thread=False)
        weakref.finalize(self, self._database.close)
        if self._select("PRAGMA user_version") == [(0,)]:
            self._select("SELECT 1 FROM rows LIMIT 1")
            self._database.executescript(_WHAT_FORMAT_1_LACKS)
        self.size: int = self._select("SELECT rows FROM size")[0][0]

    def passages(self, rows: list[int], first: int) -> Iterator[Passage]:
        """Those of `rows` that are not deleted, numbered from `first`."""
        for row, key, text, metadata, start, stop in self._select(_PASSAGES, ujson.dumps(rows)):
            yield Passage(first + row, key, text, ujson.loads(metadata) if metadata else {}, stop and (start, stop))

    def owners(self, rows: list[int]) -> list[tuple[int, int]]:
        """Each row, with the first row of its document."""
        return self._select("SELECT row, document FROM json_each(?) CROSS JOIN rows ON row = value", ujson.dumps(rows))

    def documents(self, ids: list[str]) -> list[Document]:
        found = self._select(f"SELECT documents.id, text, metadata {_WITH_IDS}", ujson.dumps(ids))
        return [Document(key, text, ujson.loads(metadata or "{}")) for key, text, metadata in found]

    def rows_of(self, ids: list[str]) -> list[tuple[int, str]]:
        """Each row that one of these documents owns, with its id."""
        return self._select(f"SELECT row, value {_WITH_IDS} CROSS JOIN rows ON document = number", ujson.dumps(ids))

    def rows_where(self, conditions: Sequence[Condition]) -> list[int]:
        tests: list[str] = []
        values: list[object] = []
        for field, operator, texts, numbers in conditions:
            if operator in ("eq", "ne"):
                having = "SELECT document FROM fields WHERE name = ? AND {} IN (SELECT value FROM json_each(?))"
                having = f"{having.format('text')} UNION ALL {having.format('number')}"
                values += [field, ujson.dumps(texts), field, ujson.dumps(numbers)]
            else:
                column = "text" if texts else "number"
                having = f"SELECT document FROM fields WHERE name = ? AND {column} {OPERATORS[operator]} ?"
                values += [field, *texts, *numbers]
            tests.append(f"document {'NOT IN' if operator == 'ne' else 'IN'} ({having})")
        return [row for (row,) in self._select(f"SELECT row FROM rows WHERE {' AND '.join(tests)}", *values)]

    def ids(self) -> list[str]:
        return [key for (key,) in self._select("SELECT id FROM documents ORDER BY number")]

    def entries(self) -> Iterator[Entry]:
        layout = self._select("SELECT document, row, start, stop FROM rows ORDER BY row")
        owned = ((number, list(rows)) for number, rows in groupby(layout, key=lambda row: row[0]))
        for some in batched(owned, _DOCUMENTS_AT_ONCE):
            statement = "SELECT id, text, metadata FROM documents WHERE number BETWEEN ? AND ? ORDER BY number"
            found = self._select(statement, some[0][0], some[-1][0])
            for (_, rows), (key, text, metadata) in zip(some, found, strict=True):
                spans = [stop and (start, stop) for _, _, start, stop in rows]
                yield Document(key, text, metadata and ujson.loads(metadata)), rows[0][1], spans

    def _select(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise Unavailable(f"{self.path} is damaged: {error}") from None
