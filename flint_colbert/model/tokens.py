"""ColBERT's tokenisation, and batches of similar length."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer as Backend
from torch import Tensor

from flint_colbert.errors import FlintError
from flint_colbert.model.rarity import piece_rarities
from flint_colbert.model.settings import Settings, Side

_PAD_TO_MULTIPLE: dict[Side, int] = {"query": 4, "document": 8}  # documents gain from sharing a width
_TEXTS_PER_CALL = 256


class Tokens(NamedTuple):
    """A batch; each tensor is [batch, tokens]."""

    ids: Tensor
    attended: Tensor
    kept: Tensor  # the tokens that have a vector in token-level ColBERT

    def to(self, device: torch.device) -> "Tokens":
        return Tokens(*(tensor.to(device) for tensor in self))

    def row(self, number: int) -> "Tokens":
        return self.rows(slice(number, number + 1))

    def rows(self, some: Tensor | slice) -> "Tokens":
        return Tokens(*(tensor[some] for tensor in self))


class Tokenizer:
    """Holds no state between calls, so threads can share it."""

    def __init__(self, source: Any, settings: Settings, window: int) -> None:
        # Read once, because transformers looks each one up at every use.
        self._cls, self._sep, self._unknown = source.cls_token_id, source.sep_token_id, source.unk_token_id
        self._pad, self._mask = source.pad_token_id, source.mask_token_id
        self.settings, self._window = settings, window
        self._backend = Backend.from_str(source.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # "[SEP]" in a user's text is text
        self._markers = {"query": self._id(settings.query_marker), "document": self._id(settings.doc_marker)}
        self._skipped = torch.tensor([ids[0] for ids in self.split(settings.skiplist) if len(ids)], dtype=torch.long)

    @cached_property
    def rarities(self) -> Tensor:
        vocabulary = self._backend.get_vocab()
        return piece_rarities(vocabulary, max(vocabulary.values()) + 1)

    def split(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's word pieces."""
        return [
            np.array(encoding.ids, np.int32)
            for some in batched(map(str.strip, texts), _TEXTS_PER_CALL)
            for encoding in self._backend.encode_batch_fast(some, add_special_tokens=False)
        ]

    def join(self, pieces: list[int]) -> str:
        """The text that word pieces spell, without the special ones."""
        return str(self._backend.decode(pieces))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each word piece spans."""
        return list(self._backend.encode(text, add_special_tokens=False).offsets)

    def head(self, side: Side) -> list[int]:
        return [self._cls, *self._markers[side]]

    def marks(self, side: Side) -> list[int]:
        """The tokens that are put around a text."""
        return [*self.head(side), self._sep]

    def room(self, side: Side, maxlen: int | None = None) -> int:
        """The word pieces that fit in `maxlen` tokens, or in one window."""
        return (maxlen or self._window) - len(self.marks(side))

    def batches(
        self, texts: Sequence[np.ndarray], side: Side, budget: int, maxlen: int | None = None, mixed: bool = False
    ) -> Iterator[tuple[list[int], Tokens]]:
        """Yield positions in `texts` with their tokens, longest first, about `budget` tokens at a time.

        `texts` are word pieces, and are cut to one window. Unless `mixed`, a text is padded to a width that
        follows from its own length alone, so that the arithmetic done on it is the same in any batch.
        """
        maxlen = min(maxlen or self._window, self._window)
        head, room = self.head(side), self.room(side, maxlen)
        rows = [np.concatenate([head, pieces[:room], [self._sep]], dtype=np.int32) for pieces in texts]
        filled = min(self.settings.query_expansion, maxlen) if side == "query" else 0
        widths = [self._width(max(len(row), filled), side, maxlen) for row in rows]
        order = sorted(range(len(rows)), key=lambda n: -widths[n])
        for _, group in groupby(order, key=lambda n: mixed or widths[n]):
            positions, start = list(group), 0
            while start < len(positions):
                width = widths[positions[start]]
                batch = positions[start : start + max(1, budget // width)]
                start += len(batch)
                yield batch, self._collate([rows[n] for n in batch], side, filled, width)

    def from_ids(self, ids: Tensor, attended: Tensor, side: Side) -> Tokens:
        """ids, attended: [batch, tokens]."""
        if side == "query":
            return Tokens(ids, attended, attended | (ids == self._mask))
        skipped = torch.isin(ids, self._skipped)
        skipped[:, 0] = False  # so that every document has a vector
        return Tokens(ids, attended, attended & ~skipped)

    def _id(self, marker: str) -> list[int]:
        if not marker:
            return []
        number = self._backend.token_to_id(marker)
        # Stock and PyLate both train with [UNK] as the marker when the vocabulary lacks theirs.
        number = self._unknown if number is None else number
        if number is None:
            raise FlintError(f"the checkpoint's vocabulary has no marker token {marker!r}")
        return [number]

    def _width(self, length: int, side: Side, maxlen: int) -> int:
        if side == "document" and self.settings.pooler == "constbert" and self.settings.mix_padding:
            return self.settings.positions
        return min(length + -length % _PAD_TO_MULTIPLE[side], maxlen)

    def _collate(self, rows: list[np.ndarray], side: Side, filled: int, width: int) -> Tokens:
        padded = np.full((len(rows), width), self._pad, np.int64)
        padded[:, :filled] = self._mask
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
        ids, places = torch.from_numpy(padded), torch.arange(width)
        written = places < torch.tensor([len(row) for row in rows])[:, None]
        return self.from_ids(ids, written | (places < filled) if self.settings.attend_to_expansion else written, side)
