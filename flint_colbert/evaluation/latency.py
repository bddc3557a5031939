"""Timings that favour no system: warmed up, interleaved, and in an order that keeps changing."""

import random
import time
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from flint_colbert.evaluation.engines import Engine
from flint_colbert.progress import progress

LENGTHS = (4, 16, 64, 128, 256)  # words in the queries that are made to show how time grows

_WARM_UP = 3
_AT_EACH_LENGTH = 3


def time_queries(engines: Sequence[Engine], texts: list[str], k: int) -> np.ndarray:
    """Milliseconds [engines, texts, 2], of encoding and of search."""
    chance, order = random.Random(0), list(range(len(engines)))
    # The longest first, since memory is claimed and kernels are chosen at first use.
    asked = [max(texts, key=len), *islice(cycle(texts), _WARM_UP), *texts]
    seconds = np.empty((len(engines), len(asked), 2))
    with progress("Timing", len(asked)) as advance:
        for place, text in enumerate(asked):
            chance.shuffle(order)
            for number in order:
                started = time.perf_counter()
                encoded = engines[number].encode(text)
                halfway = time.perf_counter()
                engines[number].search(text, encoded, k)
                seconds[number, place] = halfway - started, time.perf_counter() - halfway
            advance(1)
    return 1000 * seconds[:, -len(texts) :]


def time_lengths(engines: Sequence[Engine], texts: list[str], k: int) -> np.ndarray:
    """Median milliseconds [engines, LENGTHS, 2], on the words of `texts` run together."""
    words = cycle(word for text in texts for word in text.split())
    made = [" ".join(islice(words, length)) for length in LENGTHS for _ in range(_AT_EACH_LENGTH)]
    return np.median(time_queries(engines, made, k).reshape(len(engines), len(LENGTHS), -1, 2), axis=2)


def summary(milliseconds: np.ndarray) -> dict[str, float]:
    percentiles = {f"p{n}": float(np.percentile(milliseconds, n)) for n in (50, 95, 99)}
    return {"mean": float(milliseconds.mean()), **percentiles}
