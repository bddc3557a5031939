"""`Indexer.index` for a `FlintConfig`: stock's `CollectionEncoder` encodes, and our builder writes."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from colbert.data import Collection
from colbert.indexing.collection_encoder import CollectionEncoder
from torch import Tensor

from flint_colbert.data.collection import read_documents
from flint_colbert.errors import FlintError, first_line, require_choice
from flint_colbert.folders import absolute
from flint_colbert.index.build import Builder
from flint_colbert.index.layout import require_replaceable
from flint_colbert.index.shelf import Passage
from flint_colbert.index.spool import Encode
from flint_colbert.plugin.checkpoint import FlintCheckpoint
from flint_colbert.plugin.config import FlintConfig
from flint_colbert.progress import Advance

_REMEMBERED = ("index_name", "kmeans_niters", "ncells", "centroid_score_threshold", "ndocs")

_worker: dict[str, CollectionEncoder] = {}


def index(stock: Callable[..., str], self: Any, name: str, collection: Any, overwrite: Any = False) -> str:
    config = self.config
    if not isinstance(config, FlintConfig):
        return stock(self, name, collection, overwrite)
    require_choice("overwrite", overwrite, (True, False, "reuse", "resume", "force_silent_overwrite"))
    config.configure(index_name=name)
    self.index_path = str(config.index_path_)
    path = absolute(self.index_path)
    require_replaceable(path, bool(overwrite))
    documents = read_documents(_passages(collection))
    config.built = None  # a config read from an index may build another
    checkpoint = FlintCheckpoint(self.checkpoint, config, self.verbose)
    config.adopt(checkpoint.encoder.settings)
    remembered = {key: getattr(config, key) for key in _REMEMBERED}
    with _in_process(config, checkpoint) if config.nranks == 1 else _in_workers(config) as encode:
        builder = Builder(checkpoint.encoder, config.nbits, False, False, config.kmeans_niters, encode, remembered)
        builder.build(path, documents, overwrite=bool(overwrite), reuse=overwrite in ("reuse", "resume"))
    return str(self.index_path)


def _passages(collection: Any) -> Iterator[tuple[int, Any]]:
    """Stock reads a file here, so that passage ids stay the line numbers that its users rely on."""
    if isinstance(collection, str | os.PathLike):
        path = os.fspath(collection)
        if not os.path.isfile(path):
            raise FlintError(f"{path} does not exist")
        try:
            collection = Collection.cast(path)
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise FlintError(
                f"{path} is not a .tsv of line numbers and texts, which stock needs ({first_line(error)}); "
                "Index.build and flint index read other ids and formats"
            ) from None
    if isinstance(collection, dict):
        raise FlintError("the stock Indexer takes a list of texts; Index.build takes a mapping of ids to texts")
    return enumerate(collection)


@contextmanager
def _in_process(config: FlintConfig, checkpoint: FlintCheckpoint) -> Iterator[Encode]:
    encoder = CollectionEncoder(config, checkpoint)

    def encode(passages: list[Passage], advance: Advance) -> list[Tensor]:
        checkpoint.advance = advance
        vectors, lengths = encoder.encode_passages([passage.text for passage in passages])
        return list(vectors.split(lengths))

    yield encode


@contextmanager
def _in_workers(config: FlintConfig) -> Iterator[Encode]:
    context = multiprocessing.get_context("spawn")
    ranks = context.SimpleQueue()
    for rank in range(config.nranks):
        ranks.put(rank)
    portable = FlintConfig.from_existing(config)
    portable.collection = None
    portable.assigned.pop("collection", None)

    def encode(passages: list[Passage], advance: Advance) -> list[Tensor]:
        texts = [passage.text for passage in passages]
        size, vectors = -(-len(texts) // config.nranks), []
        for joined, lengths in pool.map(_encode_in_worker, [texts[n : n + size] for n in range(0, len(texts), size)]):
            vectors.extend(torch.from_numpy(joined).split(lengths))
            advance(len(lengths))
        return vectors

    try:
        with ProcessPoolExecutor(config.nranks, context, _start_worker, (portable, ranks)) as pool:
            yield encode
    except BrokenProcessPool:
        raise FlintError(
            "an indexing worker died; it may be out of memory, or the script lacks the "
            '`if __name__ == "__main__":` guard that nranks above 1 needs'
        ) from None


def _start_worker(config: FlintConfig, ranks: Any) -> None:
    rank = ranks.get()
    if config.total_visible_gpus > 0 and config.gpus_:
        torch.cuda.set_device(config.gpus_[rank % len(config.gpus_)])
    torch.set_num_threads(max(1, torch.get_num_threads() // config.nranks))
    _worker["encoder"] = CollectionEncoder(config, FlintCheckpoint(config.checkpoint, config))


def _encode_in_worker(texts: list[str]) -> tuple[np.ndarray, list[int]]:
    vectors, lengths = _worker["encoder"].encode_passages(texts)
    return vectors.half().numpy(), lengths  # an array is pickled; a tensor would go through /dev/shm
