"""Triples a second in training, ours and PyLate's, on the same backbone, triples, lengths and precision.

PYTHONPATH must reach PyLate; see README.md here.

    python experiments/training_speed.py
"""

import random
import tempfile
import time
from dataclasses import replace
from itertools import islice

import datasets
import torch
import transformers
from common import row
from pylate import losses, models, utils
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from trained_models import pairs

from flint_colbert.data.examples import Example, Examples, open_examples
from flint_colbert.model.runtime import choose_precision
from flint_colbert.training.recipe import Recipe
from flint_colbert.training.start import starting_network
from flint_colbert.training.trainer import Trainer

RECIPE = Recipe(
    backbone="sentence-transformers/all-MiniLM-L6-v2", ways=2, batch=16, steps=10, doc_maxlen=180, query_maxlen=32
)
WARM_UP = 2
CPU = torch.device("cpu")


def triples():
    examples = open_examples(pairs())
    chosen = [examples.get(n) for n in random.Random(0).sample(range(examples.count), 2 * RECIPE.batch * RECIPE.steps)]
    return [
        Example(one.query, [one.passages[0], other.passages[0]], None, one.where)
        for one, other in zip(chosen[::2], chosen[1::2], strict=True)
    ]


def ours(examples, pooler):
    recipe = replace(RECIPE, pooler=pooler, held_out=0)
    trainer = Trainer(starting_network(recipe, CPU), Examples(len(examples), examples.__getitem__, ""), recipe)
    return [time.perf_counter() for _ in trainer.run()]


def pylate(examples, halved):
    model = models.ColBERT(RECIPE.backbone, document_length=RECIPE.doc_maxlen, query_length=RECIPE.query_maxlen)
    rows = [{"query": e.query, "positive": e.passages[0], "negative": e.passages[1]} for e in examples]
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as scratch:
        arguments = SentenceTransformerTrainingArguments(
            scratch,
            max_steps=RECIPE.steps,
            per_device_train_batch_size=RECIPE.batch,
            bf16=halved,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        SentenceTransformerTrainer(
            model,
            arguments,
            datasets.Dataset.from_list(rows),
            loss=losses.Contrastive(model),
            data_collator=utils.ColBERTCollator(model.tokenize),
            callbacks=[Clock()],
        ).train()
    return ends


def per_second(ends):
    first, *rest = islice(ends, WARM_UP - 1, None)
    return RECIPE.batch * len(rest) / (rest[-1] - first)


if __name__ == "__main__":
    examples = triples()
    precision = choose_precision("auto", starting_network(RECIPE, CPU).architecture, CPU)
    rates = {f"ours, {pooler}": per_second(ours(examples, pooler)) for pooler in ("tokens", "latent")}
    rates["PyLate"] = per_second(pylate(examples, precision == "bfloat16"))
    row(f"trainer, {precision}", "triples a second", "against PyLate")
    for name, rate in rates.items():
        row(name, f"{rate:.1f}", f"{rate / rates['PyLate']:.2f}")
