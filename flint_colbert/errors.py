"""The one exception that bad input raises, and the checks that every layer shares."""

from collections.abc import Collection
from importlib import import_module
from numbers import Integral
from typing import Any


class FlintError(ValueError):
    """Bad input. The message is one line that names the cause."""


class Unavailable(FlintError):
    """The request was good, and the index cannot serve it: it is damaged, locked or out of reach."""


def require_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise FlintError(f"this needs {module}; install flint-colbert[{extra}]") from None


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise FlintError(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise FlintError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def require_format(what: str, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise FlintError(f"{what} has format {found} and this release reads up to {newest}; upgrade flint-colbert")


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
