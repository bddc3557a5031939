"""Build an index beside its destination and publish it whole. `Index.build` and the stock `Indexer` both do."""

import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ujson

from flint_colbert.data.collection import Document
from flint_colbert.errors import FlintError, require_count
from flint_colbert.folders import Workspace, is_occupied, workspace
from flint_colbert.index.record import Record
from flint_colbert.index.spool import Encode, Spool
from flint_colbert.index.store import STORE_FILES, Store, write_store
from flint_colbert.model.checkpoint import NEEDS_PLUGIN
from flint_colbert.model.encoder import Encoder
from flint_colbert.plaid import files
from flint_colbert.plaid.codec import POINTS_PER_CENTROID, Codec, centroid_count, require_packable
from flint_colbert.plaid.packed import Chunk
from flint_colbert.progress import note, progress

# Documents encoded between saves. A GPU needs many to fill its batches of equal length.
_BLOCK = {"cpu": 512, "other": 16_384}
_SLOW_CENTROIDS = 8192


def require_replaceable(path: Path, overwrite: bool) -> None:
    if not is_occupied(path):
        return
    if not files.is_index(path):
        raise FlintError(f"{path} exists and is not an index; choose another path")
    if not overwrite:
        raise FlintError(f"the index {path} already exists; ask for overwrite to replace it")


@dataclass
class Builder:
    encoder: Encoder
    nbits: int = 2
    kmeans_iterations: int = 4
    encode: Encode | None = None  # in place of calling `encoder` directly
    stock_config: dict[str, Any] = field(default_factory=dict)  # settings for stock's Searcher to remember

    def __post_init__(self) -> None:
        require_packable(self.encoder.settings.dim, self.nbits)
        require_count("kmeans_niters", self.kmeans_iterations)

    def build(self, path: Path, documents: Iterable[Document], overwrite: bool = False, reuse: bool = False) -> None:
        """With `reuse`, an index at `path` is kept if this build would make it again, and refused if not."""
        if self.encoder.name is None:
            raise FlintError("the index must be able to find its checkpoint again; call save_pretrained first")
        with workspace(path) as work:
            require_replaceable(path, overwrite or reuse)
            incoming = work.root / "incoming"
            try:
                shutil.rmtree(incoming, ignore_errors=True)
                incoming.mkdir()
                chunks, digest = write_store(incoming, documents)
                with closing(Store(incoming, chunks)) as store:
                    record = Record(
                        self.encoder.name, self.encoder.fingerprint, self.encoder.settings, len(store), digest
                    )
                    if reuse and is_occupied(path):
                        return self._require_same(path, record)
                    self._resume_or_restart(work, record)
                    self._write_vectors(work, store)
                for texts in incoming.iterdir():
                    texts.replace(work.next / texts.name)
            except sqlite3.OperationalError as error:
                raise FlintError(f"cannot write {work.root}: {error}") from None
            finally:
                shutil.rmtree(incoming, ignore_errors=True)
            lengths = {"doc_maxlen": record.settings.doc_maxlen, "query_maxlen": record.settings.query_maxlen}
            config = {**NEEDS_PLUGIN, **self.stock_config, "checkpoint": record.checkpoint, **lengths}
            files.finish_index(work.next, chunks, config, flint=asdict(record))
            # From here `next` may hold the old index, which must never be taken for an interrupted build.
            (work.root / "build" / "plan.json").unlink()
            work.publish(replaces=lambda name: files.STOCK_FILES.fullmatch(name) or STORE_FILES.fullmatch(name))

    def _require_same(self, path: Path, record: Record) -> None:
        metadata = files.read_metadata(path)
        built = replace(Record.parse(metadata, path), checkpoint=record.checkpoint)
        if built != record or metadata["config"]["nbits"] != self.nbits:
            other = "collection" if built.collection != record.collection else "checkpoint or config"
            raise FlintError(f"the index {path} was built from a different {other}; overwrite it to build it again")

    def _resume_or_restart(self, work: Workspace, record: Record) -> None:
        plan = work.root / "build" / "plan.json"
        wanted = ujson.dumps([asdict(record), self.nbits, self.kmeans_iterations, self.encoder.precision])
        if plan.exists() and plan.read_text() == wanted and work.next.exists():
            note(f"Resuming the interrupted build of {work.target}")
            for partial in work.next.glob(".*.partial"):
                partial.unlink()
            return
        for folder in (plan.parent, work.next):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        plan.write_text(wanted)

    def _write_vectors(self, work: Workspace, store: Store) -> None:
        encode = self.encode or (lambda texts, advance: self.encoder.encode(texts, "document", advance=advance))
        with closing(Spool(work.root / "build" / "spool.sqlite", store, encode, self.encoder.settings.dim)) as spool:
            if not files.has_codec(work.next):
                files.write_codec(work.next, self._train_codec(spool, len(store)))
            codec = files.read_codec(work.next)
            spans = enumerate(pairwise(store.first_rows.tolist()))
            todo = [(number, start, end) for number, (start, end) in spans if not files.has_chunk(work.next, number)]
            rows = sum(end - start for _, start, end in todo)
            # A row counts once when it is encoded and a little when it is compressed.
            work_left = rows - spool.count(todo[0][1]) + rows / 20 if todo else 0
            with progress("Encoding and compressing", work_left) as advance:
                for number, start, end in todo:
                    parts = []
                    for block in self._blocks(np.arange(start, end)):
                        vectors, lengths = spool.get(block, advance)
                        parts.append(Chunk(*codec.compress(self._placed(vectors)), lengths))
                        advance(len(block) / 20)
                    codes, residuals, all_lengths = zip(*parts, strict=True)
                    chunk = Chunk(torch.cat(codes), torch.cat(residuals), np.concatenate(all_lengths))
                    files.write_chunk(work.next, number, chunk)
                    spool.forget_before(end)

    def _train_codec(self, spool: Spool, rows: int) -> Codec:
        """Encode rows at random until there are enough vectors for as many centroids as all rows will need."""
        parts, sampled_rows, sampled, centroids = [], 0, 0, 1
        with progress("Encoding", rows - spool.count()) as advance:
            for block in self._blocks(np.random.default_rng(0).permutation(rows)):
                parts.append(spool.get(block, advance)[0])
                sampled_rows, sampled = sampled_rows + len(block), sampled + len(parts[-1])
                centroids = centroid_count(sampled * rows // sampled_rows)
                if sampled >= centroids * POINTS_PER_CENTROID:
                    break
        sample = torch.cat(parts)
        parts.clear()
        sample = sample[torch.from_numpy(np.random.default_rng(0).permutation(sampled))]
        if centroids >= _SLOW_CENTROIDS:
            note(f"Finding {centroids:,} centroids")
        return Codec.train(self._placed(sample), centroids, self.nbits, self.kmeans_iterations)

    def _placed(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors.to(self.encoder.device) if self.encoder.device.type == "cuda" else vectors

    def _blocks(self, rows: np.ndarray) -> Iterator[list[int]]:
        size = _BLOCK.get(self.encoder.device.type, _BLOCK["other"])
        return (rows[start : start + size].tolist() for start in range(0, len(rows), size))
