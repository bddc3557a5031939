"""`maxsim` on the CPU with a backward pass that visits only the vectors that won, a small part of all pairs."""

from itertools import product
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from flint_colbert.model.products import dot_products

_DOCUMENTS_AT_ONCE, _LANES_AT_ONCE, _DOCUMENTS_SENT_BACK = 32, 256, 8  # what stays in a core's cache
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}


def sparse_maxsim(queries: Tensor, documents: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """queries: [q, vectors, dim]; documents: [d, vectors, dim]; returns scores [q, d]. Products are in `dtype`."""
    maxima: Tensor = _Maxima.apply(queries.flatten(0, 1).contiguous(), documents.contiguous(), dtype)
    return maxima.unflatten(1, queries.shape[:2]).sum(dim=2).T


class _Maxima(torch.autograd.Function):
    """Each query vector's best dot product in each document, [documents, lanes]."""

    @staticmethod
    def forward(context: Any, lanes: Tensor, documents: Tensor, dtype: torch.dtype) -> Tensor:
        lanes, documents = lanes.detach(), documents.detach()
        maxima = torch.empty(len(documents), len(lanes), dtype=dtype)
        bits = maxima.view(_BITS[dtype]).numpy()
        winners, rows, columns = np.empty_like(bits), documents.to(dtype), lanes.to(dtype)
        for document, lane in product(range(0, len(rows), _DOCUMENTS_AT_ONCE), range(0, len(lanes), _LANES_AT_ONCE)):
            tile = slice(document, document + _DOCUMENTS_AT_ONCE), slice(lane, lane + _LANES_AT_ONCE)
            bits[tile], winners[tile] = _best(dot_products(rows[tile[0]], columns[tile[1]]).view(_BITS[dtype]).numpy())
        context.kept = lanes.numpy(), documents.numpy(), winners
        return maxima.float()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.from_numpy, _send_back(gradient.contiguous().numpy(), *context.kept)), None


@njit(cache=True, nogil=True)
def _best(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maxima of [documents, vectors, lanes] over vectors, and their places.

    Numba has no bfloat16, so floats come and go as their bits.
    """
    maxima = products[:, 0].copy()
    winners = np.zeros_like(maxima)
    for document in range(len(products)):
        best, winner = maxima[document], winners[document]
        for vector in range(1, products.shape[1]):
            row = products[document, vector]
            for lane in range(len(row)):
                new, old = row[lane], best[lane]
                wins = (new > old) != ((new & old) < 0)  # the bits of two negative floats sort backwards
                winner[lane] = vector if wins else winner[lane]
                best[lane] = new if wins else old
    return maxima, winners


@njit(cache=True, nogil=True, fastmath=True)
def _send_back(
    gradient: np.ndarray, lanes: np.ndarray, documents: np.ndarray, winners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    to_lanes, to_documents = np.zeros_like(lanes), np.zeros_like(documents)
    for start in range(0, len(documents), _DOCUMENTS_SENT_BACK):
        for lane in range(len(lanes)):
            for document in range(start, min(start + _DOCUMENTS_SENT_BACK, len(documents))):
                weight, winner = gradient[document, lane], winners[document, lane]
                _add_scaled(to_lanes[lane], weight, documents[document, winner])
                _add_scaled(to_documents[document, winner], weight, lanes[lane])
    return to_lanes, to_documents


@njit(cache=True, nogil=True, fastmath=True, inline="always")
def _add_scaled(target: np.ndarray, weight: float, vector: np.ndarray) -> None:
    for n in range(len(target)):
        target[n] += weight * vector[n]
