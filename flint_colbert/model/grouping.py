"""The anchor pooler's choices: which tokens are merged, and in what shares.

They need only the products of a text's tokens with each other, and are many small steps, so a CPU kernel makes them
on any device.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit, prange

from flint_colbert.kernels.cores import cores, share_out
from flint_colbert.kernels.jobs import claim_jobs

# Cosines and weights are rounded to whole numbers, so that a tie stays exact and the earlier token wins it.
_ONE, _HEAVIEST = 1 << 18, 1 << 10
_TINY = 1e-24


class Texts(NamedTuple):
    products: np.ndarray  # float32 [texts, tokens, tokens]
    weights: np.ndarray  # float32 [texts, tokens]
    lengths: np.ndarray
    contrast: float
    balancing: int


class Groups(NamedTuple):
    shares: np.ndarray  # [texts, vectors, tokens]
    totals: np.ndarray  # [texts, vectors]: each group's weight
    lost: np.ndarray  # [texts, vectors]: how much of that cancels out in the group's sum


def group_tokens(texts: Texts, vectors: int) -> Groups:
    """Each text has more tokens than `vectors`."""
    count, tokens = texts.weights.shape
    groups = Groups(np.zeros((count, vectors, tokens), np.float32), *np.empty((2, count, vectors), np.float32))
    with cores(count > 1) as threads:
        share_out(_group_part, _group_parts, threads, texts, groups)
    return groups


@njit(cache=True, nogil=True)
def _group_part(texts: Texts, groups: Groups, claims: np.ndarray, thread: int) -> None:
    for text in claim_jobs(claims, thread, len(texts.lengths), 1):
        products, weights = texts.products[text], texts.weights[text, : texts.lengths[text]]
        cosines = _cosines_apart(products, len(weights), texts.contrast)
        homes = _nearest(cosines, pick(cosines, _whole(weights), groups.totals.shape[1]))
        for group in range(groups.totals.shape[1]):
            figures = _balance(products, weights, homes, group, texts.balancing, groups.shares[text, group])
            groups.totals[text, group], groups.lost[text, group] = figures


@njit(cache=True, nogil=True, parallel=True)
def _group_parts(texts: Texts, groups: Groups, claims: np.ndarray) -> None:
    for thread in prange(len(claims)):
        _group_part(texts, groups, claims, np.int64(thread))


@njit(nogil=True, error_model="numpy")
def _whole(weights: np.ndarray) -> np.ndarray:
    return np.ceil(weights / weights.max() * np.float32(_HEAVIEST)).astype(np.int32)


@njit(nogil=True, error_model="numpy")
def _cosines_apart(products: np.ndarray, length: int, contrast: float) -> np.ndarray:
    """The tokens' cosines, once `contrast` of their mean is taken from each."""
    offsets, scales = np.zeros(length), np.empty(length)
    for token in range(length):
        for other in range(length):
            offsets[other] += products[token, other]
    offsets = contrast / length * (offsets - contrast / 2 * offsets.mean())
    for token in range(length):
        scales[token] = np.sqrt(_ONE / max(products[token, token] - 2 * offsets[token], _TINY))
    cosines = np.empty((length, length), np.int32)
    for token in range(length):
        row, offset, scale = cosines[token], offsets[token], scales[token]
        for other in range(length):
            row[other] = np.int32(np.rint((products[token, other] - offset - offsets[other]) * scale * scales[other]))
        row[token] = _ONE
    return cosines


@njit(nogil=True)
def pick(cosines: np.ndarray, weights: np.ndarray, vectors: int) -> np.ndarray:
    """Greedy facility location. Gains only shrink, so only the leader's needs computing again."""
    length, picks = len(weights), np.empty(vectors, np.int64)
    covered, computed_at = np.full(length, -_ONE, np.int32), np.full(length, -1)
    # A bound on each token's gain, times `length`, less its position: the largest names the leader.
    bounds = np.arange(0, -length, -1) + 4 * _ONE * _HEAVIEST * length * length
    for step in range(vectors):
        while True:
            top = bounds[0]
            for token in range(length):
                top = max(top, bounds[token])
            best = -top % length
            row = cosines[best]
            if computed_at[best] == step:
                break
            gain = np.int64(0)
            for token in range(length):
                gain += np.uint32(max(np.int32(row[token] - covered[token]), np.int32(0)) * weights[token])
            bounds[best], computed_at[best] = gain * length - best, step
        for token in range(length):
            covered[token] = max(covered[token], row[token])
        picks[step], bounds[best] = best, -length
    return picks


@njit(nogil=True)
def _nearest(cosines: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """Each token's group. A pick that duplicates an earlier one still heads a group of its own."""
    groups, best = np.zeros(len(cosines), np.int32), cosines[picks[0]].copy()
    for group, head in enumerate(picks):
        for token in range(len(best)):
            if cosines[head, token] > best[token]:
                groups[token], best[token] = group, cosines[head, token]
    for group, head in enumerate(picks):
        groups[head] = group
    return groups


@njit(nogil=True, error_model="numpy")
def _balance(
    products: np.ndarray, weights: np.ndarray, homes: np.ndarray, group: int, rounds: int, shares: np.ndarray
) -> tuple[float, float]:
    """Fill one group's `shares`. Returns its weight, and how much of that cancels out before it is balanced."""
    members = np.flatnonzero(homes == group)
    served, total = np.empty(len(members)), 0.0
    for token in members:
        shares[token] = weights[token]
        total += weights[token]
    length = _serve(products, members, shares, served)
    lost = total - length
    for done in range(rounds):
        if done:
            length = _serve(products, members, shares, served)
        for n, token in enumerate(members):
            shares[token] = np.sqrt(shares[token] * weights[token] * (1.05 - served[n] / length))
    return total, lost


@njit(nogil=True)
def _serve(products: np.ndarray, members: np.ndarray, shares: np.ndarray, served: np.ndarray) -> float:
    """Fill `served` with each member's product with their weighted sum. Returns that sum's length."""
    square = 0.0
    for n, token in enumerate(members):
        product = 0.0
        for other in members:
            product += products[token, other] * shares[other]
        served[n] = product
        square += product * shares[token]
    return math.sqrt(max(square, _TINY))
