"""Stock's `IndexUpdater` on a FLINT index. It changes its `Searcher` as ever, and saves through our writer."""

from collections.abc import Callable
from typing import Any

from flint_colbert.data.collection import Document
from flint_colbert.errors import FlintError
from flint_colbert.folders import absolute
from flint_colbert.index.change import change
from flint_colbert.index.snapshot import Snapshot
from flint_colbert.plugin.config import FlintConfig


def add(stock: Callable[..., list[int]], self: Any, passages: list[str]) -> list[int]:
    pids = stock(self, passages)
    vars(self).setdefault("_flint_unsaved", {}).update(zip(pids, passages, strict=True))
    return pids


def persist_to_disk(stock: Callable[..., None], self: Any) -> None:
    """Stock rewrites in place the files that other processes have mapped, and stores no text for what it adds."""
    if not isinstance(self.searcher.config, FlintConfig):
        return stock(self)
    folder, removed = absolute(self.index_path), set(self.removed_pids)
    index, unsaved = Snapshot.open(folder), vars(self).setdefault("_flint_unsaved", {})
    taken = index.store.rows_of([str(pid) for pid in unsaved])[1]
    if index.record.passages or taken or len(index.store) + len(unsaved) != len(self.searcher.ranker.doclens):
        raise FlintError(f"{folder} has passages or ids of its own, or another writer changed it; use Index.add")
    gone = index.store.passages(sorted(removed - unsaved.keys()))
    documents = [None if pid in removed else Document(str(pid), text) for pid, text in unsaved.items()]
    change(folder, self.searcher.checkpoint.encoder, documents, [passage.id for passage in gone if passage.id])
    unsaved.clear()
    self.removed_pids = []
