"""`FlintConfig`, and how it survives stock's merging and loading of configs."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from colbert.infra.config import ColBERTConfig
from colbert.infra.config.core_config import DefaultVal

from flint_colbert.errors import FlintError, require_choice
from flint_colbert.folders import absolute
from flint_colbert.index.layout import is_sharded
from flint_colbert.index.record import Record
from flint_colbert.model.checkpoint import NEEDS_PLUGIN
from flint_colbert.model.layouts import needs_plugin
from flint_colbert.model.runtime import PRECISIONS
from flint_colbert.model.settings import (
    BUDGETS,
    DEFAULT_VECTORS,
    POOLERS,
    PUNCTUATION,
    WHOLE,
    Budget,
    Settings,
)
from flint_colbert.model.source import read_json
from flint_colbert.plaid.files import METADATA
from flint_colbert.plugin.collection import stored_collection

# Stock's name for each of our settings.
_STOCK_NAMES = {
    "pooler": "pooler",
    "vectors": "vectors",
    "dim": "dim",
    "query_maxlen": "query_maxlen",
    "doc_maxlen": "doc_maxlen",
    "query_marker": "query_token_id",
    "doc_marker": "doc_token_id",
    "attend_to_expansion": "attend_to_mask_tokens",
}
_FROM_PLAIN_CHECKPOINT = "_flint_from_plain_checkpoint"


@dataclass
class FlintConfig(ColBERTConfig):
    """A `ColBERTConfig` that pools. A setting that is not given follows the checkpoint or the index."""

    vectors: Budget = DefaultVal(DEFAULT_VECTORS)  # noqa: RUF009
    pooler: str | None = DefaultVal(None)
    precision: str = DefaultVal("auto")
    query_maxlen: int = DefaultVal(WHOLE)
    doc_maxlen: int = DefaultVal(WHOLE)
    nbits: int = DefaultVal(2)
    built: Record | None = DefaultVal(None)  # noqa: RUF009  (set when the config is read from an index)

    def __post_init__(self) -> None:
        from flint_colbert.plugin.register import register

        unset = [field.name for field in fields(self) if getattr(self, field.name) is None]
        super().__post_init__()
        for name in unset:
            del self.assigned[name]
        require_choice("precision", self.precision, PRECISIONS)
        if self.pooler is None:
            require_choice("vectors", self.vectors, (*BUDGETS, "all"))
        else:
            require_choice("pooler", self.pooler, POOLERS)
        register()

    def set(self, key: str, value: Any, ignore_unrecognized: bool = False) -> bool:
        # Stock's Indexer sets `partitions`, which no config has.
        if not hasattr(self, key) and key != "partitions":
            raise FlintError(f"FlintConfig has no setting named {key!r}")
        return bool(super().set(key, value, True))

    def overrides(self) -> dict[str, Any]:
        """The settings that were given, under the encoder's names."""
        if self.pool_factor != 1 or self.similarity != "cosine" or self.interaction != "colbert":
            raise FlintError(
                "FLINT does its own pooling and scores by MaxSim; unset pool_factor, similarity and interaction"
            )
        given = {ours: getattr(self, theirs) for ours, theirs in _STOCK_NAMES.items() if theirs in self.assigned}
        if "mask_punctuation" in self.assigned:
            given["skiplist"] = PUNCTUATION if self.mask_punctuation else ()
        return given

    def adopt(self, settings: Settings) -> None:
        """Show the encoder's settings. They do not count as given, so they bind no other checkpoint."""
        for ours, theirs in _STOCK_NAMES.items():
            setattr(self, theirs, getattr(settings, ours))
        self.mask_punctuation = bool(settings.skiplist)


def from_existing(stock: Callable[..., Any], cls: type, *sources: Any) -> Any:
    """Merge configs. One `FlintConfig` among them makes the result one."""
    if not issubclass(cls, FlintConfig) and not any(isinstance(source, FlintConfig) for source in sources):
        return stock(cls, *sources)
    merged: dict[str, Any] = {}
    for source in filter(None, sources):
        # A plain checkpoint's config holds the lengths and bits of its training run, which nobody asked for here.
        names = ["checkpoint"] if getattr(source, _FROM_PLAIN_CHECKPOINT, None) == _given(source) else source.assigned
        merged |= {name: getattr(source, name) for name in names}
    return FlintConfig(**merged)


def _given(config: Any) -> dict[str, Any]:
    return {name: getattr(config, name, None) for name in config.assigned}


def load_from_checkpoint(stock: Callable[..., Any], cls: type, checkpoint_path: Any) -> Any:
    if needs_plugin(checkpoint_path):
        return FlintConfig(checkpoint=str(checkpoint_path))
    config = stock(ColBERTConfig, str(checkpoint_path))
    if config is not None:
        setattr(config, _FROM_PLAIN_CHECKPOINT, _given(config))
    return config


def load_from_index(stock: Callable[..., Any], cls: type, index_path: Any) -> Any:
    folder: Path = absolute(index_path)
    if is_sharded(folder):
        raise FlintError(f"{folder} is sharded; a stock Searcher opens one shard, such as {folder / '0.shard'}")
    metadata = read_json(folder / METADATA)
    if "flint" not in metadata:
        return stock(ColBERTConfig, index_path)
    record = Record.parse(metadata, folder)
    stored = {key: value for key, value in metadata["config"].items() if key not in NEEDS_PLUGIN}
    shape: dict[str, Any] = {"pooler": record.settings.pooler, "vectors": record.settings.vectors}
    return FlintConfig(**stored, **shape, built=record, collection=stored_collection(folder, metadata["num_chunks"]))
