"""Ranking quality, by trec_eval's definitions."""

from itertools import islice

import numpy as np
from ir_measures import RR, R, nDCG, pytrec_eval

from flint_colbert.data.dataset import Dataset
from flint_colbert.data.judgments import Judgments

Run = dict[str, dict[str, float]]

DEPTH = 1000
_MEASURES = {"nDCG@10": (nDCG @ 10, 10), "MRR@10": (RR, 10), "R@100": (R @ 100, 100), "R@1000": (R @ DEPTH, DEPTH)}


def depth(dataset: Dataset) -> int:
    """Hits to ask for: one more for the hit that is the query itself, and several passages a document for MaxP."""
    return 4 * DEPTH if dataset.parents else DEPTH + 1


def counted(run: Run, dataset: Dataset) -> Run:
    """The hits that the data set's rules count, in trec_eval's order and with the scores that a run file holds."""
    result = {}
    for query in dataset.queries:
        best: dict[str, float] = {}
        for key, score in run.get(query, {}).items():
            document = dataset.parents.get(key, key)
            best[document] = max(round(score, 6), best.get(document, -np.inf))
        # Where the query's own id is its judged answer, the ids only coincide.
        if dataset.drops_self and dataset.judgments.get(query, {}).get(query, 0) <= 0:
            best.pop(query, None)
        result[query] = dict(sorted(best.items(), key=lambda hit: hit[::-1], reverse=True)[:DEPTH])
    return result


def by_query(run: Run, judgments: Judgments) -> dict[str, np.ndarray]:
    """Each measure for each judged query of a `counted` run. One with no hits scores zero."""
    result = {}
    for name, (measure, most) in _MEASURES.items():
        cut = {query: dict(islice(hits.items(), most)) for query, hits in run.items() if hits}
        values = {found.query_id: found.value for found in pytrec_eval.iter_calc([measure], judgments, cut)}
        result[name] = np.array([values.get(query, 0.0) for query in judgments])
    return result


def score_run(run: Run, dataset: Dataset) -> dict[str, float]:
    """Means over the judged queries."""
    return {name: float(values.mean()) for name, values in by_query(counted(run, dataset), dataset.judgments).items()}
