"""A document's other columns, and the conditions that filter by them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import ujson

from flint_colbert.data.text import check_text
from flint_colbert.errors import FlintError, require_choice

Metadata = dict[str, Any]
Where = Mapping[str, Any]

OPERATORS = {"eq": "=", "ne": "!=", "gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
MAX_CONDITIONS = 100

_WRITTEN = re.compile(r"(.+?)(!=|>=|<=|=|>|<)(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Condition(NamedTuple):
    field: str
    operator: str
    texts: tuple[str, ...]
    numbers: tuple[float, ...]


def as_metadata(others: Mapping[Any, Any] | None, where: str) -> Metadata | None:
    """JSON's values, without the empty ones. What BEIR nests under "metadata" stands with the rest."""
    if not others:
        return None
    flat = {str(name): value for name, value in others.items()}
    if isinstance(flat.get("metadata"), Mapping):
        flat = {**flat.pop("metadata"), **flat}
    try:
        kept: Metadata = {name: value for name, value in _plain(flat).items() if value not in (None, "")}
    except RecursionError:
        raise FlintError(f"{where}: the metadata is nested too deeply") from None
    check_text(str(ujson.dumps(kept, ensure_ascii=False)), f"{where}: the metadata")
    return kept or None


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def filterable(metadata: Metadata, prefix: str = "") -> Iterator[tuple[str, str, float | None]]:
    """Each value that a filter can match: its field, its text, and its number if it spells one."""
    for name, value in metadata.items():
        if isinstance(value, dict):
            yield from filterable(value, f"{prefix}{name}.")
        # A list of floats is an embedding, which nobody filters by.
        for one in [v for v in value if not isinstance(v, float)] if isinstance(value, list) else [value]:
            if isinstance(one, str | int | float):
                text = _text(one)
                yield prefix + name, text, float(text) if _NUMBER.fullmatch(text) else None


def conditions(where: Where | None) -> tuple[Condition, ...]:
    """Read {"lang": "en", "tag": ["a", "b"], "year": {"gte": 2020}}. Every condition must hold."""
    if not isinstance(where, Mapping | None):
        raise FlintError(f"where must map fields to values, not {where!r:.60}")
    tests = {
        field: test if isinstance(test, Mapping) and test else {"eq": test} for field, test in (where or {}).items()
    }
    if sum(map(len, tests.values())) > MAX_CONDITIONS:
        raise FlintError(f"where has more than {MAX_CONDITIONS} conditions")
    return tuple(_condition(field, *pair) for field, test in tests.items() for pair in test.items())


def _condition(field: str, operator: str, wanted: Any) -> Condition:
    name = f"where.{check_text(field, 'a field in where')}"
    require_choice(f"the operator of {name}", operator, OPERATORS)
    values = wanted if isinstance(wanted, list | tuple | set) and operator in ("eq", "ne") else [wanted]
    texts, numbers = [], []
    for value in values:
        # A float cannot tell two long whole numbers apart, and their digits can.
        is_long = isinstance(value, int) and abs(value) >= 2**53 and operator in ("eq", "ne")
        if isinstance(value, str | bool) or is_long:
            texts.append(check_text(_text(value), name))
        elif isinstance(value, int | float) and abs(value) < 1e300:
            numbers.append(float(value))
        else:
            raise FlintError(f"{name} must be text, a number, true or false, not {value!r:.60}")
    return Condition(field, operator, tuple(texts), tuple(numbers))


def parse_where(written: Iterable[str]) -> Where:
    """Read the command line's lang=en and year>=2020. A field with several = may have any of those values."""
    where: dict[str, dict[str, Any]] = {}
    for text in written:
        if not (match := _WRITTEN.fullmatch(text)):
            raise FlintError(f"{text!r} is not a condition such as lang=en or year>=2020")
        field, sign, value = map(str.strip, match.groups())
        operator, test = next(name for name in OPERATORS if OPERATORS[name] == sign), where.setdefault(field, {})
        if operator in ("eq", "ne"):
            test.setdefault(operator, []).append(value)
        else:
            test[operator] = float(value) if _NUMBER.fullmatch(value) else value
    return where


def _text(value: str | float) -> str:
    return value if isinstance(value, str) else ujson.dumps(value)
