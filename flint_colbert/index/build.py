"""Build an index beside its destination and publish it whole. `Index.build` and the stock `Indexer` both do."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flint_colbert.data.collection import Document
from flint_colbert.errors import FlintError, require_count
from flint_colbert.folders import Workspace, is_occupied
from flint_colbert.index import layout
from flint_colbert.index.passages import split_passages
from flint_colbert.index.record import Record
from flint_colbert.index.shelf import Passage
from flint_colbert.index.snapshot import Snapshot
from flint_colbert.index.spool import Encode, Spool
from flint_colbert.index.store import Split, Store, Written, write_store
from flint_colbert.index.words import write_words
from flint_colbert.model.checkpoint import NEEDS_PLUGIN
from flint_colbert.model.encoder import Encoder
from flint_colbert.plaid import files
from flint_colbert.plaid.codec import POINTS_PER_CENTROID, Codec, centroid_count, require_packable
from flint_colbert.plaid.packed import Chunk
from flint_colbert.progress import Advance, note, progress

# Documents encoded between saves. A GPU needs many to fill its batches of equal length.
_BLOCK = {"cpu": 512, "other": 16_384}
_SLOW_CENTROIDS = 8192


@dataclass
class Builder:
    encoder: Encoder
    nbits: int = 2
    passages: bool = False
    hybrid: bool = False
    kmeans_iterations: int = 4
    encode: Encode | None = None  # in place of calling `encoder` directly
    stock_config: dict[str, Any] = field(default_factory=dict)  # settings for stock's Searcher to remember

    def __post_init__(self) -> None:
        require_packable(self.encoder.settings.dim, self.nbits)
        require_count("kmeans_niters", self.kmeans_iterations)

    @classmethod
    def continuing(cls, index: Snapshot, encoder: Encoder) -> "Builder":
        """One that treats documents as `index` did."""
        record = index.record
        encoder = record.fitted(encoder)

        def encode(passages: list[Passage], advance: Advance) -> list[Tensor]:
            return encoder.encode([one.text for one in passages], "document", record.settings.doc_maxlen, advance)

        return cls(encoder, index.vectors.codec.nbits, record.passages, record.hybrid, encode=encode)

    @property
    def split(self) -> Split | None:
        return partial(split_passages, self.encoder.network.tokenizer) if self.passages else None

    def encode_passages(self, passages: list[Passage], advance: Advance) -> list[Tensor]:
        if self.encode:
            return self.encode(passages, advance)
        return self.encoder.encode([passage.text for passage in passages], "document", advance=advance)

    def record(self, written: Written, rows: int = 0) -> Record:
        encoder = self.encoder
        if encoder.name is None:
            raise FlintError("the index must be able to find its checkpoint again; call save_pretrained first")
        kind = self.passages, self.hybrid, sorted(written.fields), 2 * rows
        return Record(encoder.name, encoder.fingerprint, encoder.settings, written.documents, written.digest, *kind)

    def build(
        self, path: Path, documents: Iterable[Document | None], overwrite: bool = False, reuse: bool = False
    ) -> None:
        """With `reuse`, an index at `path` is kept if this build would make it again, and refused if not."""
        with layout.writing(path) as work:
            layout.require_replaceable(path, overwrite or reuse)
            written = write_store(work.incoming, documents, self.split)
            store = Store(work.incoming, written.chunks)
            record = self.record(written, len(store))
            if reuse and is_occupied(path):
                return self._require_same(path, record)
            if work.resume([asdict(record), self.nbits, self.kmeans_iterations, self.encoder.precision]):
                note(f"Resuming the interrupted build of {path}")
            self._write_vectors(work, store)
            for number, shelf in enumerate(store.shelves):
                if self.hybrid:
                    write_words(work.next, number, shelf)
                shelf.path.replace(work.next / shelf.path.name)
            lengths = {"doc_maxlen": record.settings.doc_maxlen, "query_maxlen": record.settings.query_maxlen}
            config = {**NEEDS_PLUGIN, **self.stock_config, "checkpoint": record.checkpoint, **lengths}
            layout.seal(work.next, written.chunks, config, record, {})
            layout.publish(work)

    def compress(
        self, spool: Spool, codec: Codec, number: int, advance: Advance, show: Callable[[Tensor], None] | None = None
    ) -> Chunk:
        """The chunk for one shelf of the spool's store. `show` is given its vectors, some at a time."""
        parts = []
        for block in self._blocks(np.arange(*spool.store.first_rows[number : number + 2])):
            vectors, lengths = spool.get(block, advance)
            parts.append(Chunk(*codec.compress(self._placed(vectors)), lengths))
            if show:
                show(vectors)
            advance(len(block) / 20)  # a row counts once when it is encoded, and a little when it is compressed
        codes, residuals, all_lengths = zip(*parts, strict=True)
        return Chunk(torch.cat(codes), torch.cat(residuals), np.concatenate(all_lengths))

    def _require_same(self, path: Path, record: Record) -> None:
        metadata = files.read_metadata(path)
        built = Record.parse(metadata, path)
        if replace(built, checkpoint=record.checkpoint) != record or metadata["config"]["nbits"] != self.nbits:
            other = "collection" if built.collection != record.collection else "checkpoint or config"
            raise FlintError(f"the index {path} was built from a different {other}; overwrite it to build it again")

    def _write_vectors(self, work: Workspace, store: Store) -> None:
        with closing(Spool(work.spool, store, self.encode_passages, self.encoder.settings.dim)) as spool:
            if not files.has_codec(work.next):
                files.write_codec(work.next, self._train_codec(spool, len(store)))
            codec = files.read_codec(work.next)
            todo = [number for number in range(len(store.shelves)) if not files.has_chunk(work.next, number)]
            rows = sum(store.shelves[number].size for number in todo)
            work_left = rows * 1.05 - spool.count(int(store.first_rows[todo[0]])) if todo else 0
            with progress("Encoding and compressing", work_left) as advance:
                for number in todo:
                    files.write_chunk(work.next, number, self.compress(spool, codec, number, advance))
                    spool.forget_before(int(store.first_rows[number + 1]))

    def _train_codec(self, spool: Spool, rows: int) -> Codec:
        """Encode rows at random until there are enough vectors for as many centroids as all rows will need."""
        parts, sampled_rows, sampled, centroids = [], 0, 0, 1
        with progress("Encoding", rows - spool.count()) as advance:
            for block in self._blocks(np.random.default_rng(0).permutation(rows)):
                parts.append(spool.get(block, advance)[0])
                sampled_rows, sampled = sampled_rows + len(block), sampled + len(parts[-1])
                centroids = centroid_count(max(1, sampled * rows // sampled_rows))
                if sampled >= centroids * POINTS_PER_CENTROID:
                    break
        sample = torch.cat(parts)
        parts.clear()
        sample = sample[torch.from_numpy(np.random.default_rng(0).permutation(sampled))]
        if centroids >= _SLOW_CENTROIDS:
            note(f"Finding {centroids:,} centroids")
        return Codec.train(self._placed(sample), centroids, self.nbits, self.kmeans_iterations)

    def _placed(self, vectors: Tensor) -> Tensor:
        return vectors.to(self.encoder.device) if self.encoder.device.type == "cuda" else vectors

    def _blocks(self, rows: np.ndarray) -> Iterator[list[int]]:
        size = _BLOCK.get(self.encoder.device.type, _BLOCK["other"])
        return (rows[start : start + size].tolist() for start in range(0, len(rows), size))
