"""Train FLINT and its baselines on the same data, and score each before and after.

python experiments/trained_models.py [MODEL ...] [--only train] [--precision int8]
"""

import argparse
import gzip
import time
from dataclasses import replace
from pathlib import Path

import torch
from common import WORK, data, exact_ndcg, row
from transformers import AutoModel, AutoTokenizer

import flint_colbert as flint
from flint_colbert.training.recipe import Recipe
from flint_colbert.training.start import starting_network
from flint_colbert.training.train import train

# This MiniLM has never been trained to make vectors, so any gain is the trainer's.
MINILM = Recipe(
    backbone="cross-encoder/ms-marco-MiniLM-L6-v2",
    ways=1,
    steps=140,
    doc_maxlen=128,
    lr=1e-4,
    pooler_lr=3e-4,
    warmup=0.1,
    dropout=0.0,
    save_every=50,
)
# Its upper layers hold little but a cross-encoder's verdict, and the pooled models learn far faster without them.
LAYERS = 3
LOWER = replace(MINILM, backbone=str(WORK / f"minilm-{LAYERS}"), steps=300, lr=2e-4)
MODELS = {
    "flint": LOWER,
    **{pooler: replace(LOWER, pooler=pooler, pooler_lr=1e-3) for pooler in ("constbert", "tokens", "single")},
    "flint-modernbert": replace(
        MINILM,
        backbone="answerdotai/ModernBERT-base",
        feed_forward=2,
        batch=16,
        steps=340,
        warmup=20,
        lr=5e-5,
        held_out=96,
    ),
}


def save_lower_layers():
    if not Path(LOWER.backbone).exists():
        AutoModel.from_pretrained(MINILM.backbone, num_hidden_layers=LAYERS).save_pretrained(LOWER.backbone)
        AutoTokenizer.from_pretrained(MINILM.backbone).save_pretrained(LOWER.backbone)


def pairs():
    path = WORK / "train-qa.jsonl"
    if not path.exists():
        path.write_bytes(b"".join(gzip.decompress(part.read_bytes()) for part in sorted(data("train-qa").glob("*.gz"))))
    return path


def ndcg(network, precision):
    """By exact MaxSim, with documents cut where they were in training."""
    network.configure(replace(network.settings, doc_maxlen=MINILM.doc_maxlen))
    encoder = flint.Encoder(network, precision=precision)
    return [exact_ndcg(name, encoder) for name in ("scifact", "nfcorpus")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--only", choices=["train", "untrained", "trained"])
    parser.add_argument("--precision", default="auto", help="when scoring")
    arguments = parser.parse_args()
    save_lower_layers()
    row("model", "state", "SciFact", "NFCorpus")
    for name in arguments.models:
        out = WORK / f"trained-{name}"
        if arguments.only != "untrained" and not out.exists():
            started = time.process_time()
            train(pairs(), out, MODELS[name])
            print(f"{name}: {(time.process_time() - started) / 60:.1f} core-minutes")
        if arguments.only in (None, "untrained"):
            row(name, "untrained", *ndcg(starting_network(MODELS[name], torch.device("cpu")), arguments.precision))
        if arguments.only in (None, "trained"):
            row(name, "trained", *ndcg(flint.Encoder.from_pretrained(out).network, arguments.precision))
