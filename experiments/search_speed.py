"""Search latency against overlap with exact MaxSim, for FLINT's scorer, stock PLAID and the peers, in one run.

python experiments/search_speed.py SIZE [--peers PYTHON] [--device cuda] [--rounds N] [--plot FILE]
"""

import json
import sys
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
import torch
from common import WORK, row
from engines import DEFAULT, ENGINES, Peer, running
from synthetic import QUERIES, QUERY_COUNT, Corpus, corpus_arguments, overlap

TOLERANCE = 0.01
TURNS, WARM_UP, BATCH = 5, 2, 50


def job_for(corpus, device):
    queries = {kind: [query.clone() for query in corpus.queries(kind)] for kind in QUERIES}
    files = {"index": str(corpus.path), "vectors": f"{corpus.path}.vectors.pt"}
    return {**files, "nbits": corpus.nbits, "device": device, "queries": queries}


def build_peers(corpus, python, job):
    if not Path(job["vectors"]).exists():
        torch.save(torch.cat([block.half().cpu() for block in corpus.blocks()]), job["vectors"])
    names = [name for name, engine in ENGINES.items() if issubclass(engine, Peer)]
    for name in names:  # in a process of its own, so that the memory measured later is the search's
        with running(name, python, job):
            pass
    return names


def take_turns(engines, kind, k):
    """Time every query once at each setting of each engine.

    Turns are short, so a busy spell of the machine slows all engines alike. Neighbouring settings get different
    queries, so none finds its documents in the cache.
    """
    shares = np.arange(QUERY_COUNT).reshape(TURNS, -1, 1).tolist()
    runs = {
        name: [{"kind": kind, "k": k, "setting": setting, "timed": {}} for setting in call("settings", k)]
        for name, call in engines.items()
    }
    for turn, (name, call) in product(range(TURNS), engines.items()):
        time.sleep(0.05)  # the last engine's threads stop spinning
        for n, run in enumerate(runs[name], turn):
            batches = shares[(n - 1) % TURNS][-WARM_UP:] + shares[n % TURNS]
            answers = call("time", kind, batches, k, run["setting"])[WARM_UP:]
            run["timed"] |= {number: answer for (number,), answer in zip(batches[WARM_UP:], answers, strict=True)}
    for name, call in engines.items():
        runs[name][0]["per_second"] = BATCH / call("time", kind, [range(BATCH)], k, DEFAULT)[0][0]
    return runs


def summary(rounds, exact):
    """One setting's figures. The median is of each query's median, and the p99 of every timing."""
    run, numbers = rounds[0], range(QUERY_COUNT)
    milliseconds = 1000 * np.array([[one["timed"][n][0] for n in numbers] for one in rounds])
    found = [run["timed"][n][1][0] for n in numbers]
    figures = {key: run[key] for key in ("kind", "k", "setting")}
    figures["p50"], figures["p99"] = np.median(np.median(milliseconds, axis=0)), np.percentile(milliseconds, 99)
    figures["overlap"], figures["recall"] = (overlap(found, exact[run["kind"]], depth) for depth in (10, run["k"]))
    return figures | {"per_second": np.median([one.get("per_second", 0) for one in rounds])}


def benchmark(corpus, peers, device, ks, rounds):
    built, exact, job = corpus.build(), {kind: corpus.exact(kind) for kind in QUERIES}, job_for(corpus, device)
    pythons = dict.fromkeys(["FLINT", "stock PLAID"], sys.executable)
    pythons |= dict.fromkeys(build_peers(corpus, peers, job), peers) if peers else {}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(running(name, python, job)) for name, python in pythons.items()}
        sweeps = [[take_turns(engines, kind, k) for kind, k in product(QUERIES, ks)] for _ in range(rounds)]
        results = {name: built | call("costs") for name, call in engines.items()}
    for name, result in results.items():
        runs = ([run for turns in sweep for run in turns[name]] for sweep in sweeps)
        result["runs"] = [summary(same, exact) for same in zip(*runs, strict=True)]
    return results


def matching(result, like):
    return [run for run in result["runs"] if (run["kind"], run["k"]) == (like["kind"], like["k"])]


def speed_up(ours, run):
    """Against our fastest setting whose overlap is within the tolerance; zero if none is."""
    good = [mine for mine in matching(ours, run) if mine["overlap"] >= run["overlap"] - TOLERANCE]
    return max((run["p50"] / mine["p50"] for mine in good), default=0.0)


def report(results):
    ours = results["FLINT"]
    row("engine, at its defaults", "queries", "k", "p50 ms", "p99 ms", "a second", "overlap", "recall@k", "p50 / ours")
    for name, result in results.items():
        for run in (run for run in result["runs"] if run["setting"] == DEFAULT):
            times = f"{run['p50']:.2f}", f"{run['p99']:.2f}", round(run["per_second"])
            ratio = f"{run['p50'] / matching(ours, run)[0]['p50']:.1f}"
            row(name, run["kind"], run["k"], *times, run["overlap"], run["recall"], ratio)
    print()
    row("engine", "our least speed-up at equal overlap", "build s", "size MB", "search memory MB")
    for name, result in results.items():
        least = "" if result is ours else f"{min(speed_up(ours, run) for run in result['runs']):.1f}"
        megabytes = (round(result[key] / 1e6) for key in ("bytes", "peak_bytes"))
        row(name, least, round(result["build_seconds"]), *megabytes)
    print(f"\nOur build peaked at {ours['build_peak_bytes'] / 1e9:.1f} GB. Stock searched the same files.")


def plot(results, title, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(2, 2, figsize=(9, 6.5), sharex="row", layout="constrained")
    for pair, (k, label) in zip(axes, {10: "overlap with the exact top 10", 1000: "Recall@1000"}.items(), strict=True):
        for axis, kind in zip(pair, QUERIES, strict=True):
            for name, result in results.items():
                runs = sorted(matching(result, {"kind": kind, "k": k}), key=lambda run: run["p50"])
                axis.plot([run["p50"] for run in runs], [run["recall"] for run in runs], "o-", label=name)
            axis.set(xscale="log", xlabel="median search, ms", ylabel=label, title=f"{kind} queries, k={k}")
            axis.xaxis.set_major_formatter("{x:g}")
            axis.grid(alpha=0.3)
    axes[0, 0].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = corpus_arguments(__doc__)
    parser.add_argument("--peers", help="the python of an environment with fast-plaid and xtr-warp-rs")
    parser.add_argument("--ks", type=int, nargs="*", default=[10, 100, 1000])
    parser.add_argument("--rounds", type=int, default=3, help="a query's time is its median over this many sweeps")
    parser.add_argument("--plot")
    given = parser.parse_args()
    corpus = Corpus(given.size, given.checkpoint, given.vectors, given.nbits, given.device)
    results = benchmark(corpus, given.peers, given.device, given.ks, given.rounds)
    (WORK / f"search-{corpus.path.name}.json").write_text(json.dumps(results))
    report(results)
    if given.plot:
        plot(results, f"{corpus.size:,} documents, V={corpus.vectors}, {corpus.nbits} bits", given.plot)
