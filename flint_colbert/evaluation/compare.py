"""Run several systems on one data set, and hold each against the first."""

import random
from itertools import islice
from typing import Any

import numpy as np

from flint_colbert.data.dataset import Dataset
from flint_colbert.errors import require_count
from flint_colbert.evaluation import latency, paired
from flint_colbert.evaluation.cache import Cache
from flint_colbert.evaluation.engines import Engine, is_existing_index, prepare
from flint_colbert.evaluation.metrics import Run, by_query, counted, depth
from flint_colbert.evaluation.systems import System
from flint_colbert.model.source import locate
from flint_colbert.progress import progress

Report = dict[str, Any]

_MOVERS = 5


def compare(
    name: str, dataset: Dataset, systems: list[System], cache: Cache, k: int = 10, timed: int = 100
) -> tuple[Report, list[Run]]:
    """Quality is scored to depth 1,000. Latency is that of `timed` of the queries, asking for `k` hits."""
    require_count("timed", timed)
    for system in systems:  # so that a missing checkpoint shows before hours go on the others
        if system.kind != "bm25" and not is_existing_index(system):
            locate(system.checkpoint)
    engines = [prepare(system, dataset, cache) for system in systems]
    runs = [counted(_run(engine, dataset, cache), dataset) for engine in engines]
    scores = [by_query(run, dataset.judgments) if dataset.judgments else {} for run in runs]
    texts = random.Random(0).sample(list(dataset.queries.values()), min(timed, len(dataset.queries)))
    times, by_length = latency.time_queries(engines, texts, k), latency.time_lengths(engines, texts, k)
    results = []
    for n, (system, engine) in enumerate(zip(systems, engines, strict=True)):
        result: Report = {"name": system.name, "description": engine.description, "index_bytes": engine.size}
        result["quality"] = {
            measure: {"mean": float(values.mean()), **(paired.difference(values, scores[0][measure]) if n else {})}
            for measure, values in scores[n].items()
        }
        result["overlap@10"] = _overlap(runs[n], runs[0])
        result["latency_ms"] = {
            step: latency.summary(ours) | (paired.speed_up(ours, first) if n else {})
            for (step, ours), first in zip(_steps(times[n]).items(), _steps(times[0]).values(), strict=True)
        }
        result["ms_by_words"] = {step: values.tolist() for step, values in _steps(by_length[n]).items()}
        if n and dataset.judgments:
            result |= _movers(dataset, scores[n]["nDCG@10"], scores[0]["nDCG@10"])
        results.append(result)
    for result in results[1:]:
        result["verdict"] = _verdict(result, results[0])
    counts = {"documents": dataset.size, "queries": len(dataset.queries), "timed_queries": len(texts), "k": k}
    return {"dataset": name, **counts, "words": list(latency.LENGTHS), "systems": results}, runs


def _run(engine: Engine, dataset: Dataset, cache: Cache) -> Run:
    encoded, run = engine.encode_all(list(dataset.queries.values()), cache), {}
    with progress("Searching", len(encoded)) as advance:
        for (key, text), query in zip(dataset.queries.items(), encoded, strict=True):
            run[key] = engine.search(text, query, depth(dataset))
            advance(1)
    return run


def _steps(milliseconds: np.ndarray) -> dict[str, np.ndarray]:
    return {"encoding": milliseconds[:, 0], "search": milliseconds[:, 1], "total": milliseconds.sum(axis=1)}


def _overlap(run: Run, first: Run) -> float:
    tops = ((set(islice(run[key], 10)), set(islice(hits, 10))) for key, hits in first.items())
    return float(np.mean([len(ours & theirs) / len(theirs) if theirs else not ours for ours, theirs in tops]))


def _movers(dataset: Dataset, ours: np.ndarray, first: np.ndarray) -> Report:
    rows = [
        {"id": key, "text": dataset.queries[key], "nDCG@10": float(mine), "first": float(theirs)}
        for key, mine, theirs in zip(dataset.judgments, ours, first, strict=True)
    ]
    order = np.argsort(ours - first, kind="stable")
    return {
        "gained": [rows[n] for n in order[::-1][:_MOVERS] if ours[n] > first[n]],
        "lost": [rows[n] for n in order[:_MOVERS] if ours[n] < first[n]],
    }


def _verdict(result: Report, first: Report) -> list[str]:
    sentences = []
    for measure, gap in result["quality"].items():
        interval = "" if gap["low"] is None else f", 95% interval {gap['low']:+.3f} to {gap['high']:+.3f}"
        judged = ("higher" if gap["difference"] > 0 else "lower") if gap["significant"] else "within noise"
        sentences.append(f"{measure} is {judged} ({gap['difference']:+.3f}{interval}).")
    if not sentences:
        sentences.append(f"With no judgments, quality is unknown; {result['overlap@10']:.0%} of the top 10 is shared.")
    for step, label in {"search": "Search time", "total": "End-to-end time"}.items():
        ratio = result["latency_ms"][step]["speed_up"]
        judged = f"{max(ratio, 1 / ratio):.1f}x {'shorter' if ratio > 1 else 'longer'}"
        sentences.append(f"{label} is {judged if result['latency_ms'][step]['significant'] else 'within noise'}.")
    ratio = result["index_bytes"] / first["index_bytes"]
    size = f"{max(ratio, 1 / ratio):.1f}x {'larger' if ratio > 1 else 'smaller'}"
    return [*sentences, f"The index is {'about the same size' if size.startswith('1.0x') else size}."]
