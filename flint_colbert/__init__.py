"""Late-interaction retrieval with a fixed number of vectors for every query and document."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flint_colbert.errors import FlintError

if TYPE_CHECKING:
    from flint_colbert.index.index import Index
    from flint_colbert.index.migrate import migrate
    from flint_colbert.index.snapshot import Hit
    from flint_colbert.model.encoder import Encoder, convert
    from flint_colbert.plugin.accelerate import accelerate
    from flint_colbert.plugin.config import FlintConfig
    from flint_colbert.plugin.register import register

__version__ = "0.1.0"
__all__ = ["Encoder", "FlintConfig", "FlintError", "Hit", "Index", "accelerate", "convert", "migrate", "register"]

# Imported on first use, because torch takes seconds to load.
_MODULES = {
    "Encoder": "model.encoder",
    "convert": "model.encoder",
    "Hit": "index.snapshot",
    "migrate": "index.migrate",
    "Index": "index.index",
    "FlintConfig": "plugin.config",
    "accelerate": "plugin.accelerate",
    "register": "plugin.register",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
