"""An index with its own ids and texts, searched by the tuned scorer."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from flint_colbert.data.collection import Documents, read_documents
from flint_colbert.data.text import check_id
from flint_colbert.errors import FlintError, require_count
from flint_colbert.folders import StrPath, Workspace, absolute, workspace
from flint_colbert.index.build import Builder, require_replaceable
from flint_colbert.index.record import Record
from flint_colbert.index.store import Store
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.settings import DEFAULT_CHECKPOINT, Budget
from flint_colbert.model.source import lasting_name
from flint_colbert.plaid.files import map_index, read_metadata
from flint_colbert.plaid.packed import PackedVectors
from flint_colbert.search.scorer import Scorer


@dataclass(frozen=True, slots=True)
class Hit:
    id: str
    score: float
    text: str


class Index:
    """Make one with `build` or `open`. Threads can share it."""

    def __init__(self, path: Path, encoder: Encoder, scorer: Scorer, store: Store, record: Record) -> None:
        self.path, self.encoder, self.scorer, self.record = path, encoder, scorer, record
        self._store = store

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
        overwrite: bool = False,
        precision: str = "auto",
        device: str | torch.device | None = None,
    ) -> "Index":
        """Index a file, a BEIR folder, a mapping of ids to texts, or an iterable. An interrupted build resumes."""
        folder = absolute(path)
        require_replaceable(folder, overwrite)
        stream = read_documents(documents)
        if not isinstance(checkpoint, Encoder):
            lengths = {"query_maxlen": query_maxlen, "doc_maxlen": doc_maxlen}
            checkpoint = Encoder.from_pretrained(
                checkpoint, vectors=vectors, precision=precision, device=device, **lengths
            )
        elif (vectors, query_maxlen, doc_maxlen) != (None, None, None):
            raise FlintError("an Encoder brings its own vectors, query_maxlen and doc_maxlen")
        Builder(checkpoint, nbits).build(folder, stream, overwrite)
        return cls.open(folder, checkpoint)

    @classmethod
    def open(
        cls,
        path: StrPath,
        checkpoint: StrPath | Encoder | None = None,
        *,
        precision: str = "auto",
        device: str | torch.device | None = None,
    ) -> "Index":
        """`checkpoint` is needed only where the one that built the index has moved."""
        folder = absolute(path)
        record, vectors, store = open_files(folder)
        if not isinstance(checkpoint, Encoder):
            name = lasting_name(checkpoint or record.checkpoint)
            checkpoint = Encoder(record.load_network(checkpoint), name, precision, device)
        elif (checkpoint.fingerprint, checkpoint.settings.vectors) != (record.fingerprint, record.settings.vectors):
            raise FlintError(
                f"the index was built with {record.checkpoint} at vectors={record.settings.vectors} and cannot be "
                f"searched with {checkpoint.name} at vectors={checkpoint.settings.vectors}"
            )
        return cls(folder, checkpoint, Scorer(vectors, device=checkpoint.device), store, record)

    def search(self, text: str, k: int = 10, ids: Iterable[str] | None = None) -> list[Hit]:
        """The best min(k, documents) hits, from among `ids` if given."""
        return self.search_many([text], k, ids)[0]

    def search_many(self, texts: Iterable[str], k: int = 10, ids: Iterable[str] | None = None) -> list[list[Hit]]:
        """`search` for each text, with the texts encoded in batches."""
        require_count("k", k)
        if isinstance(ids, str):
            raise FlintError("ids must be a list of ids, not one string")
        among = None if ids is None else self._store.rows([check_id(identifier, "ids") for identifier in ids])
        return [self._hits(*found) for found in self.scorer.search_many(self.encoder.encode(texts, "query"), k, among)]

    def _hits(self, rows: np.ndarray, scores: np.ndarray) -> list[Hit]:
        documents = self._store.documents(rows)
        return [Hit(found.id, score, found.text) for found, score in zip(documents, scores.tolist(), strict=True)]

    def __len__(self) -> int:
        return self.record.documents

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> "Index":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def open_files(folder: Path) -> tuple[Record, PackedVectors, Store]:
    """Open one state of an index, even while a writer publishes the next."""
    if not folder.exists() and Workspace(folder).root.exists():
        with suppress(FlintError), workspace(folder):
            pass  # taking the workspace undoes a replacement that was cut short
    while True:
        state = _state(folder)
        try:
            metadata = read_metadata(folder)
            record, vectors = Record.parse(metadata, folder), map_index(folder)
            store = Store(folder, metadata["num_chunks"])
            if len(store) != len(vectors):
                raise FlintError(
                    f"the index {folder} is damaged: it has {len(vectors)} rows and texts for {len(store)}"
                )
            if _state(folder) == state:
                return record, vectors, store
        except (FlintError, OSError):
            if _state(folder) == state:
                raise


def _state(folder: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(folder)
        return status.st_ino, status.st_ctime_ns
    return None
