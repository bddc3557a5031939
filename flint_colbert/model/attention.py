"""Self-attention for the int8 backbone. A head's keys and values stay in the cache, and its scores are never stored."""

import numpy as np
from numba import njit, prange

from flint_colbert.kernels.cores import share_out
from flint_colbert.kernels.float_dots import aligned, four_float_rows
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import LANES, add, exp2, highest, load, maximum, multiply, splat, store, total


def attend(projected: np.ndarray, masks: np.ndarray, threads: int) -> np.ndarray:
    """projected: contiguous [texts, tokens, 3, heads, size], where `LANES` divides `size`. masks: [texts, tokens].

    The masks are added to the scores. Returns [texts, tokens, heads, size].
    """
    mixed = np.empty_like(projected[:, :, 0])
    share_out(_attend_part, _attend_parts, threads, projected, masks, mixed)
    return mixed


@njit(cache=True, nogil=True)
def _attend_part(projected: np.ndarray, masks: np.ndarray, mixed: np.ndarray, claims: np.ndarray, thread: int) -> None:
    texts, tokens, _, heads, size = projected.shape
    width, scale = -(-tokens // LANES) * LANES, np.float32(np.log2(np.e) / np.sqrt(size))
    queries, keys, values = aligned(width * size), aligned(width * size), aligned(width * size)
    mask, weights = aligned(width), aligned(4 * width)
    inverses, mask[tokens:] = np.empty(4, np.float32), -np.inf
    for job in claim_jobs(claims, thread, texts * heads):
        text, head = divmod(job, heads)
        for token in range(tokens):
            start, mask[token] = ((text * tokens + token) * 3 * heads + head) * size, masks[text, token]
            for at in range(0, size, LANES):
                store(queries, token * size + at, multiply(load(projected, start + at, LANES), splat(scale, LANES)))
                store(values, at * tokens + token * LANES, load(projected, start + 2 * heads * size + at, LANES))
            column = np.uint64(token // LANES * size * LANES + token % LANES)
            for at in range(size):
                keys[column + np.uint64(at * LANES)] = projected[text, token, 1, head, at]
        for first in range(0, tokens, 4):
            for key in range(0, width, LANES):
                scores = four_float_rows(queries, first * size, size, keys, key * size, size)
                for row in range(4):
                    store(weights, row * width + key, add(scores[row], load(mask, key, LANES)))
            for row in range(4):
                inverses[row] = np.float32(1) / _exponentiate(weights, row * width, width)
            for at in range(0, size, LANES):
                sums = four_float_rows(weights, 0, width, values, at * tokens, tokens)
                for row in range(4):
                    if first + row < tokens:
                        place = ((text * tokens + first + row) * heads + head) * size + at
                        store(mixed, place, multiply(sums[row], splat(inverses[row], LANES)))


@njit(inline="always")
def _exponentiate(scores: np.ndarray, start: int, count: int) -> np.float32:
    """The numerators of a softmax in base 2, in place. Returns their sum."""
    top = load(scores, start, LANES)
    for at in range(start, start + count, LANES):
        top = maximum(top, load(scores, at, LANES))
    shift, sums = splat(-highest(top), LANES), splat(np.float32(0), LANES)
    for at in range(start, start + count, LANES):
        weights = exp2(add(load(scores, at, LANES), shift))
        store(scores, at, weights)
        sums = add(sums, weights)
    return total(sums)


@njit(cache=True, nogil=True, parallel=True)
def _attend_parts(projected: np.ndarray, masks: np.ndarray, mixed: np.ndarray, claims: np.ndarray) -> None:
    for thread in prange(len(claims)):
        _attend_part(projected, masks, mixed, claims, np.int64(thread))
