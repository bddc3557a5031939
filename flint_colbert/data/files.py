"""Open a user's file, gzipped or not."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ujson

from flint_colbert.errors import FlintError, first_line

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix(path: Path) -> str:
    """The suffix that names the format: ".tsv" for "Collection.TSV.gz"."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


@contextmanager
def opened(path: Path, mode: str = "rt") -> Iterator[Any]:
    if not path.is_file():
        raise FlintError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    options: dict[str, Any] = {"encoding": "utf-8-sig"} if mode == "rt" else {}
    try:
        with gzip.open(path, mode, **options) if is_gzipped(path) else open(path, mode, **options) as file:
            yield file
    except UnicodeDecodeError:
        raise FlintError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FlintError(f"{path} is not a whole gzip file: {first_line(error)}") from None


def lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        yield from file


def at(path: Path, line: int) -> str:
    return f"{path}, line {line}"


def parse_json(text: str | bytes, where: str) -> Any:
    try:
        return ujson.loads(text)
    except ValueError as error:
        raise FlintError(f"{where}: expected one JSON value a line ({error})") from None
