"""Every hook into stock colbert-ai, in one table."""

import threading
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from colbert.index_updater import IndexUpdater
from colbert.indexer import Indexer
from colbert.infra.config import ColBERTConfig
from colbert.modeling.checkpoint import Checkpoint
from colbert.modeling.colbert import ColBERT
from colbert.search.index_storage import IndexScorer
from colbert.searcher import Searcher

from flint_colbert.plugin import checkpoint, config, indexer, repairs, searcher, updater

# Each replacement takes what it replaces as its first argument.
_HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (ColBERTConfig, "from_existing", config.from_existing),
    (ColBERTConfig, "load_from_checkpoint", config.load_from_checkpoint),
    (ColBERTConfig, "load_from_index", config.load_from_index),
    (ColBERT, "__init__", checkpoint.init_stock_model),
    (Indexer, "index", indexer.index),
    (IndexUpdater, "add", updater.add),
    (IndexUpdater, "persist_to_disk", updater.persist_to_disk),
    (Searcher, "__init__", searcher.init_searcher),
    (IndexScorer, "retrieve", searcher.retrieve),
    (import_module("colbert.modeling.base_colbert"), "class_factory", repairs.class_factory),
    (import_module("colbert.indexing.codecs.residual"), "load", repairs.load_extension),
    (import_module("colbert.modeling.colbert"), "load", repairs.load_extension),
    (import_module("colbert.search.index_storage"), "load", repairs.load_extension),
    (import_module("colbert.search.strided_tensor"), "load", repairs.load_extension),
]

_lock = threading.Lock()


def register() -> None:
    """Teach stock colbert-ai to run FLINT checkpoints and configs. Calling it again does nothing."""
    with _lock:
        if Checkpoint.__new__ is checkpoint.choose_class:
            return
        for owner, name, replacement in _HOOKS:
            _hook(owner, name, replacement)
        Checkpoint.__new__ = staticmethod(checkpoint.choose_class)


def _hook(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    found = getattr(owner, name)
    stock = getattr(found, "__func__", found)

    @wraps(stock)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return replacement(stock, *arguments, **options)

    setattr(owner, name, hooked if stock is found else classmethod(hooked))
