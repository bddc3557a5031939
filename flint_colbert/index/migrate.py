"""Turn a token-level PLAID index into a FLINT one by pooling its stored vectors. Nothing is encoded."""

import os
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

from torch import Tensor

from flint_colbert.data.collection import Document, Documents, read_documents
from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath, absolute
from flint_colbert.index import layout
from flint_colbert.index.build import Builder
from flint_colbert.index.record import Record
from flint_colbert.index.shelf import Passage
from flint_colbert.index.store import Store
from flint_colbert.model.encoder import Encoder
from flint_colbert.plaid.files import map_index, read_metadata
from flint_colbert.plaid.packed import PackedVectors
from flint_colbert.progress import Advance


def migrate(
    source: StrPath,
    out: StrPath,
    collection: Documents | None = None,
    checkpoint: StrPath | None = None,
    *,
    vectors: int = 32,
    nbits: int = 2,
    overwrite: bool = False,
) -> Path:
    """Passage ids stay as they are. `collection`, in the order that was indexed, adds their ids and texts."""
    old, new = absolute(source), absolute(out)
    if new.is_relative_to(old) or old.is_relative_to(new):
        raise FlintError(f"the new index must stand apart from {source}, which is left untouched")
    layout.require_replaceable(new, overwrite)
    metadata, stored = read_metadata(old), map_index(old)
    record = Record.parse(metadata, old) if "flint" in metadata else None
    if record and (record.settings.pooler != "tokens" or record.passages):
        raise FlintError(f"{source} is already pooled or cut into passages; migrate takes a token-level index")
    encoder = _encoder(checkpoint, metadata["config"].get("checkpoint"), vectors)
    if encoder.settings.pooler != "anchor" or encoder.settings.dim != stored.codec.dim:
        raise FlintError(f"{encoder.name} is not a ColBERT checkpoint of {stored.codec.dim} dimensions")
    if record and record.fingerprint != encoder.fingerprint:
        raise FlintError(f"{source} was built with {record.checkpoint}, whose weights are not those of {encoder.name}")

    def pool(passages: list[Passage], advance: Advance) -> list[Tensor]:
        advance(len(passages))
        return [encoder.network.pool_tokens("document", [stored.vectors(passage.row)])[0] for passage in passages]

    if collection is not None:
        documents = _in_order(collection, stored)
    elif record:
        documents = _from_store(Store(old, metadata["num_chunks"]))
    else:
        documents = (Document(str(row), "") for row in range(len(stored)))
    live = (document if length else None for document, length in zip(documents, stored.lengths, strict=True))
    Builder(encoder, nbits, encode=pool).build(new, live, overwrite)
    return new


def _encoder(named: StrPath | None, recorded: str | None, vectors: int) -> Encoder:
    try:
        return Encoder.from_pretrained(named or recorded or "an unnamed checkpoint", vectors=vectors, device="cpu")
    except FlintError as error:
        raise error if named else FlintError(f"{error}; name the checkpoint that built the index") from None


def _from_store(store: Store) -> Iterator[Document]:
    for shelf, first in zip(store.shelves, store.first_rows.tolist(), strict=False):
        for one in store.passages(range(first, first + shelf.size)):
            yield Document(one.id, one.text, one.metadata or None)


def _in_order(collection: Documents, stored: PackedVectors) -> Iterator[Document]:
    """Stock indexes a TSV's header as passage 0, and then wants the ids to go on from 1."""
    documents = read_documents(collection)
    first = next(documents)
    is_file = isinstance(collection, str | os.PathLike)
    if first.id == "1" and is_file and sum(1 for _ in read_documents(collection)) == len(stored) - 1:
        documents, first = chain([first], documents), Document("0", "")
    for row, document in zip_longest(range(len(stored)), chain([first], documents)):
        if row is None or document is None:
            raise FlintError(f"the index has {len(stored):,} passages, and the collection has another number")
        yield document
