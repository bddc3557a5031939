import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from test_kernels import random_index, unit

from flint_colbert import FlintError
from flint_colbert.kernels.simd import cpu_features
from flint_colbert.search import reference
from flint_colbert.search.scorer import Effort, Scorer


@pytest.fixture(scope="module")
def large():
    """Large enough that a search probes the inverted lists."""
    return Scorer(random_index(rows=21_000, dim=32, centroids=8192))


@pytest.mark.parametrize("k", [1, 10, 1000, 10_000, 30_000])
def test_a_search_gives_min_k_rows_with_their_exact_scores(large, k):
    rows, scores = large.search(query := large.vectors.vectors(12_345), k)
    assert rows[0] == 12_345 and len(set(rows)) == len(rows) == min(k, 21_000)
    assert (np.diff(scores) <= 0).all()
    assert scores[-20:] == pytest.approx(reference.scores(query, rows[-20:].tolist(), large.vectors), abs=1e-4)


def test_full_effort_is_exact():
    vectors = random_index(lengths=(1, 50))
    query = unit(32, 128)
    best = reference.scores(query, list(range(300)), vectors).topk(10).indices
    assert Scorer(vectors).search(query, 10, effort=Effort(1, 300))[0].tolist() == best.tolist()


def test_negative_maxima_count():
    vectors = random_index(rows=3, lengths=(1, 2))
    assert Scorer(vectors).search(-vectors.vectors(0), 3)[1][-1] == pytest.approx(-1)


@pytest.mark.parametrize("allowed", [[], [5, 5, 5], [3, 20_000, 77], range(0, 21_000, 3), range(1000, 21_000)])
def test_a_filter_gives_every_hit_that_it_allows(large, allowed):
    rows, _ = large.search(unit(32, 32), 10, np.array(allowed))
    assert set(rows) <= set(allowed) and len(set(rows)) == len(rows) == min(10, len(set(allowed)))


def test_threads_get_what_one_gets(large, two_threads):
    queries = unit(48, 32, 32)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda query: large.search(query, 10)[0].tolist(), queries))
    assert together == [large.search(query, 10)[0].tolist() for query in queries]
    assert together == [rows.tolist() for rows, _ in large.search_many(queries, 10)]


def test_bad_requests_are_errors_not_crashes(large):
    for arguments, cause in [
        ((unit(32, 32), 0), "k must be"),
        ((unit(32, 64), 1), r"must be \[vectors, 32\]"),
        ((unit(32, 32) * torch.nan, 1), "not finite"),
        ((unit(32, 32), 1, np.array([-1])), "no passage -1"),
        ((unit(32, 32), 1, np.array([10**9])), "no passage 1000000000"),
    ]:
        with pytest.raises(FlintError, match=cause):
            large.search(*arguments)


def test_damaged_codes_never_reach_a_kernel():
    vectors = random_index()
    with pytest.raises(FlintError, match=r"ivf\.pid\.pt"):
        replace(vectors, ivf=vectors.ivf + 1)
    vectors.chunks[1].codes[5] = 200
    with pytest.raises(FlintError, match=r"1\.codes\.pt"):
        replace(vectors)


def kernel_tests(chosen, environment):
    return tiny.python(
        "-m", "pytest", "-n0", Path(__file__).with_name("test_kernels.py"), "-k", chosen, env=environment
    )


@pytest.mark.parametrize(("cpu", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c")])
def test_the_kernels_for_other_cpus(cpu, features):
    if platform.machine() != "x86_64" or (features and "avx2" not in cpu_features()):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    environment["MALLOC_PERTURB_"] = "85"  # glibc spoils freed memory, so a kernel that reads any fails
    result = kernel_tests("cpu and not spread", environment)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_gpu_kernels_in_tritons_interpreter():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = kernel_tests("triton", environment)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_the_gpu_kernels_compile(capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from flint_colbert.search import gpu_kernels

    constants = {"dim": 128, "padded": 128, "per_byte": 4}
    kinds = {"query": "*fp32", "lanes": "i32", "scale": "fp32", "count": "i32", "size": "i32"}
    kinds |= {"centroids": "*fp16", "table": "*u8"}
    kinds |= {"rows": "*i32", "offsets": "*i64", "codes": "*i32", "residuals": "*u8", "byte_values": "*fp32"}
    for name, out in {"centroid_levels": None, "estimates": "*i32", "scores": "*fp32"}.items():
        kernel = getattr(gpu_kernels, name)
        signature = {key: (kinds | {"out": out}).get(key, "constexpr") for key in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, {k: v for k, v in constants.items() if k in signature})
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
        assert compiled.metadata.shared <= 48 * 1024
