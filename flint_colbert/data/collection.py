"""Collections and queries, as ids with texts."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flint_colbert.data.columns import DOCUMENTS, OTHERS, QUERIES, Columns
from flint_colbert.data.files import at, look_for, opened, text_files
from flint_colbert.data.metadata import Metadata, as_metadata
from flint_colbert.data.table import pick_fields, read_table
from flint_colbert.data.text import MAX_DOCUMENT_CHARACTERS, check_id, check_query, check_text, with_title
from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath

Documents = StrPath | Mapping[Any, Any] | Iterable[Any]
COLLECTION_NAMES = ("corpus", "collection")


class Document(NamedTuple):
    id: str
    text: str
    metadata: Metadata | None = None


def find_file(folder: Path, *stems: str) -> Path:
    """The first file in `folder` with one of these names, in any format that we read."""
    if found := look_for(folder, *stems):
        return found
    raise FlintError(f"{folder} has no {stems[0]}.jsonl or {stems[0]}.tsv, plain or gzipped")


def is_folder_of_texts(source: Documents) -> bool:
    folder = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    return folder is not None and folder.is_dir() and not look_for(folder, *COLLECTION_NAMES)


def read_documents(
    source: Documents, columns: Mapping[str, str] | None = None, numbered: bool = True
) -> Iterator[Document]:
    """Stream a file, a BEIR folder, a folder of texts, a mapping of ids to texts, or an iterable.

    An iterable holds (id, text) pairs or records with named fields. If `numbered`, one that has no id takes
    its position. `columns` names those that hold the "id", the "text" or the "title".
    """
    wanted = DOCUMENTS.named(columns or {})
    if isinstance(source, str | os.PathLike):
        if is_folder_of_texts(source):
            return _read_folder(Path(source).expanduser())
        return _read_file(_file(source, *COLLECTION_NAMES), wanted, "documents")
    if hasattr(source, "itertuples"):  # a DataFrame iterates over its columns' names
        source = source.to_dict("records")  # type: ignore[union-attr]
    items = source.items() if isinstance(source, Mapping) else source
    documents = ((n, _from_python(n, item, wanted, numbered)) for n, item in enumerate(items))
    return _distinct(documents, "the collection", "items", "")


def read_queries(source: StrPath, columns: Mapping[str, str] | None = None) -> dict[str, str]:
    return {query.id: query.text for query in stream_queries(source, columns)}


def stream_queries(source: StrPath, columns: Mapping[str, str] | None = None) -> Iterator[Document]:
    path = _file(source, "queries")
    for query in _read_file(path, QUERIES.named(columns or {}), "queries"):
        check_query(query.text, f"{path}: query {query.id}")
        yield query


def _file(source: StrPath, *stems: str) -> Path:
    path = Path(source).expanduser()
    return find_file(path, *stems) if path.is_dir() else path


def _read_file(path: Path, columns: Columns, kind: str) -> Iterator[Document]:
    documents = ((line, _from_fields(fields, at(path, line))) for line, fields in read_table(path, columns))
    return _distinct(documents, str(path), "lines", f": it has no {kind}")


def _read_folder(folder: Path) -> Iterator[Document]:
    for path in text_files(folder):
        with opened(path) as file:
            text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise FlintError(f"{path} is past the limit of {MAX_DOCUMENT_CHARACTERS:,} characters")
        yield Document(check_id(path.relative_to(folder).as_posix(), ascii(str(path))), text)


def _from_fields(fields: Mapping[str, Any], where: str) -> Document:
    text = with_title(fields.get("title"), fields.get("text"), where)
    return Document(check_id(fields["id"], where).strip(), text, as_metadata(fields.get(OTHERS), where))


def _from_python(position: int, item: Any, columns: Columns, numbered: bool) -> Document:
    where = f"item {position}"
    if isinstance(item, Document):
        identifier = check_id(item.id, where)
        return Document(identifier, check_text(item.text, f"document {identifier}"), as_metadata(item.metadata, where))
    if isinstance(item, Mapping) and "id" in columns.find(list(item)):
        fields = pick_fields(dict(item), columns, where, position == 0)
        return _from_fields(fields, where)._replace(id=check_id(fields["id"], where))
    paired = isinstance(item, tuple | list) and len(item) == 2
    if not paired and not (numbered and columns.names["id"] == DOCUMENTS.names["id"]):
        raise FlintError(f"{where} has no id; give (id, text) pairs, a mapping, or records that have the id's field")
    key, value = item if paired else (position, item)
    identifier = check_id(key, where)
    where = f"document {identifier}"
    if isinstance(value, Mapping):  # BEIR's own loader gives {id: {"title": ..., "text": ...}}
        fields = pick_fields({**value, columns.names["id"].split()[0]: key}, columns, where, position == 0)
        return _from_fields(fields, where)._replace(id=identifier)
    return Document(identifier, check_text(value, where))


def _distinct(documents: Iterable[tuple[int, Document]], name: str, unit: str, lack: str) -> Iterator[Document]:
    seen: dict[str, int] = {}
    for place, document in documents:
        if seen.setdefault(document.id, place) != place:
            raise FlintError(f"{name} repeats the id {document.id}, at {unit} {seen[document.id]} and {place}")
        yield document
    if not seen:
        raise FlintError(f"{name} is empty{lack}")
