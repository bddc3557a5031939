"""Distil a pooler on each collection, with no judgments, and score it and its teacher by exact MaxSim.

python experiments/distilled.py [DATASET ...] [--pooler constbert] [--minutes N] [--learn-from train] [--splits ...]
"""

import argparse
import json

from common import WORK, colbertv2, dataset, row

from flint_colbert.evaluation.evaluate import evaluate
from flint_colbert.training.distill import distill


def write_queries(name, split):
    """A file of that split's queries, less any that the test split asks too."""
    path, tested = WORK / f"{name}-{split}.jsonl", set(dataset(name).queries.values())
    queries = [{"_id": key, "text": text} for key, text in dataset(name, split).queries.items() if text not in tested]
    path.write_text("".join(json.dumps(query) + "\n" for query in queries))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=["scifact", "nfcorpus", "tomt-books"])
    parser.add_argument("--pooler", default="latent")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--learn-from", choices=["train"], help="also learn from this split's queries")
    parser.add_argument("--splits", nargs="*", default=["test"])
    given = parser.parse_args()
    row("data set", "split", "pooler", "nDCG@10", "token-level", "share")
    for name in given.datasets:
        out = WORK / f"{given.pooler}-{name}-{given.learn_from or 'alone'}"
        if not out.exists():
            texts = dataset(name).corpus, given.learn_from and write_queries(name, given.learn_from)
            print(distill(colbertv2(vectors="all"), out, *texts, pooler=given.pooler, minutes=given.minutes))
        for split in given.splits:
            encoders = colbertv2(out), colbertv2(vectors="all")
            ours, tokens = (evaluate(dataset(name, split), encoder, exact=True)["nDCG@10"] for encoder in encoders)
            row(name, split, given.pooler, f"{ours:.4f}", f"{tokens:.4f}", f"{ours / tokens:.1%}")
