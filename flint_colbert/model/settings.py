"""Everything about an encoder that is not a weight."""

import string
from dataclasses import dataclass, replace
from typing import Any, Literal

from flint_colbert.errors import FlintError, require_choice, require_count

Side = Literal["query", "document"]
Budget = int | Literal["all"]

SIDES: tuple[Side, Side] = ("query", "document")
BUDGETS = (16, 32, 64)
DEFAULT_VECTORS = 32
WHOLE = 100_000_000  # as a length: more tokens than any text that is accepted
DEFAULT_CHECKPOINT = "colbert-ir/colbertv2.0"
PUNCTUATION = tuple(string.punctuation)
POOLERS = ("anchor", "latent", "constbert", "tokens", "single")
# These two have no weights, so a checkpoint made for one serves the other.
WEIGHTLESS = ("anchor", "tokens")


@dataclass(frozen=True)
class Settings:
    pooler: str = "anchor"
    vectors: Budget = DEFAULT_VECTORS
    dim: int = 128
    query_maxlen: int = WHOLE
    doc_maxlen: int = WHOLE
    query_marker: str = "[unused0]"
    doc_marker: str = "[unused1]"
    query_expansion: int = 32  # a shorter query is filled to this many tokens with [MASK]
    attend_to_expansion: bool = False
    skiplist: tuple[str, ...] = PUNCTUATION  # document tokens that get no vector
    projection_bias: bool = False
    doc_projection: bool = False  # documents have a projection of their own
    boost: bool = True  # anchor: see model/boost.py
    heads: int = 8  # latent
    feed_forward: int = 4  # latent: the hidden layer's width, in multiples of the backbone's
    positions: int = 250  # constbert: token states that are mixed
    mix_padding: bool = False  # constbert: the states of [PAD] are mixed in too

    def __post_init__(self) -> None:
        require_choice("pooler", self.pooler, POOLERS)
        budgets: dict[str, tuple[Budget, ...]] = {"tokens": ("all",), "single": (1,)}
        if self.pooler != "constbert":
            require_choice(f"vectors for the {self.pooler} pooler", self.vectors, budgets.get(self.pooler, BUDGETS))
        # [CLS], the marker and [SEP] take three places.
        require_count("query_maxlen", self.query_maxlen, least=4)
        require_count("doc_maxlen", self.doc_maxlen, least=4)
        if self.pooler == "constbert" and self.doc_maxlen > self.positions:
            raise FlintError(f"doc_maxlen is {self.doc_maxlen}, but this ConstBERT mixes {self.positions} tokens")
        object.__setattr__(self, "skiplist", tuple(self.skiplist))

    @classmethod
    def stored(cls, values: dict[str, Any]) -> "Settings":
        """From a file. Formats that name no boost have none."""
        return cls(**{"boost": False, **values})

    def maxlen(self, side: Side) -> int:
        return self.query_maxlen if side == "query" else self.doc_maxlen

    def override(self, pooler: str | None = None, vectors: Budget | None = None, **changes: Any) -> "Settings":
        """Apply what a user asked for, where the weights allow it. None leaves a setting alone."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if changes.get("dim", self.dim) != self.dim:
            raise FlintError(f"dim is {changes['dim']}, but the checkpoint projects to {self.dim}")
        if self.pooler not in WEIGHTLESS:
            for name, asked in {"pooler": pooler, "vectors": vectors}.items():
                if asked not in (None, getattr(self, name)):
                    raise FlintError(
                        f"{name}={asked} conflicts with the checkpoint, "
                        f"whose {self.pooler} pooler was trained for {self.vectors} vectors"
                    )
            return replace(self, **changes)
        if pooler is None and vectors is not None:
            require_choice("vectors", vectors, (*BUDGETS, "all"))
            pooler = "tokens" if vectors == "all" else "anchor"
        pooler = pooler or self.pooler
        require_choice("pooler", pooler, POOLERS)
        if pooler not in WEIGHTLESS:
            raise FlintError(f"the checkpoint has no {pooler} pooler; make one with flint distill or flint train")
        if vectors is None:
            vectors = self.vectors if pooler == self.pooler else default_vectors(pooler)
        return replace(self, pooler=pooler, vectors=vectors, **changes)


def default_vectors(pooler: str) -> Budget:
    return "all" if pooler == "tokens" else 1 if pooler == "single" else DEFAULT_VECTORS
