"""Peak memory when training from files as large as MS MARCO's, made here with random ids and filler text.

It needs 33 GB of disk under FLINT_WORK while it runs.

    python experiments/streaming.py
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import ujson
from common import WORK, row
from engines import peak_memory
from trained_models import MINILM

from flint_colbert.data.examples import Example, Examples, open_examples
from flint_colbert.training.start import starting_network
from flint_colbert.training.trainer import Trainer

PASSAGES, QUERIES, EXAMPLE_BYTES = 8_841_823, 808_731, 26e9
FILLER = " ".join(["filler"] * 48)
RECIPE = replace(MINILM, ways=64, batch=2, steps=2)


def write_files(folder):
    for name, count, text in [("collection", PASSAGES, FILLER), ("queries", QUERIES, FILLER[:34])]:
        with (folder / f"{name}.tsv").open("w") as file:
            file.writelines(f"{n}\t{n} {text}\n" for n in range(count))
    chance = np.random.default_rng(0)
    rows = (
        [
            query,
            *zip(chance.integers(PASSAGES, size=64).tolist(), chance.normal(size=64).round(7).tolist(), strict=True),
        ]
        for query in chance.integers(QUERIES, size=5000).tolist()
    )
    block = "".join(ujson.dumps(example) + "\n" for example in rows).encode()
    with (folder / "examples.jsonl").open("wb") as file:
        file.writelines([block] * round(EXAMPLE_BYTES / len(block)))


def peak_after_training(examples):
    list(Trainer(starting_network(RECIPE, torch.device("cpu")), examples, RECIPE).run())
    return peak_memory() / 1e9


if __name__ == "__main__":
    few = [Example(f"{q}", [f"{q}{n:06} {FILLER}" for n in range(64)], None, "") for q in range(4)]
    base = peak_after_training(Examples(len(few), few.__getitem__, ""))
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        write_files(Path(scratch))
        examples = open_examples(scratch)
        row("examples", "peak GB with 4 examples", "peak GB with the files")
        row(f"{examples.count:,}", base, peak_after_training(examples))
