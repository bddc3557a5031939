"""The steps of distillation. A step is too small to share among cores, so each core takes one of its own."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from flint_colbert.model.maxsim import ragged_maxsim
from flint_colbert.model.settings import Side
from flint_colbert.progress import progress
from flint_colbert.training.lessons import Lesson, Lessons, Text
from flint_colbert.training.losses import divergence
from flint_colbert.training.sparse_maxsim import sparse_maxsim
from flint_colbert.training.students import Student

_TEACHER_TEMPERATURE = 2.8
_STEPS_A_QUERY = 0.3
_FRESH_SHARE = 0.4  # of a run. The rest goes over those lessons again, since drawing one takes a third of a step.
_MOST_WORKERS = 4  # a gradient is applied after those of the workers before it, so more would make it stale
_TOKENS_A_THREAD = 1536  # in a batch, which then stays in the cache


def teach(student: Student, lessons: Lessons, deadline: float, dtype: torch.dtype) -> int:
    """Returns the steps taken. The rate falls to zero at the last step or at the deadline, whichever comes first."""
    sharpness = nn.Parameter(torch.tensor(-0.5))
    rates = [*student.rates(), ([sharpness], 1e-2)]
    weights = [weight for some, _ in rates for weight in some]
    optimizer = torch.optim.Adam([{"params": some} for some, _ in rates], betas=(0.9, 0.98), fused=True)

    def study(lesson: Lesson | None, seed: int) -> tuple[Lesson, tuple[Tensor, ...]]:
        chance = torch.Generator().manual_seed(seed)
        lesson = lesson or lessons.draw(chance)
        asked = pool_texts(student, lesson.queries, "query", dtype)
        stored = pool_texts(student, lesson.documents, "document", dtype, partial(student.glimpse, chance=chance))
        scores = ragged_maxsim(asked, torch.stack(stored), partial(sparse_maxsim, dtype=dtype)) * sharpness.exp()
        loss = divergence(scores, lesson.scores / _TEACHER_TEMPERATURE, lesson.counted)
        return lesson, torch.autograd.grad(loss, weights)

    started, most = time.monotonic(), math.ceil(_STEPS_A_QUERY * len(lessons.queries))
    step, done, count = 0, 0.0, min(_MOST_WORKERS, torch.get_num_threads())
    drawn: deque[Lesson] = deque()
    with progress("Distilling", 1) as advance, _workers(count) as workers:
        while done < 1:
            due = [None if done < _FRESH_SHARE else drawn.popleft() for _ in range(count)]
            for lesson, gradients in list(workers.map(study, due, torch.randint(1 << 62, (count,)).tolist())):
                drawn.append(lesson)
                step += 1
                for group, (_, rate) in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * min(step / 20, 1 - done)
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient.contiguous()
                optimizer.step()
            now = max(step / most, (time.monotonic() - started) / max(deadline - started, 1e-9))
            advance(now - done)
            done = now
    return step


@contextmanager
def _workers(count: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that divide torch's own among them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads // count)
    try:
        with ThreadPoolExecutor(count) as workers:
            yield workers
    finally:
        torch.set_num_threads(threads)


def pool_texts(
    student: Student,
    texts: list[Text],
    side: Side,
    dtype: torch.dtype = torch.float32,
    choose: Callable[[int], Tensor] = torch.arange,
) -> list[Tensor]:
    """Vectors from each text's chosen tokens, in batches of a few widths: oneDNN compiles for each shape."""
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        pool = student.pooling(side)
    chosen = [choose(len(text.features)) for text in texts]
    lengths = torch.tensor([len(tokens) for tokens in chosen])
    widths = lengths + -lengths % torch.where(lengths > 32, 64, 8)
    pooled: dict[int, Tensor] = {}
    for width in widths.unique().tolist():
        for batch in (widths == width).nonzero()[:, 0].split(_TOKENS_A_THREAD * torch.get_num_threads() // width):
            features = texts[0].features.new_empty(len(batch), width, texts[0].features.shape[1])
            for row, n in zip(features, batch.tolist(), strict=True):
                torch.index_select(texts[n].features, 0, chosen[n], out=row[: len(chosen[n])])
                row[len(chosen[n]) :].zero_()
            present = torch.arange(width) < lengths[batch, None]
            pooled.update(zip(batch.tolist(), pool(features.to(dtype), present), strict=True))
    return [pooled[n] for n in range(len(texts))]
