"""What this CPU's default precision, and thinning long queries, do to nDCG@10 by exact MaxSim.

python experiments/precision.py [DATASET ...] [--split S] [--queries N] [--rarities R ...] [--no-float32]

Only the queries' encoder changes. Each row is compared with the data set's first.
"""

import argparse

from common import colbertv2, dataset, ndcg_by_query, row
from synthetic import overlap

import flint_colbert as flint
from flint_colbert.evaluation.paired import difference
from flint_colbert.model import thinning
from flint_colbert.model.maxsim import score_all

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=["scifact", "nfcorpus", "tomt-books", "birco-relic", "arguana"])
    parser.add_argument("--split", default="test")
    parser.add_argument("--queries", type=int, help="only the first of each set")
    parser.add_argument("--rarities", type=float, nargs="*", default=[0, thinning.LEAST_RARITY], help="0 thins nothing")
    parser.add_argument("--no-float32", action="store_true")
    given, default = parser.parse_args(), colbertv2()
    ways = [*([] if given.no_float32 else [("float32", 0)]), *((default.precision, one) for one in given.rarities)]
    row("data set", "queries in", "least rarity", "nDCG@10", "difference, with its 95% margin", "overlap of the top 10")
    for name in given.datasets:
        judged, first = dataset(name, given.split, given.queries), None
        documents = default.encode((document.text for document in judged.documents()), "document")
        for precision, thinning.LEAST_RARITY in ways:
            encoder = flint.Encoder(default.network, precision=precision, device="cpu")
            scores = score_all(encoder.encode(judged.queries.values(), "query"), documents)
            quality, best = ndcg_by_query(judged, scores), scores.topk(10).indices.tolist()
            first = first or (quality, best)
            gap = difference(quality, first[0])
            shown = f"{quality.mean():.4f}", f"{gap['difference']:+.4f} ± {gap['high'] - gap['difference']:.4f}"
            row(name, precision, str(thinning.LEAST_RARITY), *shown, overlap(best, first[1], 10))
