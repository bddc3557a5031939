"""flint index, search, evaluate and info."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flint_colbert.cli import options
from flint_colbert.data.collection import read_documents, read_queries
from flint_colbert.data.dataset import Dataset
from flint_colbert.data.runs import require_run_path, run_lines
from flint_colbert.data.text import check_query
from flint_colbert.errors import FlintError, require_count
from flint_colbert.folders import new_file
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.progress import note

if TYPE_CHECKING:
    from flint_colbert.index.index import Hit


def index(
    collection: Annotated[Path, typer.Argument(help="A TSV, CSV or JSON Lines file, or a BEIR folder.")],
    path: Annotated[Path, typer.Argument(metavar="INDEX", help="A folder for the index.")],
    checkpoint: options.Checkpoint = DEFAULT_CHECKPOINT,
    vectors: options.Vectors = None,
    nbits: options.Nbits = 2,
    doc_maxlen: options.DocMaxlen = None,
    query_maxlen: options.QueryMaxlen = None,
    precision: options.Precision = "auto",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the index once the new one is whole.")
    ] = False,
) -> None:
    """Index a collection. Run it again to resume an interrupted build."""
    next(read_documents(collection))  # most faults in a file show before torch has to load

    from flint_colbert.index.index import Index
    from flint_colbert.index.info import sizes

    built = Index.build(
        path,
        collection,
        checkpoint,
        vectors=options.budget(vectors),
        nbits=nbits,
        doc_maxlen=doc_maxlen,
        query_maxlen=query_maxlen,
        precision=precision,
        overwrite=overwrite,
    )
    index_size, text_size = (size / 1e6 for size in sizes(built.path).values())
    note(f"Indexed {len(built):,} documents in {path}: {index_size:,.1f} MB, and {text_size:,.1f} MB of text")


def search(
    path: Annotated[Path, typer.Argument(metavar="INDEX")],
    query: Annotated[str | None, typer.Argument(help="The query's text.")] = None,
    k: Annotated[int, typer.Option("-k", "--k", help="Hits for each query.")] = 10,
    queries: Annotated[Path | None, typer.Option(help="A file of queries, in place of QUERY.")] = None,
    run: Annotated[Path | None, typer.Option(help="Write their TREC run here instead of to stdout.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="The index's checkpoint, if it has moved.")] = None,
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Search an index with one query, or with a file of them."""
    require_count("k", k)
    if (query is None) == (queries is None):
        raise FlintError("give either a query or --queries FILE")
    if run and (as_json or not queries):
        raise FlintError("--run needs --queries, and does not go with --json")
    asked = read_queries(queries) if queries else {"": check_query(query)}
    if run:
        require_run_path(run)

    from flint_colbert.evaluation.evaluate import search_all
    from flint_colbert.index.index import Index

    results = search_all(asked, Index.open(path, checkpoint, precision=precision), k)
    if as_json:
        found = {key: [asdict(hit) for hit in hits] for key, hits in results}
        options.print_json(found if queries else found[""])
    elif not queries:
        print_hits(dict(results)[""])
    elif run:
        with new_file(run) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(run_lines(key, [(hit.id, hit.score) for hit in hits]) for key, hits in results)
        note(f"Wrote the hits of {len(asked):,} queries to {run}")
    else:
        for key, hits in results:
            typer.echo(run_lines(key, [(hit.id, hit.score) for hit in hits]), nl=False)


def print_hits(hits: "list[Hit]", width: int = 100) -> None:
    ids = [options.printable(hit.id) for hit in hits]
    for rank, (identifier, hit) in enumerate(zip(ids, hits, strict=True), start=1):
        typer.echo(
            f"{rank:>3}  {hit.score:6.2f}  {identifier:<{max(map(len, ids))}}  {options.printable(hit.text, width)}"
        )


def evaluate(
    dataset: Annotated[Path, typer.Argument(help="A folder in BEIR's layout.")],
    checkpoint: options.Checkpoint = DEFAULT_CHECKPOINT,
    vectors: options.Vectors = None,
    split: Annotated[str, typer.Option(help="Which file of qrels/ to score against.")] = "test",
    exact: Annotated[bool, typer.Option("--exact", help="Score every document by MaxSim, with no index.")] = False,
    nbits: options.Nbits = 2,
    doc_maxlen: options.DocMaxlen = None,
    query_maxlen: options.QueryMaxlen = None,
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Report nDCG@10, MRR@10 and recall on a judged data set."""
    judged = Dataset.open(dataset, split)

    from flint_colbert.evaluation import evaluate as evaluation
    from flint_colbert.model.encoder import Encoder

    encoder = Encoder.from_pretrained(
        checkpoint,
        vectors=options.budget(vectors),
        doc_maxlen=doc_maxlen,
        query_maxlen=query_maxlen,
        precision=precision,
    )
    options.print_facts(evaluation.evaluate(judged, encoder, exact, nbits), as_json)


def info(
    path: Annotated[str, typer.Argument(help="An index, or a checkpoint's folder or hub name.")],
    as_json: options.Json = False,
) -> None:
    """Describe an index or a checkpoint."""
    from flint_colbert.index.info import describe

    options.print_facts(describe(path), as_json)
