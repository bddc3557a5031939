"""Search latency against overlap with exact MaxSim, for FLINT's scorer, stock PLAID and the peers, in one run.

python experiments/search_speed.py SIZE [--peers PYTHON] [--device cuda] [--rounds N] [--plot FILE]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import WORK, row
from engines import DEFAULT, ENGINES, Peer
from synthetic import QUERIES, Corpus, corpus_arguments, overlap

TOLERANCE = 0.01


def run_engine(name, python, job):
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if job["device"] == "cpu" else {})
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(job, given := Path(scratch, "job.pt"))
        command = [python, Path(__file__).with_name("engines.py"), name, given, result := Path(scratch, "result.json")]
        subprocess.run(command, check=True, stdout=sys.stderr, env=environment)
        return json.loads(result.read_text())


def job_for(corpus, device="cpu", ks=(10, 100, 1000), split="test", rounds=1):
    queries = {kind: [query.clone() for query in corpus.queries(kind, split)] for kind in QUERIES}
    files = {"index": str(corpus.path), "vectors": f"{corpus.path}.vectors.pt"}
    return {**files, "nbits": corpus.nbits, "device": device, "ks": list(ks), "rounds": rounds, "queries": queries}


def build_peers(corpus, python, device):
    job = job_for(corpus, device, ks=())
    if not Path(job["vectors"]).exists():
        torch.save(torch.cat([block.half().cpu() for block in corpus.blocks()]), job["vectors"])
    names = [name for name, engine in ENGINES.items() if issubclass(engine, Peer)]
    for name in names:  # in a process of its own, so that the memory measured later is the search's
        run_engine(name, python, job)
    return names


def benchmark(corpus, peers, device, ks, rounds):
    built, exact = corpus.build(), {kind: corpus.exact(kind) for kind in QUERIES}
    pythons = dict.fromkeys(["FLINT", "stock PLAID"], sys.executable)
    pythons |= dict.fromkeys(build_peers(corpus, peers, device), peers) if peers else {}
    job = job_for(corpus, device, ks, rounds=rounds)
    results = {name: built | run_engine(name, python, job) for name, python in pythons.items()}
    for run in (run for result in results.values() for run in result["runs"]):
        found = run.pop("found")
        run["p50"], run["p99"] = np.percentile(run.pop("seconds"), [50, 99]) * 1000
        run["overlap"], run["recall"] = (overlap(found, exact[run["kind"]], depth) for depth in (10, run["k"]))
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
