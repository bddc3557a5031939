"""BM25 for hybrid search. bm25s indexes each chunk, and a query's terms are weighed by their rarity in all."""

import importlib
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from flint_colbert.index.shelf import Shelf
from flint_colbert.model.rarity import idf
from flint_colbert.plaid.files import read_file, write_file

_importing = threading.Lock()


@cache
def import_bm25s() -> Any:
    """Out of sight of JAX. bm25s would start it, and JAX then takes three quarters of a GPU's memory."""
    modules: dict[str, Any] = sys.modules
    with _importing:
        hidden, modules["jax.lax"] = modules.get("jax.lax"), None
        try:
            return importlib.import_module("bm25s")
        finally:
            del modules["jax.lax"]
            if hidden:
                modules["jax.lax"] = hidden


def terms(texts: Sequence[str]) -> list[list[str]]:
    """English stems, without stop words."""
    import Stemmer

    bm25s, stemmer = import_bm25s(), Stemmer.Stemmer("english")
    return list(bm25s.tokenize(list(texts), stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False))


def words_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.words.pt"


def write_words(folder: Path, number: int, shelf: Shelf) -> None:
    """For each term in the order of its hash: the rows that have it, and its BM25 weight there before rarity."""
    from scipy.sparse import csc_array

    passages = list(shelf.passages(list(range(shelf.size)), 0))
    split = terms([passage.text for passage in passages])
    hashes, matrix = np.empty(0, np.int64), csc_array((len(passages), 0), dtype=np.float32)
    if any(split):
        model = import_bm25s().BM25()
        model.index(split, create_empty_token=False, show_progress=False)
        hashes = _hashes(sorted(model.vocab_dict, key=model.vocab_dict.get))
        parts = tuple(model.scores[name] for name in ("data", "indices", "indptr"))
        matrix = csc_array(parts, shape=(len(passages), len(hashes)))[:, hashes.argsort()]
    holders = np.diff(matrix.indptr)
    weights = (matrix.data / idf(holders, len(passages)).repeat(holders)).astype(np.float32)
    rows = np.array([passage.row for passage in passages], np.int32)[matrix.indices]
    write_file(words_path(folder, number), tuple(map(torch.tensor, (np.sort(hashes), matrix.indptr, rows, weights))))


class Words:
    def __init__(self, folder: Path, first_rows: np.ndarray, live: int) -> None:
        stored = (read_file(words_path(folder, number)) for number in range(len(first_rows) - 1))
        self._chunks = [[tensor.numpy() for tensor in tensors] for tensors in stored]
        self._first_rows, self._live = first_rows, live

    def scores(self, text: str) -> np.ndarray:
        """The BM25 score of every row."""
        counts = Counter(terms([text])[0])
        asked, scores = _hashes(list(counts)), np.zeros(self._first_rows[-1], np.float32)
        # A term that a chunk lacks starts and ends at the same place.
        spans = [
            [starts[hashes.searchsorted(asked, side)] for side in ("left", "right")]
            for hashes, starts, _, _ in self._chunks
        ]
        factors = idf(np.diff(spans, axis=1).sum(axis=(0, 1)), self._live) * list(counts.values())
        for (_, _, rows, weights), span, first in zip(self._chunks, spans, self._first_rows, strict=False):
            for start, end, factor in zip(*span, factors.astype(np.float32), strict=True):
                np.add.at(scores[first:], rows[start:end], weights[start:end] * factor)
        return scores


def _hashes(words: list[str]) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(word.encode()) for word in words], np.uint64).view(np.int64)
