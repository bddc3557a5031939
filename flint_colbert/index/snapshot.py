"""One state of a single-machine index. It goes on answering while writers publish later ones."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flint_colbert.data.collection import Document
from flint_colbert.data.metadata import Condition, Metadata
from flint_colbert.errors import FlintError, Unavailable
from flint_colbert.folders import Workspace, workspace
from flint_colbert.index.hybrid import search_hybrid
from flint_colbert.index.record import Record
from flint_colbert.index.shelf import Span
from flint_colbert.index.store import Store
from flint_colbert.index.words import Words
from flint_colbert.plaid.files import map_index, read_metadata
from flint_colbert.search.scorer import Found, Scorer

Version = tuple[int, int] | None

_ROWS_A_DOCUMENT = 4  # asked for at first, where a document can have many


@dataclass(frozen=True, slots=True)
class Hit:
    id: str
    score: float
    text: str  # the document, or its best passage
    metadata: Metadata = field(default_factory=dict, hash=False)
    span: Span = None  # where that passage stands in the document

    def to_json(self) -> dict[str, Any]:
        extras = {name: value for name in ("metadata", "span") if (value := getattr(self, name))}
        return {"id": self.id, "score": self.score, "text": self.text, **extras}


class Request(NamedTuple):
    """Encoded queries, and what to find for each."""

    vectors: Sequence[Tensor]
    texts: Sequence[str]
    k: int
    ids: list[str] | None = None
    where: tuple[Condition, ...] = ()


class Snapshot:
    """Threads can share one."""

    def __init__(self, folder: Path, device: torch.device | None = None) -> None:
        self._device = device
        self.metadata = read_metadata(folder)
        self.record, self.vectors = Record.parse(self.metadata, folder), map_index(folder)
        self.store = Store(folder, self.metadata["num_chunks"])
        if len(self.store) != len(self.vectors):
            raise Unavailable(
                f"the index {folder} is damaged: it has {len(self.vectors)} rows, {len(self.store)} texts"
            )
        live = int(np.count_nonzero(self.vectors.lengths))
        self._words = Words(folder, self.store.first_rows, live) if self.record.hybrid else None
        self._rows_where = lru_cache(maxsize=16)(self.store.rows_where)

    @classmethod
    def open(cls, folder: Path, device: torch.device | None = None) -> "Snapshot":
        """Open one whole state, even while a writer publishes the next."""
        while True:
            before = version(folder)
            try:
                snapshot = cls(folder, device)
                if version(folder) == before:
                    return snapshot
            except (FlintError, OSError):
                if version(folder) == before:
                    raise

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.vectors, device=self._device)

    def documents(self, ids: list[str]) -> list[Document]:
        return self.store.documents(ids)

    def search(self, request: Request) -> tuple[list[list[Hit]], set[str]]:
        """The hits of each query, and which of the request's ids are here."""
        among, known = (None, set()) if request.ids is None else self.store.rows_of(request.ids)
        if request.where:
            matching = self._rows_where(request.where)
            among = matching if among is None else np.intersect1d(among, matching)
        if self._words is None and not self.record.passages:
            found = self.scorer.search_many(request.vectors, request.k, among)
        else:
            found = [self._best(*query, request.k, among) for query in zip(request.vectors, request.texts, strict=True)]
        return [self._hits(*one) for one in found], known

    def _best(self, query: Tensor, text: str, k: int, among: np.ndarray | None) -> Found:
        """The best row of each of the best k documents."""
        lexical = self._words.scores(text) if self._words else None
        depth = k * _ROWS_A_DOCUMENT if self.record.passages else k
        while True:
            if lexical is None:
                rows, scores = self.scorer.search(query, depth, among)
            else:
                rows, scores = search_hybrid(self.scorer, query, lexical, depth, among)
            if not self.record.passages:
                return rows, scores
            firsts = np.sort(np.unique(self.store.owners(rows), return_index=True)[1])[:k]
            if len(firsts) == k or len(rows) < depth:
                return rows[firsts], scores[firsts]
            depth *= _ROWS_A_DOCUMENT

    def _hits(self, rows: np.ndarray, scores: np.ndarray) -> list[Hit]:
        found = zip(self.store.passages(rows), scores.tolist(), strict=True)
        return [Hit(key, score, text, metadata, span) for (_, key, text, metadata, span), score in found]


def version(folder: Path) -> Version:
    """Changes whenever a writer publishes."""
    with suppress(OSError):
        status = os.stat(folder)
        return status.st_ino, status.st_ctime_ns
    return None


def recover(folder: Path) -> None:
    """Undo a two-step replacement that was cut short, or wait out one that is under way."""
    if not folder.exists() and Workspace(folder).root.exists():
        with suppress(FlintError), workspace(folder, wait=0.2):
            pass
