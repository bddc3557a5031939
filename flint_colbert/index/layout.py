"""Which files in a folder are an index's, and how a finished state is sealed, published and verified."""

import hashlib
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import ujson
import xxhash

from flint_colbert.errors import FlintError, Unavailable
from flint_colbert.folders import Workspace, is_occupied, workspace
from flint_colbert.index.record import Record
from flint_colbert.plaid import files

SHARDS = "shards.json"
SIDE_FILES = {
    "text_bytes": re.compile(r"\d+\.documents\.sqlite"),
    "bm25_bytes": re.compile(r"\d+\.words\.pt"),
    "retraining_bytes": re.compile(r"\d+\.originals\.pt"),
}


def is_sharded(folder: Path) -> bool:
    return (folder / SHARDS).is_file() and not files.is_index(folder)


def is_index(folder: Path) -> bool:
    return files.is_index(folder) or (is_sharded(folder) and "flint" in files.read_file(folder / SHARDS))


def shard_folders(folder: Path, count: int) -> list[Path]:
    return [folder / f"{number}.shard" for number in range(count)]


def plaid_folders(folder: Path) -> list[Path]:
    """The stock indexes that make up this one."""
    return shard_folders(folder, len(files.read_file(folder / SHARDS)["shards"])) if is_sharded(folder) else [folder]


def _is_ours(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (files.STOCK_FILES, *SIDE_FILES.values()))


def require_replaceable(path: Path, overwrite: bool) -> None:
    if not is_occupied(path):
        return
    if not is_index(path):
        raise FlintError(f"{path} exists and is not an index; choose another path")
    if not overwrite:
        raise FlintError(f"the index {path} already exists; ask for overwrite to replace it")
    for shard in filter(Path.is_dir, plaid_folders(path) if is_sharded(path) else []):
        if foreign := [entry for entry in shard.iterdir() if not _is_ours(entry.name)]:
            raise FlintError(f"{foreign[0]} is not the index's own and would be lost; move it first")


@contextmanager
def writing(path: Path) -> Iterator[Workspace]:
    """The workspace, with an empty `incoming` that is removed afterwards."""
    with workspace(path) as work, work.scratch():
        try:
            yield work
        except sqlite3.OperationalError as error:
            raise Unavailable(f"cannot write {work.root}: {error}") from None


def seal(folder: Path, chunks: int, config: dict[str, Any], record: Record, known: dict[int, str]) -> None:
    """Finish the index in `folder`, with each file's digest. `known` has those of shared files, by inode."""
    metadata = files.finish_index(folder, chunks, config)
    digests = {path.name: known.get(path.stat().st_ino) or _digest(path) for path in sorted(folder.iterdir())}
    digests.pop(files.METADATA, None)
    write_sealed(folder / files.METADATA, {**metadata, "flint": asdict(replace(record, files=digests))})


def write_sealed(path: Path, metadata: dict[str, Any]) -> None:
    files.write_file(path, {**metadata, "seal": _seal(metadata)})


def publish(work: Workspace) -> None:
    sharded = {SHARDS, *(shard.name for shard in plaid_folders(work.target))} if is_sharded(work.target) else None
    work.publish(replaces=sharded.__contains__ if sharded else _is_ours)


def verify(folder: Path) -> int:
    """Hold every file to its digest. Returns how many there are."""
    name = SHARDS if is_sharded(folder) else files.METADATA
    metadata = files.read_file(folder / SHARDS) if is_sharded(folder) else files.read_metadata(folder)
    sealed = metadata.pop("seal", None)
    if sealed is None and Record.parse(metadata, folder).format == 1:
        raise FlintError(f"the index {folder} has format 1, which holds no digests; any add or delete gives it some")
    if sealed != _seal(metadata):
        raise Unavailable(f"the index {folder} is damaged: {name} has been altered")
    for shard, wanted in zip(plaid_folders(folder), metadata.get("shards", []), strict=False):
        if files.read_metadata(shard).get("seal") != wanted:
            raise Unavailable(f"the index {folder} is damaged: {shard.name} has been changed on its own")
    if is_sharded(folder):
        return 1 + sum(map(verify, plaid_folders(folder)))
    digests = Record.parse(metadata, folder).files
    faults = [
        f"{name} {'has been truncated or altered' if (folder / name).exists() else 'is missing'}"
        for name, digest in digests.items()
        if not (folder / name).exists() or _digest(folder / name) != digest
    ]
    if faults:
        raise Unavailable(f"the index {folder} is damaged: {'; '.join(faults)}")
    return 1 + len(digests)


def _seal(metadata: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(ujson.dumps(metadata).encode())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
