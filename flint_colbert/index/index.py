"""An index with its own ids and texts, searched by the tuned scorer."""

import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from flint_colbert.data.collection import Document, Documents, is_folder_of_texts, read_documents
from flint_colbert.data.metadata import Where, conditions
from flint_colbert.data.text import check_ids, check_texts, require_k
from flint_colbert.errors import FlintError, Unavailable, require_count
from flint_colbert.folders import StrPath, absolute
from flint_colbert.index import layout, shards
from flint_colbert.index.build import Builder
from flint_colbert.index.change import change, require_ids
from flint_colbert.index.record import Record
from flint_colbert.index.sharding import build_shards, change_shards
from flint_colbert.index.snapshot import Hit, Request, Snapshot, Version, recover, version
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.runtime import choose_device
from flint_colbert.model.settings import DEFAULT_CHECKPOINT, Budget
from flint_colbert.search.scorer import Scorer

_Result = TypeVar("_Result")


class _State(NamedTuple):
    version: Version
    snapshot: Snapshot | shards.Shards
    encoder: Encoder


class Index:
    """Make one with `build` or `open`. Threads can share it, and it follows what any process writes."""

    def __init__(
        self,
        path: StrPath,
        checkpoint: StrPath | Encoder | None = None,
        *,
        precision: str = "auto",
        device: str | torch.device | None = None,
        ray_address: str | None = None,
    ) -> None:
        self.path, self._checkpoint, self._precision = absolute(path), checkpoint, precision
        self._device = checkpoint.device if isinstance(checkpoint, Encoder) else choose_device(device)
        self._actors, self._loading, self._writing = shards.Actors(ray_address), threading.Lock(), threading.Lock()
        recover(self.path)
        self._state: _State | None = self._load(None)

    @classmethod
    def build(
        cls,
        path: StrPath,
        documents: Documents,
        checkpoint: StrPath | Encoder = DEFAULT_CHECKPOINT,
        *,
        vectors: Budget | None = None,
        nbits: int = 2,
        query_maxlen: int | None = None,
        doc_maxlen: int | None = None,
        passages: bool | None = None,
        hybrid: bool = False,
        columns: Mapping[str, str] | None = None,
        shards: int = 1,
        ray_address: str | None = None,
        overwrite: bool = False,
        precision: str = "auto",
        device: str | torch.device | None = None,
    ) -> "Index":
        """Index a file, a folder, a mapping of ids to texts, or an iterable. An interrupted build resumes."""
        folder = absolute(path)
        require_count("shards", shards)
        layout.require_replaceable(folder, overwrite)
        stream = read_documents(documents, columns)
        if not isinstance(checkpoint, Encoder):
            lengths = {"query_maxlen": query_maxlen, "doc_maxlen": doc_maxlen}
            checkpoint = Encoder.from_pretrained(
                checkpoint, vectors=vectors, precision=precision, device=device, **lengths
            )
        elif (vectors, query_maxlen, doc_maxlen) != (None, None, None):
            raise FlintError("an Encoder brings its own vectors, query_maxlen and doc_maxlen")
        builder = Builder(checkpoint, nbits, is_folder_of_texts(documents) if passages is None else passages, hybrid)
        if shards == 1:
            builder.build(folder, stream, overwrite)
        else:
            build_shards(builder, folder, stream, shards, overwrite, ray_address)
        return cls(folder, checkpoint, ray_address=ray_address)

    @classmethod
    def open(
        cls,
        path: StrPath,
        checkpoint: StrPath | Encoder | None = None,
        *,
        precision: str = "auto",
        device: str | torch.device | None = None,
        ray_address: str | None = None,
    ) -> "Index":
        """`checkpoint` is needed only where the one that built the index has moved."""
        return cls(path, checkpoint, precision=precision, device=device, ray_address=ray_address)

    def search(self, text: str, k: int = 10, ids: Iterable[str] | None = None, where: Where | None = None) -> list[Hit]:
        """The best min(k, matches) documents, from among `ids` and those whose metadata meets `where`."""
        return self.search_many([text], k, ids, where)[0]

    def search_many(
        self, texts: Iterable[str], k: int = 10, ids: Iterable[str] | None = None, where: Where | None = None
    ) -> list[list[Hit]]:
        """`search` for each text, with the texts encoded in batches."""
        request = self.request(texts, k, ids, where)
        return self.answer(request._replace(vectors=self.encoder.encode(request.texts, "query")))

    def request(
        self, texts: Iterable[str], k: int = 10, ids: Iterable[str] | None = None, where: Where | None = None
    ) -> Request:
        """A search that is checked and yet to be encoded."""
        require_k(k)
        request = Request(
            [], check_texts(texts, "query"), k, None if ids is None else check_ids(ids), conditions(where)
        )
        for condition in request.where:
            if condition.field not in (known := self.record.fields):
                have = f"the fields are {', '.join(known[:20])}" if known else "the index has no metadata"
                raise FlintError(f"no document has the field {condition.field}; {have}")
        return request

    def answer(self, request: Request) -> list[list[Hit]]:
        hits, present = self._read(lambda snapshot: snapshot.search(request))
        require_ids(request.ids or [], present)
        return hits

    def get(self, id: str) -> Document:
        """A document's whole text, and its metadata."""
        ids = check_ids([id])
        found = self._read(lambda snapshot: snapshot.documents(ids))
        require_ids(ids, {document.id for document in found})
        return found[0]

    def add(self, documents: Documents, columns: Mapping[str, str] | None = None) -> int:
        """Add documents, in place of any that have their ids, all or none. Returns how many."""
        stream = read_documents(documents, columns, numbered=False)
        with self._writing:
            return change_index(self.path, self.encoder, stream, ray_address=self._actors.address)

    def delete(self, ids: Iterable[str]) -> None:
        """Remove documents and every trace of their text, all or none."""
        with self._writing:
            self._current()
            change_index(self.path, delete=check_ids(ids), ray_address=self._actors.address)

    @property
    def encoder(self) -> Encoder:
        return self._current().encoder

    @property
    def record(self) -> Record:
        return self._current().snapshot.record

    @property
    def scorer(self) -> Scorer:
        if not isinstance(snapshot := self._current().snapshot, Snapshot):
            raise FlintError("a sharded index has a scorer in each of its actors")
        return snapshot.scorer

    def __len__(self) -> int:
        return self.record.documents

    def __contains__(self, id: object) -> bool:
        ids = check_ids([id])
        return bool(self._read(lambda snapshot: snapshot.documents(ids)))

    def close(self) -> None:
        with self._loading:
            self._state = None
            self._actors.close()

    def __enter__(self) -> "Index":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _read(self, read: Callable[[Snapshot | shards.Shards], _Result]) -> _Result:
        while True:
            state = self._current()
            try:
                return read(state.snapshot)
            except shards.Outdated:
                if self._current() is state:
                    raise

    def _current(self) -> _State:
        """The latest state. If the folder has gone, the last one that was opened."""
        state = self._state
        if state is None or version(self.path) not in (None, state.version):
            with self._loading:
                if (state := self._state) is None:
                    raise Unavailable("the index is closed")
                if version(self.path) not in (None, state.version):
                    state = self._state = self._load(state)
        return state

    def _load(self, old: _State | None) -> _State:
        seen = version(self.path)
        sharded = layout.is_sharded(self.path)
        snapshot = shards.Shards(self.path, self._actors) if sharded else Snapshot.open(self.path, self._device)
        record, given = snapshot.record, self._checkpoint
        if old:
            before = old.snapshot.record
            same = (before.fingerprint, before.settings) == (record.fingerprint, record.settings)
            # An overwrite may have brought other weights.
            encoder = old.encoder if same else record.load_encoder(self._precision, device=self._device)
        elif isinstance(given, Encoder):
            encoder = record.fitted(given)
        else:
            encoder = record.load_encoder(self._precision, given, self._device)
        return _State(seen, snapshot, encoder)


def change_index(
    folder: Path,
    encoder: Encoder | None = None,
    documents: Iterable[Document] = (),
    delete: list[str] | None = None,
    ray_address: str | None = None,
) -> int:
    if layout.is_sharded(folder):
        return change_shards(folder, encoder, documents, delete, ray_address)
    return change(folder, encoder, documents, delete)
