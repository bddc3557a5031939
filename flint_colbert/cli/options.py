"""Options that several commands share, and how results are printed."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
import ujson

from flint_colbert.model.settings import Budget

Checkpoint = Annotated[str, typer.Option(help="A ColBERT or FLINT checkpoint: a folder or a hub name.")]
Vectors = Annotated[
    str | None,
    typer.Option(metavar="V", help="16, 32 or 64 vectors a text, or all. By default the checkpoint's, or 32."),
]
Nbits = Annotated[int, typer.Option(help="Bits for each dimension of a residual: 1, 2, 4 or 8.")]
DocMaxlen = Annotated[int | None, typer.Option(help="Tokens read from a document. By default all.")]
QueryMaxlen = Annotated[int | None, typer.Option(help="Tokens read from a query. By default all.")]
Precision = Annotated[str, typer.Option(help="The backbone's arithmetic: auto, float32, bfloat16, float16 or int8.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
IndexPath = Annotated[Path, typer.Argument(metavar="INDEX", help="The index's folder.")]
MovedCheckpoint = Annotated[str | None, typer.Option(help="The index's checkpoint, if it has moved.")]
RayAddress = Annotated[str | None, typer.Option(help="A Ray cluster for shards. By default a private, local one.")]
IdColumn = Annotated[str | None, typer.Option(help="The column of ids, if it has an unusual name.")]
TextColumn = Annotated[str | None, typer.Option(help="The column of texts, if it has an unusual name.")]
TitleColumn = Annotated[str | None, typer.Option(help="The column of titles, if it has an unusual name.")]
Out = Annotated[str, typer.Argument(help="A new folder for the checkpoint.")]


def budget(text: str | None) -> Budget | None:
    value: Any = int(text) if text and text.isdecimal() else text and text.lower()
    return value


def columns(**names: str | None) -> dict[str, str]:
    """The columns that were named."""
    return {field: name for field, name in names.items() if name}


def printable(text: str, width: int | None = None) -> str:
    """One line with no control characters, so that a document cannot drive the terminal."""
    line = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())
    return line if width is None or len(line) <= width else line[: width - 3] + "..."


def print_json(value: object) -> None:
    typer.echo(ujson.dumps(value, indent=2, escape_forward_slashes=False))


def print_facts(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(facts)
    for name, value in facts.items():
        value = ", ".join(value) if isinstance(value, list) else value
        shown = f"{value:.4f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)
        typer.echo(f"{name:<{max(map(len, facts))}}  {printable(shown)}")
