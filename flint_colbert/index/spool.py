"""Vectors that are encoded but not yet compressed. They are on disk, so that no text is encoded twice."""

import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import ujson
from torch import Tensor

from flint_colbert.errors import FlintError
from flint_colbert.index.store import Store
from flint_colbert.progress import Advance

# Takes texts and a function to report progress to; returns each text's vectors, [vectors, dim].
Encode = Callable[[list[str], Advance], list[Tensor]]


class Spool:
    def __init__(self, path: Path, store: Store, encode: Encode, dim: int) -> None:
        self._store, self._encode, self._dim = store, encode, dim
        self._database = sqlite3.connect(path)
        self._database.executescript("""
            PRAGMA journal_mode = TRUNCATE;
            PRAGMA secure_delete = OFF;
            CREATE TABLE IF NOT EXISTS vectors (row INTEGER PRIMARY KEY, halves BLOB);
        """)

    def count(self, first_row: int = 0) -> int:
        return int(self._database.execute("SELECT count(*) FROM vectors WHERE row >= ?", (first_row,)).fetchone()[0])

    def get(self, rows: list[int], advance: Advance) -> tuple[Tensor, np.ndarray]:
        """The rows' vectors, joined as float16 [vectors, dim], and how many each has."""
        statement = "SELECT row, halves FROM json_each(?) CROSS JOIN vectors ON row = value"
        found = dict(self._database.execute(statement, (ujson.dumps(rows),)))
        if missing := [row for row in rows if row not in found]:
            documents = self._store.documents(missing)
            encoded = self._encode([document.text for document in documents], advance)
            for row, document, vectors in zip(missing, documents, encoded, strict=True):
                if not np.isfinite(vectors.numpy()).all():
                    raise FlintError(f"the checkpoint gave document {document.id} vectors that are not finite")
                found[row] = vectors.half().numpy().tobytes()
            with self._database:
                self._database.executemany("INSERT INTO vectors VALUES (?, ?)", ((row, found[row]) for row in missing))
        joined = torch.frombuffer(bytearray().join(found[row] for row in rows), dtype=torch.float16)
        return joined.view(-1, self._dim), np.array([len(found[row]) // (2 * self._dim) for row in rows])

    def forget_before(self, row: int) -> None:
        with self._database:
            self._database.execute("DELETE FROM vectors WHERE row < ?", (row,))

    def close(self) -> None:
        self._database.close()
