"""The entry point: every failure that a user can cause ends as one line on stderr."""

import gc
import os
import sys
from typing import Annotated

import typer

from flint_colbert import __version__
from flint_colbert.cli import comparing, demo, indexing, models, searching
from flint_colbert.cli.options import printable
from flint_colbert.errors import FlintError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    demo.demo,
    indexing.index,
    searching.search,
    indexing.add,
    indexing.delete,
    indexing.migrate,
    indexing.export,
    indexing.info,
    searching.serve,
    comparing.evaluate,
    comparing.compare,
    models.convert,
    models.distill,
    models.mine,
    models.train,
):
    app.command()(command)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _flint(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print it.")] = False
) -> None:
    """Late-interaction retrieval with 32 vectors for every query and document."""
    if version or context.invoked_subcommand is None:
        typer.echo(__version__ if version else context.get_help())
        raise typer.Exit


def run(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        return int(app(arguments, prog_name="flint", standalone_mode=False) or 0)
    except typer.Abort:
        return _fail("interrupted", 130)
    except FlintError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error; typer's versions keep its class in different places
            raise
        return _fail(error.format_message(), 2)


def _fail(message: str, status: int) -> int:
    typer.echo(f"flint: error: {printable(message)}", err=True)
    return status


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    status = run()
    if "triton" not in sys.modules:  # whose bindings would report every frozen object as a leak
        gc.freeze()  # collecting torch's objects at exit takes a second
    sys.exit(status)
