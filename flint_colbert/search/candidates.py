"""Kernels that estimate rows from centroid scores held as single bytes.

The table is [blocks, centroids, 32]: a centroid's scores against 32 query vectors fill one 256-bit register.
"""

import numpy as np
from numba import njit, prange

from flint_colbert.search.simd import (
    LANES,
    dot4,
    fma,
    load,
    maximum,
    pointer,
    prefetch,
    share_out,
    splat,
    store,
    to_bytes,
    to_floats,
    total,
)

BLOCK = 32  # query vectors in one row of the table
GROUP = 64  # centroids whose best scores are kept together, so that probing skips most of the table
# A byte spans cosines from -0.25 to 1. Lower ones never decide which documents are worth rescoring.
ZERO_LEVEL, STEPS_PER_UNIT = 51, 204

_ROWS_AHEAD = 8


def quantise_centroids(centroids: np.ndarray) -> tuple[np.ndarray, float]:
    """Centroids as bytes around 128, four to an int32 and padded to whole groups, and the size of one step."""
    centroids = centroids.astype(np.float32)
    step = max(float(np.abs(centroids).max()), 1e-6) / 127
    levels = np.full((len(centroids) + -len(centroids) % GROUP, centroids.shape[1]), 128, np.uint8)
    levels[: len(centroids)] = np.rint(centroids / step) + 128
    return levels.view(np.int32), step


