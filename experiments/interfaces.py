"""One query through each interface that users call, and search time against the query's length.

python experiments/interfaces.py SIZE
"""

import contextlib
import subprocess
import sys
import time

from colbert import Searcher
from common import interleaved, row
from synthetic import Corpus, corpus_arguments

import flint_colbert as flint


def seconds(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


if __name__ == "__main__":
    corpus = Corpus(**vars(corpus_arguments(__doc__).parse_args()))
    corpus.build()
    path, texts = str(corpus.path), {kind: corpus.texts(kind)[:15] for kind in ("short", "long")}
    flint.register()
    index, opening = seconds(lambda: flint.Index.open(path))
    first = seconds(lambda: index.search("a first query"))[1]
    command = [sys.executable, "-m", "flint_colbert", "search", path, texts["short"][0]]
    whole = seconds(lambda: subprocess.run(command, check=True, capture_output=True))[1]
    print(f"Index.open {opening:.2f} s; its first query {first:.2f} s; flint search, start to exit, {whole:.1f} s")

    with contextlib.redirect_stdout(sys.stderr):
        stock, fast = Searcher(path, verbose=0), flint.accelerate(Searcher(path, verbose=0))
    ways = {"encoding alone": lambda text, k: index.encoder.encode_queries([text]), "Index.search": index.search}
    ways |= {"accelerated Searcher": fast.search, "stock Searcher": stock.search}
    row("median ms", *ways)
    for k in (10, 1000):
        stock.configure(ncells=None, centroid_score_threshold=None, ndocs=None)  # it keeps those of its first k
        for kind, some in texts.items():
            times = interleaved({name: lambda text, w=work, k=k: w(text, k) for name, work in ways.items()}, some)
            row(f"{kind}, k={k}", *(f"{milliseconds:.1f}" for milliseconds in times.values()))

    joined = [" ".join(corpus.texts("long")[n : n + 6]) for n in range(0, 48, 6)]
    queries = {tokens: index.encoder.encode(joined, "query", tokens) for tokens in (8, 32, 128, 512)}
    by_length = {tokens: lambda n, q=some: index.scorer.search(q[n], 10) for tokens, some in queries.items()}
    row("query tokens", *queries)
    row("search ms", *(f"{ms:.2f}" for ms in interleaved(by_length, [*range(len(joined))] * 5).values()))
