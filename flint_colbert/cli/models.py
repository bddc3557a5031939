"""flint convert, distill, mine and train."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from flint_colbert.cli import options
from flint_colbert.errors import FlintError, require_choice, require_count
from flint_colbert.folders import require_free
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.progress import note
from flint_colbert.training.recipe import PRESETS, Recipe

Source = Annotated[str, typer.Argument(help="A ColBERT checkpoint: a folder or a hub name.")]
Data = Annotated[str, typer.Argument(help="Examples: a file of ids or of texts, a folder, or a hub data set.")]
Queries = Annotated[Path | None, typer.Option(help="The queries that a file of ids refers to.")]
Collection = Annotated[Path | None, typer.Option(help="The passages that a file of ids refers to.")]
Miner = Annotated[str, typer.Option(help="The checkpoint whose index finds hard negatives.")]
Teacher = Annotated[str | None, typer.Option(help="A cross-encoder or ColBERT to score them. By default the miner.")]


def convert(
    source: Source,
    out: options.Out,
    vectors: options.Vectors = None,
    doc_maxlen: options.DocMaxlen = None,
    query_maxlen: options.QueryMaxlen = None,
) -> None:
    """Save a checkpoint as a FLINT one. A plain ColBERT gets the anchor pooler, which needs no training."""
    require_free(out)

    from flint_colbert.model import encoder

    encoder.convert(source, out, options.budget(vectors), doc_maxlen=doc_maxlen, query_maxlen=query_maxlen)
    note(f"Saved {out}")


def distill(
    source: Source,
    out: options.Out,
    collection: Annotated[Path, typer.Option(help="Your documents.")],
    queries: Annotated[
        Path | None, typer.Option(help="Your queries, if you have any. No judgments are needed.")
    ] = None,
    pooler: Annotated[str, typer.Option(help="latent, or constbert for the baseline.")] = "latent",
    vectors: Annotated[int, typer.Option(help="16, 32 or 64.")] = 32,
    minutes: Annotated[float, typer.Option(help="The longest to train for, after encoding.")] = 5.0,
    seed: int = 0,
    as_json: options.Json = False,
) -> None:
    """Learn a pooler over a frozen ColBERT checkpoint, from a collection alone."""
    require_free(out)

    from flint_colbert.training import distill as distillation

    report = distillation.distill(
        source, out, collection, queries, pooler=pooler, vectors=vectors, minutes=minutes, seed=seed
    )
    options.print_facts(report, as_json)


def mine(
    data: Data,
    out: Annotated[Path, typer.Argument(help="A new folder for the examples.")],
    negatives: Annotated[int, typer.Option(help="Hard negatives for each pair.")] = 7,
    miner: Miner = DEFAULT_CHECKPOINT,
    teacher: Teacher = None,
) -> None:
    """Give question and passage pairs hard negatives and a teacher's scores."""
    require_free(out)

    from flint_colbert.training import mining

    mining.mine(data, out, negatives, miner, teacher)
    note(f"Saved {out}")


def train(
    data: Data,
    out: options.Out,
    preset: Annotated[str | None, typer.Option(help=f"The paper's recipes: {', '.join(PRESETS)}.")] = None,
    backbone: Annotated[str | None, typer.Option(help="BERT, ModernBERT, or a checkpoint to go on from.")] = None,
    pooler: Annotated[str | None, typer.Option(help="latent, constbert, tokens, single or anchor.")] = None,
    steps: Annotated[int | None, typer.Option(help="By default one pass over the examples.")] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any setting.")] = None,
    queries: Queries = None,
    collection: Collection = None,
    miner: Miner = DEFAULT_CHECKPOINT,
    teacher: Teacher = None,
    processes: Annotated[int, typer.Option(help="One for each GPU of this machine.")] = 1,
) -> None:
    """Train FLINT or a baseline. Run it again to resume an interrupted run."""
    if preset:
        require_choice("preset", preset, PRESETS)
    named = {"backbone": backbone, "pooler": pooler, "steps": steps}
    assignments = [f"{name}={value}" for name, value in named.items() if value is not None] + (settings or [])
    recipe = (PRESETS[preset] if preset else Recipe()).override(assignments)
    require_count("processes", processes)
    if recipe.batch % (processes * recipe.accumulate):
        raise FlintError(
            f"batch={recipe.batch} does not divide among {processes} processes, {recipe.accumulate} parts each"
        )
    require_free(out)

    import torch

    from flint_colbert.data.examples import open_examples
    from flint_colbert.training import mining
    from flint_colbert.training import train as training

    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise FlintError(f"each of {processes} processes needs a GPU, and this machine has {gpus}")
    examples = mining.with_negatives(open_examples(data, queries, collection), data, out, recipe, miner, teacher)
    if processes > 1 and "LOCAL_RANK" not in os.environ:
        _launch(processes)
    training.train(examples, out, recipe)
    if os.environ.get("RANK", "0") == "0":
        note(f"Saved {out}")


def _launch(processes: int) -> None:
    """Become torchrun, which starts this command again in each process."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *rendezvous]
    os.execv(sys.executable, [*launcher, "-m", "--", "flint_colbert", *sys.argv[1:]])
