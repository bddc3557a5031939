"""flint search and serve."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flint_colbert.cli import options
from flint_colbert.data.collection import read_queries
from flint_colbert.data.metadata import parse_where
from flint_colbert.data.runs import require_run_path, run_lines
from flint_colbert.data.text import check_query, require_k
from flint_colbert.errors import FlintError, require_count, require_extra
from flint_colbert.folders import new_file
from flint_colbert.progress import note

if TYPE_CHECKING:
    from flint_colbert.index.snapshot import Hit


def search(
    path: options.IndexPath,
    query: Annotated[str | None, typer.Argument(help="The query's text.")] = None,
    k: Annotated[int, typer.Option("-k", "--k", help="Hits for each query.")] = 10,
    where: Annotated[list[str] | None, typer.Option(help="A condition on metadata: lang=en, year>=2020.")] = None,
    ids: Annotated[list[str] | None, typer.Option("--id", help="Search among these documents only.")] = None,
    queries: Annotated[Path | None, typer.Option(help="A file of queries, in place of QUERY.")] = None,
    id_column: options.IdColumn = None,
    text_column: options.TextColumn = None,
    run: Annotated[Path | None, typer.Option(help="Write their TREC run here instead of to stdout.")] = None,
    checkpoint: options.MovedCheckpoint = None,
    precision: options.Precision = "auto",
    ray_address: options.RayAddress = None,
    as_json: options.Json = False,
) -> None:
    """Search an index with one query, or with a file of them."""
    require_k(k)
    if (query is None) == (queries is None):
        raise FlintError("give either a query or --queries FILE")
    if run and (as_json or not queries):
        raise FlintError("--run needs --queries, and does not go with --json")
    columns = options.columns(id=id_column, text=text_column)
    asked = read_queries(queries, columns) if queries else {"": check_query(query)}
    conditions = parse_where(where or [])
    if run:
        require_run_path(run)

    from flint_colbert.evaluation.evaluate import search_all
    from flint_colbert.index.index import Index

    index = Index.open(path, checkpoint, precision=precision, ray_address=ray_address)
    results = search_all(asked, index, k, ids=ids or None, where=conditions)
    lines = (run_lines(key, [(hit.id, hit.score) for hit in hits]) for key, hits in results)
    if as_json:
        found = {key: [hit.to_json() for hit in hits] for key, hits in results}
        options.print_json(found if queries else found[""])
    elif not queries:
        print_hits(dict(results)[""])
    elif run:
        with new_file(run) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(lines)
        note(f"Wrote the hits of {len(asked):,} queries to {run}")
    else:
        for some in lines:
            typer.echo(some, nl=False)


def print_hits(hits: "list[Hit]", width: int = 100) -> None:
    ids = [options.printable(hit.id) for hit in hits]
    widest = max(map(len, ids), default=0)
    for rank, (identifier, hit) in enumerate(zip(ids, hits, strict=True), start=1):
        shown = options.printable(hit.text, None if hit.span else width)  # a passage is shown whole
        typer.echo(f"{rank:>3}  {hit.score:6.2f}  {identifier:<{widest}}  {shown}")


def serve(
    path: options.IndexPath,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8893,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="FLINT_TOKEN", help="Turns writes on. Other users can see an option's value.")
    ] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A name that a proxy calls this server by.")] = None,
    queue: Annotated[int, typer.Option(help="Queries that may wait before others get a 503.")] = 128,
    checkpoint: options.MovedCheckpoint = None,
    precision: options.Precision = "auto",
    ray_address: options.RayAddress = None,
) -> None:
    """Serve an index over HTTP. /docs describes the routes."""
    import socket

    require_count("queue", queue)
    uvicorn = require_extra("uvicorn", "serve")
    require_extra("fastapi", "serve")

    from flint_colbert.serving.gate import is_loopback

    if not (token or is_loopback(host)):
        raise FlintError(f"serving on {host or 'every address'} needs a token; set FLINT_TOKEN")

    from flint_colbert.index.index import Index
    from flint_colbert.serving.app import create_app

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        Index.open(path, checkpoint, precision=precision, ray_address=ray_address) as index,
        socket.create_server((host, port), family=family, backlog=1024) as listener,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(index, token, not is_loopback(host), allow_host or [], queue)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        note(f"Serving {len(index):,} documents on {address}, with writes {'on' if token else 'off'}")
        # The access log would hold the text of every GET /api/search.
        uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning", ws="none")).run([listener])
