"""The kernel that decompresses a shortlist and scores it exactly. See `reference.scores`."""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from flint_colbert.kernels.cores import share_out
from flint_colbert.kernels.float_dots import aligned, four_float_rows
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import (
    LANES,
    add,
    fma,
    join,
    load,
    maximum,
    multiply,
    pointer,
    prefetch,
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


@njit(inline="always")
def _decompress(stored: Stored, row: int, first: int, count: int, tile: np.ndarray, inverses: np.ndarray) -> None:
    """Fill `tile` with `count` of a row's vectors, and `inverses` with one over the length of each."""
    centroids, byte_values, per_byte = stored.centroids, stored.byte_values, stored.per_byte
    dim = centroids.shape[1]
    codes = pointer(stored.codes_at[row] + 4 * first, np.int32)
    residuals = pointer(stored.residuals_at[row] + first * dim // per_byte, np.uint8)
    if per_byte != 4:  # each store's padding is overwritten by the next
        for at in range(count * dim // per_byte):
            store(tile, per_byte * at, load(byte_values, _WIDE * residuals[at], _WIDE))
    for vector in range(count):
        squares, centroid = splat(np.float32(0), _WIDE), (codes[vector] - vector) * dim
        for eighth in range(vector * dim // _WIDE, (vector + 1) * dim // _WIDE):
            if per_byte == 4:
                one, other = residuals[2 * eighth], residuals[2 * eighth + 1]
                values = join(load(byte_values, _WIDE * one, 4), load(byte_values, _WIDE * other, 4))
            else:
                values = load(tile, _WIDE * eighth, _WIDE)
            values = add(values, to_floats(load(centroids, centroid + _WIDE * eighth, _WIDE)))
            store(tile, _WIDE * eighth, values)
            squares = fma(values, values, squares)
        inverses[vector] = total(squares)
    for vector in range(count):
        inverses[vector] = np.float32(1) / max(np.sqrt(inverses[vector]), np.float32(1e-12))


@njit(inline="always")
def _fetch(stored: Stored, row: int, first: int, end: int, packed: int) -> None:
    """Start loading what some of a row's vectors are made from. A residual takes `packed` bytes."""
    dim, codes = stored.centroids.shape[1], pointer(stored.codes_at[row], np.int32)
    for vector in range(first, min(end, stored.lengths[row])):
        prefetch(stored.residuals_at[row] + vector * packed)
        for line in range(0, 2 * dim, 64):
            prefetch(np.int64(stored.centroids.ctypes.data) + 2 * dim * codes[vector] + line)


@njit(cache=True, nogil=True)
def _rescore_some(
    query: np.ndarray, rows: np.ndarray, stored: Stored, out: np.ndarray, claims: np.ndarray, thread: int
) -> None:
    count, dim = query.shape
    lanes, packed = -(-count // LANES) * LANES, dim // stored.per_byte
    panels = aligned(lanes * dim)  # [lanes / LANES, dim, LANES]
    for lane in range(count):
        for at in range(dim):
            panels[(lane // LANES * dim + at) * LANES + lane % LANES] = query[lane, at]
    tile, inverses, best = aligned(_TILE * dim + _WIDE), aligned(_TILE), aligned(lanes)
    for n in claim_jobs(claims, thread, len(rows), 16):
        row, following, later = rows[n], rows[min(n + 1, len(rows) - 1)], rows[min(n + 2, len(rows) - 1)]
        prefetch(np.int64(stored.residuals_at.ctypes.data) + 8 * np.int64(later))
        for line in range(0, 4 * _TILE + 1, 64):
            prefetch(stored.codes_at[later] + line)
        best[:], length = -np.inf, stored.lengths[row]
        for first in range(0, length, _TILE):
            some = min(_TILE, length - first)
            _decompress(stored, row, first, some, tile, inverses)
            for vector in range(0, some, 4):
                _fetch(stored, following, first + vector, first + vector + 4, packed)
                for lane in range(0, lanes, LANES):
                    products = four_float_rows(tile, vector * dim, dim, panels, lane * dim, dim)
                    top = load(best, lane, LANES)
                    for member in range(4):
                        if vector + member < some:
                            top = maximum(top, multiply(products[member], splat(inverses[vector + member], LANES)))
                    store(best, lane, top)
        score = 0.0
        for lane in range(count):
            score += best[lane]
        out[n] = score


@njit(cache=True, nogil=True, parallel=True)
def _rescore_parts(query: np.ndarray, rows: np.ndarray, stored: Stored, out: np.ndarray, claims: np.ndarray) -> None:
    codes_at, residuals_at, lengths, centroids, byte_values, per_byte = stored  # prange cannot capture the tuple
    for thread in prange(len(claims)):
        same = Stored(codes_at, residuals_at, lengths, centroids, byte_values, per_byte)
        _rescore_some(query, rows, same, out, claims, np.int64(thread))


def rescore(query: np.ndarray, rows: np.ndarray, stored: Stored, threads: int) -> np.ndarray:
    """query: float32 [vectors, dim]; returns the score of each of `rows`."""
    out = np.empty(len(rows), np.float32)
    share_out(_rescore_some, _rescore_parts, threads, query, rows, stored, out)
    return out
