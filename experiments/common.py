"""What the experiments share: where data and caches are, and a cache of token states.

FLINT_DATA names a folder of data sets (see README.md here). FLINT_WORK names a folder for caches and models.
"""

import hashlib
import os
import sqlite3
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import flint_colbert as flint
from flint_colbert.data.dataset import Dataset
from flint_colbert.evaluation.evaluate import evaluate
from flint_colbert.evaluation.metrics import by_query, counted
from flint_colbert.model.settings import DEFAULT_CHECKPOINT

WORK = Path(os.environ.get("FLINT_WORK", "~/.cache/flint-colbert")).expanduser()
WORK.mkdir(parents=True, exist_ok=True)


def data(name):
    if "FLINT_DATA" not in os.environ:
        raise SystemExit("Set FLINT_DATA to the folder of data sets; see experiments/README.md")
    return Path(os.environ["FLINT_DATA"], name)


def dataset(name, split="test", most=None):
    """With `most`, only that many of its queries."""
    whole = Dataset.open(data(name), split)
    return replace(
        whole, **{part: dict(islice(getattr(whole, part).items(), most)) for part in ("queries", "judgments")}
    )


def token_level_index(name):
    if not (path := WORK / "indexes" / f"tokens-{name}").exists():
        flint.Index.build(path, data(name), colbertv2(vectors="all"))
    return path


def colbertv2(checkpoint=DEFAULT_CHECKPOINT, device="cpu", **settings):
    """An encoder on ColBERTv2's frozen backbone, which on a CPU encodes each text once across all experiments."""
    encoder = flint.Encoder.from_pretrained(checkpoint, precision="auto", device=device, **settings)
    if device == "cpu":
        encoder.states = CachedStates(encoder.states, encoder.precision)
    return encoder


class CachedStates:
    def __init__(self, states, precision):
        self.states, self.dtype = states, getattr(torch, precision.replace("int8", "float32"))
        self.database = sqlite3.connect(WORK / f"states-{precision}.sqlite", timeout=600)
        self.database.execute("PRAGMA journal_mode = WAL")
        self.database.execute("CREATE TABLE IF NOT EXISTS states (key BLOB PRIMARY KEY, value BLOB)")

    def __call__(self, tokens):
        rows = torch.stack([tokens.ids, tokens.attended.long()], dim=1).numpy()
        keys = [hashlib.sha1(row.tobytes()).digest() for row in rows]
        found = [self.database.execute("SELECT value FROM states WHERE key = ?", (key,)).fetchone() for key in keys]
        if missing := [n for n, row in enumerate(found) if row is None]:
            states = self.states(type(tokens)(*(tensor[missing] for tensor in tokens)))
            with self.database:
                for n, one in zip(missing, states, strict=True):
                    found[n] = (one.view(torch.uint8).numpy().tobytes(),)
                    self.database.execute("INSERT OR IGNORE INTO states VALUES (?, ?)", (keys[n], *found[n]))
        joined = torch.frombuffer(bytearray().join(row[0] for row in found), dtype=self.dtype)
        return joined.view(*tokens.ids.shape, -1)


def exact_ndcg(name, encoder, split="test"):
    return evaluate(dataset(name, split), encoder, exact=True)["nDCG@10"]


def ndcg(judged, scores):
    return float(ndcg_by_query(judged, scores).mean())


def ndcg_by_query(judged, scores):
    """scores: [queries, documents], in the data set's order."""
    ids, (values, rows) = [document.id for document in judged.documents()], scores.topk(11)
    hits = (
        dict(zip([ids[n] for n in some], best, strict=True)) for some, best in zip(rows, values.tolist(), strict=True)
    )
    return by_query(counted(dict(zip(judged.queries, hits, strict=True)), judged), judged.judgments)["nDCG@10"]


def interleaved(ways, inputs):
    """The median milliseconds of each function in `ways`, which take turns on each input after a warm-up."""
    seconds = {name: [] for name in ways}
    for given in [inputs[0], *inputs]:
        for name, work in ways.items():
            started = time.perf_counter()
            work(given)
            seconds[name].append(time.perf_counter() - started)
    return {name: 1000 * float(np.median(times[1:])) for name, times in seconds.items()}


def row(*cells):
    """Print one row of a Markdown table."""
    shown = (f"{cell:.3f}" if isinstance(cell, float | np.floating) else str(cell) for cell in cells)
    print("|", " | ".join(shown), "|", flush=True)
