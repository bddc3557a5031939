"""What stock's CPU kernel changes by raising negative maxima to zero, on uncompressed anchors.

python experiments/clamp.py
"""

import torch
from common import colbertv2, dataset, ndcg, row

from flint_colbert.model.products import dot_products

if __name__ == "__main__":
    encoder = colbertv2()
    row("data set", "negative maxima", "among the top 10", "nDCG@10", "clamped")
    for name in ("scifact", "nfcorpus", "tomt-books"):
        judged = dataset(name)
        documents = encoder.encode_documents(document.text for document in judged.documents())
        queries = encoder.encode_queries(judged.queries.values())
        maxima = torch.stack([dot_products(documents, query).amax(dim=1) for query in queries])
        scores = maxima.sum(dim=2)
        best = maxima.take_along_dim(scores.topk(10).indices[..., None], dim=1)
        shares = (f"{(some < 0).float().mean():.3%}" for some in (maxima, best))
        row(name, *shares, *(f"{ndcg(judged, some):.4f}" for some in (scores, maxima.clamp(min=0).sum(dim=2))))
