"""A system made ready to search, in the two steps that are timed apart."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Protocol

from flint_colbert.data.dataset import Dataset
from flint_colbert.errors import FlintError
from flint_colbert.evaluation.cache import Cache
from flint_colbert.evaluation.systems import System
from flint_colbert.folders import absolute, is_occupied, new_folder
from flint_colbert.index import layout
from flint_colbert.index.index import Index
from flint_colbert.index.info import sizes
from flint_colbert.index.snapshot import Request, Snapshot
from flint_colbert.index.words import import_bm25s, terms
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.settings import WHOLE
from flint_colbert.plaid.files import read_metadata

_FIXED_BY_AN_INDEX = ("vectors", "nbits", "query_maxlen", "doc_maxlen", "hybrid", "passages")


class Engine(Protocol):
    description: str
    size: int  # bytes, without the texts

    def encode(self, text: str) -> Any: ...

    def encode_all(self, texts: list[str], cache: Cache) -> list[Any]: ...

    def search(self, text: str, encoded: Any, k: int) -> dict[str, float]: ...


def prepare(system: System, dataset: Dataset, cache: Cache) -> Engine:
    if system.kind == "bm25":
        return _Bm25(dataset, cache)
    if not is_existing_index(system):
        encoder = cache.encoder(system, dataset)
        path = cache.index(system, encoder, dataset)
        return _Ours(Index.open(path, encoder)) if system.engine == "ours" else _Stock(system, path, encoder.name)
    path = absolute(system.checkpoint)
    if given := [name for name in _FIXED_BY_AN_INDEX if getattr(system, name) != getattr(System, name)]:
        raise FlintError(f"{system.name}: an existing index has its own {given[0]}")
    if not layout.is_sharded(path) and "flint" not in read_metadata(path):
        return _Stock(system, path, None, [document.id for document in dataset.documents()])
    shelves = (shelf for part in layout.plaid_folders(path) for shelf in Snapshot.open(part).store.shelves)
    dataset.require_judged([key for shelf in shelves for key in shelf.ids()], system.checkpoint)
    return _Ours(Index.open(path, precision=system.precision)) if system.engine == "ours" else _Stock(system, path)


def is_existing_index(system: System) -> bool:
    return system.kind == "checkpoint" and layout.is_index(absolute(system.checkpoint))


def _described(encoder: Encoder) -> str:
    settings = encoder.settings
    shapes = {"tokens": "a vector for each token", "single": "one vector"}
    shapes["constbert"] = f"ConstBERT pooling to {settings.vectors} document vectors"
    lengths = {"queries": settings.query_maxlen, "documents": settings.doc_maxlen}
    cuts = [f"{side} cut at {tokens} tokens" for side, tokens in lengths.items() if tokens != WHOLE]
    shape = shapes.get(settings.pooler, f"{settings.vectors} {settings.pooler} vectors")
    return ", ".join([shape, *cuts, encoder.precision])


class _Ours:
    def __init__(self, index: Index) -> None:
        self._index, stored = index, sizes(index.path)
        self.size = stored["index_bytes"] + stored["bm25_bytes"]
        hybrid = ", fused with BM25 (not FLINT's own figure)" if index.record.hybrid else ""
        self.description = f"{_described(index.encoder)}, FLINT's scorer{hybrid}"

    def encode(self, text: str) -> Any:
        return self._index.encoder.encode([text], "query")[0]

    def encode_all(self, texts: list[str], cache: Cache) -> list[Any]:
        return cache.queries(self._index.encoder, texts)

    def search(self, text: str, encoded: Any, k: int) -> dict[str, float]:
        return {hit.id: hit.score for hit in self._index.answer(Request([encoded], [text], k))[0]}


class _Stock:
    """The stock `Searcher`. In an index that stock built, passage ids are positions among `ids`."""

    def __init__(self, system: System, path: Path, checkpoint: str | None = None, ids: list[str] | None = None) -> None:
        from flint_colbert.plugin.accelerate import open_searcher

        with redirect_stdout(sys.stderr):
            self._searcher = open_searcher(path, checkpoint, None if ids else system.precision, system.engine == "ours")
        self._effort = {name: getattr(system, name) for name in ("ncells", "centroid_score_threshold", "ndocs")}
        self._encoder: Encoder | None = None if ids else self._searcher.checkpoint.encoder
        if ids is None:
            index = Snapshot.open(path)
            if index.record.passages or index.record.hybrid:
                raise FlintError(f"{system.name}: stock PLAID has no hybrid search or passages; add engine=ours")
            live = (key for shelf in index.store.shelves for key in shelf.ids())
            ids = [next(live) if length else "" for length in index.vectors.lengths]
        elif (rows := len(self._searcher.ranker.doclens)) != len(ids):
            raise FlintError(f"{system.name} has {rows:,} passages, and the corpus has {len(ids):,} documents")
        self._ids, self.size = ids, sizes(path)["index_bytes"]
        model = _described(self._encoder) if self._encoder else "stock's own index and encoder"
        self.description = model + (", stock PLAID" if system.engine == "plaid" else ", FLINT's scorer")

    def encode(self, text: str) -> Any:
        return self._searcher.encode(text)[0]

    def encode_all(self, texts: list[str], cache: Cache) -> list[Any]:
        with redirect_stdout(sys.stderr):
            return cache.queries(self._encoder, texts) if self._encoder else list(self._searcher.encode(texts))

    def search(self, text: str, encoded: Any, k: int) -> dict[str, float]:
        self._searcher.configure(**self._effort)  # it would keep the settings of its first k
        pids, _, scores = self._searcher.dense_search(encoded[None], k)
        return {self._ids[pid]: score for pid, score in zip(pids, scores, strict=False)}


class _Bm25:
    description = "bm25s, with English stems and stop words"

    def __init__(self, dataset: Dataset, cache: Cache) -> None:
        bm25s = import_bm25s()
        if not is_occupied(path := cache.path("bm25", dataset.digest)):
            model = bm25s.BM25()
            model.index(terms([document.text for document in dataset.documents()]), show_progress=False)
            with new_folder(path) as folder:
                model.save(folder)
        self._model, self._ids = bm25s.BM25.load(path), [document.id for document in dataset.documents()]
        self.size = sum(file.stat().st_size for file in path.iterdir())

    def encode(self, text: str) -> Any:
        return terms([text])[0]

    def encode_all(self, texts: list[str], cache: Cache) -> list[Any]:
        return terms(texts)

    def search(self, text: str, encoded: Any, k: int) -> dict[str, float]:
        if not encoded:
            return {}
        rows, scores = self._model.retrieve([encoded], k=min(k, len(self._ids)), show_progress=False)
        return {self._ids[row]: score for row, score in zip(rows[0], scores[0].tolist(), strict=True) if score > 0}
