"""Text in, 1,000 hits out, on 200-token queries: FLINT beside ConstBERT, on stock PLAID and on our scorer.

    python experiments/end_to_end.py SIZE [--constbert CHECKPOINT]

By default ConstBERT is ours, distilled for a minute on 500 of SciFact's documents.
"""

import argparse
import contextlib
import sys
from itertools import islice
from pathlib import Path

from colbert import Checkpoint, Searcher
from colbert.infra import ColBERTConfig
from common import WORK, colbertv2, dataset, interleaved, row
from synthetic import Corpus, cached, overlap

import flint_colbert as flint
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.model.source import locate
from flint_colbert.search.scorer import Effort
from flint_colbert.training.distill import distill

K, TOKENS, QUERIES, ROUNDS = 1000, 200, 10, 12
OURS = WORK / "constbert-scifact"
PAPER = {"ncells": 4, "centroid_score_threshold": 0.4, "ndocs": 4096}


def long_queries(corpus):
    """The first that have 195 to 215 tokens, so that none is cut."""
    texts, tokenizer = dataset("tomt-books").queries.values(), corpus.encoder.network.architecture.tokenizer
    return [text for text in texts if -5 <= len(tokenizer(text).input_ids) + 1 - TOKENS <= 15][:QUERIES]


def exact(corpus, texts):
    corpus.build()
    return cached(
        f"exact-{corpus.path.name}-200", lambda: corpus.best(corpus.encoder.encode(texts, "query"), 10)
    ).tolist()


def systems(corpus, model):
    searcher = Searcher(str(corpus.path), config=ColBERTConfig(**PAPER), verbose=0)
    fast, ways = flint.accelerate(Searcher(str(corpus.path), verbose=0)), {}
    if model == "ConstBERT":  # its query side is ColBERTv2's, which stock's own encoder runs
        stock = Checkpoint(str(locate(DEFAULT_CHECKPOINT)), ColBERTConfig(query_maxlen=32), verbose=0)
        ways["stock encoder, stock PLAID"] = lambda text: searcher.dense_search(
            stock.queryFromText([text], full_length_search=True), K
        )[0]
    ways["our encoder, stock PLAID"] = lambda text: searcher.search(text, K)[0]
    ways["our encoder, our scorer"] = lambda text: fast.search(text, K)[0]
    if model == "FLINT":
        index, effort = flint.Index.open(corpus.path), Effort(PAPER["ncells"], PAPER["ndocs"] // 4)
        ways["our encoder, our scorer at the paper's settings"] = lambda text: index.scorer.search(
            index.encoder.encode_queries([text])[0], K, effort=effort
        )[0].tolist()
        ways["Index.search, with each hit's text"] = lambda text: [int(hit.id) for hit in index.search(text, K)]
    return {(model, stack): work for stack, work in ways.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int)
    parser.add_argument("--constbert", default=str(OURS))
    parser.add_argument("--prepare", action="store_true", help="only build what the timing needs")
    given = parser.parse_args()
    if Path(given.constbert) == OURS and not OURS.exists():
        distill(
            colbertv2(vectors="all"), OURS, islice(dataset("scifact").documents(), 500), pooler="constbert", minutes=1
        )
    flint.register()
    corpora = {"ConstBERT": Corpus(given.size, given.constbert), "FLINT": Corpus(given.size)}
    texts, ways = long_queries(corpora["FLINT"]), {}
    wanted = {model: exact(corpus, texts) for model, corpus in corpora.items()}
    if given.prepare:
        sys.exit()
    with contextlib.redirect_stdout(sys.stderr):
        for model, corpus in corpora.items():
            ways |= systems(corpus, model)
        found = {key: [work(text) for text in texts] for key, work in ways.items()}
        times = interleaved(ways, texts * ROUNDS)
    row("model", f"stack, {len(texts)} queries", "median ms", "speed-up", "overlap with its exact top 10")
    for (model, stack), milliseconds in times.items():
        ratio = next(iter(times.values())) / milliseconds
        row(model, stack, f"{milliseconds:.0f}", f"{ratio:.2f}", overlap(found[model, stack], wanted[model], 10))
