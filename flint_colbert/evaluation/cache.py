"""Models, indexes and encoded queries that comparisons keep between runs, each under a digest of what made it."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch
import ujson
import xxhash
from torch import Tensor

from flint_colbert import __version__
from flint_colbert.data.collection import is_folder_of_texts
from flint_colbert.data.dataset import Dataset
from flint_colbert.evaluation.systems import System
from flint_colbert.folders import absolute, is_occupied, new_file
from flint_colbert.index.build import Builder
from flint_colbert.model.checkpoint import mean_pooled
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.settings import DEFAULT_VECTORS
from flint_colbert.progress import note, progress

Distill = Callable[..., object]


class Cache:
    def __init__(self, folder: Path | None, distill: Distill) -> None:
        self._folder = absolute(folder or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flint-colbert/compare"))
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # its indexes hold the user's texts
        self._distill = distill

    def path(self, kind: str, *origin: object) -> Path:
        return self._folder / f"{kind}-{xxhash.xxh3_64_hexdigest(ujson.dumps([__version__, *origin]).encode())}"

    def encoder(self, system: System, dataset: Dataset) -> Encoder:
        if system.kind == "mean":
            network = mean_pooled(system.checkpoint)
            if not is_occupied(path := self.path("mean", network.fingerprint())):
                Encoder(network, device="cpu").save_pretrained(path)
            system = replace(system, checkpoint=str(path))
        elif system.kind != "checkpoint":
            teacher = Encoder.from_pretrained(system.checkpoint, vectors="all", precision=system.precision)
            options = {"pooler": system.kind, "vectors": system.vectors or DEFAULT_VECTORS, "minutes": system.minutes}
            if not is_occupied(path := self.path(system.kind, teacher.fingerprint, dataset.digest, options)):
                note(f"Distilling {system.name} on the corpus, with no queries or judgments")
                self._distill(teacher, path, dataset.corpus, **options)
            system = replace(system, checkpoint=str(path))
        settings = {name: getattr(system, name) for name in ("vectors", "query_maxlen", "doc_maxlen", "precision")}
        return Encoder.from_pretrained(system.checkpoint, **settings)

    def index(self, system: System, encoder: Encoder, dataset: Dataset) -> Path:
        passages = system.passages or (is_folder_of_texts(dataset.corpus) and system.engine == "ours")
        path = self.path("index", dataset.digest, *_origin(encoder), system.nbits, passages, system.hybrid)
        if not is_occupied(path):
            note(f"Indexing {dataset.size:,} documents for {system.name}")
            Builder(encoder, system.nbits, passages, system.hybrid).build(path, dataset.documents())
        return path

    def queries(self, encoder: Encoder, texts: list[str]) -> list[Tensor]:
        if not (path := self.path("queries", texts, *_origin(encoder))).exists():
            with progress("Encoding queries", len(texts)) as advance, new_file(path) as partial:
                torch.save([query.clone() for query in encoder.encode(texts, "query", advance=advance)], partial)
        return list(torch.load(path, weights_only=True))


def _origin(encoder: Encoder) -> list[object]:
    return [encoder.fingerprint, asdict(encoder.settings), encoder.precision]
