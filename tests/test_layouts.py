"""Each published layout against a forward pass that shares no code with the package."""

import json
import os

import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import DIM, WIDTH
from torch import nn
from torch.nn.functional import normalize

import flint_colbert as flint
from flint_colbert import Encoder, FlintError
from flint_colbert.model.settings import WHOLE

TEXT = "bap , dor fiz kus lav ."
NO_PUNCTUATION = [0, 1, 2, 4, 5, 6, 7, 9]


def assert_encodes(folder, query, document, **options):
    """Also after a round trip through our own format."""
    flint.convert(folder, folder.with_name("converted"), **options)
    for encoder in (Encoder.from_pretrained(folder, **options), Encoder.from_pretrained(folder.with_name("converted"))):
        for side, expected in {"query": query, "document": document}.items():
            found = encoder.encode([TEXT, *tiny.texts(2)], side)[0]
            torch.testing.assert_close(found, normalize(expected.detach(), dim=1), atol=2e-5, rtol=0)


class Perceiver(nn.Module):
    def __init__(self, ratio):
        super().__init__()
        self.query_latents, self.doc_latents = (nn.Parameter(torch.empty(16, WIDTH)) for _ in range(2))
        self.norm_latents_cross, self.norm_context_cross, self.norm_ff = (nn.LayerNorm(WIDTH) for _ in range(3))
        self.cross_attn = nn.MultiheadAttention(WIDTH, 8)
        self.ff = nn.Sequential(nn.Linear(WIDTH, ratio * WIDTH), nn.GELU(), nn.Linear(ratio * WIDTH, WIDTH))
        for weight in self.parameters():
            weight.data.normal_(std=0.4)

    def forward(self, latents, states):
        context = self.norm_context_cross(states)
        mixed = latents + self.cross_attn(self.norm_latents_cross(latents), context, context)[0]
        return mixed + self.ff(self.norm_ff(mixed))


def authors_weights(kind):
    block, linear = Perceiver(4 if kind == "bert" else 2), torch.randn(DIM, WIDTH)
    head = {f"perceiver.{name}": weight for name, weight in block.state_dict().items()}
    if kind == "modernbert":
        for part in ("weight", "bias"):
            layers = (
                *head.pop(f"perceiver.cross_attn.in_proj_{part}").chunk(3),
                head.pop(f"perceiver.cross_attn.out_proj.{part}"),
            )
            head |= {f"perceiver.{n}_proj.{part}": w for n, w in zip(["q", "k", "v", "out"], layers, strict=True)}
    return block, head | {
        "linear.weight": linear,
        "doc_linear.weight": torch.randn(DIM, WIDTH) if kind == "bert" else linear,
    }


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_the_authors_layouts(kind, tmp_path):
    model = tiny.backbone(kind)
    block, head = authors_weights(kind)
    metadata = {"model_variant": "flint", "num_query_latents": 16, "num_doc_latents": 16, "query_maxlen": 84}
    folder = tiny.save(tmp_path / "theirs", model, head, metadata, pickled=True)
    query = block(block.query_latents, tiny.states(model, TEXT, "[unused0]")) @ head["linear.weight"].T
    document = block(block.doc_latents, tiny.states(model, TEXT, "[unused1]")) @ head["doc_linear.weight"].T
    assert_encodes(folder, query, document)


def test_plain_colbert(tmp_path):
    model, linear = tiny.backbone(), torch.randn(DIM, WIDTH)
    folder = tiny.save(tmp_path / "theirs", model, {"linear.weight": linear})
    query = tiny.states(model, TEXT, "[unused0]", 32, "[MASK]") @ linear.T
    assert_encodes(folder, query, tiny.states(model, TEXT, "[unused1]")[NO_PUNCTUATION] @ linear.T, vectors="all")


@pytest.mark.parametrize("metadata", [None, {"model_variant": "constbert"}], ids=["pinecone", "authors"])
def test_constbert(metadata, tmp_path):
    model, linear, mix = tiny.backbone(), torch.randn(DIM, WIDTH), torch.randn(32, 250)
    model.config.auto_map = {"AutoModel": "modeling.ConstBERT"}
    folder = tiny.save(tmp_path / "theirs", model, {"linear.weight": linear, "doc_project.weight": mix}, metadata)
    (folder / "modeling.py").write_text("raise SystemExit('a checkpoint ran its code')")
    states = tiny.states(model, TEXT, "[unused1]", 250)
    if metadata:
        states[10:] = 0
    assert_encodes(folder, tiny.states(model, TEXT, "[unused0]", 32, "[MASK]") @ linear.T, mix @ states @ linear.T)


@pytest.mark.parametrize(("kind", "expand"), [("bert", True), ("modernbert", False)])
def test_pylate(kind, expand, tmp_path):
    model = tiny.backbone(kind)
    folder = tiny.save(tmp_path / "theirs", model, {}, prefix="")
    first, residual, second = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48, bias=False), nn.Linear(48, DIM, bias=False)
    layers = [nn.ModuleDict({"linear": first, "residual": residual}), nn.ModuleDict({"linear": second})]
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, layer in enumerate(layers, start=1):
        dense = folder / f"{number}_Dense"
        dense.mkdir()
        save_file(layer.state_dict(), dense / "model.safetensors")
        config = {"activation_function": "torch.nn.modules.linear.Identity", "use_residual": "residual" in layer}
        (dense / "config.json").write_text(json.dumps(config))
        modules.append({"path": dense.name, "type": "pylate.models.Dense.Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))
    config = {"query_prefix": "[Q] ", "document_prefix": "[D] ", "query_length": 19, "document_length": 50}
    config |= {"attend_to_expansion_tokens": expand, "do_query_expansion": expand, "skiplist_words": [","]}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    query = tiny.states(model, TEXT, "[Q] ", 19 * expand, "[MASK]", attend_to_padding=True)
    document = tiny.states(model, TEXT, "[D] ")[[0, 1, 2, 4, 5, 6, 7, 8, 9]]
    assert_encodes(folder, *(second(first(x) + residual(x)) for x in (query, document)), vectors="all")
    lengths = [Encoder.from_pretrained(folder, vectors=vectors).settings.doc_maxlen for vectors in ("all", 32)]
    assert lengths == [50, WHOLE]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda head: head.pop("perceiver.norm_ff.bias"), "lacks weights: pooler.mixed_norm.bias"),
        (lambda head: head.update({"perceiver.self_attn.weight": torch.ones(1)}), "nothing uses: perceiver.self_attn"),
        (lambda head: head.update({"perceiver.query_latents": torch.ones(3, WIDTH)}), "wrong shape"),
    ],
)
def test_a_missing_or_unused_weight_is_an_error(change, cause, tmp_path):
    _, head = authors_weights("bert")
    change(head)
    with pytest.raises(FlintError, match=cause):
        Encoder.from_pretrained(tiny.save(tmp_path / "theirs", tiny.backbone(), head, pickled=True))


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(FlintError, match="more than weights"):
        Encoder.from_pretrained(
            tiny.save(tmp_path / "theirs", tiny.backbone(), {"linear.weight": Trap()}, pickled=True)
        )
    assert not (tmp_path / "ran").exists()
