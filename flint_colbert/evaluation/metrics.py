"""Ranking quality, by trec_eval's definitions."""

from collections.abc import Iterable

import ir_measures
from ir_measures import RR, R, nDCG

from flint_colbert.data.dataset import Judgments

Run = dict[str, dict[str, float]]

DEPTH = 1000
_MEASURES = {"nDCG@10": nDCG @ 10, "MRR@10": RR @ 10, "R@100": R @ 100, "R@1000": R @ DEPTH}


def score_run(run: Run, judgments: Judgments) -> dict[str, float]:
    """Means over the judged queries; one with no hits counts as zero."""
    ranked = {query: dict(_countable(query, run.get(query, {}), grades)) for query, grades in judgments.items()}
    means = ir_measures.calc_aggregate(_MEASURES.values(), judgments, ranked)
    return {name: float(means[measure]) for name, measure in _MEASURES.items()}


def _countable(query: str, hits: dict[str, float], grades: dict[str, int]) -> Iterable[tuple[str, float]]:
    """BEIR drops the hit whose id is the query's. Where that is the judged answer, the ids only coincide."""
    return ((key, score) for key, score in hits.items() if key != query or grades.get(key, 0) > 0)
