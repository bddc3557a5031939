"""flint evaluate and compare."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flint_colbert.cli import options
from flint_colbert.data.suites import NAMES, open_dataset
from flint_colbert.data.text import require_k
from flint_colbert.evaluation.systems import READY, parse_system
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.progress import note

if TYPE_CHECKING:
    from flint_colbert.evaluation.compare import Report

Data = Annotated[str, typer.Argument(help=f"A folder in BEIR's layout, a collection with --queries, or {NAMES}.")]
Split = Annotated[str, typer.Option(help="Which file of qrels/ to score against.")]
Queries = Annotated[Path | None, typer.Option(help="Queries, in place of the data set's.")]
Qrels = Annotated[Path | None, typer.Option(help="Judgments, in place of the data set's.")]


def evaluate(
    dataset: Data,
    checkpoint: options.Checkpoint = DEFAULT_CHECKPOINT,
    vectors: options.Vectors = None,
    split: Split = "test",
    queries: Queries = None,
    qrels: Qrels = None,
    exact: Annotated[bool, typer.Option("--exact", help="Score every document by MaxSim, with no index.")] = False,
    nbits: options.Nbits = 2,
    passages: Annotated[bool | None, typer.Option(help="Rank a long document by its best passage.")] = None,
    hybrid: Annotated[bool, typer.Option("--hybrid", help="Fuse with BM25.")] = False,
    doc_maxlen: options.DocMaxlen = None,
    query_maxlen: options.QueryMaxlen = None,
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Report nDCG@10, MRR@10 and recall on a judged data set."""
    judged = open_dataset(dataset, split, queries, qrels)

    from flint_colbert.evaluation import evaluate as evaluation
    from flint_colbert.model.encoder import Encoder

    encoder = Encoder.from_pretrained(
        checkpoint,
        vectors=options.budget(vectors),
        doc_maxlen=doc_maxlen,
        query_maxlen=query_maxlen,
        precision=precision,
    )
    options.print_facts(evaluation.evaluate(judged, encoder, exact, nbits, passages, hybrid), as_json)


def compare(
    dataset: Data,
    systems: Annotated[
        list[str],
        typer.Argument(
            metavar="SYSTEM...",
            help=f"A checkpoint, an index, or one of {', '.join(READY)}. Settings follow commas: flint,nbits=4.",
        ),
    ],
    report: Annotated[Path | None, typer.Option(help="A folder for an HTML page, JSON and TREC runs.")] = None,
    engine: Annotated[str, typer.Option(help="ours, or plaid for stock's search.")] = "ours",
    checkpoint: Annotated[
        str, typer.Option(help="The ColBERT that ready-made systems start from.")
    ] = DEFAULT_CHECKPOINT,
    split: Split = "test",
    queries: Queries = None,
    qrels: Qrels = None,
    k: Annotated[int, typer.Option("-k", "--k", help="Hits that a timed query asks for.")] = 10,
    timed: Annotated[int, typer.Option(min=1, help="How many of the queries are timed.")] = 100,
    cache: Annotated[Path | None, typer.Option(help="By default ~/.cache/flint-colbert/compare.")] = None,
    as_json: options.Json = False,
) -> None:
    """A/B systems on quality, latency and size. Each is held against the first."""
    require_k(k)
    parsed = [parse_system(system, checkpoint, engine) for system in systems]
    data = open_dataset(dataset, split, queries, qrels, need_judgments=False)

    from flint_colbert.evaluation import compare as comparison
    from flint_colbert.evaluation.cache import Cache
    from flint_colbert.evaluation.report import require_report_path, write_report
    from flint_colbert.training.distill import distill

    if report:
        require_report_path(report)
    results, runs = comparison.compare(dataset, data, parsed, Cache(cache, distill), k, timed)
    (options.print_json if as_json else _print_report)(results)
    if report:
        write_report(report, results, runs)
        note(f"Wrote {report / 'report.html'}, with JSON and run files beside it")


def _print_report(report: "Report") -> None:
    from flint_colbert.evaluation.report import tables

    for title, rows in tables(report).items():
        typer.echo(f"{title}\n")
        columns = [[options.printable(cell) for cell in column] for column in zip(*rows, strict=True)]
        widths = [max(map(len, column)) for column in columns]
        for name, *cells in zip(*columns, strict=True):
            typer.echo("  " + "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
        typer.echo()
    first, *others = report["systems"]
    typer.echo(options.printable(f"{first['name']}: {first['description']}"))
    for system in others:
        typer.echo("\n" + options.printable(f"{system['name']}: {system['description']}"))
        typer.echo("\n".join(f"  {sentence}" for sentence in system["verdict"]))
