"""Search a sharded index: the query is encoded once, and an actor answers for each shard."""

import heapq
import threading
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from flint_colbert.data.collection import Document
from flint_colbert.errors import Unavailable
from flint_colbert.index import layout
from flint_colbert.index.cluster import RETRIES, connect, gather
from flint_colbert.index.record import Record
from flint_colbert.index.snapshot import Hit, Request, Snapshot
from flint_colbert.plaid.files import read_file, read_metadata


class Outdated(Unavailable):
    """A shard is not in the state that the index's list of shards names."""


class _Actor:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._snapshot: Snapshot | None = None

    def documents(self, seal: str, ids: list[str]) -> list[Document]:
        return self._at(seal).documents(ids)

    def search(self, seal: str, request: Request) -> tuple[list[list[tuple[Any, ...]]], set[str]]:
        """Hits travel as tuples, which pickle far faster."""
        found, present = self._at(seal).search(request._replace(vectors=[*map(torch.tensor, request.vectors)]))
        return [[(hit.id, hit.score, hit.text, hit.metadata, hit.span) for hit in hits] for hits in found], present

    def _at(self, seal: str) -> Snapshot:
        held = self._snapshot and self._snapshot.metadata["seal"]
        if held != seal == read_metadata(self._folder).get("seal"):
            self._snapshot = Snapshot.open(self._folder)
        if self._snapshot is None or self._snapshot.metadata["seal"] != seal:
            raise Outdated(f"the shard {self._folder} has been changed on its own")
        return self._snapshot


class Actors:
    """Started when first asked for, and kept from one state of the index to the next."""

    def __init__(self, address: str | None) -> None:
        self.address, self._lock = address, threading.Lock()
        self._running: dict[Path, Any] = {}

    def serving(self, folders: list[Path]) -> list[Any]:
        with self._lock:
            if list(self._running) != folders:
                options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": RETRIES}
                actor = connect(self.address).remote(**options, scheduling_strategy="SPREAD")(_Actor)
                self._running = {folder: actor.remote(folder) for folder in folders}
            return list(self._running.values())

    def close(self) -> None:
        self._running = {}  # Ray ends an actor that nothing refers to


class Shards:
    """Answers as a `Snapshot` does."""

    def __init__(self, folder: Path, actors: Actors) -> None:
        metadata = read_file(folder / layout.SHARDS)
        self.record, self._seals, self._actors = Record.parse(metadata, folder), metadata["shards"], actors
        self._folders = layout.shard_folders(folder, len(self._seals))
        for shard in self._folders:
            if not shard.is_dir():
                raise Unavailable(f"the index {folder} is damaged: {shard.name} is missing")

    def documents(self, ids: list[str]) -> list[Document]:
        return [document for some in self._ask("documents", ids) for document in some]

    def search(self, request: Request) -> tuple[list[list[Hit]], set[str]]:
        plain: Any = [query.numpy() for query in request.vectors]
        hits, present = zip(*self._ask("search", request._replace(vectors=plain)), strict=True)
        merged = (heapq.merge(*ranked, key=lambda hit: -hit[1]) for ranked in zip(*hits, strict=True))
        return [[Hit(*hit) for hit in islice(ranked, request.k)] for ranked in merged], set().union(*present)

    def _ask(self, method: str, argument: object) -> list[Any]:
        actors = zip(self._actors.serving(self._folders), self._seals, strict=True)
        return gather([getattr(actor, method).remote(seal, argument) for actor, seal in actors], "a shard")
