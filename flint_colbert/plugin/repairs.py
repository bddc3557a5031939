"""Repairs that stock colbert-ai needs whatever the checkpoint."""

import os
import shutil
import threading
from collections.abc import Callable
from typing import Any

import ninja

_extensions: list["_Extension"] = []


def class_factory(stock: Callable[[str], Any], name_or_path: str) -> Any:
    """Stock's model calls `init_weights`, where transformers 5 needs `post_init`, which calls that in turn."""
    model = stock(name_or_path)
    init_weights = model.init_weights

    def finish(self: Any) -> None:
        self.init_weights = init_weights.__get__(self)
        self.post_init()
        del self.init_weights

    model.init_weights = finish
    return model


class _Extension:
    """One of stock's C++ or CUDA extensions, compiled at its first call. Indexing and our scorer never make one."""

    def __init__(self, load: Callable[..., Any], **options: Any) -> None:
        self._load, self._options, self._lock = load, options, threading.Lock()
        self._module = None

    def compiled(self) -> Any:
        with self._lock:
            if self._module is None:
                if not shutil.which("ninja"):  # an environment that is used without being activated
                    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])
                self._module = self._load(**self._options)
            return self._module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return staticmethod(lambda *arguments: getattr(self._module or self.compiled(), name)(*arguments))


def load_extension(stock: Callable[..., Any], **options: Any) -> _Extension:
    _extensions.append(_Extension(stock, **options))
    return _extensions[-1]


def compile_extensions() -> None:
    for extension in _extensions:
        extension.compiled()
