"""`maxsim` on the CPU with a backward pass that visits only the vectors that won, a small part of all pairs."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from flint_colbert.model.products import dot_products

_DOCUMENTS_AT_ONCE = 8


def sparse_maxsim(queries: Tensor, documents: Tensor) -> Tensor:
    """queries: [q, vectors, dim]; documents: [d, vectors, dim]; returns scores [q, d]."""
    scores: Tensor = _SparseMaxSim.apply(queries.contiguous(), documents.contiguous())
    return scores


class _SparseMaxSim(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, documents: Tensor) -> Tensor:
        queries, documents = queries.detach(), documents.detach()
        lanes = queries.flatten(0, 1)
        maxima = np.empty((len(documents), len(lanes)), np.float32)
        winners = np.empty(maxima.shape, np.int32)
        for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
            some = slice(start, start + _DOCUMENTS_AT_ONCE)
            _find_winners(dot_products(documents[some], lanes).numpy(), maxima[some], winners[some])
        context.kept = queries.numpy(), documents.numpy(), winners.reshape(len(documents), len(queries), -1)
        return torch.from_numpy(maxima).view(len(documents), len(queries), -1).sum(dim=2).T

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
    gradient: np.ndarray, queries: np.ndarray, documents: np.ndarray, winners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    to_queries, to_documents = np.zeros_like(queries), np.zeros_like(documents)
    for query in range(len(queries)):
        for document in range(len(documents)):
            weight = gradient[query, document]
            for lane, winner in enumerate(winners[document, query]):
                _add_scaled(to_queries[query, lane], weight, documents[document, winner])
                _add_scaled(to_documents[document, winner], weight, queries[query, lane])
    return to_queries, to_documents


@njit(cache=True, nogil=True, fastmath=True, inline="always")
def _add_scaled(target: np.ndarray, weight: float, vector: np.ndarray) -> None:
    for n in range(len(target)):
        target[n] += weight * vector[n]
