"""Put the tuned scorer behind one stock `Searcher`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from colbert.searcher import Searcher
from torch import Tensor

from flint_colbert.errors import FlintError, require_count
from flint_colbert.folders import absolute
from flint_colbert.model.runtime import choose_device
from flint_colbert.plaid.codec import Codec
from flint_colbert.plaid.files import map_index
from flint_colbert.plaid.packed import Chunk, PackedVectors
from flint_colbert.plugin.config import FlintConfig
from flint_colbert.plugin.register import register
from flint_colbert.search.scorer import Effort, Scorer


def accelerate(searcher: Searcher) -> Searcher:
    """Make this `Searcher`, and no other, search with our scorer. Returns it."""
    if not isinstance(searcher, Searcher):
        raise FlintError(f"accelerate takes a colbert.Searcher, not a {type(searcher).__name__}")
    if not isinstance(searcher.dense_search, _DenseSearch):
        searcher.dense_search = _DenseSearch(searcher.ranker, searcher.config)
    return searcher


def open_searcher(folder: Path, checkpoint: str | None, precision: str | None, accelerated: bool) -> Searcher:
    """A stock `Searcher` that needs no collection. `precision` is None for an index that stock built."""
    register()
    config = FlintConfig(precision=precision) if precision else None
    searcher = Searcher(str(folder), checkpoint, None if config else [""], config, verbose=0)
    return accelerate(searcher) if accelerated else searcher


class _DenseSearch:
    def __init__(self, ranker: Any, config: Any) -> None:
        self._ranker, self._config = ranker, config
        self._current = ranker.ivf, _scorer(ranker)

    def __call__(
        self,
        Q: Tensor,
        k: int = 10,
        filter_fn: Callable[[Tensor], Tensor] | None = None,
        pids: Sequence[int] | None = None,
    ) -> tuple[list[int], list[int], list[float]]:
        require_count("k", k)
        if self._current[0] is not self._ranker.ivf:  # stock's IndexUpdater has added or removed passages
            self._current = self._ranker.ivf, _scorer(self._ranker)
        scorer = self._current[1]
        among = None if pids is None else np.asarray(pids.cpu() if isinstance(pids, Tensor) else list(pids))
        if filter_fn is not None:
            offered = torch.tensor(scorer.rows if among is None else scorer.checked(among))
            among = filter_fn(offered.cuda() if self._ranker.use_gpu else offered).cpu().numpy()
        # Stock's settings can ask for more effort. They never ask for less: stock writes its own into the config.
        least = Effort.default(k, len(scorer.rows))
        effort = Effort(
            max(least.cells, self._config.ncells or 0), max(least.shortlist, (self._config.ndocs or 0) // 4)
        )
        rows, scores = scorer.search(Q.squeeze(0) if Q.dim() == 3 else Q, k, among, effort)
        return rows.tolist(), list(range(1, len(rows) + 1)), scores.tolist()


def _scorer(ranker: Any) -> Scorer:
    """A scorer over the tensors that stock has loaded, so that memory holds one copy."""
    if ranker.load_index_with_mmap:  # stock maps its files from the wrong offset
        vectors = map_index(absolute(ranker.index_path))
    else:
        stock, count = ranker.codec, int(ranker.doclens.sum())
        codec = Codec(
            stock.centroids.cpu().half(), stock.bucket_cutoffs.cpu().float(), stock.bucket_weights.cpu().float()
        )
        chunk = Chunk(ranker.embeddings.codes[:count], ranker.embeddings.residuals[:count], ranker.doclens.numpy())
        lengths = ranker.ivf.lengths.cpu()
        vectors = PackedVectors(codec, [chunk], ranker.ivf.tensor[: lengths.sum()].cpu().int(), lengths)
    listed = np.zeros(len(vectors), bool)
    listed[vectors.ivf.numpy()] = True  # stock removes a passage from the inverted lists alone
    return Scorer(vectors, np.flatnonzero(listed).astype(np.int32), choose_device(None if ranker.use_gpu else "cpu"))
