"""What only a GPU can show. Where there is one, the other tests run on it too."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from test_kernels import random_index, unit

import flint_colbert as flint
from flint_colbert.search.scorer import Effort, Scorer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("kind", ["colbert", "modern"])
@pytest.mark.parametrize("side", ["query", "document"])
def test_a_gpu_encodes_what_a_cpu_does(request, kind, side):
    checkpoint, texts = request.getfixturevalue(kind), tiny.texts(40, 3, 300)
    for vectors, precision, least in [("all", "float32", 0.99999), ("all", "float16", 0.999), (32, "float32", 0.99)]:
        exact = flint.Encoder.from_pretrained(checkpoint, vectors=vectors, device="cpu")
        ours = flint.Encoder.from_pretrained(checkpoint, vectors=vectors, precision=precision, device="cuda")
        assert (torch.cat(exact.encode(texts, side)) * torch.cat(ours.encode(texts, side))).sum(dim=1).mean() > least


@pytest.mark.parametrize("kind", ["colbert", "modern"])
def test_a_query_is_the_same_alone_in_a_batch_and_among_threads(request, kind):
    encoder = flint.Encoder.from_pretrained(request.getfixturevalue(kind), precision="float16", device="cuda")
    texts = tiny.texts(100, 3, 120)
    with ThreadPoolExecutor(8) as pool:
        alone = torch.cat(list(pool.map(lambda text: encoder.encode_queries([text]), texts)))
    with torch.inference_mode():
        assert torch.equal(encoder.encode_queries(texts), alone)


@pytest.mark.parametrize("scanned", [0, 10**9])
def test_a_gpu_finds_what_a_cpu_does(scanned):
    vectors = random_index(rows=30_000, centroids=8192)
    on_cpu, on_gpu = Scorer(vectors), Scorer(vectors, device=torch.device("cuda"))
    assert on_gpu.backend.codes.is_cuda
    on_gpu.backend.scan_vectors = scanned
    for row in (0, 12_345, 29_999):
        assert on_gpu.search(vectors.vectors(row), 10)[0][0] == row
    (rows, scores), (wanted, exact) = (
        scorer.search(query, 10, effort=Effort(1, 30_000)) for query in [unit(32, 128)] for scorer in (on_gpu, on_cpu)
    )
    assert rows.tolist() == wanted.tolist() and scores == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize(
    ("pooler", "precision"), [("latent", "float16"), ("constbert", "bfloat16"), ("tokens", "auto")]
)
def test_a_gpu_trains(beir, tmp_path, pooler, precision):
    bare, out = tiny.save(tmp_path / "bare", tiny.backbone(), {}), tmp_path / "model"
    recipe = {"pooler": pooler, "precision": precision, "dim": tiny.DIM, "ways": 1, "batch": 8, "steps": 60}
    recipe |= {"backbone": bare, "lr": 3e-3, "pooler_lr": 3e-3, "dropout": 0, "validate_every": 10, "save_every": 30}
    result = tiny.python("-m", "flint_colbert", "train", beir, out, *(f"--set={k}={v}" for k, v in recipe.items()))
    assert result.returncode == 0, result.stderr
    first, *_, last = json.loads((out / "training.json").read_text())["validation"]
    assert last["training_loss"] < first["training_loss"]


def test_more_processes_than_gpus_are_refused(cli, beir):
    processes = torch.cuda.device_count() + 1
    assert "needs a GPU" in cli(
        "train", beir, "model", f"--set=batch={processes}", "--processes", processes, fails=True
    )


def test_asking_for_the_cpu_leaves_the_gpu_alone(colbert, passages, tmp_path):
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    flint.Index.build(tmp_path / "index", passages, colbert, device="cpu").search("bap")
    assert torch.cuda.memory_stats().get("allocation.all.allocated", 0) == before
