"""Collections and queries, as ids with texts."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flint_colbert.data.columns import DOCUMENTS, QUERIES, Columns
from flint_colbert.data.files import at
from flint_colbert.data.table import pick_fields, read_table
from flint_colbert.data.text import check_id, check_query, check_text, with_title
from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath

Documents = StrPath | Mapping[Any, Any] | Iterable[Any]

_SUFFIXES = [kind + zipped for kind in (".jsonl", ".tsv", ".csv") for zipped in ("", ".gz")]


class Document(NamedTuple):
    id: str
    text: str


def find_file(folder: Path, *stems: str) -> Path:
    """The first file in `folder` with one of these names, in any format that we read."""
    present = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    for name in (stem + suffix for stem in stems for suffix in _SUFFIXES):
        if name in present:
            return present[name]
    raise FlintError(f"{folder} has no {stems[0]}.jsonl or {stems[0]}.tsv, plain or gzipped")


def read_documents(source: Documents) -> Iterator[Document]:
    """Stream a file, a BEIR folder, a mapping of ids to texts, or an iterable.

    An iterable holds texts (whose ids are their positions), (id, text) pairs, or records with named fields.
    """
    if isinstance(source, str | os.PathLike):
        return _read_file(_file(source, "corpus", "collection"), DOCUMENTS, "documents")
    items = source.items() if isinstance(source, Mapping) else source
    return _distinct(((n, _from_python(n, item)) for n, item in enumerate(items)), "the collection", "items", "")


def read_queries(source: StrPath) -> dict[str, str]:
    return dict(stream_queries(source))


def stream_queries(source: StrPath) -> Iterator[Document]:
    path = _file(source, "queries")
    for query in _read_file(path, QUERIES, "queries"):
        check_query(query.text, f"{path}: query {query.id}")
        yield query


def _file(source: StrPath, *stems: str) -> Path:
    path = Path(source).expanduser()
    return find_file(path, *stems) if path.is_dir() else path


def _read_file(path: Path, columns: Columns, kind: str) -> Iterator[Document]:
    documents = ((line, _from_fields(fields, at(path, line))) for line, fields in read_table(path, columns))
    return _distinct(documents, str(path), "lines", f": it has no {kind}")


def _from_fields(fields: Mapping[str, Any], where: str) -> Document:
    text = with_title(fields.get("title"), fields.get("text"), where)
    return Document(check_id(fields["id"], where).strip(), text)


def _from_python(position: int, item: Any) -> Document:
    where = f"item {position}"
    if isinstance(item, Mapping):
        return _from_fields(pick_fields(dict(item), DOCUMENTS, where), where)
    key, value = item if isinstance(item, tuple | list) and len(item) == 2 else (position, item)
    identifier = check_id(key, where)
    where = f"document {identifier}"
    if isinstance(value, Mapping):  # BEIR's own loader gives {id: {"title": ..., "text": ...}}
        return Document(identifier, _from_fields(pick_fields({**value, "id": key}, DOCUMENTS, where), where).text)
    return Document(identifier, check_text(value, where))


def _distinct(documents: Iterable[tuple[int, Document]], name: str, unit: str, lack: str) -> Iterator[Document]:
    seen: dict[str, int] = {}
    for place, document in documents:
        if seen.setdefault(document.id, place) != place:
            raise FlintError(f"{name} repeats the id {document.id}, at {unit} {seen[document.id]} and {place}")
        yield document
    if not seen:
        raise FlintError(f"{name} is empty{lack}")
