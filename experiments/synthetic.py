"""Indexes of any size for the search benchmarks, and the exact results to hold an engine to.

The first 11,495 documents are real: SciFact, NFCorpus and tomt-books. The rest are made from their vectors.
A made document takes 8 vectors from each of 4 real ones, and blends each with a real vector drawn at random.

    python experiments/synthetic.py SIZE [--checkpoint C] [--vectors V] [--nbits N]
"""

import argparse
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from common import WORK, colbertv2, dataset
from engines import clock, peak_memory
from pandas.util import hash_array
from torch.nn.functional import normalize

from flint_colbert.data.collection import read_documents
from flint_colbert.index.build import Builder
from flint_colbert.index.info import sizes
from flint_colbert.model.maxsim import maxsim, stack
from flint_colbert.model.settings import DEFAULT_CHECKPOINT

REAL = ("scifact", "nfcorpus", "tomt-books")
QUERIES = {"short": "scifact", "long": "tomt-books"}
QUERY_COUNT = 100
PARENTS, BLEND = 4, 0.4


def cached(name, make):
    path = WORK / f"{name}.pt"
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path, mmap=True)


@dataclass
class Corpus:
    size: int
    checkpoint: str = DEFAULT_CHECKPOINT
    vectors: int = 32
    nbits: int = 2
    device: str = "cpu"

    @property
    def model(self):
        return f"{Path(self.checkpoint).name}-{self.vectors}"

    @property
    def path(self):
        return WORK / "indexes" / f"{self.model}-{self.size}-{self.nbits}"

    @cached_property
    def encoder(self):
        return colbertv2(self.checkpoint, self.device, vectors=self.vectors)

    @cached_property
    def real(self):
        return cached(f"real-{self.model}", self._encode_real).to(self.device)

    def _encode_real(self):
        """Every model pools the states of 512 tokens, so a ConstBERT's 250 have seen the text after them."""
        network, texts = self.encoder.network, [doc.text for name in REAL for doc in dataset(name).documents()]

        def pool(tokens):
            longest = network.longest("document")
            cut = type(tokens)(*(tensor[:, :longest] for tensor in tokens))
            return network.pool(self.encoder.states(tokens)[:, :longest].float(), cut, "document")

        with torch.no_grad():
            return torch.stack(network.map_batches(pool, network.tokenizer.split(texts), "document", 1)).half()

    def documents(self, numbers):
        """float32 [documents, vectors, dim]. Each follows from its number alone."""
        count, vectors, _ = self.real.shape
        numbers = np.array(numbers)[:, None]
        draws = (hash_array((numbers * 256 + np.arange(PARENTS + 2 * vectors)).ravel()) >> 1).astype(np.int64)
        parents, order, others = np.split(draws.reshape(len(numbers), -1), [PARENTS, PARENTS + vectors], axis=1)
        parents = np.where(numbers < count, numbers, parents % count)
        own = parents.repeat(vectors // PARENTS, axis=1) * vectors + order.argsort(axis=1)
        blended = np.where(numbers < count, own, others % (count * vectors))
        own, blended = (self.real.flatten(0, 1)[torch.from_numpy(places)].float() for places in (own, blended))
        return normalize(own.add_(blended, alpha=BLEND), dim=-1)

    def blocks(self, size=2048):
        return (self.documents(range(n, min(n + size, self.size))) for n in range(0, self.size, size))

    def texts(self, kind, split="test"):
        return list(dataset(QUERIES[kind], split).queries.values())[:QUERY_COUNT]

    def queries(self, kind, split="test"):
        return cached(
            f"queries-{self.model}-{kind}-{split}", lambda: self.encoder.encode(self.texts(kind, split), "query")
        )

    def exact(self, kind, split="test"):
        """The best 1,000 documents for each query, by MaxSim over uncompressed vectors."""

        def rank():
            return self.best(self.queries(kind, split), 1000)

        return cached(f"exact-{self.model}-{self.size}-{kind}-{split}", rank).tolist()

    def best(self, queries, k):
        stacked = stack(queries, "query").to(self.device)
        return torch.cat([maxsim(stacked, block) for block in self.blocks()], dim=1).topk(k).indices.cpu()

    def encode_numbers(self, passages, advance):
        """A passage's text is the number of its document."""
        advance(len(passages))
        return list(self.documents([int(passage.text) for passage in passages]).cpu())

    def build(self):
        """Build the index unless it is there, and return what that took."""
        record = self.path.with_name(f"{self.path.name}.json")
        if not record.exists():
            builder = Builder(self.encoder, self.nbits, encode=self.encode_numbers)
            self.documents([0])
            started = clock(self.device)
            builder.build(self.path, read_documents(map(str, range(self.size))), overwrite=True)
            took = {"build_seconds": clock(self.device) - started, "build_peak_bytes": peak_memory()}
            record.write_text(json.dumps({**took, "bytes": sizes(self.path)["index_bytes"]}))
        return json.loads(record.read_text())


def overlap(found, exact, depth):
    """The share of each query's exact top `depth` that is in the top `depth` found."""
    return float(
        np.mean([len(set(one[:depth]) & set(best[:depth])) / depth for one, best in zip(found, exact, strict=True)])
    )


def corpus_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", type=int)
    parser.add_argument("--checkpoint", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--vectors", type=int, default=32)
    parser.add_argument("--nbits", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    return parser


if __name__ == "__main__":
    print(Corpus(**vars(corpus_arguments(__doc__).parse_args())).build())
