"""`maxsim` on the CPU with a backward pass that visits only the vectors that won, a small part of all pairs."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from flint_colbert.model.products import dot_products

_DOCUMENTS_AT_ONCE, _LANES_AT_ONCE = 8, 32


def sparse_maxsim(queries: Tensor, documents: Tensor) -> Tensor:
    """queries: [q, vectors, dim]; documents: [d, vectors, dim]; returns scores [q, d]."""
    maxima: Tensor = _Maxima.apply(queries.flatten(0, 1).contiguous(), documents.contiguous())
    return maxima.unflatten(1, queries.shape[:2]).sum(dim=2).T


class _Maxima(torch.autograd.Function):
    """Each query vector's best dot product in each document, [documents, lanes]."""

    @staticmethod
    def forward(context: Any, lanes: Tensor, documents: Tensor) -> Tensor:
        lanes, documents = lanes.detach(), documents.detach()
        maxima = np.empty((len(documents), len(lanes)), np.float32)
        winners = np.empty(maxima.shape, np.int32)
        for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
            some = slice(start, start + _DOCUMENTS_AT_ONCE)
            _find_winners(dot_products(documents[some], lanes).numpy(), maxima[some], winners[some])
        context.kept = lanes.numpy(), documents.numpy(), winners
        return torch.from_numpy(maxima)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, _send_back(gradient.contiguous().numpy(), *context.kept)))


@njit(cache=True, nogil=True, fastmath=True)
def _find_winners(products: np.ndarray, maxima: np.ndarray, winners: np.ndarray) -> None:
    """products: [documents, vectors, lanes]; the others are [documents, lanes]."""
    for document in range(len(products)):
        best, winner = maxima[document], winners[document]
        best[:], winner[:] = products[document, 0], 0
        for vector in range(1, products.shape[1]):
            row = products[document, vector]
            for lane in range(len(row)):
                wins = row[lane] > best[lane]
                winner[lane] = vector if wins else winner[lane]
                best[lane] = row[lane] if wins else best[lane]


@njit(cache=True, nogil=True, fastmath=True)
def _send_back(
    gradient: np.ndarray, lanes: np.ndarray, documents: np.ndarray, winners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    to_lanes, to_documents = np.zeros_like(lanes), np.zeros_like(documents)
    for start in range(0, len(lanes), _LANES_AT_ONCE):
        for document in range(len(documents)):
            for lane in range(start, min(start + _LANES_AT_ONCE, len(lanes))):
                weight, winner = gradient[document, lane], winners[document, lane]
                _add_scaled(to_lanes[lane], weight, documents[document, winner])
                _add_scaled(to_documents[document, winner], weight, lanes[lane])
    return to_lanes, to_documents


@njit(cache=True, nogil=True, fastmath=True, inline="always")
def _add_scaled(target: np.ndarray, weight: float, vector: np.ndarray) -> None:
    for n in range(len(target)):
        target[n] += weight * vector[n]
