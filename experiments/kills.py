"""Kill writers at random moments. Each must leave the old index or the new one, whole, and the next must succeed.

python experiments/kills.py [KILLS] [--checkpoint C]
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import flint_colbert as flint
from flint_colbert.index import store
from flint_colbert.index.info import describe

OLD = {f"d{n}": f"bap {n}" for n in range(12)}
NEW = {f"d{n}": f"dor {n}" for n in range(10, 16)}
WRITES = {
    "build": (None, OLD, lambda path, encoder: flint.Index.build(path, OLD, encoder)),
    "overwrite": (OLD, NEW, lambda path, encoder: flint.Index.build(path, NEW, encoder, overwrite=True)),
    "add": (OLD, OLD | NEW, lambda path, encoder: flint.Index.open(path, encoder).add(NEW)),
    "delete": (OLD, dict(list(OLD.items())[1:]), lambda path, encoder: flint.Index.open(path, encoder).delete(["d0"])),
}


def held(path, encoder):
    if not path.exists():
        return None
    describe(path, verify=True)
    return {hit.id: hit.text for hit in flint.Index.open(path, encoder).search("bap", k=99)}


def run(write, path, encoder, seconds=None):
    """In a child process, which is killed after `seconds` if they are given."""
    started = time.perf_counter()
    if not (child := os.fork()):
        try:
            write(path, encoder)
        finally:
            os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=200)
    parser.add_argument("--checkpoint", default="colbert-ir/colbertv2.0", help="a tiny one spends its time writing")
    given, chance, outcomes = parser.parse_args(), random.Random(0), Counter()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # thread pools do not survive a fork
    store.CHUNK_ROWS, encoder = 5, flint.Encoder.from_pretrained(given.checkpoint, device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        start = flint.Index.build(Path(scratch, "start"), OLD, encoder).path
        for name, (old, new, write) in WRITES.items():
            takes = None
            for trial in range(given.kills // len(WRITES) + 1):
                path = Path(scratch, f"{name}-{trial}", "index")
                if old:
                    shutil.copytree(start, path)
                took = run(write, path, encoder, takes and chance.uniform(0, 1.1 * takes))
                found = held(path, encoder)
                assert found == new or (takes and found == old), (name, trial, found)
                outcomes[name, "new" if found == new else "old"] += bool(takes)
                takes = takes or took  # the first trial is only timed
                if found == old:
                    write(path, encoder)
                    assert held(path, encoder) == new and list(path.parent.iterdir()) == [path], (name, trial)
    print(dict(outcomes))
