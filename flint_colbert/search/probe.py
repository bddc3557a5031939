"""Kernels that choose rows: from the inverted lists by their votes, and from candidates by their estimates."""

import numpy as np
from numba import njit, prange

from flint_colbert.kernels.cores import share_out
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import prefetch
from flint_colbert.search.candidates import BLOCK, GROUP

# A list votes for its rows by how far its level stands above that of an unrelated centroid.
UNRELATED_LEVEL, MOST_VOTES = 100, 4095

_STRETCH = 1 << 17
_LISTS_AHEAD, _LINES_AHEAD = 3, 6


@njit(cache=True, nogil=True)
def _least_of_best(tally: np.ndarray, count: int) -> tuple[int, int]:
    """The least of the `count` largest numbers that `tally` counts, and how many of those equal it."""
    least, room = len(tally) - 1, count
    while tally[least] < room:
        room -= tally[least]
        least -= 1
    return least, room


@njit(cache=True, nogil=True)
def best_positions(values: np.ndarray, count: int, top: int) -> np.ndarray:
    """Positions, in order, of the `count` largest whole numbers of at most `top`. Earlier ones win ties."""
    tally = np.zeros(top + 1, np.int32)
    for value in values:
        tally[np.uint32(value)] += 1
    least, room = _least_of_best(tally, min(count, len(values)))
    positions, found = np.empty(min(count, len(values)), np.int64), 0
    for position, value in enumerate(values):
        if value >= least and (value > least or room > 0):
            room -= value == least
            positions[found] = position
            found += 1
    return positions


@njit(cache=True, nogil=True)
def weigh_lists(table: np.ndarray, peaks: np.ndarray, lanes: int, cells: int, centroids: int) -> np.ndarray:
    """Each list's vote, from the query vectors that have it among their best `cells`."""
    weights = np.zeros(centroids, np.int32)
    for query in range(lanes):
        block, lane = divmod(query, BLOCK)
        groups = best_positions(peaks[block, :, lane], cells, 255)
        levels = np.zeros(len(groups) * GROUP, np.uint8)
        for n, group in enumerate(groups):
            for member in range(min(GROUP, centroids - group * GROUP)):
                levels[n * GROUP + member] = table[block, group * GROUP + member, lane]
        for n in best_positions(levels, cells, 255):
            cell = groups[n // GROUP] * GROUP + n % GROUP
            if cell < centroids:
                weights[cell] += max(np.int32(levels[n]) - UNRELATED_LEVEL, 1)
    return weights


def most_voted(
    weights: np.ndarray, ivf: np.ndarray, starts: np.ndarray, rows: int, most: int, threads: int
) -> np.ndarray:
    """The `most` rows with the most votes and any that tie with them, in order. See `reference.probed_rows`."""
    opened = np.flatnonzero(weights > 0)
    bounds, found, totals = _divide(opened, ivf, starts, rows, threads)
    sizes, tallies = np.zeros(threads, np.int64), np.zeros((threads, MOST_VOTES + 1), np.int32)
    share_out(_count_part, _count_parts, threads, weights[opened], ivf, bounds, found, totals, sizes, tallies)
    return np.sort(_best_voted(found, totals, sizes, tallies.sum(axis=0), most))


@njit(cache=True, nogil=True)
def _divide(
    opened: np.ndarray, ivf: np.ndarray, starts: np.ndarray, rows: int, parts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each part's range of rows starts in each list, and room for what each part finds."""
    bounds = np.empty((parts + 1, len(opened)), np.int64)
    for n, cell in enumerate(opened):
        bounds[0, n], bounds[parts, n] = starts[cell], starts[cell + 1]
        for part in range(1, parts):
            start = bounds[part - 1, n]
            bounds[part, n] = start + np.searchsorted(ivf[start : starts[cell + 1]], rows * part // parts)
    room = (bounds[1:] - bounds[:-1]).sum(axis=1).max() + 1
    return bounds, np.empty((parts, room), np.int32), np.empty((parts, room), np.uint16)


@njit(cache=True, nogil=True)
def _count_part(
    weights: np.ndarray, ivf: np.ndarray, bounds: np.ndarray, found: np.ndarray, totals: np.ndarray,
    sizes: np.ndarray, tallies: np.ndarray, claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    for part in claim_jobs(claims, thread, len(sizes), 1):
        sizes[part] = _count(weights, ivf, bounds[part : part + 2], found[part], totals[part], tallies[part])


@njit(inline="always")
def _count(
    weights: np.ndarray, ivf: np.ndarray, bounds: np.ndarray, rows: np.ndarray, sums: np.ndarray, tally: np.ndarray
) -> np.uint64:
    """Lists are in the order of their rows, so votes are counted for a cache-sized stretch of rows at a time."""
    votes, places, ends = np.zeros(_STRETCH, np.uint16), bounds[0].copy(), bounds[1]
    count, end = np.uint64(0), 0
    while (places < ends).any():
        first, end = count, end + _STRETCH
        for n, weight in enumerate(weights):
            soon = np.int64(ivf.ctypes.data) + 4 * places[(n + _LISTS_AHEAD) % len(weights)]
            for line in range(0, 64 * _LINES_AHEAD, 64):
                prefetch(soon + line)
            place, last = np.uint64(places[n]), np.uint64(ends[n])
            while place < last and ivf[place] < end:
                slot = np.uint32(ivf[place] & (_STRETCH - 1))
                before = votes[slot]
                votes[slot], rows[count] = min(before + weight, MOST_VOTES), ivf[place]
                count += np.uint64(before == 0)  # a branch here would be mispredicted
                place += np.uint64(1)
            places[n] = place
        for at in range(first, count):
            slot = np.uint32(rows[at] & (_STRETCH - 1))
            sums[at], votes[slot] = votes[slot], 0
            tally[sums[at]] += 1
    return count


@njit(cache=True, nogil=True, parallel=True)
def _count_parts(
    weights: np.ndarray, ivf: np.ndarray, bounds: np.ndarray, found: np.ndarray, totals: np.ndarray,
    sizes: np.ndarray, tallies: np.ndarray, claims: np.ndarray,
) -> None:  # fmt: skip
    for thread in prange(len(claims)):
        _count_part(weights, ivf, bounds, found, totals, sizes, tallies, claims, np.int64(thread))


@njit(cache=True, nogil=True)
def _best_voted(found: np.ndarray, totals: np.ndarray, sizes: np.ndarray, tally: np.ndarray, most: int) -> np.ndarray:
    least = _least_of_best(tally, min(most, sizes.sum()))[0]
    best, count = np.empty(tally[least:].sum() + 1, np.int32), np.uint64(0)
    for part, size in enumerate(sizes):
        rows, sums = found[part], totals[part]
        for at in range(size):
            best[count] = rows[at]
            count += np.uint64(sums[at] >= least)
    return best[:count]
