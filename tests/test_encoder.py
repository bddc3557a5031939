import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch

import flint_colbert as flint
from flint_colbert import Encoder, FlintError
from flint_colbert.model.latent import LatentPooler
from flint_colbert.model.tokens import Tokens


def with_latents(checkpoint, vectors=32):
    return Encoder(Encoder.from_pretrained(checkpoint).network.with_new_pooler(pooler="latent", vectors=vectors))


@pytest.fixture(params=["anchor", "latent"])
def load(request):
    return with_latents if request.param == "latent" else Encoder.from_pretrained


@pytest.mark.parametrize("backbone", ["colbert", "modern"])
@pytest.mark.parametrize("vectors", [16, 32, 64])
def test_every_text_gives_v_unit_vectors_whatever_its_batch(request, backbone, vectors, load):
    encoder = load(request.getfixturevalue(backbone), vectors=vectors)
    texts = ["bap", *tiny.texts(12, 30, 45), *tiny.texts(2, 400, 700)]
    for encode in (encoder.encode_queries, encoder.encode_documents):
        together = encode(texts)
        assert together.shape == (15, vectors, tiny.DIM) and together.dtype == torch.float32
        torch.testing.assert_close(together.norm(dim=2), torch.ones(15, vectors))
        torch.testing.assert_close(together, torch.cat([encode([text]) for text in texts]))
        assert encode([]).shape == (0, vectors, tiny.DIM)


@pytest.mark.parametrize(("words", "windows"), [(509, 1), (510, 2), (954, 2), (955, 3)])
def test_every_word_gets_one_vector_unless_a_length_is_set(colbert, words, windows):
    long = " ".join(tiny.texts(1, words, words)[0].split()[:-1])
    encoder = Encoder.from_pretrained(colbert, vectors="all")
    # One [CLS] and one marker, and a [SEP] for each window.
    assert encoder.encode_queries([long]).shape[1] == encoder.encode_documents([long]).shape[1] == words + 2 + windows
    encoder = Encoder.from_pretrained(colbert, vectors="all", query_maxlen=21, doc_maxlen=43)
    assert (encoder.encode_queries([long]).shape[1], encoder.encode_documents([long]).shape[1]) == (21, 43)


def test_the_end_of_a_text_of_many_windows_counts(colbert, load):
    start, encoder = tiny.texts(1, 3000, 3000)[0], load(colbert)
    one, other = encoder.encode_documents([start + " bap" * 300, start + " nuz" * 300])
    assert one.shape == (32, tiny.DIM) and not torch.allclose(one, other, atol=1e-3)


@pytest.mark.parametrize(("pooler", "vectors"), [("latent", 16), ("single", 1), ("anchor", 16)])
def test_pooling_window_by_window_equals_pooling_at_once(encoder, pooler, vectors):
    network = encoder.network.with_new_pooler(pooler=pooler, vectors=vectors).cpu().eval()
    states, present = torch.randn(1, 90, tiny.WIDTH), torch.ones(1, 90, dtype=torch.bool)
    tokens = Tokens(torch.randint(50, 300, (1, 90)), present, present)
    parts = [(states[:, part], Tokens(*(t[:, part] for t in tokens))) for part in (slice(70), slice(70, 90))]
    windowed = network.pool_readings([network.read(*part, "query") for part in parts], "query")
    torch.testing.assert_close(windowed, network.pool(states, tokens, "query")[0])


def test_modernbert_pools_4000_tokens(modern, load):
    text = tiny.texts(1, 3996, 3996)[0]
    network = load(modern).network
    network.configure(network.settings.override(doc_maxlen=4000))
    whole, without_the_end = Encoder(network).encode_documents([text, text[:-400]])
    assert whole.shape == (32, tiny.DIM) and not torch.allclose(whole, without_the_end)


def test_a_special_token_in_a_text_is_text(encoder):
    assert torch.equal(*encoder.encode_documents(["bap [SEP] [PAD]", "bap [ sep ] [ pad ]"]))


