"""Random access to files that are larger than memory."""

import os
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from flint_colbert.data.files import is_gzipped, opened
from flint_colbert.errors import FlintError
from flint_colbert.progress import progress

_BLOCK = 1 << 24
_LONGEST_BLANK_LINE = 16


class Lines:
    """The lines of a file that are not blank. Memory holds 12 bytes for each."""

    def __init__(self, path: Path) -> None:
        with opened(path, "rb") as file:
            if is_gzipped(path):  # gzip cannot seek
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(file, copy)
                    self._descriptor = os.dup(copy.fileno())
            else:
                self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        size, digest = os.fstat(self._descriptor).st_size, xxhash.xxh3_128()
        starts = [np.zeros(1, np.int64)]
        with progress(f"Reading {path.name}", size) as advance:
            for offset in range(0, size, _BLOCK):
                block = os.pread(self._descriptor, _BLOCK, offset)
                digest.update(block)
                starts.append(np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + offset + 1)
                advance(len(block))
        self.digest = digest.hexdigest()
        self._starts = np.concatenate([*starts, [size]])
        lengths = np.diff(self._starts)
        filled = lengths > _LONGEST_BLANK_LINE
        for number in np.flatnonzero(~filled).tolist():
            filled[number] = bool(self._read(number).strip())
        self._numbers = np.flatnonzero(filled).astype(np.uint32)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: int) -> tuple[int, bytes]:
        """The line's number, counted from 1, and its bytes."""
        number = int(self._numbers[position])
        return number + 1, self._read(number).removeprefix(b"\xef\xbb\xbf")

    def _read(self, number: int) -> bytes:
        start, end = self._starts[number : number + 2]
        return os.pread(self._descriptor, end - start, start)


class Texts:
    """Texts by id, in a temporary SQLite file."""

    def __init__(self, items: Iterable[tuple[Any, ...]], name: str) -> None:
        self.name = name
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE texts (id TEXT PRIMARY KEY, text TEXT)")
        digest = xxhash.xxh3_128()
        with self._database:
            for key, text, *_ in items:
                digest.update(f"{key}\0{text}\0".encode())
                self._database.execute("INSERT OR REPLACE INTO texts VALUES (?, ?)", (str(key), text))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM texts").fetchone()[0])

    def get(self, key: object, where: str) -> str:
        row = self._database.execute("SELECT text FROM texts WHERE id = ?", (str(key),)).fetchone()
        if row is None:
            raise FlintError(f"{where}: the id {key} is not in {self.name}")
        return str(row[0])
