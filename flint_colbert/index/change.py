"""Add, replace and delete. The next state shares every chunk that stays, and is published whole."""

import shutil
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flint_colbert.data.collection import Document
from flint_colbert.errors import FlintError
from flint_colbert.folders import Workspace, share
from flint_colbert.index import layout, store
from flint_colbert.index.build import Builder
from flint_colbert.index.parts import Part, from_originals, originals_path, to_originals, write_parts
from flint_colbert.index.record import FORMAT
from flint_colbert.index.snapshot import Snapshot
from flint_colbert.index.spool import Spool
from flint_colbert.index.store import Store, Written
from flint_colbert.model.encoder import Encoder
from flint_colbert.plaid import files
from flint_colbert.plaid.codec import POINTS_PER_CENTROID, Codec, centroid_count
from flint_colbert.progress import note, progress

# Below this, centroids are nearly the vectors themselves: they fit no others, and give deleted ones away.
_FEW_VECTORS = 8192


class UnknownId(FlintError):
    pass


def require_ids(wanted: Iterable[str], present: set[str]) -> None:
    for identifier in wanted:
        if identifier not in present:
            raise UnknownId(f"the index has no document with the id {identifier}")


def change(
    folder: Path,
    encoder: Encoder | None = None,
    documents: Iterable[Document | None] = (),
    delete: list[str] | None = None,
    strict: bool = True,
) -> int:
    """Add `documents`, in place of any with their ids, and `delete` others. Returns how many were added.

    If `strict`, an id to delete must be there.
    """
    with layout.writing(folder) as work:
        old = Snapshot(folder)
        builder = encoder and Builder.continuing(old, encoder)
        written = store.write_store(work.incoming, documents, builder.split if builder else None)
        incoming = Store(work.incoming, written.chunks)
        resumed = work.resume([old.metadata.get("seal"), written.digest, encoder and encoder.precision])
        shutil.rmtree(work.next)  # only the spool is worth keeping
        work.next.mkdir()
        try:
            rows, present = old.store.rows_of([*(delete or []), *(k for s in incoming.shelves for k in s.ids())])
            require_ids(delete or [] if strict else [], present)
            if builder:
                if resumed:
                    note(f"Resuming the interrupted change to {folder}")
                _encode(work, builder, incoming, old.vectors.codec)
            if len(rows) or written.chunks:
                _write_next(work, old, incoming, rows, written, len(present))
                layout.publish(work)
            work.clear()
        finally:
            work.recover()
            shutil.rmtree(work.next, ignore_errors=True)
            if not written.chunks:
                work.clear()
        return written.documents


def _encode(work: Workspace, builder: Builder, incoming: Store, codec: Codec) -> None:
    """Write a chunk of vectors, with their originals, beside each incoming shelf."""
    originals: list[torch.Tensor] = []
    with (
        closing(Spool(work.spool, incoming, builder.encode_passages, codec.dim)) as spool,
        progress("Encoding and compressing", len(incoming) * 1.05 - spool.count()) as advance,
    ):
        for number in range(len(incoming.shelves)):
            chunk = builder.compress(spool, codec, number, advance, lambda some: originals.append(to_originals(some)))
            files.write_chunk(work.incoming, number, chunk)
            files.write_file(originals_path(work.incoming, number), torch.cat(originals))
            originals.clear()


def _write_next(work: Workspace, old: Snapshot, incoming: Store, rows: np.ndarray, written: Written, gone: int) -> None:
    record, codec = old.record, old.vectors.codec
    dropped = np.zeros(len(old.store), bool)
    dropped[rows] = True
    stored = zip(old.vectors.chunks, old.store.shelves, np.split(dropped, old.store.first_rows[1:-1]), strict=True)
    parts = [Part(work.target, number, *part) for number, part in enumerate(stored)]
    for number, shelf in enumerate(incoming.shelves):
        chunk = files.read_chunk(work.incoming, number)
        parts.append(Part(work.incoming, number, chunk, shelf, np.zeros(shelf.size, bool)))
    lengths, new = np.concatenate([part.lengths for part in parts]), None
    if lengths.any() and (len(lengths) >= record.retrain_at or lengths.sum() < _FEW_VECTORS):
        new = _retrain(parts, codec, int(lengths.sum()))
        record = replace(record, retrain_at=len(lengths) + int(np.count_nonzero(lengths)))
    if new or not lengths.any():
        files.write_codec(work.next, new or replace(codec, centroids=torch.eye(4, codec.dim).half()))
    else:
        for name in files.CODEC_FILES:
            share(work.target / name, work.next / name)
    groups = _grouped(parts)
    with progress("Writing", len(groups)) as advance:
        for number, group in enumerate(groups):
            write_parts(group, work.next, number, codec, new, record.hybrid)
            advance(1)
    known = {(work.target / name).stat().st_ino: digest for name, digest in record.files.items()}
    counts: dict[str, Any] = {"documents": record.documents - gone + written.documents, "collection": ""}
    record = replace(record, **counts, fields=sorted({*record.fields, *written.fields}), format=FORMAT)
    layout.seal(work.next, len(groups), old.metadata["config"], record, known)


def _grouped(parts: list[Part]) -> list[list[Part]]:
    """Join the last chunks while they are of like size, so that a row is rewritten a logarithmic number of times."""
    groups = [[part] for part in parts]
    while len(groups) > 1:
        before, last = (sum(part.shelf.size for part in group) for group in groups[-2:])
        if before > 2 * last or before + last > store.CHUNK_ROWS:
            break
        groups[-2:] = [groups[-2] + groups[-1]]
    return groups


def _retrain(parts: list[Part], codec: Codec, vectors: int) -> Codec:
    centroids, chance, sample = centroid_count(vectors), torch.Generator().manual_seed(0), []
    for part in parts:
        places = part.kept(torch.arange(len(part.chunk.codes)))
        drawn = torch.rand(len(places), generator=chance) < centroids * POINTS_PER_CENTROID / vectors
        sample.append(from_originals(part.originals(codec, places[drawn])).half())
    joined = torch.cat(sample)
    sample.clear()
    return Codec.train(joined[torch.randperm(len(joined), generator=chance)], centroids, codec.nbits)
