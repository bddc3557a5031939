"""What each part of the anchor pooler adds, or each share of BM25, by exact MaxSim on train and dev splits.

python experiments/ablation.py [--hybrid]
"""

import sys
from unittest.mock import patch

import bm25s
import numpy as np
import torch
from common import colbertv2, dataset, ndcg, row

from flint_colbert.index import hybrid
from flint_colbert.index.words import terms
from flint_colbert.model import anchor
from flint_colbert.model.maxsim import score_all
from flint_colbert.model.settings import SIDES

SPLITS = {"scifact": "train", "nfcorpus": "dev", "tomt-books": "dev"}
PARTS = ["rarity", "ECHO_DISCOUNT", "CONTRAST", "BALANCING", "SEPARATION", "boost"]
WITHOUT = {"nothing": [], **{part.lower(): [part] for part in PARTS}, "all": PARTS}
SHARES = (0.1, 0.2, 0.3, 0.4, 0.5)


def scores(sides, without=()):
    def pooled(side, texts):
        weighed, boosted = "rarity" not in without, None if "boost" in without else side
        return [anchor.pool_anchors([v], 32, [r] if weighed else None, boosted)[0] for v, r in texts]

    with patch.dict(vars(anchor), dict.fromkeys(without, 0)):
        return score_all(*map(pooled, SIDES, sides))


def fused(semantic, queries, documents):
    model = bm25s.BM25()
    model.index(terms(documents), show_progress=False)
    lexical = [model.get_scores(query or [""]) for query in terms(queries)]
    for share in SHARES:
        with patch.object(hybrid, "BM25_SHARE", share):
            yield torch.tensor(np.stack([hybrid.fuse(a, a, b, b) for a, b in zip(semantic, lexical, strict=True)]))


if __name__ == "__main__":
    encoder, fuses = colbertv2(), "--hybrid" in sys.argv
    row(*(["BM25's share", *SHARES] if fuses else ["without", *WITHOUT]))
    for name, split in SPLITS.items():
        judged = dataset(name, split, most=400)
        queries, documents = list(judged.queries.values()), [document.text for document in judged.documents()]
        sides = encoder.read(queries, "query"), encoder.read(documents, "document")
        tried = (
            fused(scores(sides).numpy(), queries, documents) if fuses else (scores(sides, w) for w in WITHOUT.values())
        )
        row(f"{name}, {split}", *(ndcg(judged, some) for some in tried))
