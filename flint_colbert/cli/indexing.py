"""flint index, add, delete, migrate, export and info."""

from pathlib import Path
from typing import Annotated

import typer

from flint_colbert.cli import options
from flint_colbert.data.collection import is_folder_of_texts, read_documents
from flint_colbert.folders import absolute
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.progress import note

Collection = Annotated[Path, typer.Argument(help="A TSV, CSV, JSON Lines or Parquet file, or a folder.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the index once the new one is whole.")]


def index(
    collection: Collection,
    path: options.IndexPath,
    checkpoint: options.Checkpoint = DEFAULT_CHECKPOINT,
    vectors: options.Vectors = None,
    nbits: options.Nbits = 2,
    passages: Annotated[
        bool | None, typer.Option(help="Rank a long document by its best passage. The default for a folder of texts.")
    ] = None,
    hybrid: Annotated[bool, typer.Option("--hybrid", help="Fuse every search with BM25.")] = False,
    shards: Annotated[int, typer.Option(help="Build and search this many parts on Ray.")] = 1,
    ray_address: options.RayAddress = None,
    id_column: options.IdColumn = None,
    text_column: options.TextColumn = None,
    title_column: options.TitleColumn = None,
    doc_maxlen: options.DocMaxlen = None,
    query_maxlen: options.QueryMaxlen = None,
    precision: options.Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Index a collection. Run it again to resume an interrupted build."""
    columns = _checked(collection, id=id_column, text=text_column, title=title_column)

    from flint_colbert.index.index import Index

    Index.build(
        path,
        collection,
        checkpoint,
        vectors=options.budget(vectors),
        nbits=nbits,
        passages=passages,
        hybrid=hybrid,
        shards=shards,
        ray_address=ray_address,
        columns=columns,
        doc_maxlen=doc_maxlen,
        query_maxlen=query_maxlen,
        precision=precision,
        overwrite=overwrite,
    ).close()
    _report("Indexed", path)


def add(
    path: options.IndexPath,
    collection: Collection,
    id_column: options.IdColumn = None,
    text_column: options.TextColumn = None,
    title_column: options.TitleColumn = None,
    checkpoint: options.MovedCheckpoint = None,
    precision: options.Precision = "auto",
    ray_address: options.RayAddress = None,
) -> None:
    """Add documents, in place of any that have their ids. All are added, or none."""
    columns = _checked(collection, id=id_column, text=text_column, title=title_column)

    from flint_colbert.index.index import Index

    with Index.open(path, checkpoint, precision=precision, ray_address=ray_address) as opened:
        before, added = len(opened), opened.add(collection, columns)
        _report(f"Added {len(opened) - before:,} and replaced {before + added - len(opened):,}", path)


def delete(
    path: options.IndexPath,
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    ray_address: options.RayAddress = None,
) -> None:
    """Delete documents, and every trace of their text. All are deleted, or none."""
    from flint_colbert.data.text import check_ids
    from flint_colbert.index.index import change_index

    change_index(absolute(path), delete=check_ids(ids), ray_address=ray_address)
    _report(f"Deleted {len(set(ids)):,}", path)


def migrate(
    source: Annotated[Path, typer.Argument(help="A token-level PLAID index. It is left untouched.")],
    path: options.IndexPath,
    collection: Annotated[Path | None, typer.Option(help="What it was built from, to store the texts.")] = None,
    checkpoint: options.MovedCheckpoint = None,
    vectors: Annotated[int, typer.Option(help="16, 32 or 64.")] = 32,
    nbits: options.Nbits = 2,
    overwrite: Overwrite = False,
) -> None:
    """Pool a ColBERT index's stored vectors into a FLINT index, with no encoding."""
    from flint_colbert.index import migrate as migration

    migration.migrate(source, path, collection, checkpoint, vectors=vectors, nbits=nbits, overwrite=overwrite)
    _report("Migrated", path)


def export(
    collection: Collection,
    out: Annotated[Path, typer.Argument(help="A new Parquet file.")],
    checkpoint: options.Checkpoint = DEFAULT_CHECKPOINT,
    vectors: options.Vectors = None,
    id_column: options.IdColumn = None,
    text_column: options.TextColumn = None,
    title_column: options.TitleColumn = None,
    precision: options.Precision = "auto",
) -> None:
    """Write each document's vectors to Parquet, for a vector database."""
    columns = _checked(collection, id=id_column, text=text_column, title=title_column)

    from flint_colbert.model.encoder import Encoder
    from flint_colbert.serving import parquet

    encoder = Encoder.from_pretrained(checkpoint, vectors=options.budget(vectors), precision=precision)
    note(f"Wrote {parquet.export(collection, out, encoder, columns):,} documents to {out}")


def info(
    path: Annotated[str, typer.Argument(help="An index, or a checkpoint's folder or hub name.")],
    verify: Annotated[bool, typer.Option("--verify", help="Check every file of an index against its digest.")] = False,
    as_json: options.Json = False,
) -> None:
    """Describe an index or a checkpoint."""
    from flint_colbert.index.info import describe

    options.print_facts(describe(path, verify), as_json)


def _checked(collection: Path, **names: str | None) -> dict[str, str]:
    """The columns that were named. Most faults in a file show here, before torch has to load."""
    columns = options.columns(**names)
    if not is_folder_of_texts(collection):
        next(read_documents(collection, columns))
    return columns


def _report(done: str, path: Path) -> None:
    from flint_colbert.index.info import describe

    facts = describe(path)
    index_size, text_size = facts["index_bytes"] / 1e6, facts["text_bytes"] / 1e6
    note(
        f"{done}: {path} has {facts['documents']:,} documents in {index_size:,.1f} MB, and {text_size:,.1f} MB of text"
    )
