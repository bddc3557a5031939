"""Vectors that are encoded but not yet compressed. They are on disk, so that no text is encoded twice."""

import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import ujson
from torch import Tensor

from flint_colbert.errors import FlintError
from flint_colbert.index.shelf import Passage
from flint_colbert.index.store import Store
from flint_colbert.progress import Advance

# Takes passages and a function to report progress to; returns each one's vectors, [vectors, dim].
Encode = Callable[[list[Passage], Advance], list[Tensor]]


class Spool:
    def __init__(self, path: Path, store: Store, encode: Encode, dim: int) -> None:
        self.store, self._encode, self._dim = store, encode, dim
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
            found |= dict.fromkeys(missing, b"")  # a deleted row has no vectors
            live = [passage for passage in self.store.passages(missing) if passage.id]
            for passage, vectors in zip(live, self._encode(live, advance) if live else [], strict=True):
                if not np.isfinite(vectors.numpy()).all():
                    raise FlintError(f"the checkpoint gave document {passage.id} vectors that are not finite")
                found[passage.row] = vectors.half().numpy().tobytes()
            with self._database:
                self._database.executemany("INSERT INTO vectors VALUES (?, ?)", ((row, found[row]) for row in missing))
        joined = torch.from_numpy(np.frombuffer(bytearray().join(found[row] for row in rows), np.float16))
        return joined.view(-1, self._dim), np.array([len(found[row]) // (2 * self._dim) for row in rows])

    def forget_before(self, row: int) -> None:
        with self._database:
            self._database.execute("DELETE FROM vectors WHERE row < ?", (row,))

    def close(self) -> None:
        self._database.close()
