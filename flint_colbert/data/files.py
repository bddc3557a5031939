"""Open a user's file, gzipped or not."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ujson

from flint_colbert.errors import FlintError, first_line
from flint_colbert.progress import note

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")

_TABLES = [kind + zipped for kind in (".jsonl", ".tsv", ".csv", ".parquet") for zipped in ("", ".gz")]
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix(path: Path) -> str:
    """The suffix that names the format: ".tsv" for "Collection.TSV.gz"."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def look_for(folder: Path, *stems: str) -> Path | None:
    """The first table in `folder` that has one of these names."""
    present = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    return next((present[stem + kind] for stem in stems for kind in _TABLES if stem + kind in present), None)


def text_files(folder: Path) -> list[Path]:
    """The text and Markdown files below `folder`. Hidden ones are left out, and so are links that lead outside."""

    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in folder.walk(on_error=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [parent / name for name in names if not name.startswith(".")]
    inside = folder.resolve()
    texts = sorted(p for p in found if suffix(p) in _TEXT_SUFFIXES and p.resolve().is_relative_to(inside))
    if not texts:
        raise FlintError(f"{folder} has no corpus.jsonl or collection.tsv, and no .txt or .md files")
    if others := sorted(set(found) - set(texts)):
        note(
            f"Leaving out {len(others):,} file(s) that are not text or Markdown in {folder}, such as {others[0].name!r}"
        )
    return texts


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
