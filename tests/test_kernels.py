"""The kernels against the torch reference. test_scorer.py runs this file again for other CPUs and Triton."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numba import njit
from torch.nn.functional import gelu, normalize, pad, scaled_dot_product_attention
from transformers import BertConfig

from flint_colbert.kernels.jobs import claim_jobs, new_claims
from flint_colbert.kernels.simd import WIDE
from flint_colbert.model.attention import attend
from flint_colbert.model.bert import LeanBert
from flint_colbert.model.int8 import apply_packed, quantise_linear_layers, room_for_outputs, room_to_round
from flint_colbert.plaid.codec import Codec
from flint_colbert.plaid.files import invert
from flint_colbert.plaid.packed import Chunk, PackedVectors
from flint_colbert.search import reference
from flint_colbert.search.cpu import CpuIndex, CpuSteps


@njit(nogil=True)
def all_claimed(claims, thread, jobs):
    return [job for job in claim_jobs(claims, thread, jobs, 3)]  # noqa: C416


@njit(nogil=True)
def relay(rows, claims, thread):
    """Each stage counts, slowly, the numbers that the one before has written."""
    for stage in range(1, len(rows)):
        for job in claim_jobs(claims, thread, rows.shape[1], 1):
            rows[stage, job] = np.count_nonzero(rows[stage - 1])


def unit(*shape):
    return normalize(torch.randn(*shape), dim=-1)


def random_index(rows=300, lengths=(32, 33), dim=128, nbits=2, centroids=200):
    """Three chunks of random codes and residuals."""
    torch.manual_seed(0)
    weights = torch.linspace(-0.06, 0.05, 2**nbits)
    codec, chunks = Codec(unit(centroids, dim).half(), (weights[1:] + weights[:-1]) / 2, weights), []
    for counts in torch.randint(*lengths, (rows,)).chunk(3):
        codes = torch.randint(centroids, (int(counts.sum()),), dtype=torch.int32)
        chunks.append(
            Chunk(codes, torch.randint(256, (len(codes), dim * nbits // 8), dtype=torch.uint8), counts.numpy())
        )
    return PackedVectors(codec, chunks, *invert(chunks, centroids))


@pytest.fixture(params=["cpu", "cpu, spread", "triton"])
def steps(request, two_threads):
    """Makes the steps of one search on each back end."""
    if request.param != "triton":
        return lambda vectors, query: CpuIndex(vectors).steps(query.numpy(), request.param != "cpu")
    if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
        pytest.skip("needs a GPU; test_scorer.py runs this in Triton's interpreter")
    from flint_colbert.search.gpu import GpuIndex

    device = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")
    return lambda vectors, query: GpuIndex(vectors, device).steps(query.numpy())


@pytest.mark.parametrize("nbits", [1, 2, 4, 8])
@pytest.mark.parametrize(("lanes", "lengths", "dim"), [(32, (32, 33), 128), (16, (1, 4), 64), (75, (1, 99), 192)])
def test_rescoring(steps, nbits, lanes, lengths, dim):
    vectors = random_index(12, lengths, dim, nbits)
    query, rows = unit(lanes, dim), np.random.default_rng(0).permutation(12).astype(np.int32)
    with steps(vectors, query) as search:
        assert search.scores(rows) == pytest.approx(reference.scores(query, rows.tolist(), vectors), abs=2e-5)


@pytest.mark.parametrize(("lanes", "lengths", "dim"), [(32, (32, 33), 128), (5, (1, 7), 16), (70, (1, 99), 96)])
def test_candidates(steps, lanes, lengths, dim):
    vectors = random_index(120, lengths, dim, centroids=1000)
    query = unit(lanes, dim) * 3
    query[0] = 3 * vectors.codec.centroids[7]
    with steps(vectors, query) as search:
        levels = torch.as_tensor(search.levels).cpu().transpose(0, 1).flatten(1)[:1000, :lanes]
        errors = (levels.int() - reference.centroid_levels(query, vectors.codec.centroids)).abs()
        assert errors.max() <= 3 and errors.float().mean() < 0.6  # levels of 1/204, from 7- and 8-bit operands

        rows = np.arange(120, dtype=np.int32)[::-2].copy()
        ranked = rows[reference.estimates(levels, rows.tolist(), vectors).argsort(descending=True, stable=True)]
        for count in (1, 7, 40):
            assert search.shortlist(rows, count).tolist() == sorted(ranked[:count], reverse=True)
            for most in (5, 10**6) if isinstance(search, CpuSteps) else (10**6,):  # a GPU keeps every row
                assert (
                    search.probe(count, most).tolist() == reference.probed_rows(levels, count, most, vectors).tolist()
                )


@pytest.mark.parametrize("threads", [1, 2, 5], ids=["cpu", "cpu, spread", "cpu, spread over more parts"])
def test_votes_across_many_stretches_of_rows(threads):
    vectors, query = random_index(300_001, (1, 5), 16, centroids=1000), unit(20, 16)
    query[:4] = vectors.vectors(300_000)[0]  # the last row, in a run that is not full
    search = CpuSteps(CpuIndex(vectors), query.numpy(), threads)
    levels = torch.from_numpy(search.levels)[0, :1000, :20]
    for cells, most in (3, 1), (3, 2000), (30, 9000), (3, 10**6):
        assert search.probe(cells, most).tolist() == reference.probed_rows(levels, cells, most, vectors).tolist()


@pytest.mark.parametrize(("threads", "present", "jobs"), [(4, 4, 200_001), (3, 1, 10), (5, 5, 2)])
def test_each_job_is_claimed_once_even_if_threads_stay_away(threads, present, jobs):
    claims = new_claims(threads)
    with ThreadPoolExecutor(present) as pool:
        claimed = pool.map(lambda thread: all_claimed(claims, thread, jobs), range(present))
    assert sorted(job for some in claimed for job in some) == list(range(jobs))


@pytest.mark.parametrize(("threads", "workers"), [(4, 4), (3, 1)])
def test_a_stage_waits_for_the_jobs_before_it_and_for_no_thread(threads, workers):
    rows, claims = np.zeros((12, 4000)), new_claims(threads)
    rows[0] = 1
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda thread: relay(rows, claims, thread), range(threads)))
    assert (rows[1:] == 4000).all()


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 20, 7), (33, 256, 96), (300, 900, 40), (5, 3072, 8)])
@pytest.mark.parametrize("gelu_first", [False, True])
def test_int8_layers(two_threads, tokens, inputs, outputs, gelu_first):
    torch.manual_seed(0)
    model, given = (
        torch.nn.Sequential(torch.nn.Linear(inputs, outputs)).requires_grad_(False),
        torch.randn(tokens, inputs),
    )
    # Even magnitudes that line up make the largest sums that rounded values can reach.
    model[0].weight[0], model[0].weight[1], given[0] = 0.03, -0.03, 3
    exact = model(gelu(given) if gelu_first else given)
    quantise_linear_layers(model, lambda: model(torch.zeros(1, inputs)))

    def run(some):
        if not gelu_first:
            return model(some)
        layer, filled = model[0].packed, pad(some, (0, -inputs % WIDE)).numpy()
        results = room_for_outputs(len(some), layer)
        apply_packed(layer, filled, gelu_first, room_to_round(len(some), layer), results, new_claims(1), 0)
        return torch.from_numpy(results[: len(some), :outputs])

    assert ((run(given) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.04
    assert torch.equal(run(given[-1:]), run(given)[-1:])


@pytest.mark.parametrize("tokens", [1, 32, 75])
def test_attention(tokens):
    torch.manual_seed(0)
    projected, masks = 2 * torch.randn(2, tokens, 3, 3, 64), torch.zeros(2, tokens)
    masks[1, tokens // 2 + 1 :] = torch.finfo(torch.float32).min
    exact = scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), masks[:, None, None]).transpose(1, 2)
    mixed = np.empty(exact.shape, np.float32)
    attend(projected.view(2 * tokens, -1).numpy(), masks.numpy(), mixed, new_claims(1), 0)
    assert abs(mixed - exact.numpy()).max() < 1e-3


@pytest.mark.parametrize("tokens", [1, 37])
def test_fused_layers(two_threads, tokens):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 2}
    model = LeanBert(BertConfig(vocab_size=50, **sizes))
    for name, weight in model.named_parameters():
        weight.data.normal_(*((1, 0.5) if "LayerNorm" in name else (0, 0.1)))
    model.join()
    model.requires_grad_(False)
    given = torch.randint(50, (3, tokens)), (torch.arange(tokens) < torch.tensor([[1], [20], [37]])).long()
    quantise_linear_layers(model, lambda: model(*given))
    (stepwise,) = model(*given)
    model.fuse()
    assert 0 < (model(*given)[0] - stepwise).abs().max() < 0.05
    model.encoder.layer[0].output.dense.packed.shifts[0] = np.inf  # a job that raised would leave the rest waiting
    assert not model(*given)[0].isfinite().any()
