"""Find each vector's centroid."""

import numpy as np
import torch
from torch import Tensor

from flint_colbert.model.products import dot_products

_VECTORS_AT_ONCE = 1 << 16
# A region is searched if its head's cosine is within this of the best head's.
_MARGIN = 0.2


def nearest(vectors: Tensor, centroids: Tensor) -> Tensor:
    """For each of vectors [n, dim], the centroid with the largest dot product."""
    if torch.cuda.is_available():
        across, rows = centroids.cuda().half().T, max(1, (1 << 28) // len(centroids))
        return torch.cat([(some.cuda().half() @ across).argmax(dim=1) for some in vectors.split(rows)]).cpu()
    centroids, rows = centroids.float(), max(128, (1 << 21) // len(centroids))
    products = (dot_products(some.float(), centroids).numpy() for some in vectors.split(rows))
    return torch.from_numpy(np.concatenate([some.argmax(axis=1) for some in products]))  # faster than torch's


class Regions:
    """`nearest`, or nearly, among many centroids: each belongs to a head, and only those of close heads are tried."""

    def __init__(self, centroids: Tensor, heads: Tensor) -> None:
        homes = nearest(centroids, heads)
        used, sizes = homes.unique(return_counts=True)
        self._heads = heads[used].float()
        self._members = [part.numpy() for part in homes.argsort(stable=True).split(sizes.tolist())]
        self._centroids = [centroids[members].float() for members in self._members]

    def __call__(self, vectors: Tensor) -> Tensor:
        return torch.cat([self._search(some.float()) for some in vectors.split(_VECTORS_AT_ONCE)])

    def _search(self, vectors: Tensor) -> Tensor:
        closeness = dot_products(self._heads, vectors).numpy()
        searched = closeness >= closeness.max(axis=0) - _MARGIN
        codes, best = np.zeros(len(vectors), np.int64), np.full(len(vectors), -np.inf, np.float32)
        for rows, members, centroids in zip(map(np.flatnonzero, searched), self._members, self._centroids, strict=True):
            if len(rows):
                products = dot_products(vectors.index_select(0, torch.from_numpy(rows)), centroids).numpy()
                winners = products.argmax(axis=1)
                scores = products[np.arange(len(rows)), winners]
                better = scores > best[rows]
                codes[rows[better]], best[rows[better]] = members[winners[better]], scores[better]
        return torch.from_numpy(codes)
