"""The score: for each query vector its best dot product with a document vector, summed."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flint_colbert.model.products import dot_products
from flint_colbert.model.settings import Side

_PRODUCTS_AT_ONCE = 1 << 21
_VECTORS_IN_A_GROUP = 2048


def stack(texts: Sequence[Tensor], side: Side) -> Tensor:
    """Join [vectors, dim] tensors into [texts, most vectors, dim], filled so that no score changes.

    Queries are filled with zeros, and documents with their first vector.
    """
    lengths = torch.tensor([len(text) for text in texts])
    if lengths.min() == lengths.max():
        return torch.stack(list(texts))  # padding's backward pass copies the whole gradient once for each text
    padded = pad_sequence(list(texts), batch_first=True)
    if side == "query":
        return padded
    filling = (torch.arange(padded.shape[1]) >= lengths[:, None]).to(padded.device)
    return torch.where(filling[..., None], padded[:, :1], padded)


def maxsim(queries: Tensor, documents: Tensor) -> Tensor:
    """queries: [q, vectors, dim]; documents: [d, vectors, dim]; returns scores [q, d]."""
    rows = queries.flatten(0, 1)
    step = max(1, _PRODUCTS_AT_ONCE // (len(rows) * documents.shape[1]))
    best = (_best(dot_products(some, rows)) for some in documents.split(step))
    return torch.cat([part.unflatten(1, queries.shape[:2]).sum(dim=2) for part in best]).T


def ragged_maxsim(
    queries: Sequence[Tensor], documents: Tensor, score: Callable[[Tensor, Tensor], Tensor] = maxsim
) -> Tensor:
    """For queries of any lengths. Each vector is scored as a query of its own, so that no work goes on filling."""
    best = score(torch.cat(list(queries)).to(documents.dtype)[:, None], documents).float()
    return torch.segment_reduce(best, "sum", lengths=torch.tensor([len(query) for query in queries]))


def score_all(queries: Sequence[Tensor], documents: Sequence[Tensor]) -> Tensor:
    """`maxsim` for many texts of any length, grouped so that little work goes on filling."""
    scores = torch.empty(len(queries), len(documents))
    query_groups = list(_similar_lengths(queries, "query"))
    for columns, some_documents in _similar_lengths(documents, "document"):
        for rows, some_queries in query_groups:
            scores[rows[:, None], columns] = maxsim(some_queries, some_documents).float().cpu()
    return scores


def _similar_lengths(texts: Sequence[Tensor], side: Side) -> Iterator[tuple[Tensor, Tensor]]:
    order = torch.tensor([len(text) for text in texts]).argsort(descending=True)
    while len(order):
        group, order = order.tensor_split([max(1, _VECTORS_IN_A_GROUP // len(texts[int(order[0])]))])
        yield group, stack([texts[n] for n in group.tolist()], side)


def _best(products: Tensor) -> Tensor:
    # `max` saves only its indices for the backward pass; `amax` is faster where there is none.
    return products.max(dim=1).values if products.requires_grad else products.amax(dim=1)


def mean_cosine(documents: Sequence[Tensor]) -> Tensor:
    """The mean cosine between two vectors of one document. Near 1 they are copies: the model has collapsed."""
    several = [vectors.float() for vectors in documents if len(vectors) > 1]
    cosines = [(v.sum(dim=0).square().sum() - len(v)) / (len(v) * (len(v) - 1)) for v in several]
    return torch.stack(cosines).mean() if cosines else documents[0].new_zeros(())
