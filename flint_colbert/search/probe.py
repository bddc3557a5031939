"""Kernels that choose rows: from the inverted lists by their votes, and from candidates by their estimates."""

import numpy as np
from numba import njit, prange

from flint_colbert.kernels.cores import share_out
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import highest, load, prefetch
from flint_colbert.search.candidates import BLOCK, GROUP

# A list votes for its rows by how far its level stands above that of an unrelated centroid.
UNRELATED_LEVEL, MOST_VOTES = 100, 4095

_RUN = 16  # rows whose top vote is kept, so that choosing skips most of them
_STRETCH = 1 << 13  # runs
_LISTS_AHEAD, _LINES_AHEAD, _RUNS_AHEAD = 3, 6, 8


@njit(cache=True, nogil=True)
def _least_of_best(tally: np.ndarray, count: int) -> tuple[int, int]:
    """The least of the `count` largest numbers that `tally` counts, and how many of those equal it."""
    least, room = len(tally) - 1, count
    while tally[least] < room:
        room -= tally[least]
        least -= 1
    return least, room


@njit(inline="always")
def _tally(values: np.ndarray, top: int) -> np.ndarray:
    tally = np.zeros(top + 1, np.int32)
    for value in values:
        tally[np.uint32(value)] += 1
    return tally


@njit(cache=True, nogil=True)
def best_positions(values: np.ndarray, count: int, top: int) -> np.ndarray:
    """Positions, in order, of the `count` largest whole numbers of at most `top`. Earlier ones win ties."""
    least, room = _least_of_best(_tally(values, top), min(count, len(values)))
    positions, found = np.empty(min(count, len(values)), np.int64), 0
    for position, value in enumerate(values):
        if value >= least and (value > least or room > 0):
            room -= value == least
            positions[found] = position
            found += 1
    return positions


