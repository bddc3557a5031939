"""Find each vector's centroid."""

import numpy as np
import torch
from torch import Tensor

from flint_colbert.model.products import dot_products

_VECTORS_AT_ONCE = 1 << 16
# A vector searches the regions whose heads are closest, and within a margin of cosine of the closest.
_MOST_REGIONS, _MARGIN = 12, 0.1


def nearest(vectors: Tensor, centroids: Tensor) -> Tensor:
    """For each of vectors [n, dim], the centroid with the largest dot product. The result is on the CPU."""
    if vectors.is_cuda:
        across, rows = centroids.to(vectors.device, torch.half).T, max(1, (1 << 28) // len(centroids))
        return torch.cat([(some.half() @ across).argmax(dim=1) for some in vectors.split(rows)]).cpu()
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
        self._centroids = [centroids[members].float().T.contiguous().numpy() for members in self._members]

    def __call__(self, vectors: Tensor) -> Tensor:
        return torch.cat([self._search(some.float()) for some in vectors.split(_VECTORS_AT_ONCE)])

    def _search(self, vectors: Tensor) -> Tensor:
        closeness, last = dot_products(vectors, self._heads).numpy(), -min(_MOST_REGIONS, len(self._heads))
        closest = np.partition(closeness, last, axis=1)[:, last:]
        least = np.maximum(closest[:, 0], closest.max(axis=1) - _MARGIN)
        searched, points = np.ascontiguousarray((closeness >= least[:, None]).T), vectors.numpy()
        codes, best = np.zeros(len(vectors), np.int64), np.full(len(vectors), -np.inf, np.float32)
        for rows, members, centroids in zip(map(np.flatnonzero, searched), self._members, self._centroids, strict=True):
            if len(rows):
                products = points[rows] @ centroids  # oneDNN would compile a kernel for every shape
                winners = products.argmax(axis=1)
                scores = products[np.arange(len(rows)), winners]
                better = scores > best[rows]
                codes[rows[better]], best[rows[better]] = members[winners[better]], scores[better]
        return torch.from_numpy(codes)