@njit(cache=True, nogil=True)
def _quantise_query(query: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """7-bit values [blocks, dim / 4, 32] four to an int32, and the line that maps each lane's sum to a level."""
    count, dim = query.shape
    blocks = -(-count // BLOCK)
    values = np.zeros((blocks, dim // 4, BLOCK * 4), np.int8)
    line = np.zeros((2, blocks * BLOCK), np.float32)
    slopes, intercepts, longest = line[0], line[1], 1e-12
    for lane in range(count):
        largest, square = np.float32(1e-12), np.float32(0)
        for value in query[lane]:
            largest, square = max(largest, abs(value)), square + value * value
        longest, scale, added = max(longest, np.sqrt(square)), 63 / largest, 0
        for n in range(dim):
            level = int(np.rint(query[lane, n] * scale))
            values[lane // BLOCK, n // 4, lane % BLOCK * 4 + n % 4] = level
            added += level
        slopes[lane], intercepts[lane] = step / scale, -128 * added
    slopes *= np.float32(STEPS_PER_UNIT / longest)
    intercepts[:count] = intercepts[:count] * slopes[:count] + (ZERO_LEVEL + 0.5)
    return values.view(np.int32), line


@njit(cache=True, nogil=True)
def _score_group(
    centroids: np.ndarray,
    group: int,
    values: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    table: np.ndarray,
    peaks: np.ndarray,
) -> None:
    words = centroids.shape[1]
    for first_lane in range(0, len(slopes), LANES):
        block, lane = divmod(first_lane, BLOCK)
        slope, intercept = load(slopes, first_lane, LANES), load(intercepts, first_lane, LANES)
        peak = splat(np.uint8(0), LANES)
        for row in range(group * GROUP, (group + 1) * GROUP, 4):
            a = b = c = d = splat(np.int32(0), LANES)
            for word in range(words):
                query = load(values, (block * words + word) * BLOCK + lane, LANES)
                a = dot4(a, splat(centroids[np.uint64(row), np.uint64(word)], LANES), query)
                b = dot4(b, splat(centroids[np.uint64(row + 1), np.uint64(word)], LANES), query)
                c = dot4(c, splat(centroids[np.uint64(row + 2), np.uint64(word)], LANES), query)
                d = dot4(d, splat(centroids[np.uint64(row + 3), np.uint64(word)], LANES), query)
            at = (block * len(centroids) + row) * BLOCK + lane
            w, x = to_bytes(fma(to_floats(a), slope, intercept)), to_bytes(fma(to_floats(b), slope, intercept))
            y, z = to_bytes(fma(to_floats(c), slope, intercept)), to_bytes(fma(to_floats(d), slope, intercept))
            store(table, at, w)
            store(table, at + BLOCK, x)
            store(table, at + 2 * BLOCK, y)
            store(table, at + 3 * BLOCK, z)
            peak = maximum(peak, maximum(maximum(w, x), maximum(y, z)))
        store(peaks, (block * peaks.shape[1] + group) * BLOCK + lane, peak)


@njit(cache=True, nogil=True)
def _score_some(
    centroids: np.ndarray,
    values: np.ndarray,
    line: np.ndarray,
    table: np.ndarray,
    peaks: np.ndarray,
    groups: np.ndarray,
) -> None:
    for group in groups:
        _score_group(centroids, group, values, line[0], line[1], table, peaks)


@njit(cache=True, nogil=True, parallel=True)
def _score_parts(
    centroids: np.ndarray, values: np.ndarray, line: np.ndarray, table: np.ndarray, peaks: np.ndarray,
    groups: np.ndarray, parts: int,
) -> None:  # fmt: skip
    for part in prange(parts):
        start, end = len(groups) * part // parts, len(groups) * (part + 1) // parts
        _score_some(centroids, values, line, table, peaks, groups[start:end])


def score_centroids(
    query: np.ndarray, centroids: np.ndarray, step: float, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """The table of levels, and each group's highest: [blocks, groups, 32]. See `reference.centroid_levels`."""
    values, line = _quantise_query(query, step)
    table, peaks = _tables(len(values), len(centroids))
    share_out(_score_some, _score_parts, threads, centroids, values, line, table, peaks, np.arange(peaks.shape[1]))
    return table, peaks


@njit(cache=True, nogil=True)
def _tables(blocks: int, centroids: int) -> tuple[np.ndarray, np.ndarray]:
    # Numba aligns to 32 bytes and NumPy to 16, where half the rows would straddle two cache lines.
    return np.empty((blocks, centroids, BLOCK), np.uint8), np.empty((blocks, centroids // GROUP, BLOCK), np.uint8)


@njit(cache=True, nogil=True)
def _estimate_some(
    table: np.ndarray, rows: np.ndarray, codes_at: np.ndarray, lengths: np.ndarray, out: np.ndarray
) -> None:
    for n in range(len(rows)):
        if n + 2 * _ROWS_AHEAD < len(rows):
            later = np.int64(rows[n + 2 * _ROWS_AHEAD])
            prefetch(np.int64(codes_at.ctypes.data) + 8 * later)
            prefetch(np.int64(lengths.ctypes.data) + 4 * later)
            soon = codes_at[np.uint32(rows[n + _ROWS_AHEAD])]
            prefetch(soon)
            prefetch(soon + 64)
        row = np.uint32(rows[n])
        codes, length, estimate = pointer(codes_at[row], np.uint32), lengths[row], 0
        for start in range(0, table.size, table.shape[1] * BLOCK):
            a = b = splat(np.uint8(0), BLOCK)
            for at in range(0, length - 3, 4):
                a = maximum(a, load(table, start + np.int64(codes[at]) * BLOCK, BLOCK))
                b = maximum(b, load(table, start + np.int64(codes[at + 1]) * BLOCK, BLOCK))
                a = maximum(a, load(table, start + np.int64(codes[at + 2]) * BLOCK, BLOCK))
                b = maximum(b, load(table, start + np.int64(codes[at + 3]) * BLOCK, BLOCK))
            for at in range(length & ~3, length):
                a = maximum(a, load(table, start + np.int64(codes[at]) * BLOCK, BLOCK))
            estimate += total(maximum(a, b))
        out[n] = estimate


@njit(cache=True, nogil=True, parallel=True)
def _estimate_parts(
    table: np.ndarray, rows: np.ndarray, codes_at: np.ndarray, lengths: np.ndarray, out: np.ndarray, parts: int
) -> None:
    for part in prange(parts):
        start, end = len(rows) * part // parts, len(rows) * (part + 1) // parts
        _estimate_some(table, rows[start:end], codes_at, lengths, out[start:end])


def estimate(
    table: np.ndarray, rows: np.ndarray, codes_at: np.ndarray, lengths: np.ndarray, threads: int
) -> np.ndarray:
    """See `reference.estimates`. `codes_at` holds the address of each row's codes."""
    out = np.empty(len(rows), np.int32)
    share_out(_estimate_some, _estimate_parts, threads, table, rows, codes_at, lengths, out)
    return out
