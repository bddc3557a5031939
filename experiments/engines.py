"""One search engine in a process of its own, run by search_speed.py. The peers' environment has only torch."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import numpy as np
import torch

DEFAULT = "default"


class Ours:
    def __init__(self, job):
        import flint_colbert as flint

        self.scorer = flint.Index.open(job["index"], device=job["device"]).scorer

    def settings(self, k):
        sweep = [(2, 12), (4, 20), (6, 28), (8, 36), (12, 64), (16, 128), (24, 256), (40, 1024), (80, 4096)]
        return [DEFAULT, *({"cells": cells, "shortlist": k + more} for cells, more in sweep)]

    def search(self, queries, k, setting):
        from flint_colbert.search.scorer import Effort

        effort = None if setting == DEFAULT else Effort(**setting)
        return [rows for rows, _ in self.scorer.search_many(queries, k, effort=effort)]


class Stock:
    def __init__(self, job):
        from colbert import Searcher

        import flint_colbert as flint

        flint.register()
        self.searcher = Searcher(job["index"], verbose=0)

    def settings(self, k):
        """Its own choice for k, and its choices for larger k."""
        sweep = [(100, 2, 0.45, 1024), (1000, 4, 0.4, 4096)]
        names = "ncells", "centroid_score_threshold", "ndocs"
        return [DEFAULT, *(dict(zip(names, values, strict=True)) for most, *values in sweep if k == 10 < most)]

    def search(self, queries, k, setting):
        unset = dict.fromkeys(["ncells", "centroid_score_threshold", "ndocs"])
        self.searcher.configure(**(unset if setting == DEFAULT else setting))
        return [self.searcher.dense_search(query[None], k)[0] for query in queries]


class Peer:
    """Builds its own index, once, from the same vectors."""

    def __init__(self, job):
        path = Path(f"{job['index']}-{type(self).__name__}")
        self.device, self.engine = job["device"], self.open(str(path), job["device"])
        record = path.with_name(f"{path.name}.json")
        if not record.exists():
            started = clock(self.device)
            self.create(list(torch.load(job["vectors"], mmap=True).float()), job["nbits"])
            size = sum(file.stat().st_size for file in path.rglob("*"))
            record.write_text(json.dumps({"build_seconds": clock(self.device) - started, "bytes": size}))
        self.built = json.loads(record.read_text())

    def search(self, queries, k, setting):
        options = self.options(len(queries)) | ({} if setting == DEFAULT else setting)
        found = self.engine.search(torch.stack(queries), top_k=k, show_progress=False, **options)
        return [[row for row, _ in hits] for hits in found]


class FastPlaid(Peer):
    def open(self, path, device):
        from fast_plaid import search

        return search.FastPlaid(path, device=device)

    def create(self, documents, nbits):
        self.engine.create(documents, nbits=nbits)

    def options(self, queries):
        return {"n_processes": torch.get_num_threads()} if queries > 1 and self.device == "cpu" else {}

    def settings(self, k):
        sweep = [(1, 256), (2, 1024), (4, 4096)] if k == 10 else [(1, 4 * k)]
        return [DEFAULT, *({"n_ivf_probe": probes, "n_full_scores": scored} for probes, scored in sweep)]


class Warp(Peer):
    def __init__(self, job):
        super().__init__(job)
        self.engine.load(self.device)

    def open(self, path, device):
        from xtr_warp import XTRWarp

        return XTRWarp(path, device)

    def create(self, documents, nbits):
        self.engine.create(documents, self.device, nbits=nbits, show_progress=False)

    def options(self, queries):
        return {"num_threads": torch.get_num_threads()}

    def settings(self, k):
        return [DEFAULT, *({"nprobe": probes} for probes in ([2, 32, 128] if k == 10 else [32]))]


ENGINES = {"FLINT": Ours, "stock PLAID": Stock, "fast-plaid": FastPlaid, "xtr-warp-rs": Warp}


def clock(device):
    """Seconds of work: those of one core for a CPU, and those on the wall for a GPU."""
    return time.process_time() if device == "cpu" else time.perf_counter()


def peak_memory():
    """This process's, in bytes. `getrusage` would count its parent's too."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def timed(engine, queries, k, setting):
    """The seconds that one call takes, and the rows that it finds."""
    started = time.perf_counter()
    found = engine.search(queries, k, setting)
    return time.perf_counter() - started, [np.asarray(rows).tolist() for rows in found]


def serve(engine, queries, line):
    """Answer each call on `line` until it closes."""
    calls = {
        "settings": engine.settings,
        "time": lambda kind, batches, *rest: [timed(engine, [queries[kind][n] for n in b], *rest) for b in batches],
        "costs": lambda: {"peak_bytes": peak_memory(), **getattr(engine, "built", {})},
    }
    with contextlib.suppress(EOFError):
        while True:
            name, *arguments = line.recv()
            line.send(calls[name](*arguments))


@contextlib.contextmanager
def running(name, python, job):
    """Yields a function that makes one of `serve`'s calls."""

    def call(*message):
        line.send(message)
        return line.recv()

    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if job["device"] == "cpu" else {})
    with tempfile.NamedTemporaryFile() as given:
        torch.save(job, given.name)
        line, far = Pipe()
        command = [python, __file__, name, given.name, str(far.fileno())]
        with subprocess.Popen(command, stdout=sys.stderr, env=environment, pass_fds=[far.fileno()]), line:
            far.close()
            call("costs")  # returns once the engine is ready
            yield call


if __name__ == "__main__":
    job = torch.load(sys.argv[2])
    serve(ENGINES[sys.argv[1]](job), job["queries"], Connection(int(sys.argv[3])))
