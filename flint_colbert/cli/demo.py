"""flint demo: the standard library's docstrings, searched by FLINT and by token-level ColBERT."""

import inspect
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from flint_colbert.cli import options
from flint_colbert.cli.searching import print_hits
from flint_colbert.errors import require_count
from flint_colbert.model.settings import DEFAULT_CHECKPOINT

_MODULES = """shutil tempfile textwrap difflib heapq bisect random statistics functools collections contextlib json csv
gzip zipfile tarfile logging threading queue subprocess argparse inspect pathlib fractions base64 urllib.parse
ipaddress calendar timeit traceback glob fnmatch filecmp copy pprint secrets shlex string re sched dataclasses
warnings uuid hmac mimetypes"""
_FEWEST_WORDS = 35
_QUESTIONS = {
    "A short question": "delete a directory and everything in it",
    "A long question": (
        "I remember using something a couple of years ago, in a small command line tool, though I cannot recall "
        "what it was called. People kept mistyping the names of the commands, and I wanted to answer with a "
        "suggestion instead of an error. You gave it the word that they had typed and a list of the possibilities, "
        "and it returned the best few matches that were close enough, with the most similar one first. I think "
        "there was a cutoff for how good a match had to be. It was not a regular expression, and I am fairly sure "
        "that I did not have to install anything."
    ),
}


def docstrings(most: int) -> dict[str, str]:
    """The longer docstrings of public functions, classes and methods; those of a module's top level first."""
    top: dict[str, object] = {}
    methods: dict[str, object] = {}
    for module in map(import_module, _MODULES.split()):
        for name in getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"]):
            value = getattr(module, name, None)
            if inspect.isroutine(value) or inspect.isclass(value):
                top[f"{module.__name__}.{name}"] = value
            if inspect.isclass(value):
                public = {key: member for key, member in vars(value).items() if key[0] != "_"}
                methods |= {f"{module.__name__}.{name}.{k}": m for k, m in public.items() if inspect.isfunction(m)}
    names: dict[str, str] = {}
    for name, value in (top | methods).items():
        if len(words := (value.__doc__ or "").split()) >= _FEWEST_WORDS:
            names.setdefault(" ".join(words), name)
    return {name: text for text, name in list(names.items())[:most]}


def demo(
    checkpoint: Annotated[str, typer.Option(help="A ColBERT checkpoint.")] = DEFAULT_CHECKPOINT,
    passages: Annotated[int, typer.Option(help="How many docstrings to index.")] = 300,
) -> None:
    """Index Python's own docstrings and ask two questions, beside token-level ColBERT."""
    require_count("passages", passages)

    from torch import Tensor

    from flint_colbert.data.collection import read_documents
    from flint_colbert.index.build import Builder
    from flint_colbert.index.index import Index
    from flint_colbert.index.info import sizes
    from flint_colbert.index.shelf import Passage
    from flint_colbert.model.encoder import Encoder
    from flint_colbert.progress import Advance, progress

    texts = docstrings(passages)
    pooled, plain = (Encoder.from_pretrained(checkpoint, vectors=v, precision="auto") for v in (32, "all"))
    pooled.states = plain.states  # one backbone, and one pass over the passages, serves both
    with progress(f"Encoding {len(texts)} docstrings", len(texts)) as advance:
        read = plain.read(texts.values(), "document", advance)

    def every_token(some: list[Passage], advance: Advance) -> list[Tensor]:
        return [read[passage.row][0] for passage in some]

    def anchors(some: list[Passage], advance: Advance) -> list[Tensor]:
        return [pooled.network.pool_readings([read[one.row]], "document") for one in some]

    table = {"": ["index size"]}
    with tempfile.TemporaryDirectory() as scratch:
        indexes = {}
        for name, encoder, encode in [("FLINT", pooled, anchors), ("token-level ColBERT", plain, every_token)]:
            path = Path(scratch, name).resolve()
            Builder(encoder, encode=encode).build(path, read_documents(texts))
            indexes[name] = Index.open(path, encoder)
            table[name] = [f"{sizes(path)['index_bytes'] / 1e6:.2f} MB"]
        for title, question in _QUESTIONS.items():
            typer.echo(f"\n{title}: {question}")
            table[""] += [f"{title[2:]}, {step}" for step in ("vectors", "encoding", "search")]
            for name, index in indexes.items():
                typer.echo(f"\n  {name}")
                print_hits(index.search(question, k=3), width=70)
                query = index.encoder.encode_queries([question])[0]
                encoding, search = (
                    _timed(index.encoder.encode_queries, [question]),
                    _timed(index.scorer.search, query, 3),
                )
                table[name] += [str(len(query)), encoding, search]
    typer.echo(f"\n{len(texts)} passages, {options.printable(checkpoint)}, 2 bits, both on FLINT's scorer")
    for label, *cells in [table, *zip(*table.values(), strict=True)]:
        typer.echo(f"  {label:<26}" + "".join(f"{cell:>22}" for cell in cells))


def _timed(work: Callable[..., object], *arguments: object) -> str:
    seconds = []
    for _ in range(7):
        started = time.perf_counter()
        work(*arguments)
        seconds.append(time.perf_counter() - started)
    return f"{median(seconds) * 1000:.2f} ms"
