"""In the tiny vocabulary, the first 19 words count as common."""

import pytest
import tiny
import torch
from torch.nn.functional import normalize

import flint_colbert as flint
from flint_colbert.model.runtime import has_int8

COMMON, RARE = tiny.WORDS[:19], tiny.WORDS[19:]
ROUNDED = ["bfloat16", *(["int8"] if has_int8(torch.device("cpu")) else [])]


def query(rare):
    """Every other word is common."""
    return " ".join(f"{RARE[n % len(RARE)]} {COMMON[n % len(COMMON)]}" for n in range(rare)) + " ."


def load(checkpoint, precision, **options):
    return flint.Encoder.from_pretrained(checkpoint, precision=precision, device="cpu", **options)


def tokens_read(encoder, text, side="query"):
    return len(encoder.read([text], side)[0][0])


@pytest.mark.parametrize("precision", ROUNDED)
def test_only_rare_tokens_and_markers_pass_the_upper_layers(tmp_path, precision):
    model, linear = tiny.backbone(), torch.randn(tiny.DIM, tiny.WIDTH)
    for layer in model.encoder.layer:  # so that a token's neighbours matter
        layer.attention.output.dense.weight.data *= 30
    folder = tiny.save(tmp_path / "model", model, {"linear.weight": linear}, {"dim": tiny.DIM})
    ids = torch.tensor([[tiny.ID[word] for word in ["[CLS]", "[unused0]", *query(70).split(), "[SEP]"]]])
    lasting, (lower, upper) = [0, 1, *range(2, 142, 2), 143], model.encoder.layer
    with torch.no_grad():
        halfway = lower(model.embeddings(ids))
        thinned, whole = (
            normalize(states[0] @ linear.T) for states in (upper(halfway[:, lasting]), upper(halfway)[:, lasting])
        )
    ((ours, _),) = load(folder, precision).read([query(70)], "query")
    assert (ours - thinned).norm(dim=1).mean() < (ours - whole).norm(dim=1).mean() / 2


def test_nothing_else_is_thinned(colbert, modern):
    rounded = load(colbert, "bfloat16")
    assert (tokens_read(rounded, query(61)), tokens_read(rounded, query(60))) == (64, 124)
    assert tokens_read(rounded, query(70), "document") == 143
    for other in load(colbert, "float32"), load(colbert, "bfloat16", vectors="all"), load(modern, "bfloat16"):
        assert tokens_read(other, query(70)) == 144


def test_weights_that_do_not_bear_it_keep_every_token(colbert, monkeypatch):
    monkeypatch.setattr("flint_colbert.model.runtime._CALIBRATION", " ".join([*RARE[:3], *COMMON * 2]))
    sturdy, fragile = load(colbert, "bfloat16"), load(colbert, "bfloat16")
    with torch.no_grad():  # the last layer gives every token the mean of the text
        fragile.network.backbone.encoder.layer[1].attention.output.dense.weight *= 1e4
    assert (tokens_read(sturdy, query(70)), tokens_read(fragile, query(70))) == (73, 144)


@pytest.mark.parametrize("precision", ROUNDED)
def test_a_thinned_query_ignores_its_batch(colbert, precision):
    encoder, texts = load(colbert, precision), [query(70), " ".join(COMMON * 7 + RARE[:8]), query(20), query(400)]
    together = encoder.encode_queries(texts)
    assert torch.equal(together, torch.cat([encoder.encode_queries([text]) for text in texts]))


def test_each_window_of_a_longer_query_is_thinned(colbert, monkeypatch):
    encoder, pooled = load(colbert, "bfloat16"), []
    monkeypatch.setattr(encoder.network, "pool_tokens", lambda _, vectors, rarities: pooled.extend(vectors) or vectors)
    encoder.encode_queries([query(400)])
    assert len(pooled[0]) == 400 + 4  # [CLS], the marker, and a [SEP] for each of two windows
