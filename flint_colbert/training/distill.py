"""Learn a pooler over a frozen ColBERT checkpoint, from a collection alone."""

import heapq
import math
import random
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from flint_colbert.data.collection import Documents, read_documents, stream_queries
from flint_colbert.errors import FlintError, require_choice, require_count
from flint_colbert.folders import StrPath, require_free
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.maxsim import mean_cosine, score_all
from flint_colbert.model.runtime import choose_precision
from flint_colbert.model.settings import BUDGETS
from flint_colbert.progress import note
from flint_colbert.training.collapse import require_spread
from flint_colbert.training.lessons import Lessons, Text
from flint_colbert.training.made_up import make_up_queries
from flint_colbert.training.reading import Reader
from flint_colbert.training.students import LatentStudent, MixerStudent, Student
from flint_colbert.training.teaching import pool_texts, teach

_STUDENTS = {"latent": LatentStudent, "constbert": MixerStudent}
_MOST_DOCUMENTS, _MOST_QUERIES, _QUERIES_A_DOCUMENT, _HELD_OUT = 6000, 18_000, 6, 100
_LAST_STEP_SECONDS = 1.0  # set aside, so that a step under way ends in time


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
        steps = teach(student, lessons, started + 60 * minutes - _LAST_STEP_SECONDS, dtype)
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


@torch.no_grad()
def _agreement(student: Student, queries: list[Text], documents: list[Text], wanted: Tensor) -> dict[str, float]:
    asked, depth = pool_texts(student, queries, "query"), min(10, len(documents))
    vectors = pool_texts(student, documents, "document")
    ours, theirs = score_all(asked, vectors).topk(depth).indices, wanted.topk(depth).indices
    kept = (theirs[:, :, None] == ours[:, None]).any(dim=2).float()
    figures = {"top10_overlap": kept.mean(), "best_in_top10": kept[:, 0].mean(), "mean_cosine": mean_cosine(vectors)}
    return {name: float(value) for name, value in figures.items()}
