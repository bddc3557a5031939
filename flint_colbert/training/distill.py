"""Learn a pooler over a frozen ColBERT checkpoint, from a collection alone."""

import heapq
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flint_colbert.data.collection import Documents, read_documents, stream_queries
from flint_colbert.errors import FlintError, require_choice, require_count
from flint_colbert.folders import StrPath, require_free
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.maxsim import mean_cosine, ragged_maxsim, score_all
from flint_colbert.model.runtime import choose_precision
from flint_colbert.model.settings import BUDGETS, Side
from flint_colbert.progress import note, progress
from flint_colbert.training.collapse import require_spread
from flint_colbert.training.lessons import Lesson, Lessons, Text
from flint_colbert.training.losses import divergence
from flint_colbert.training.made_up import make_up_queries
from flint_colbert.training.reading import Reader
from flint_colbert.training.sparse_maxsim import sparse_maxsim
from flint_colbert.training.students import LatentStudent, MixerStudent, Student

_STUDENTS = {"latent": LatentStudent, "constbert": MixerStudent}
_MOST_DOCUMENTS, _MOST_QUERIES, _QUERIES_A_DOCUMENT, _HELD_OUT = 6000, 18_000, 6, 100
_TEACHER_TEMPERATURE = 2.8
_STEPS_A_QUERY = 0.3
_FRESH_SHARE = 0.4  # of a run. The rest goes over those lessons again, since drawing one takes a third of a step.
_LAST_STEP_SECONDS = 1.0  # set aside, so that a step under way ends in time
_TOKENS_A_THREAD = 1536  # in a batch, which then stays in the cache


def distill(
    source: StrPath | Encoder,
    out: StrPath,
    collection: Documents,
    queries: StrPath | None = None,
    *,
    pooler: str = "latent",
    vectors: int = 32,
    minutes: float = 5.0,
    seed: int = 0,
) -> dict[str, Any]:
    """Save the result at `out`, and return how well it agrees with `source` on queries that it never saw."""
    require_choice("pooler", pooler, _STUDENTS)
    require_choice("vectors", vectors, BUDGETS)
    require_count("seed", seed, least=0)
    if not 0 < minutes < math.inf:
        raise FlintError(f"minutes must be above zero, not {minutes}")
    require_free(out)
    texts, asked, held_out, given = _choose_texts(collection, queries, seed)
    teacher = (
        source if isinstance(source, Encoder) else Encoder.from_pretrained(source, vectors="all", precision="auto")
    )
    network = teacher.network
    if network.settings.pooler != "tokens":
        raise FlintError('the teacher must be a ColBERT checkpoint, loaded with vectors="all"')
    dtype = getattr(torch, choose_precision("auto", network.architecture, torch.device("cpu")))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        reader = Reader(teacher, unpooled_queries=pooler == "constbert", dtype=dtype)
        student = _STUDENTS[pooler](network, vectors, reader.sample({"query": asked, "document": texts}))
        documents, wanted = reader.documents(texts, student, teacher.encode(held_out, "query"))
        learned, unseen = (reader.queries(some, student) for some in (asked, held_out))
        started = time.monotonic()
        lessons = Lessons(learned, [query not in given for query in asked], documents)
        steps = _teach(student, lessons, started + 60 * minutes - _LAST_STEP_SECONDS, dtype)
        report = {"documents": len(texts), "queries": len(asked), "steps": steps, "seconds": time.monotonic() - started}
        report |= _agreement(student, unseen, documents, wanted)
        note(
            f"On {len(held_out)} held-out queries, {report['top10_overlap']:.0%} of the teacher's top 10 is kept, "
            f"and its best hit is in the top 10 for {report['best_in_top10']:.0%}"
        )
        require_spread(report["mean_cosine"], "nothing is saved")
        Encoder(student.export(network), device="cpu").save_pretrained(out)
    return report


def _choose_texts(
    collection: Documents, queries: StrPath | None, seed: int
) -> tuple[list[str], list[str], list[str], set[str]]:
    """Documents, queries to learn from, queries to hold out, and the user's own queries, which are held out first."""
    chance = random.Random(seed)

    def some(texts: Iterable[str], most: int) -> list[str]:
        return [text for _, text in sorted(heapq.nsmallest(most, enumerate(texts), key=lambda _: chance.random()))]

    texts = some((document.text for document in read_documents(collection)), _MOST_DOCUMENTS)
    given = some((query.text for query in stream_queries(queries)), _MOST_QUERIES) if queries else []
    made = make_up_queries(texts, min(_MOST_QUERIES, _QUERIES_A_DOCUMENT * len(texts)), seed)
    asked = list(dict.fromkeys(chance.sample(given, len(given)) + chance.sample(made, len(made))))
    if len(texts) < 2 or len(asked) < 4:
        raise FlintError("the collection is too small to learn from; flint convert needs no data")
    held = min(_HELD_OUT, max(1, (len(given) or len(asked)) // 5))
    return texts, asked[held:], asked[:held], set(given)


def _teach(student: Student, lessons: Lessons, deadline: float, dtype: torch.dtype) -> int:
    """Returns the steps taken. The rate falls to zero at the last step or at the deadline, whichever comes first."""
    sharpness = nn.Parameter(torch.tensor(-0.5))
    rates = [*student.rates(), ([sharpness], 1e-2)]
    optimizer = torch.optim.Adam([{"params": weights} for weights, _ in rates], betas=(0.9, 0.98), fused=True)
    started, most = time.monotonic(), math.ceil(_STEPS_A_QUERY * len(lessons.queries))
    step, done = 0, 0.0
    drawn: deque[Lesson] = deque()
    with progress("Distilling", 1) as advance:
        while done < 1:
            step += 1
            for group, (_, rate) in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min(step / 20, 1 - done)
            drawn.append(lessons.draw() if done < _FRESH_SHARE else drawn.popleft())
            queries, documents, wanted, counted = drawn[-1]
            asked = _pool(student, queries, "query", dtype)
            stored = _pool(student, documents, "document", dtype, student.glimpse)
            scores = ragged_maxsim(asked, torch.stack(stored), partial(sparse_maxsim, dtype=dtype)) * sharpness.exp()
            optimizer.zero_grad()
            divergence(scores, wanted / _TEACHER_TEMPERATURE, counted).backward()
            optimizer.step()
            now = max(step / most, (time.monotonic() - started) / max(deadline - started, 1e-9))
            advance(now - done)
            done = now
    return step


def _pool(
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


@torch.no_grad()
def _agreement(student: Student, queries: list[Text], documents: list[Text], wanted: Tensor) -> dict[str, float]:
    asked, depth = _pool(student, queries, "query"), min(10, len(documents))
    vectors = _pool(student, documents, "document")
    ours, theirs = score_all(asked, vectors).topk(depth).indices, wanted.topk(depth).indices
    kept = (theirs[:, :, None] == ours[:, None]).any(dim=2).float()
    figures = {"top10_overlap": kept.mean(), "best_in_top10": kept[:, 0].mean(), "mean_cosine": mean_cosine(vectors)}
    return {name: float(value) for name, value in figures.items()}
