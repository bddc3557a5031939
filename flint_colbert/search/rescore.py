"""The kernel that decompresses a shortlist and scores it exactly. See `reference.scores`."""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from flint_colbert.search.simd import (
    LANES,
    add,
    fma,
    load,
    maximum,
    multiply,
    pointer,
    prefetch,
    share_out,
    splat,
    store,
    to_floats,
    total,
)

_WIDE = 8  # the most values in a byte; the dimension is a multiple of it
_TILE = 32  # document vectors decompressed at a time, which stay in the first-level cache


class Stored(NamedTuple):
    """An index as the kernels read it."""

    codes_at: np.ndarray  # int64 [rows]: addresses
    residuals_at: np.ndarray  # int64 [rows]: addresses
    lengths: np.ndarray  # int32 [rows]
    centroids: np.ndarray  # the bits of float16 [centroids, dim]
    byte_values: np.ndarray  # float32 [256, 8], padded on the right
    per_byte: int


@njit(cache=True, nogil=True)
def _aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    floats = np.zeros(size + 16, np.float32)
    skip = np.int64(-floats.ctypes.data % 64) // 4
    return floats[skip : skip + size]


@njit(cache=True, nogil=True)
def _decompress(stored: Stored, row: int, first: int, count: int, tile: np.ndarray, inverses: np.ndarray) -> None:
    """Fill `tile` with `count` of a row's vectors, and `inverses` with one over the length of each."""
    centroids, byte_values, per_byte = stored.centroids, stored.byte_values, stored.per_byte
    dim = centroids.shape[1]
    codes = pointer(stored.codes_at[row] + 4 * first, np.int32)
    residuals = pointer(stored.residuals_at[row] + first * dim // per_byte, np.uint8)
    for vector in range(count):
        for line in range(0, 2 * dim, 64):
            prefetch(np.int64(centroids.ctypes.data) + 2 * dim * codes[vector] + line)
    if per_byte == 4:
        for at in range(count * dim // 4):
            store(tile, 4 * at, load(byte_values, _WIDE * residuals[at], 4))
    else:  # each store's padding is overwritten by the next
        for at in range(count * dim // per_byte):
            store(tile, per_byte * at, load(byte_values, _WIDE * residuals[at], _WIDE))
    for vector in range(count):
        squares, centroid = splat(np.float32(0), _WIDE), codes[vector] * dim
        for at in range(0, dim, _WIDE):
            values = add(load(tile, vector * dim + at, _WIDE), to_floats(load(centroids, centroid + at, _WIDE)))
            store(tile, vector * dim + at, values)
            squares = fma(values, values, squares)
        inverses[vector] = total(squares)
    for vector in range(count):
        inverses[vector] = np.float32(1) / max(np.sqrt(inverses[vector]), np.float32(1e-12))


@njit(cache=True, nogil=True)
def _raise_best(
    query: np.ndarray, dim: int, tile: np.ndarray, inverses: np.ndarray, count: int, best: np.ndarray
) -> None:
    """best[lane] = max(best[lane], the lane's cosine with each vector of the tile), four vectors at a time."""
    values = pointer(np.int64(tile.ctypes.data), np.float32)
    for lane in range(0, len(best), LANES):
        highest = load(best, lane, LANES)
        for i in range(0, count, 4):
            j, k, m = min(i + 1, count - 1), min(i + 2, count - 1), min(i + 3, count - 1)
            a = b = c = d = splat(np.float32(0), LANES)
            for at in range(dim):
                lanes = load(query, lane * dim + at * LANES, LANES)
                a = fma(lanes, splat(values[i * dim + at], LANES), a)
                b = fma(lanes, splat(values[j * dim + at], LANES), b)
                c = fma(lanes, splat(values[k * dim + at], LANES), c)
                d = fma(lanes, splat(values[m * dim + at], LANES), d)
            a, b = multiply(a, splat(inverses[i], LANES)), multiply(b, splat(inverses[j], LANES))
            c, d = multiply(c, splat(inverses[k], LANES)), multiply(d, splat(inverses[m], LANES))
            highest = maximum(highest, maximum(maximum(a, b), maximum(c, d)))
        store(best, lane, highest)


@njit(cache=True, nogil=True)
def _rescore_some(query: np.ndarray, rows: np.ndarray, stored: Stored, out: np.ndarray) -> None:
    count, dim = query.shape
    lanes = -(-count // LANES) * LANES
    across = _aligned(lanes * dim)  # [lanes / LANES, dim, LANES]
    for lane in range(count):
        for at in range(dim):
            across[(lane // LANES * dim + at) * LANES + lane % LANES] = query[lane, at]
    tile, inverses, best = _aligned(_TILE * dim + _WIDE), _aligned(_TILE), _aligned(lanes)
    for n, row in enumerate(rows):
        if n + 1 < len(rows):
            following = rows[n + 1]
            prefetch(stored.codes_at[following])
            prefetch(stored.codes_at[following] + 64)
            for line in range(0, min(stored.lengths[following], _TILE) * dim // stored.per_byte, 64):
                prefetch(stored.residuals_at[following] + line)
        best[:] = -np.inf
        for first in range(0, stored.lengths[row], _TILE):
            some = min(_TILE, stored.lengths[row] - first)
            _decompress(stored, row, first, some, tile, inverses)
            _raise_best(across, dim, tile, inverses, some, best)
        score = 0.0
        for lane in range(count):
            score += best[lane]
        out[n] = score


@njit(cache=True, nogil=True, parallel=True)
def _rescore_parts(query: np.ndarray, rows: np.ndarray, stored: Stored, out: np.ndarray, parts: int) -> None:
    codes_at, residuals_at, lengths, centroids, byte_values, per_byte = stored  # prange cannot capture the tuple
    for part in prange(parts):
        start, end = len(rows) * part // parts, len(rows) * (part + 1) // parts
        same = Stored(codes_at, residuals_at, lengths, centroids, byte_values, per_byte)
        _rescore_some(query, rows[start:end], same, out[start:end])


def rescore(query: np.ndarray, rows: np.ndarray, stored: Stored, threads: int) -> np.ndarray:
    """query: float32 [vectors, dim]; returns the score of each of `rows`."""
    out = np.empty(len(rows), np.float32)
    share_out(_rescore_some, _rescore_parts, threads, query, rows, stored, out)
    return out