def test_a_saved_encoder_loads_as_it_was(modern, load, tmp_path):
    encoder, texts = load(modern, vectors=16), tiny.texts(3)
    encoder.save_pretrained(tmp_path / "saved")
    loaded = Encoder.from_pretrained(tmp_path / "saved")
    assert (loaded.settings, loaded.fingerprint) == (encoder.settings, encoder.fingerprint)
    torch.testing.assert_close(loaded.encode_queries(texts), encoder.encode_queries(texts))
    with pytest.raises(FlintError, match="already exists"):
        encoder.save_pretrained(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_hub_name_loads(colbert, encoder, monkeypatch):
    monkeypatch.setattr("flint_colbert.model.source.snapshot_download", lambda name, **options: colbert)
    loaded = Encoder.from_pretrained("a-team/a-model")
    assert (loaded.name, loaded.fingerprint) == ("a-team/a-model", encoder.fingerprint)


def test_the_pooler_is_multi_head_attention_under_dropout_too():
    torch.manual_seed(0)
    pooler, states = LatentPooler(32, 16, 8, 4), torch.randn(2, 9, 32)
    for weight in pooler.parameters():
        weight.data.normal_()
    pooler.dropout = torch.nn.Identity()
    attended = torch.ones(2, 9, dtype=torch.bool)
    whole = pooler.read(states, attended, "document")[0]
    pooler.dropout.forward = lambda weights: weights / 2  # like dropout, it leaves weights that do not sum to one
    torch.testing.assert_close(pooler.read(states, attended, "document")[0], whole / 2)


def test_threads_get_what_one_gets(encoder):
    texts = tiny.texts(64)
    jobs = [(text, side) for text in texts for side in ("query", "document")]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda job: encoder.encode([job[0]], job[1])[0], jobs))
    torch.testing.assert_close(together, [encoder.encode([text], side)[0] for text, side in jobs])


def test_loading_leaves_the_layers_of_other_threads_alone(colbert):
    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(lambda: Encoder.from_pretrained(colbert).encode_queries(["bap"])) for _ in range(8)]
        while not all(load.done() for load in loads):
            assert not torch.nn.Linear(2, 2).weight.is_meta
    assert all(torch.equal(load.result(), loads[0].result()) for load in loads)


def test_half_precision_stays_close(colbert):
    full, half = (Encoder.from_pretrained(colbert, vectors="all", precision=p) for p in ("float32", "bfloat16"))
    cosines = (full.encode_queries(tiny.texts(1)) * half.encode_queries(tiny.texts(1))).sum(dim=2)
    assert 0.99 < cosines.min() < 0.999999


def test_rerank_orders_by_maxsim(encoder, passages):
    ranking = encoder.rerank(passages[3], passages[:9])
    products = encoder.encode_queries([passages[3]]) @ encoder.encode_documents(passages[:9]).mT
    scores, order = products.amax(dim=2).sum(dim=1).sort(descending=True)
    assert [n for n, _ in ranking] == order.tolist() and ranking[0][0] == 3
    assert [score for _, score in ranking] == pytest.approx(scores.tolist(), abs=1e-4)
    assert encoder.rerank("bap", []) == []


def test_bad_requests_name_their_cause(colbert, encoder, tmp_path):
    with_latents(colbert, 16).save_pretrained(tmp_path / "latent")
    tiny.save(tmp_path / "bare", tiny.backbone(), {})
    cut = Path(shutil.copytree(colbert, tmp_path / "cut"))
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:999])
    newer = flint.convert(colbert, tmp_path / "newer") / "artifact.metadata"
    newer.write_text(json.dumps({"flint": {"format": 99}}))
    for call, cause in [
        (lambda: Encoder.from_pretrained(colbert, vectors=33), "16, 32, 64, all, not 33"),
        (lambda: Encoder.from_pretrained(colbert, doc_maxlen=3), "at least 4"),
        (lambda: Encoder.from_pretrained(colbert, precision="int3"), "precision must be"),
        (lambda: Encoder.from_pretrained(tmp_path / "latent", vectors=32), "vectors=32 conflicts"),
        (lambda: Encoder.from_pretrained(tmp_path / "bare"), "bare backbone"),
        (lambda: Encoder.from_pretrained(tmp_path / "typo"), "unknown checkpoint .*typo"),
        (lambda: Encoder.from_pretrained(cut), "damaged"),
        (lambda: Encoder.from_pretrained(newer.parent), "upgrade flint-colbert"),
        (lambda: encoder.encode_queries("bap"), "not one string"),
        (lambda: encoder.encode_queries([" "]), "the query is empty"),
        (lambda: encoder.encode_queries(["b" * 1_000_001]), "the limit is 1,000,000"),
        (lambda: encoder.encode_documents(["bap", None]), "document 1 is None"),
    ]:
        with pytest.raises(FlintError, match=cause):
            call()


def test_progress_follows_the_tokens_done(encoder):
    amounts = []
    encoder.encode(tiny.texts(1, 397, 397) + tiny.texts(20, 4, 4), "document", advance=amounts.append)
    assert sum(amounts) == pytest.approx(21) and amounts[0] > 2 * amounts[1]