def weigh_lists(
    table: np.ndarray, peaks: np.ndarray, lanes: int, cells: int, centroids: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """The lists that are among some query vector's best `cells`, in order, and each one's vote."""
    picks = np.full((lanes, cells), -1, np.int64)
    share_out(_pick_some, _pick_parts, threads, table, peaks, centroids, picks)
    return _merge(np.sort(picks, axis=None))


@njit(cache=True, nogil=True)
def _pick_some(
    table: np.ndarray, peaks: np.ndarray, centroids: int, picks: np.ndarray, claims: np.ndarray, thread: int
) -> None:
    """A pick is a list's number times 256, plus its level. A place that none fills stays negative."""
    lanes, cells = picks.shape
    found, levels = np.empty(cells * GROUP + 1, np.int64), np.empty(cells * GROUP + 1, np.uint8)
    for query in claim_jobs(claims, thread, lanes, 2):
        block, lane = divmod(query, BLOCK)
        tops = peaks[block, :, lane].copy()
        groups, count = best_positions(tops, cells, 255), np.uint64(0)
        least = tops[groups].min() if len(groups) == cells else 0  # `cells` lists reach it
        for group in groups:
            for cell in range(np.uint64(group * GROUP), np.uint64(min((group + 1) * GROUP, centroids))):
                found[count], levels[count] = cell, table[block, cell, lane]
                count += np.uint64(levels[count] >= least)
        for n, best in enumerate(best_positions(levels[:count], cells, 255)):
            picks[query, n] = found[best] * 256 + levels[best]


@njit(cache=True, nogil=True, parallel=True)
def _pick_parts(table: np.ndarray, peaks: np.ndarray, centroids: int, picks: np.ndarray, claims: np.ndarray) -> None:
    for thread in prange(len(claims)):
        _pick_some(table, peaks, centroids, picks, claims, np.int64(thread))


@njit(cache=True, nogil=True)
def _merge(picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    opened, weights, count = np.empty(picks.size, np.int64), np.zeros(picks.size, np.int32), 0
    for pick in picks:
        if pick >= 0:
            count += count == 0 or opened[count - 1] != pick >> 8
            opened[count - 1] = pick >> 8
            weights[count - 1] += max((pick & 255) - UNRELATED_LEVEL, 1)
    return opened[:count], weights[:count]


def most_voted(
    opened: np.ndarray, weights: np.ndarray, ivf: np.ndarray, starts: np.ndarray, rows: int, most: int, threads: int
) -> np.ndarray:
    """The `most` rows with the most votes and any that tie with them, in order. See `reference.probed_rows`."""
    votes = np.empty((-(-rows // _RUN), _RUN), np.uint16)
    tops, tallies = np.empty(len(votes), np.uint16), np.zeros((threads, MOST_VOTES + 1), np.int32)
    share_out(_count_part, _count_parts, threads, opened, weights, ivf, starts, votes, tops, tallies)
    return _best_voted(votes, tops, tallies, most)


@njit(cache=True, nogil=True)
def _count_part(
    opened: np.ndarray, weights: np.ndarray, ivf: np.ndarray, starts: np.ndarray, votes: np.ndarray, tops: np.ndarray,
    tallies: np.ndarray, claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    """Lists are in the order of their rows, so votes are counted for a cache-sized stretch of rows at a time."""
    parts, ends = len(tallies), starts[opened + 1]
    for part in claim_jobs(claims, thread, parts, 1):
        first, last, places = len(votes) * part // parts, len(votes) * (part + 1) // parts, starts[opened]
        if first:
            _advance(places, ends - places, ivf, first * _RUN)
        for start in range(first, last, _STRETCH):
            end = min(start + _STRETCH, last)
            votes.ravel()[start * _RUN : end * _RUN] = 0
            _count(weights, ivf, places, ends, votes.ravel(), end * _RUN)
            for run in range(np.uint64(start), np.uint64(end)):
                tops[run] = highest(load(votes, run * np.uint64(_RUN), _RUN))
            for top in tops[start:end]:
                tallies[part, top] += 1


@njit(inline="always")
def _advance(places: np.ndarray, lengths: np.ndarray, ivf: np.ndarray, row: int) -> None:
    """Move each place to `row` in its list. The binary searches keep in step, so their waits for memory overlap."""
    while lengths.any():
        for n, length in enumerate(lengths):
            if length:
                places[n] += (ivf[np.uint64(places[n] + length // 2)] < row) * (length - length // 2)
                lengths[n] = length // 2


@njit(inline="always")
def _count(
    weights: np.ndarray, ivf: np.ndarray, places: np.ndarray, ends: np.ndarray, votes: np.ndarray, end: int
) -> None:
    """Add each list's weight to its rows before `end`."""
    for n, weight in enumerate(weights):
        soon = np.int64(ivf.ctypes.data) + 4 * places[min(n + _LISTS_AHEAD, len(weights) - 1)]
        for line in range(0, 64 * _LINES_AHEAD, 64):
            prefetch(soon + line)
        place, last = np.uint64(places[n]), np.uint64(ends[n])
        while place < last and ivf[place] < end:
            row = np.uint32(ivf[place])
            votes[row] = min(votes[row] + weight, MOST_VOTES)
            place += np.uint64(1)
        places[n] = place


@njit(cache=True, nogil=True, parallel=True)
def _count_parts(
    opened: np.ndarray, weights: np.ndarray, ivf: np.ndarray, starts: np.ndarray, votes: np.ndarray, tops: np.ndarray,
    tallies: np.ndarray, claims: np.ndarray,
) -> None:  # fmt: skip
    for thread in prange(len(claims)):
        _count_part(opened, weights, ivf, starts, votes, tops, tallies, claims, np.int64(thread))


@njit(cache=True, nogil=True)
def _best_voted(votes: np.ndarray, tops: np.ndarray, tallies: np.ndarray, most: int) -> np.ndarray:
    """The best `most` runs each hold a row with their top, so no row under the least of those can be wanted."""
    least = max(1, _least_of_best(tallies.sum(axis=0), most)[0]) if most <= len(tops) else 1
    runs, count = _reaching(tops, least), np.uint64(0)
    rows = np.empty(len(runs) * _RUN + 1, np.uint32)
    for n, run in enumerate(runs):
        prefetch(np.int64(votes.ctypes.data) + 2 * _RUN * np.int64(runs[min(n + _RUNS_AHEAD, len(runs) - 1)]))
        for member in range(_RUN):
            rows[count] = run * _RUN + member
            count += np.uint64(votes[run, member] >= least)
    totals = votes.ravel()[rows[:count]]
    least = _least_of_best(_tally(totals, MOST_VOTES), min(most, len(totals)))[0]
    return rows[_reaching(totals, least)].view(np.int32)


@njit(inline="always")
def _reaching(values: np.ndarray, least: int) -> np.ndarray:
    """Their positions, found without a branch, which would be mispredicted."""
    positions, count = np.empty(len(values) + 1, np.uint32), np.uint64(0)
    for position, value in enumerate(values):
        positions[count] = position
        count += np.uint64(value >= least)
    return positions[:count]
