import pytest
import tiny
import torch

import flint_colbert as flint
from flint_colbert.model import runtime

pytestmark = pytest.mark.skipif(not runtime.has_int8(torch.device("cpu")), reason="int8 needs AVX2")


def load(checkpoint, precision):
    return flint.Encoder.from_pretrained(checkpoint, vectors="all", precision=precision, device="cpu")


@pytest.mark.parametrize("kind", ["colbert", "modern"])
def test_int8_is_close_to_float32_and_ignores_the_batch(kind, request):
    checkpoint, texts = request.getfixturevalue(kind), tiny.texts(20)
    exact, rounded = (load(checkpoint, precision).encode(texts, "query") for precision in ("float32", "int8"))
    assert 1e-7 < (torch.cat(exact) - torch.cat(rounded)).norm(dim=1).max() < 0.02
    alone = load(checkpoint, "int8")
    assert all(torch.equal(alone.encode([text], "query")[0], one) for text, one in zip(texts, rounded, strict=True))


@pytest.fixture
def cpu(monkeypatch):
    """Pretend that the CPU has AVX-512, with or without its extensions for bfloat16."""

    def pretend(bfloat16, amx=False):
        monkeypatch.setattr(runtime, "_NARROWEST_WORTH_ROUNDING", 0)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": amx})

    return pretend


def test_auto_prefers_bfloat16_only_with_amx(colbert, cpu):
    cpu(bfloat16=True, amx=True)
    assert load(colbert, "auto").precision == "bfloat16"


@pytest.mark.parametrize("otherwise", ["float32", "bfloat16"])
def test_auto_keeps_int8_only_where_the_weights_bear_it(colbert, cpu, otherwise):
    cpu(bfloat16=otherwise == "bfloat16")
    assert load(colbert, "auto").precision == "int8"

    fragile = load(colbert, "auto")
    with torch.no_grad():  # two huge weights that cancel leave no levels for the rest of their row
        layer = fragile.network.backbone.encoder.layer[0]
        layer.intermediate.dense.weight[:2], layer.intermediate.dense.bias[:2] = 0, 1
        layer.output.dense.weight.normal_(std=3)
        layer.output.dense.weight[:, :2] = torch.tensor([1e3, -1e3])
    exact = flint.Encoder(fragile.network, precision=otherwise, device="cpu")
    assert fragile.precision == otherwise
    assert torch.equal(fragile.encode_queries(["bap dor"]), exact.encode_queries(["bap dor"]))
