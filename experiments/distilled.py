"""Distil a pooler on each collection, with no queries or judgments, and score it by exact MaxSim.

python experiments/distilled.py [DATASET ...] [--pooler constbert] [--minutes N] [--splits [SPLIT ...]]
"""

import argparse

from common import WORK, colbertv2, dataset, row

from flint_colbert.evaluation.evaluate import evaluate
from flint_colbert.training.distill import distill

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=["scifact", "nfcorpus", "tomt-books"])
    parser.add_argument("--pooler", default="latent")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--splits", nargs="*", default=["test"])
    given = parser.parse_args()
    row("data set", "split", "pooler", "nDCG@10")
    for name in given.datasets:
        out = WORK / f"{given.pooler}-{name}"
        if not out.exists():
            print(
                distill(colbertv2(vectors="all"), out, dataset(name).corpus, pooler=given.pooler, minutes=given.minutes)
            )
        for split in given.splits:
            row(name, split, given.pooler, evaluate(dataset(name, split), colbertv2(out), exact=True)["nDCG@10"])
