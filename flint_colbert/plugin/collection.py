"""The index's own texts, as the `Collection` that a stock `Searcher` expects."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from colbert.data import Collection

from flint_colbert.index.store import Store

_ROWS_AT_ONCE = 1024


class _Texts(Sequence[str]):
    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, item: Any) -> Any:
        rows = range(len(self))[item]
        texts = [passage.text for passage in self._store.passages(rows if isinstance(item, slice) else [rows])]
        return texts if isinstance(item, slice) else texts[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]

    def __deepcopy__(self, memo: object) -> "_Texts":
        return self  # stock deep-copies a config, collection and all, to export it


def stored_collection(folder: Path, chunks: int) -> Collection:
    return Collection(path=str(folder), data=_Texts(Store(folder, chunks)))
