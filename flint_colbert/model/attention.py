"""Self-attention for the int8 backbone. A head's keys and values stay in the cache, and its scores are never stored."""

from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.float_dots import aligned, float_tile, four_float_rows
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
_four_lanes = float_tile(LANES)


@njit(nogil=True, error_model="numpy")
def attend(projected: np.ndarray, masks: np.ndarray, mixed: np.ndarray, claims: np.ndarray, thread: int) -> None:
    """Fill `mixed`, [texts, tokens, heads, size], where `LANES` divides `size`.

    `projected` holds [texts, tokens, 3, heads, size], and masks [texts, tokens] are added to the scores.
    Each lane is a query, so a softmax runs down the rows of `weights` and never across a register.
    """
    texts, tokens, heads, size = mixed.shape
    width, scale = -(-tokens // LANES) * LANES, np.float32(np.log2(np.e) / np.sqrt(size))
    queries, keys, values = aligned(width * size), aligned(width * size), aligned(width * size)
    weights, inverses = aligned(width * LANES), aligned(LANES)
    for job in claim_jobs(claims, thread, texts * heads, 1):
        text, head = divmod(job, heads)
        _gather(projected, mixed.shape, text, head, queries, keys, values)
        for first in range(0, tokens, LANES):
            top = _score(keys, queries, first * size, size, scale, masks[text], weights)
            store(inverses, 0, divide(splat(np.float32(1), LANES), _exponentiate(weights, tokens, top)))
            start = ((text * tokens + first) * heads + head) * size
            _mix(weights, inverses, min(LANES, tokens - first), values, mixed, start)


@njit(inline="always")
def _score(
    keys: np.ndarray, queries: np.ndarray, start: int, size: int, scale: float, masks: np.ndarray, scores: np.ndarray
) -> Any:
    """Fill `scores`, [tokens, LANES], for the panel of queries at `start`. Returns each query's highest."""
    top = splat(np.float32(-np.inf), LANES)
    for key in range(0, len(masks), 4):
        products = four_float_rows(keys, key * size, size, queries, start, size)
        for row in range(4):
            if key + row < len(masks):
                scaled = fma(products[row], splat(scale, LANES), splat(item(masks, key + row), LANES))
                store(scores, (key + row) * LANES, scaled)
                top = maximum(top, scaled)
    return top


@njit(inline="always")
def _mix(
    weights: np.ndarray, inverses: np.ndarray, count: int, values: np.ndarray, mixed: np.ndarray, start: int
) -> None:
    """Write the weighted mean of the values for each of `count` queries, the first at `start`."""
    _, tokens, heads, size = mixed.shape
    for at in range(0, size, LANES):
        for lane in range(0, count, 4):
            sums = _four_lanes(weights, lane, 1, values, at * tokens, tokens)
            for row in range(4):
                if lane + row < count:
                    mean = multiply(sums[row], splat(item(inverses, lane + row), LANES))
                    store(mixed, start + (lane + row) * heads * size + at, mean)


@njit(inline="always")
def _gather(
    projected: np.ndarray, shape: tuple[int, ...], text: int, head: int, queries: np.ndarray, keys: np.ndarray,
    values: np.ndarray,
) -> None:  # fmt: skip
    """Copy one head's keys as rows, its queries as panels of tokens, and its values as panels of channels."""
    _, tokens, heads, size = shape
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
