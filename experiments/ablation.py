"""What each part of the anchor pooler adds, by exact MaxSim on the splits that its settings were chosen on.

python experiments/ablation.py
"""

from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import torch
from common import colbertv2, dataset, ndcg, row

from flint_colbert.model import anchor
from flint_colbert.model.maxsim import score_all

SPLITS = {"scifact": "train", "nfcorpus": "dev", "tomt-books": "dev"}
QUERIES = 400
PARTS = ["rarity", "ECHO_DISCOUNT", "CONTRAST", "LEAN"]
WITHOUT = {"nothing": [], **{part.lower(): [part] for part in PARTS}, "all four": PARTS}


@torch.no_grad()
def read(encoder, texts, side):
    """Each text's token vectors and their rarities, from its first window."""
    network = encoder.network

    def work(tokens):
        return [network.read(one[None].float(), tokens.row(n), side) for n, one in enumerate(encoder.states(tokens))]

    return network.map_batches(work, network.tokenizer.split(texts), side, 1280)


def pooled(texts, without):
    with patch.dict(vars(anchor), dict.fromkeys(without, 0.0)):
        return [anchor.pool_anchors([v], 32, None if "rarity" in without else [r])[0] for v, r in texts]


if __name__ == "__main__":
    encoder = colbertv2()
    row("without", *WITHOUT)
    for name, split in SPLITS.items():
        judged = dataset(name, split)
        judged = replace(
            judged, **{k: dict(islice(getattr(judged, k).items(), QUERIES)) for k in ("queries", "judgments")}
        )
        queries = read(encoder, list(judged.queries.values()), "query")
        documents = read(encoder, [document.text for document in judged.documents()], "document")
        scores = (score_all(pooled(queries, parts), pooled(documents, parts)) for parts in WITHOUT.values())
        row(f"{name}, {split}", *(ndcg(judged, some) for some in scores))
