"""Encoding a query and indexing text, against stock ColBERTv2 at the same lengths.

python experiments/encoding_speed.py [--documents N] [--patience X] [--device cuda]
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from colbert import Checkpoint, Indexer
from colbert.infra import ColBERTConfig, Run, RunConfig
from common import dataset, interleaved, row

import flint_colbert as flint
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.model.source import locate

DOC_MAXLEN = 300
ON_A_CPU = ["int8", *(["bfloat16"] if torch.cpu.get_capabilities().get("avx512_bf16") else [])]


def queries(checkpoint, device):
    texts = {32: dataset("scifact").queries.values(), 200: dataset("tomt-books").queries.values()}
    row("tokens", "encoder", "median ms", "against stock")
    for tokens, all_texts in texts.items():
        some = [text for text in all_texts if tokens == 32 or len(text.split()) > tokens][:15]
        stock = Checkpoint(checkpoint, ColBERTConfig(query_maxlen=tokens), verbose=0)
        ways = {"stock": lambda text, stock=stock: stock.queryFromText(text).cpu()}
        for precision in ["auto", "float32", *(ON_A_CPU if device == "cpu" else [])]:
            ours = flint.Encoder.from_pretrained(checkpoint, query_maxlen=tokens, precision=precision, device=device)
            ways[f"auto ({ours.precision})" if precision == "auto" else precision] = ours.encode_queries
        times = interleaved(ways, [[text] for text in some])
        for name, milliseconds in times.items():
            row(tokens, name, f"{milliseconds:.2f}", f"{times['stock'] / milliseconds:.1f}")


def timed(build, patience=0.0):
    """Seconds taken, and whether the build finished before its `patience` ran out. Zero waits for ever."""

    def give_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, patience)
    started, finished = time.perf_counter(), False
    with contextlib.suppress(TimeoutError), contextlib.redirect_stdout(sys.stderr):
        build()
        finished = True
    signal.setitimer(signal.ITIMER_REAL, 0)
    return time.perf_counter() - started, finished


def indexing(checkpoint, count, patience):
    texts = [document.text for document in islice(dataset("scifact").documents(), count)]
    with tempfile.TemporaryDirectory() as root, Run().context(RunConfig(root=root, avoid_fork_if_possible=True)):
        stock, pooled = (kind(doc_maxlen=DOC_MAXLEN, nbits=2) for kind in (ColBERTConfig, flint.FlintConfig))
        builds = {
            "stock Indexer, FlintConfig": lambda: Indexer(checkpoint, pooled).index("pooled", texts),
            "Index.build": lambda: flint.Index.build(Path(root, "ours"), texts, checkpoint, doc_maxlen=DOC_MAXLEN),
        }
        ours = {name: timed(build)[0] for name, build in builds.items()}
        took, finished = timed(lambda: Indexer(checkpoint, stock).index("stock", texts), patience * max(ours.values()))
    bound = "" if finished else "over "
    row(f"indexing {len(texts)} documents", "seconds", "against stock")
    row("stock ColBERTv2", f"{bound}{took:.1f}", "1.0")
    for name, seconds in ours.items():
        row(name, f"{seconds:.1f}", f"{bound}{took / seconds:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=5183, help="how many of SciFact's to index")
    parser.add_argument("--patience", type=float, default=0, help="stop stock at this many times our slower build")
    parser.add_argument("--checkpoint", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    if given.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    flint.register()
    checkpoint = str(locate(given.checkpoint))
    queries(checkpoint, given.device)
    if given.documents:
        indexing(checkpoint, given.documents, given.patience)
