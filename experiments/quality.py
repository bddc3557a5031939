"""nDCG@10 of FLINT, of token-level ColBERTv2, of BM25 and of hybrid search. Both sides read whole texts.

python experiments/quality.py [DATASET ...] [--queries N]
"""

import argparse

from common import WORK, colbertv2, dataset, row

from flint_colbert.evaluation.cache import Cache
from flint_colbert.evaluation.engines import prepare
from flint_colbert.evaluation.evaluate import evaluate
from flint_colbert.evaluation.metrics import score_run
from flint_colbert.evaluation.systems import parse_system


def bm25(judged):
    engine = prepare(parse_system("bm25"), judged, Cache(WORK / "compare", None))
    return score_run(
        {key: engine.search(text, engine.encode(text), 11) for key, text in judged.queries.items()}, judged
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=["scifact", "nfcorpus", "tomt-books", "birco-relic", "arguana"])
    parser.add_argument("--queries", type=int, help="only the first of each set")
    given = parser.parse_args()
    tokens, pooled = colbertv2(vectors="all"), colbertv2()
    row("data set", "every token", "FLINT", "FLINT, 2-bit index", "BM25", "hybrid", "FLINT / every token", "index MB")
    for name in given.datasets:
        judged = dataset(name, most=given.queries)
        results = [evaluate(judged, encoder, exact=True) for encoder in (tokens, pooled)]
        results += [evaluate(judged, pooled), bm25(judged), evaluate(judged, pooled, hybrid=True)]
        scores = [result["nDCG@10"] for result in results]
        row(name, *scores, scores[1] / scores[0], f"{results[2]['index_bytes'] / 1e6:.1f}")
