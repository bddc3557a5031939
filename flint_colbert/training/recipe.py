"""Every setting of a training run, and the paper's two. Imports no torch."""

import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

import ujson

from flint_colbert.errors import FlintError, require_choice, require_count
from flint_colbert.model.settings import POOLERS


@dataclass(frozen=True)
class Recipe:
    backbone: str = "google-bert/bert-base-uncased"  # or a ColBERT or FLINT checkpoint to go on from
    pooler: str = "latent"
    vectors: int | None = None
    dim: int = 128
    feed_forward: int = 4
    doc_projection: bool = False
    sharp_start: bool = True  # start a new latent pooler as a token picker instead of at random
    doc_maxlen: int = 220
    query_maxlen: int = 84
    loss: str = "ce"  # "ce", "kl" or "ce+kl"
    in_batch: bool = True  # add cross-entropy against the passages of the other queries
    min_max: bool = False  # scale each query's scores to [0, 1] before KL
    spread: float = 0.5  # weight of a loss on the mean cosine among a document's learned vectors
    ways: int = 8  # the most passages read from an example
    batch: int = 32  # queries a step, over all processes and accumulated parts
    accumulate: int = 1
    lr: float = 3e-5
    pooler_lr: float = 1e-4  # also the projection's
    weight_decay: float = 0.0
    clip: float = 2.0
    warmup: float = 0.05  # steps, or below 1 a share of them
    epochs: float = 1.0
    steps: int | None = None  # in place of epochs
    decay_steps: int | None = None  # where the rate would reach zero; by default the last step
    freeze_steps: int = 0  # steps before the backbone starts to learn
    dropout: float | None = None  # by default the backbone's own, and 0.1 in the pooler
    precision: str = "auto"
    recompute: bool = False  # gradient checkpointing
    seed: int = 0
    held_out: int = 256  # examples kept for validation; a tenth of the data at most
    validate_every: int = 1000
    save_every: int = 1000

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kinds = getattr(self, field.name), get_args(field.type) or (field.type,)
            if type(value) not in kinds and not (type(value) is int and float in kinds):
                raise FlintError(f"{field.name} must be of type {getattr(kinds[0], '__name__', '')}, not {value!r}")
            if type(value) in (int, float) and not 0 <= value < math.inf:
                raise FlintError(f"{field.name} must be finite and not negative, not {value!r}")
        require_choice("pooler", self.pooler, POOLERS)
        require_choice("precision", self.precision, ("auto", "float32", "bfloat16", "float16"))
        require_choice("loss", self.loss, ("ce", "kl", "ce+kl"))
        for name in ("ways", "batch", "accumulate", "dim", "feed_forward", "validate_every", "save_every"):
            require_count(name, getattr(self, name))
        if self.steps is not None:
            require_count("steps", self.steps)
        if self.ways == 1 and ("kl" in self.loss or not self.in_batch):
            raise FlintError("with ways=1 the only negatives are in the batch: set loss=ce and in_batch=true")

    def override(self, assignments: Iterable[str]) -> "Recipe":
        """Apply settings written as NAME=VALUE."""
        changes: dict[str, Any] = {}
        names = [field.name for field in fields(self)]
        for assignment in assignments:
            name, equals, text = assignment.partition("=")
            name = name.strip().replace("-", "_")
            if not equals or name not in names:
                near = difflib.get_close_matches(name, names, n=1)
                hint = f"did you mean {near[0]}=VALUE?" if near else f"the settings are {', '.join(names)}"
                raise FlintError(f"{assignment!r} sets nothing; {hint}")
            try:
                changes[name] = text if isinstance(getattr(self, name), str) else ujson.loads(text.lower())
            except ValueError:
                raise FlintError(f"{name} takes a number, true, false or null, not {text!r}") from None
        if "epochs" in changes:
            changes.setdefault("steps", None)
        return replace(self, **changes)

    def total_steps(self, examples: int) -> int:
        return self.steps or max(1, round(self.epochs * examples / self.batch))

    def rate(self, step: int, total: int) -> float:
        """The share of the full learning rate at `step`, counted from 0."""
        warmup = self.warmup if self.warmup >= 1 else self.warmup * total
        end = self.decay_steps or total
        return (step + 1) / (warmup + 1) if step < warmup else max(0.0, (end - step) / max(1.0, end - warmup))


PRESETS = {
    "paper-bert": Recipe(
        doc_projection=True,
        sharp_start=False,
        spread=0.0,
        ways=64,
        batch=48,
        accumulate=2,
        lr=1e-5,
        pooler_lr=1e-5,
        warmup=4000,
        decay_steps=267_000,
        steps=154_000,
        freeze_steps=10_000,
        recompute=True,
    ),
    "paper-modernbert": Recipe(
        backbone="answerdotai/ModernBERT-large",
        feed_forward=2,
        doc_maxlen=180,
        loss="kl",
        in_batch=False,
        min_max=True,
        sharp_start=False,
        spread=0.0,
        ways=32,
        batch=16,
        recompute=True,
    ),
}
