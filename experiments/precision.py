"""nDCG@10 by exact MaxSim at this CPU's default precision and at float32, and how far it moves token vectors.

python experiments/precision.py [DATASET ...] [--documents]

Only the queries change precision, unless --documents asks for both sides.
"""

import argparse

import torch
from common import colbertv2, dataset, ndcg, row

import flint_colbert as flint
from flint_colbert.model.anchor import pool_anchors
from flint_colbert.model.maxsim import score_all

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=["scifact", "nfcorpus", "tomt-books"])
    parser.add_argument("--documents", action="store_true")
    given, default = parser.parse_args(), colbertv2(vectors="all")
    encoders = {name: flint.Encoder(default.network, precision=name) for name in ("float32", default.precision)}

    def pooled(texts, side):
        return [pool_anchors([tokens], 32, [rarities], side)[0] for tokens, rarities in texts]

    row("data set", "precision", "nDCG@10", "mean cosine with float32")
    for name in given.datasets:
        judged, exact, documents = dataset(name), None, None
        texts = [document.text for document in judged.documents()]
        for precision, encoder in encoders.items():
            if given.documents or documents is None:
                documents = pooled((encoder if given.documents else default).read(texts, "document"), "document")
            queries = encoder.read(judged.queries.values(), "query")
            vectors = torch.cat([tokens for tokens, _ in queries])
            exact = vectors if exact is None else exact
            cosine = (vectors * exact).sum(dim=1).mean()
            row(name, precision, f"{ndcg(judged, score_all(pooled(queries, 'query'), documents)):.4f}", f"{cosine:.4f}")
