"""The optimisation loop, on one process or many."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from flint_colbert.data.examples import Example, Examples
from flint_colbert.errors import FlintError
from flint_colbert.model.network import Network
from flint_colbert.model.runtime import choose_precision
from flint_colbert.training.objective import Objective
from flint_colbert.training.recipe import Recipe

Figures = dict[str, float]

_ACCELERATE_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}


class Trainer:
    """A step's examples and dropout follow from the seed and the step's number, so a run can resume anywhere."""

    def __init__(self, network: Network, examples: Examples, recipe: Recipe) -> None:
        self.network, self.examples, self.recipe = network, examples, recipe
        self.accelerator = Accelerator(
            cpu=network.device.type == "cpu",
            mixed_precision=_ACCELERATE_PRECISIONS[
                choose_precision(recipe.precision, network.architecture, network.device)
            ],
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=recipe.freeze_steps > 0)],
        )
        parts = recipe.accumulate * self.accelerator.num_processes
        if recipe.batch % parts:
            raise FlintError(f"batch={recipe.batch} does not divide among {parts} processes and accumulated parts")
        self._part = recipe.batch // recipe.accumulate
        if self._part == 1 and recipe.ways == 1:
            raise FlintError("one query with one passage has no negative; raise batch or ways, or lower accumulate")
        shuffled = np.random.default_rng(recipe.seed).permutation(examples.count)
        held = min(recipe.held_out, examples.count // 10)
        self._held_out, self._training = shuffled[:held], shuffled[held:]
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        self.steps = recipe.total_steps(len(self._training))
        self.step = 0
        head = [weight for name, weight in network.named_parameters() if not name.startswith("backbone.")]
        groups = [{"params": list(network.backbone.parameters())}, {"params": head}]
        self._objective, self.optimizer = self.accelerator.prepare(
            Objective(network, recipe, self.accelerator.process_index, self.accelerator.num_processes),
            torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True),
        )

    def run(self) -> Iterator[Figures]:
        """Take the remaining steps, yielding the loss, MRR and mean cosine of each."""
        while self.step < self.steps:
            figures = self._take_step()
            self.step += 1
            yield figures

    def validate(self) -> Figures:
        """The same figures without dropout, on the held-out examples, or on the first ones if those are too few."""
        positions = self._held_out if len(self._held_out) >= self._part else np.resize(self._training, self._part)
        self._objective.eval()
        with torch.no_grad():
            starts = range(0, len(positions) - self._part + 1, self._part)
            return self._mean([self._objective(self._read(positions[n : n + self._part])) for n in starts])

    def _take_step(self) -> Figures:
        recipe, accelerator = self.recipe, self.accelerator
        seed = np.random.SeedSequence([recipe.seed, self.step, accelerator.process_index])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        for group, rate in zip(self.optimizer.param_groups, (recipe.lr, recipe.pooler_lr), strict=True):
            group["lr"] = rate * recipe.rate(self.step, self.steps)
        draws = (divmod(self.step * recipe.batch + n, len(self._training)) for n in range(recipe.batch))
        positions = np.array([self._epoch(epoch)[place] for epoch, place in draws])
        self._objective.train()
        results = []
        for number, part in enumerate(np.split(positions, recipe.accumulate), start=1):
            with nullcontext() if number == recipe.accumulate else accelerator.no_sync(self._objective):
                results.append(self._objective(self._read(part), frozen=self.step < recipe.freeze_steps))
                accelerator.backward(results[-1]["loss"] / recipe.accumulate)
        figures = self._mean(results)
        norm = accelerator.clip_grad_norm_(self.network.parameters(), recipe.clip or math.inf)
        # Under float16 the scaler expects an overflow now and then, and skips that step itself.
        if not math.isfinite(figures["loss"]) or (accelerator.scaler is None and not torch.isfinite(norm)):
            raise FlintError(f"the loss or its gradient is not finite at step {self.step + 1}; lower the learning rate")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return figures

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.recipe.seed, epoch]).permutation(self._training)

    def _read(self, positions: np.ndarray) -> list[Example]:
        return [self.examples.get(int(position)) for position in positions]

    def _mean(self, results: list[dict[str, Tensor]]) -> Figures:
        means = {name: torch.stack([result[name].detach() for result in results]).mean() for name in results[0]}
        return {name: float(self.accelerator.reduce(value, "mean")) for name, value in means.items()}
