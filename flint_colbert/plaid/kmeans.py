"""k-means by whichever faiss is installed, or by fastkmeans where there is none."""

import importlib
import importlib.util

import numpy as np
import torch
from torch import Tensor

_SEED = 123


def kmeans(points: Tensor, count: int, iterations: int) -> Tensor:
    """points: [n, dim] with n >= count; returns centres [count, dim]."""
    data = points.detach().cpu().float().contiguous().numpy()
    if importlib.util.find_spec("faiss"):
        faiss = importlib.import_module("faiss")
        on_gpu = torch.cuda.is_available() and faiss.get_num_gpus() > 0
        # faiss-cpu on a machine with a GPU would leave the GPU idle.
        if on_gpu or not torch.cuda.is_available():
            options = {"niter": iterations, "seed": _SEED, "gpu": on_gpu, "min_points_per_centroid": 1}
            model = faiss.Kmeans(data.shape[1], count, **options)
            model.train(data)
            return torch.from_numpy(model.centroids)
    from fastkmeans import FastKMeans

    # fastkmeans seeds the global generators, which are the caller's.
    numpy_state = np.random.get_state()
    with torch.random.fork_rng():
        rows = 51_200 if torch.cuda.is_available() else 1024
        model = FastKMeans(data.shape[1], count, iterations, gpu=torch.cuda.is_available(), seed=_SEED, chunk_size_data=rows)
        model.train(data)
    np.random.set_state(numpy_state)
    return torch.from_numpy(model.centroids)
