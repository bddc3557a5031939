"""Fuse MaxSim with BM25, each in deviations from the query's usual score."""

import numpy as np
from torch import Tensor

from flint_colbert.search.scorer import Found, Scorer

BM25_SHARE = 0.4  # chosen on train and dev splits by experiments/ablation.py

_SPARE = 100  # rows beyond k that each side puts forward
_BACKGROUND = 256  # rows that show a query's usual MaxSim


def search_hybrid(scorer: Scorer, query: Tensor, lexical: np.ndarray, k: int, among: np.ndarray | None) -> Found:
    """`lexical` is the BM25 score of every row."""
    allowed = scorer.rows if among is None else scorer.checked(among)
    if not len(allowed):
        return allowed, np.empty(0, np.float32)
    by_words = allowed[np.argpartition(-lexical[allowed], min(k + _SPARE, len(allowed) - 1))[: k + _SPARE]]
    rows = np.union1d(scorer.search(query, k + _SPARE, among)[0], by_words[lexical[by_words] > 0])
    background = scorer.rows[:: -(-len(scorer.rows) // _BACKGROUND)]
    semantic, usual = np.split(scorer.score(query, np.concatenate([rows, background])), [len(rows)])
    scores = fuse(semantic, usual, lexical[rows], lexical[scorer.rows])
    order = np.argsort(-scores, kind="stable")[:k]
    return rows[order], scores[order]


def fuse(semantic: np.ndarray, usual: np.ndarray, lexical: np.ndarray, usual_lexical: np.ndarray) -> np.ndarray:
    return (1 - BM25_SHARE) * _deviations(semantic, usual) + BM25_SHARE * _deviations(lexical, usual_lexical)


def _deviations(scores: np.ndarray, usual: np.ndarray) -> np.ndarray:
    return np.asarray((scores - usual.mean()) / max(usual.std(), 1e-3))
