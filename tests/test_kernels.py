"""The kernels against the torch reference. test_scorer.py runs this file again for other CPUs."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from flint_colbert.plaid.codec import Codec
from flint_colbert.plaid.files import invert
from flint_colbert.plaid.packed import Chunk, PackedVectors
from flint_colbert.search import candidates, reference
from flint_colbert.search.rescore import rescore
from flint_colbert.search.scorer import Scorer


def unit(*shape):
    return normalize(torch.randn(*shape), dim=-1)


def random_index(rows=300, lengths=(32, 33), dim=128, nbits=2, centroids=200):
    """Three chunks of random codes and residuals."""
    torch.manual_seed(0)
    weights = torch.linspace(-0.06, 0.05, 2**nbits)
    codec, chunks = Codec(unit(centroids, dim).half(), (weights[1:] + weights[:-1]) / 2, weights), []
    for counts in torch.randint(*lengths, (rows,)).chunk(3):
        codes = torch.randint(centroids, (int(counts.sum()),), dtype=torch.int32)
        chunks.append(Chunk(codes, torch.randint(256, (len(codes), dim * nbits // 8), dtype=torch.uint8), counts.numpy()))
    return PackedVectors(codec, chunks, *invert(chunks, centroids))


@pytest.mark.parametrize("nbits", [1, 2, 4, 8])
@pytest.mark.parametrize(("lanes", "lengths", "dim"), [(32, (32, 33), 128), (16, (1, 4), 64), (75, (1, 99), 192)])
def test_rescoring(nbits, lanes, lengths, dim):
    vectors = random_index(30, lengths, dim, nbits)
    query, rows = unit(lanes, dim), np.random.default_rng(0).permutation(30).astype(np.int32)
    found = rescore(query.numpy(), rows, Scorer(vectors).stored, 2)
    torch.testing.assert_close(torch.from_numpy(found), reference.scores(query, rows.tolist(), vectors), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("lanes", "lengths", "dim"), [(32, (32, 33), 128), (5, (1, 7), 16), (70, (1, 99), 96)])
def test_candidates(lanes, lengths, dim):
    vectors = random_index(lengths=lengths, dim=dim, centroids=1000)
    query, stored = unit(lanes, dim) * 3, Scorer(vectors).stored
    query[0] = 3 * vectors.codec.centroids[7]
    table, peaks = candidates.score_centroids(query.numpy(), *candidates.quantise_centroids(vectors.codec.centroids.float().numpy()))
    levels = torch.from_numpy(table).transpose(0, 1).flatten(1)[:1000, :lanes]
    errors = (levels.int() - reference.centroid_levels(query, vectors.codec.centroids)).abs()
    assert errors.max() <= 3 and errors.float().mean() < 0.6  # levels of 1/204, from 7- and 8-bit operands

    rows = np.arange(300, dtype=np.int32)[::-1].copy()
    found = candidates.estimate(table, rows, stored.codes_at, stored.lengths, 2)
    assert found.tolist() == reference.estimates(levels, rows.tolist(), vectors).tolist()

    starts = np.concatenate([[0], vectors.ivf_lengths.cumsum(0)])
    for cells in (1, 3, 40):
        found = candidates.probe(table, peaks, lanes, cells, vectors.ivf.numpy(), starts, 300)
        assert found.tolist() == reference.probed_rows(levels, cells, vectors).tolist()
