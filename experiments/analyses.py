"""The paper's analyses and its open questions. "Unpooled" is the same query with every token, as ConstBERT has it.

python experiments/analyses.py [--plot FILE] [--trained]
"""

import argparse
import contextlib
import sys

import numpy as np
import torch
from colbert import Searcher
from colbert.infra import ColBERTConfig
from common import WORK, colbertv2, data, dataset, exact_ndcg, interleaved, ndcg, row
from matplotlib import pyplot
from synthetic import REAL, Corpus

import flint_colbert as flint
from flint_colbert.model.anchor import pool_anchors
from flint_colbert.model.maxsim import mean_cosine, ragged_maxsim, score_all
from flint_colbert.model.settings import BUDGETS, SIDES
from flint_colbert.training.distill import distill

LENGTHS, CELLS = (32, 64, 128, 256, 512), (1, 2, 4, 8, 16)


def by_length(searcher, encoders, texts):
    """Stock PLAID at the paper's settings."""
    joined, times, candidates = [" ".join(texts[n : n + 6]) for n in range(0, 48, 6)], {}, {}
    for name, encoder in encoders.items():
        queries = {tokens: encoder.encode(joined, "query", tokens) for tokens in LENGTHS}
        ways = {tokens: lambda n, q=some: searcher.dense_search(q[n][None], 1000) for tokens, some in queries.items()}
        times[name] = interleaved(ways, range(len(joined)))
        candidates[name] = {t: np.mean([len(probed(searcher, q, 4)) for q in some]) for t, some in queries.items()}
    return {"Search ms, by query tokens": times, "Candidates, by query tokens": candidates}


def probed(searcher, query, cells):
    config = ColBERTConfig.from_existing(searcher.config, ColBERTConfig(ncells=cells))
    return searcher.ranker.retrieve(config, query[None])[0]


def recall(searcher, corpus, encoders):
    """The share of tomt-books' answers that is probed, and that is in the top 1,000."""
    judged, ids = dataset("tomt-books"), [one.id for name in REAL for one in dataset(name).documents()]
    row_of = {key: number for number, key in enumerate(ids)}  # tomt-books comes last, so its ids win
    texts = corpus.texts("long")
    answers = [row_of[next(iter(grades))] for grades in judged.judgments.values()][: len(texts)]
    reached, found = {}, {}
    for name, encoder in encoders.items():
        asked = list(zip(encoder.encode(texts, "query"), answers, strict=True))
        reached[name] = {cells: np.mean([a in probed(searcher, q, cells) for q, a in asked]) for cells in CELLS}
        exact = torch.cat([ragged_maxsim([q for q, _ in asked], block) for block in corpus.blocks()], dim=1)
        found[name] = {
            "exact": np.mean([a in best for a, best in zip(answers, exact.topk(1000).indices, strict=True)]),
            "stock PLAID": np.mean([a in searcher.dense_search(q[None], 1000)[0] for q, a in asked]),
        }
    return {"Answers among the candidates, by lists probed": reached, "Recall@1000": found}


def by_budget(encoder, trained):
    quality, spread = {}, {}
    for name in ("scifact", "tomt-books"):
        judged, quality[name], spread[name] = dataset(name), {}, {}
        sides = (
            encoder.read(judged.queries.values(), "query"),
            encoder.read((d.text for d in judged.documents()), "document"),
        )
        for vectors in BUDGETS:
            queries, documents = (
                [pool_anchors([v], vectors, [r], side)[0] for v, r in texts]
                for side, texts in zip(SIDES, sides, strict=True)
            )
            quality[name][vectors] = ndcg(judged, score_all(queries, documents))
            spread[name][vectors] = float(mean_cosine(documents))
        spread[name]["every token"] = float(mean_cosine([tokens for tokens, _ in sides[1]]))
    if trained:
        quality["tomt-books, distilled on long queries"] = {vectors: on_long_queries(vectors) for vectors in BUDGETS}
    return {"nDCG@10, by vectors": quality, "Mean cosine within a document, by vectors": spread}


def on_long_queries(vectors):
    if not (out := WORK / f"latent-long-{vectors}").exists():
        asked, train = WORK / "long-queries.tsv", dataset("tomt-books", "train", most=500)
        asked.write_text("".join(f"{key}\t{text}\n" for key, text in train.queries.items()))
        distill(colbertv2(vectors="all"), out, data("tomt-books"), asked, vectors=vectors, minutes=2)
    return exact_ndcg("tomt-books", colbertv2(out))


def plot(results, path):
    figure, axes = pyplot.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
    for axis, (title, lines) in zip(axes.flat, results.items(), strict=True):
        for name, points in lines.items():
            axis.plot([*map(str, points)], list(points.values()), "o-", label=name)
        axis.set(title=title, ylim=(0, 1.1 * max(max(points.values()) for points in lines.values())))
        axis.legend(frameon=False)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot")
    parser.add_argument("--trained", action="store_true", help="also distil a pooler of each size on long queries")
    given, corpus = parser.parse_args(), Corpus(30_000)
    corpus.build()
    flint.register()
    encoders = {"pooled": colbertv2(), "unpooled": colbertv2(vectors="all")}
    with contextlib.redirect_stdout(sys.stderr):
        searcher = Searcher(str(corpus.path), config=ColBERTConfig(ncells=4, centroid_score_threshold=0.4, ndocs=4096))
        results = by_length(searcher, encoders, corpus.texts("long")) | recall(searcher, corpus, encoders)
    results |= by_budget(encoders["pooled"], given.trained)
    for title, lines in results.items():
        row(title, *next(iter(lines.values())))
        for name, points in lines.items():
            row(name, *points.values())
    if given.plot:
        plot(results, given.plot)
