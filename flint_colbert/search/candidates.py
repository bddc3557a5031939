"""Kernels that estimate rows from centroid scores held as single bytes.

The table is [blocks, centroids, 32]: a centroid's scores against 32 query vectors fill one 256-bit register.
"""

import numpy as np
from numba import njit, prange

from flint_colbert.kernels.byte_dots import MIDDLE, ROW_LIMITS, WEIGHT, four_byte_rows, pack_columns, shared_scale
from flint_colbert.kernels.cores import share_out
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import (
    LANES,
    fma,
    load,
    maximum,
    pointer,
    prefetch,
    splat,
    store,
    to_bytes,
    to_floats,
    total,
    weighed,
)

BLOCK = 32  # query vectors in one row of the table
GROUP = 64  # centroids whose best scores are kept together, so that probing skips most of the table
# A byte spans cosines from -0.25 to 1. Lower ones never decide which documents are worth rescoring.
ZERO_LEVEL, STEPS_PER_UNIT = 51, 204

_ROWS_AHEAD, _ROWS_A_JOB = 8, 128


def quantise_centroids(centroids: np.ndarray) -> tuple[np.ndarray, float]:
    """Centroids as rows for `byte_dots`, padded to whole groups, and the size of one level."""
    centroids = centroids.astype(np.float32)
    scale = shared_scale(centroids, ROW_LIMITS, 1e6)
    levels = np.full((len(centroids) + -len(centroids) % GROUP, centroids.shape[1]), MIDDLE, np.uint8)
    levels[: len(centroids)] = np.rint(centroids * scale) + MIDDLE
    return levels, 1 / scale


@njit(cache=True, nogil=True)
def _quantise_query(query: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Its panels, filled to whole blocks, and the line that maps each lane's product to a level."""
    count, dim = query.shape
    filled = np.zeros((-(-count // BLOCK) * BLOCK, dim), np.float32)
    filled[:count] = query
    panels, steps = pack_columns(filled, dim)
    line = np.zeros((2, len(filled)), np.float32)
    line[0, :count] = steps[:count] * (step * STEPS_PER_UNIT / np.sqrt((query * query).sum(axis=1).max()))
    line[1, :count] = ZERO_LEVEL + 0.5
    return panels, line


@njit(cache=True, nogil=True)
def _score_some(
    centroids: np.ndarray, panels: np.ndarray, line: np.ndarray, table: np.ndarray, peaks: np.ndarray,
    claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    (count, dim), groups, lanes = centroids.shape, peaks.shape[1], line.shape[1]
    words, rows_at = centroids.view(np.int32), np.int64(centroids.ctypes.data)
    for group in claim_jobs(claims, thread, groups, 8):
        for first_lane in range(0, lanes, LANES):
            (block, lane), panel = divmod(first_lane, BLOCK), first_lane * (dim // 4 + 1)
            slope, intercept = load(line, first_lane, LANES), load(line, lanes + first_lane, LANES)
            peak, depth = splat(np.uint8(0), LANES), dim // 4 if line[1, first_lane] else 0  # filling needs no product
            for row in range(group * GROUP, (group + 1) * GROUP, 4):
                for ahead in range(first_lane * 4 * dim // lanes, (first_lane + LANES) * 4 * dim // lanes, 64):
                    prefetch(rows_at + (row + GROUP) * dim + ahead)
                tallies = four_byte_rows(words, row * dim // 4, dim // 4, panels, panel, depth)
                for n in range(4):
                    products = to_floats(weighed(tallies[n], splat(np.int32(WEIGHT), LANES)))
                    levels = to_bytes(fma(products, slope, intercept))
                    store(table, (block * count + row + n) * BLOCK + lane, levels)
                    peak = maximum(peak, levels)
            store(peaks, (block * groups + group) * BLOCK + lane, peak)


@njit(cache=True, nogil=True, parallel=True)
def _score_parts(
    centroids: np.ndarray, panels: np.ndarray, line: np.ndarray, table: np.ndarray, peaks: np.ndarray,
    claims: np.ndarray,
) -> None:  # fmt: skip
    for thread in prange(len(claims)):
        _score_some(centroids, panels, line, table, peaks, claims, np.int64(thread))


def score_centroids(
    query: np.ndarray, centroids: np.ndarray, step: float, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """The table of levels, and each group's highest: [blocks, groups, 32]. See `reference.centroid_levels`."""
    panels, line = _quantise_query(query, step)
    table, peaks = _tables(line.shape[1] // BLOCK, len(centroids))
    share_out(_score_some, _score_parts, threads, centroids, panels, line, table, peaks)
    return table, peaks


@njit(cache=True, nogil=True)
def _tables(blocks: int, centroids: int) -> tuple[np.ndarray, np.ndarray]:
    # Numba aligns to 32 bytes and NumPy to 16, where half the rows would straddle two cache lines.
    return np.empty((blocks, centroids, BLOCK), np.uint8), np.empty((blocks, centroids // GROUP, BLOCK), np.uint8)


@njit(cache=True, nogil=True)
def _estimate_some(
    table: np.ndarray, rows: np.ndarray, codes_at: np.ndarray, lengths: np.ndarray, out: np.ndarray,
    claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    for job in claim_jobs(claims, thread, -(-len(rows) // _ROWS_A_JOB), 1):  # a job for each row is a quarter slower
        _estimate_from(table, rows, codes_at, lengths, out, job * _ROWS_A_JOB)


@njit(inline="always")
def _estimate_from(
    table: np.ndarray, rows: np.ndarray, codes_at: np.ndarray, lengths: np.ndarray, out: np.ndarray, first: int
) -> None:
    for n in range(first, min(first + _ROWS_A_JOB, len(rows))):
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
    table: np.ndarray, rows: np.ndarray, codes_at: np.ndarray, lengths: np.ndarray, out: np.ndarray, claims: np.ndarray
) -> None:
    for thread in prange(len(claims)):
        _estimate_some(table, rows, codes_at, lengths, out, claims, np.int64(thread))


def estimate(
    table: np.ndarray, rows: np.ndarray, codes_at: np.ndarray, lengths: np.ndarray, threads: int
) -> np.ndarray:
    """See `reference.estimates`. `codes_at` holds the address of each row's codes."""
    out = np.empty(len(rows), np.int32)
    share_out(_estimate_some, _estimate_parts, threads, table, rows, codes_at, lengths, out)
    return out
