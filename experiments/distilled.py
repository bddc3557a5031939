"""Distil a pooler on each collection, with no judgments, and score it and its teacher by exact MaxSim.

python experiments/distilled.py [DATASET ...] [--pooler constbert] [--minutes N] [--learn-from train] [--splits ...]
                                [--seeds 0 1 2]
"""

import argparse
import json
from functools import cache
from itertools import product

from common import WORK, colbertv2, dataset, exact_ndcg, row

from flint_colbert.training.distill import distill


def write_queries(name, split):
    """A file of that split's queries, less any that the test split asks too."""
    path, tested = WORK / f"{name}-{split}.jsonl", set(dataset(name).queries.values())
    queries = [{"_id": key, "text": text} for key, text in dataset(name, split).queries.items() if text not in tested]
    path.write_text("".join(json.dumps(query) + "\n" for query in queries))
    return path


@cache
def token_level(name, split):
    return exact_ndcg(name, colbertv2(vectors="all"), split)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=["scifact", "nfcorpus", "tomt-books"])
    parser.add_argument("--pooler", default="latent")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--learn-from", choices=["train"], help="also learn from this split's queries")
    parser.add_argument("--splits", nargs="*", default=["test"])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    given = parser.parse_args()
    row("data set", "split", "pooler", "seed", "nDCG@10", "token-level", "share")
    settings = {"pooler": given.pooler, "minutes": given.minutes}
    for name, seed in product(given.datasets, given.seeds):
        out = WORK / f"{given.pooler}-{name}-{given.learn_from or 'alone'}-{given.minutes:g}-{seed}"
        if not out.exists():
            texts = dataset(name).corpus, given.learn_from and write_queries(name, given.learn_from)
            print(distill(colbertv2(vectors="all"), out, *texts, seed=seed, **settings))
        for split in given.splits:
            ours, tokens = exact_ndcg(name, colbertv2(out), split), token_level(name, split)
            row(name, split, given.pooler, seed, f"{ours:.4f}", f"{tokens:.4f}", f"{ours / tokens:.1%}")
