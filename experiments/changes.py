"""Growing, adding to and migrating an index, and searching long documents.

python experiments/changes.py [grow] [add] [migrate] [long]
"""

import shutil
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from common import WORK, colbertv2, dataset, row, token_level_index
from synthetic import Corpus

import flint_colbert as flint
from flint_colbert.evaluation.evaluate import evaluate, index_run
from flint_colbert.evaluation.metrics import score_run
from flint_colbert.index.info import sizes


def by_number(corpus):
    """An encoder that takes a document's text for its number in `corpus`, so that encoding costs next to nothing."""
    encoder = colbertv2()
    encode = encoder.encode
    encoder.encode = lambda texts, side, *rest, **options: (
        encode(texts, side, *rest, **options) if side == "query" else list(corpus.documents([*map(int, texts)]))
    )
    return encoder


def grow(scratch):
    """SciFact's documents come first, so they go through every retraining."""
    judged, encoder = dataset("scifact"), by_number(Corpus(100_000))
    ids = [document.id for document in judged.documents()]
    documents = [(ids[n] if n < len(ids) else f"made-{n}", str(n)) for n in range(100_000)]
    grown = flint.Index.build(scratch / "grown", documents[:10], encoder)
    for start, end in pairwise(np.geomspace(10, 100_000, 21).round().astype(int)):
        grown.add(documents[start:end])
    row("100,000 documents", "nDCG@10", "index MB", "MB kept for retraining")
    for name, index in {
        "grown from 10": grown,
        "built at once": flint.Index.build(scratch / "i", documents, encoder),
    }.items():
        megabytes = (round(sizes(index.path)[kind] / 1e6) for kind in ("index_bytes", "retraining_bytes"))
        row(name, score_run(index_run(judged, index), judged)["nDCG@10"], *megabytes)


def add(scratch):
    corpus = Corpus(300_000)
    corpus.build()
    index, seconds = flint.Index.open(shutil.copytree(corpus.path, scratch / "index"), by_number(corpus)), []
    index.delete(["0"])  # so that the copy is on disk
    for start in range(corpus.size, corpus.size + 1000, 100):
        started = time.perf_counter()
        index.add({n: str(n) for n in range(start, start + 100)})
        assert len(index) == start + 99
        seconds.append(time.perf_counter() - started)
    started = time.perf_counter()
    index.delete(["5"])
    row("300,000 documents", "add 100, median s", "slowest of 10", "delete one")
    row("", float(np.median(seconds)), max(seconds), time.perf_counter() - started)


def migrate(scratch):
    """The time to encode again is worked out from every 50th document."""
    judged = dataset("scifact")
    old = flint.Index.open(token_level_index("scifact"), colbertv2(vectors="all"))
    texts, plain = (
        [one.text for one in judged.documents()],
        flint.Encoder.from_pretrained(old.encoder.name, precision="auto"),
    )
    plain.encode_documents(texts[:2])
    marks = [time.process_time()]
    for work in (lambda: plain.encode_documents(texts[::50]), lambda: flint.migrate(old.path, scratch / "new")):
        work()
        marks.append(time.process_time())
    encoding, migrating = np.diff(marks) * [len(texts) / len(texts[::50]), 1]
    new = flint.Index.open(scratch / "new", colbertv2())
    row("index", "nDCG@10", "MB", "core-seconds")
    for name, index, seconds in [("token-level", old, encoding), ("migrated", new, migrating)]:
        row(
            name,
            score_run(index_run(judged, index), judged)["nDCG@10"],
            sizes(index.path)["index_bytes"] / 1e6,
            round(seconds),
        )
    row("fresh FLINT", evaluate(judged, colbertv2())["nDCG@10"], "", "")


def long(scratch):
    judged, whole = dataset("aila-statutes"), colbertv2()
    row("aila-statutes", "nDCG@10")
    row("cut at 512 tokens", evaluate(judged, colbertv2(query_maxlen=512, doc_maxlen=512))["nDCG@10"])
    row("whole", evaluate(judged, whole)["nDCG@10"])
    row("whole, in passages", evaluate(judged, whole, passages=True)["nDCG@10"])
    documents = {one.id: one.text for one in judged.documents()}
    words = " ".join(documents.values()).split()[:20_000]
    documents["long"] = " ".join([*words, "The lighthouse keeper fed his tame puffin on sardines."])
    hit = flint.Index.build(scratch / "long", documents, whole, passages=True).search("what did the puffin eat?")[0]
    print(f"The best hit for the last sentence of 20,000 words is {hit.id}, ending {hit.text[-40:]!r}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["grow", "add", "migrate", "long"]:
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            {"grow": grow, "add": add, "migrate": migrate, "long": long}[name](Path(scratch))
