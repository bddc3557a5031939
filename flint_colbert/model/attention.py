"""Self-attention for the int8 backbone. A head's keys and values stay in the cache, and its scores are never stored."""

from typing import Any

import numpy as np
from numba import njit, prange

from flint_colbert.kernels.cores import share_out
from flint_colbert.kernels.float_dots import aligned, float_rows, four_float_rows
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import (
    LANES,
    add,
    divide,
    exp2,
    fma,
    item,
    load,
    maximum,
    multiply,
    prefetch,
    splat,
    store,
)

_TOKENS_AHEAD = 4
_four_lanes = float_rows(LANES)


def attend(projected: np.ndarray, masks: np.ndarray, threads: int) -> np.ndarray:
    """projected: contiguous [texts, tokens, 3, heads, size], where `LANES` divides `size`. masks: [texts, tokens].

    The masks are added to the scores. Returns [texts, tokens, heads, size].
    """
    mixed = np.empty_like(projected[:, :, 0])
    share_out(_attend_part, _attend_parts, threads, projected, masks, mixed)
    return mixed


@njit(cache=True, nogil=True)
def _attend_part(projected: np.ndarray, masks: np.ndarray, mixed: np.ndarray, claims: np.ndarray, thread: int) -> None:
    """Each lane is a query, so a softmax runs down the rows of `weights` and never across a register."""
    texts, tokens, _, heads, size = projected.shape
    width, scale = -(-tokens // LANES) * LANES, np.float32(np.log2(np.e) / np.sqrt(size))
    queries, keys, values = aligned(width * size), aligned(width * size), aligned(width * size)
    weights, inverses = aligned(width * LANES), aligned(LANES)
    for job in claim_jobs(claims, thread, texts * heads, 1):
        text, head = divmod(job, heads)
        _gather(projected, text, head, queries, keys, values)
        for first in range(0, tokens, LANES):
            top = splat(np.float32(-np.inf), LANES)
            for key in range(0, tokens, 4):
                products = four_float_rows(keys, key * size, size, queries, first * size, size)
                for row in range(4):
                    if key + row < tokens:
                        mask = splat(item(masks, text * tokens + key + row), LANES)
                        scores = fma(products[row], splat(scale, LANES), mask)
                        store(weights, (key + row) * LANES, scores)
                        top = maximum(top, scores)
            store(inverses, 0, divide(splat(np.float32(1), LANES), _exponentiate(weights, tokens, top)))
            for at in range(0, size, LANES):
                for lane in range(0, min(LANES, tokens - first), 4):
                    sums = _four_lanes(weights, lane, 1, values, at * tokens, tokens)
                    for row in range(4):
                        if first + lane + row < tokens:
                            place = ((text * tokens + first + lane + row) * heads + head) * size + at
                            store(mixed, place, multiply(sums[row], splat(item(inverses, lane + row), LANES)))


@njit(inline="always")
def _gather(
    projected: np.ndarray, text: int, head: int, queries: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> None:
    """Copy one head's keys as rows, its queries as panels of tokens, and its values as panels of channels."""
    _, tokens, _, heads, size = projected.shape
    apart = heads * size
    for token in range(tokens):
        start = (text * tokens + token) * 3 * apart + head * size
        for at in range(0, size, LANES):
            for part in range(3):
                prefetch(np.int64(projected.ctypes.data) + 4 * (start + at + (3 * _TOKENS_AHEAD + part) * apart))
            store(keys, token * size + at, load(projected, start + apart + at, LANES))
            store(values, at * tokens + token * LANES, load(projected, start + 2 * apart + at, LANES))
        column = np.uint64(token // LANES * size * LANES + token % LANES)
        for at in range(size):
            queries[column + np.uint64(at * LANES)] = item(projected, start + at)


@njit(inline="always")
def _exponentiate(scores: np.ndarray, rows: int, top: Any) -> Any:
    """The numerators of each lane's softmax in base 2, in place. Returns their sums."""
    shift, sums = multiply(top, splat(np.float32(-1), LANES)), splat(np.float32(0), LANES)
    for at in range(0, rows * LANES, LANES):
        weights = exp2(add(load(scores, at, LANES), shift))
        store(scores, at, weights)
        sums = add(sums, weights)
    return sums


@njit(cache=True, nogil=True, parallel=True)
def _attend_parts(projected: np.ndarray, masks: np.ndarray, mixed: np.ndarray, claims: np.ndarray) -> None:
    for thread in prange(len(claims)):
        _attend_part(projected, masks, mixed, claims, np.int64(thread))
