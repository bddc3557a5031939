"""Centroids for unit vectors."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from flint_colbert.plaid.nearest import Regions, nearest

_SEED = 123
_CENTROIDS_IN_A_REGION = 128
_MANY_CENTROIDS = 16_384


def find_centroids(points: Tensor, count: int, iterations: int) -> Tensor:
    """points: [n, dim] in random order, with n >= count; returns unit centroids [count, dim] on the CPU.

    k-means costs points times centroids, so on a CPU many centroids are found region by region,
    and one pass over all the points then mends the borders.
    """
    regions = count // _CENTROIDS_IN_A_REGION
    if regions < 8 or points.is_cuda:
        return normalize(kmeans(points, count, iterations), dim=1)
    homes = nearest(points, find_centroids(points[: 256 * regions], regions, 2 * iterations))
    sizes = torch.bincount(homes, minlength=regions)
    shares = (sizes.cumsum(0) * count // len(points)).diff(prepend=sizes.new_zeros(1))
    parts = zip(homes.argsort(stable=True).split(sizes.tolist()), shares.tolist(), strict=True)
    centres = normalize(torch.cat([kmeans(points[part], share, iterations) for part, share in parts if share]), dim=1)
    return _recentred(centres, points, assigner(centres))


def _recentred(centres: Tensor, points: Tensor, assign: Callable[[Tensor], Tensor]) -> Tensor:
    """One round of k-means. It sums whole numbers, which a GPU can add in any order to the same result."""
    sums = (centres.float() * 1024).long()  # a centroid that wins no point stays where it is
    for some in points.split(1 << 16):
        sums.index_add_(0, assign(some).to(some.device), (some.float() * 2**30).long())
    return normalize(sums.float(), dim=1)


def assigner(centroids: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from vectors [n, dim] on the CPU to their centroids' numbers."""
    if len(centroids) < _MANY_CENTROIDS:
        return partial(nearest, centroids=centroids)
    return Regions(centroids, normalize(kmeans(centroids, len(centroids) // _CENTROIDS_IN_A_REGION, 8), dim=1))


def kmeans(points: Tensor, count: int, iterations: int) -> Tensor:
    """Centres [count, dim], by whichever faiss is installed if it can work where `points` are."""
    data = points.detach().cpu().float().contiguous().numpy()
    if importlib.util.find_spec("faiss"):
        faiss = importlib.import_module("faiss")
        on_gpu = points.is_cuda and faiss.get_num_gpus() > 0
        if on_gpu == points.is_cuda:  # faiss-cpu would leave a GPU idle
            options = {"niter": iterations, "seed": _SEED, "gpu": on_gpu, "min_points_per_centroid": 1}
            model = faiss.Kmeans(data.shape[1], count, **options)
            model.train(data)
            return torch.from_numpy(model.centroids)
    if points.is_cuda:  # there fastkmeans finds other centres at every run
        centres = points[:count]
        for _ in range(iterations):
            centres = _recentred(centres, points, partial(nearest, centroids=centres))
        return centres.cpu()
    from fastkmeans import FastKMeans

    # fastkmeans seeds the global generators, which are the caller's.
    numpy_state = np.random.get_state()
    with torch.random.fork_rng():
        model = FastKMeans(data.shape[1], count, iterations, gpu=False, seed=_SEED, chunk_size_data=1024)
        model.train(data)
    np.random.set_state(numpy_state)
    return torch.from_numpy(model.centroids)
