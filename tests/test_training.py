import json
import math
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from accelerate import PartialState
from colbert import Indexer, Searcher
from colbert.infra import ColBERTConfig, Run, RunConfig
from safetensors.torch import load_file

import flint_colbert as flint
from flint_colbert import FlintError
from flint_colbert.data.examples import Example, open_examples
from flint_colbert.model.maxsim import score_all
from flint_colbert.model.settings import WHOLE
from flint_colbert.training import mining
from flint_colbert.training.objective import Objective
from flint_colbert.training.recipe import PRESETS, Recipe
from flint_colbert.training.start import starting_network
from flint_colbert.training.train import train
from flint_colbert.training.trainer import Trainer

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Only there do runs repeat to the bit. test_cuda.py trains on a GPU."""
    PartialState(cpu=True)
    if tiny.ON_GPU:
        torch.cuda.init()  # before the GPU is hidden from child processes
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    bare = tiny.save(tmp_path_factory.mktemp("models") / "bare", tiny.backbone(), {})
    return Recipe(backbone=str(bare), dim=tiny.DIM, doc_maxlen=40, batch=8, ways=3, steps=6, lr=1e-3, pooler_lr=1e-3)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Scored examples in ColBERT's layout; each query is a few of its positive's words."""
    folder, texts = tmp_path_factory.mktemp("examples"), tiny.texts(200, 4, 9)
    (folder / "collection.tsv").write_text("".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    (folder / "queries.tsv").write_text("".join(f"{n}\t{text[4:15]}\n" for n, text in enumerate(texts)))
    rows = ([n, [n, 4.0], [(n + 1) % 200, 0.0], [(n + 7) % 200, -1.0]] for n in range(200))
    (folder / "examples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def trainer(recipe, examples):
    return Trainer(starting_network(recipe, CPU), open_examples(examples), recipe)


def command(recipe, examples, out, *more):
    settings = [f"--set={name}={json.dumps(v) if not isinstance(v, str) else v}" for name, v in vars(recipe).items()]
    return ["-m", "flint_colbert", "train", str(examples), str(out), *settings, *more]


@pytest.mark.parametrize(("pooler", "stored"), [("latent", 32), ("constbert", 32), ("tokens", None), ("single", 1)])
def test_each_model_learns_and_runs_in_the_stock_classes(recipe, examples, tmp_path, pooler, stored):
    recipe = replace(recipe, pooler=pooler, steps=60, batch=16, ways=1, lr=3e-3, pooler_lr=3e-3, dropout=0.0)
    before = trainer(recipe, examples).validate()
    after = train(examples, tmp_path / "model", recipe)["validation"][-1]
    assert after["loss"] < before["loss"] and after["mrr"] > before["mrr"]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    flint.register()
    texts = tiny.texts(9)
    with Run().context(RunConfig(root=str(tmp_path))):
        Indexer(str(tmp_path / "model"), ColBERTConfig(nbits=4)).index("docs", texts)
        searcher = Searcher("docs")
    assert set(searcher.ranker.doclens.tolist()) == {stored} or (stored is None and searcher.ranker.doclens.max() > 64)
    exact = searcher.checkpoint.encoder.rerank(texts[0], texts)
    assert searcher.search(texts[0], k=200)[2][0] == pytest.approx(exact[0][1], rel=0.05)


@pytest.mark.parametrize("in_batch", [True, False])
def test_the_loss_is_what_the_recipe_says(recipe, in_batch):
    recipe = replace(recipe, pooler="tokens", loss="ce+kl", min_max=True, in_batch=in_batch)
    a, b, c, d, e = texts = tiny.texts(5, 3, 20)
    batch = [Example("bap", [a, b, c], [2.0, 1.0, 0.0], ""), Example("dor", [d, a], [1.0, 3.0], "")]
    batch.append(Example("bap", [e, b], [1.0, 0.0], ""))
    network = starting_network(recipe, CPU).eval()
    encoder = flint.Encoder(network, device=CPU)
    scores = score_all(encoder.encode(["bap", "dor", "bap"], "query"), encoder.encode(texts, "document"))
    expected = 0
    # A query's rivals are the others' passages, less those that are right for it too.
    owns, rivals = [[0, 1, 2], [3, 0], [4, 1]], [[0, 3, 1], [3, 0, 1, 2, 4, 1], [4, 1, 2, 3]]
    for row, example, own, others in zip(scores, batch, owns, rivals, strict=True):
        teacher, scaled = torch.tensor(example.scores), (row[own] - row[own].min()) / (row[own].max() - row[own].min())
        expected += (teacher.softmax(0) * (teacher.log_softmax(0) - scaled.log_softmax(0))).sum()
        expected -= row[own].log_softmax(0)[0] + in_batch * row[others].log_softmax(0)[0]
    assert Objective(network, recipe)(batch)["loss"].item() == pytest.approx(expected.item() / 3, abs=1e-4)


def test_the_backbone_waits_and_each_part_has_its_own_rate(recipe, examples):
    run = trainer(replace(recipe, freeze_steps=2, lr=1e-4, pooler_lr=1e-2, warmup=0, decay_steps=10**9), examples)
    weights = run.network.backbone.encoder.layer[0].output.dense.weight, run.network.linear.weight
    before, moves = [weight.clone() for weight in weights], []
    for _ in zip(range(3), run.run(), strict=False):
        moves.append([(now - then).abs().max().item() for now, then in zip(weights, before, strict=True)])
    assert [backbone for backbone, _ in moves] == pytest.approx([0, 0, 1e-4], rel=0.01)
    assert moves[0][1] == pytest.approx(1e-2, rel=0.01)  # Adam's first step is the rate itself


def test_accumulation_gives_the_losses_of_the_whole_batch(recipe, examples):
    recipe = replace(recipe, in_batch=False, dropout=0.0, spread=0.0)
    whole, parts = ([f["loss"] for f in trainer(replace(recipe, accumulate=n), examples).run()] for n in (1, 4))
    assert parts == pytest.approx(whole, rel=1e-3)


def test_two_processes_give_the_losses_of_one(recipe, examples, tmp_path):
    recipe = replace(recipe, pooler="tokens", loss="ce+kl", dropout=0.0, freeze_steps=2, accumulate=2, validate_every=1)
    one = train(examples, tmp_path / "one", recipe)["validation"]
    result = tiny.python(*command(recipe, examples, tmp_path / "two", "--processes", "2"))
    assert result.returncode == 0, result.stderr
    two = json.loads((tmp_path / "two" / "training.json").read_text())["validation"]
    assert two == [pytest.approx(figures, rel=1e-3) for figures in one]


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(recipe, examples, tmp_path):
    recipe, out = replace(recipe, steps=60, save_every=3, freeze_steps=2), tmp_path / "killed"
    with subprocess.Popen([sys.executable, *command(recipe, examples, out)]) as process:
        while not Path(f"{out}.partial").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not out.exists()
    with pytest.raises(FlintError, match=r"began with lr=0\.001"):
        train(examples, out, replace(recipe, lr=0.5))
    with pytest.raises(FlintError, match="began with different data"):
        train(replace(open_examples(examples), digest="other"), out, recipe)
    train(examples, out, recipe)
    train(examples, tmp_path / "unbroken", recipe)
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "unbroken" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("fault", "cause"), [("score", "not finite at step 3"), ("id", "no such id")])
def test_a_fault_stops_the_run_and_leaves_the_last_checkpoint_whole(recipe, examples, tmp_path, fault, cause):
    good, reads = open_examples(examples), iter(range(10**6))

    def get(position):
        if next(reads) < 2 * recipe.batch:
            return good.get(position)
        if fault == "id":
            raise FlintError(cause)
        return good.get(position)._replace(scores=[math.nan] * 3)

    with pytest.raises(FlintError, match=cause):
        train(replace(good, get=get), tmp_path / "model", replace(recipe, loss="kl", save_every=1))
    assert not (tmp_path / "model").exists()
    assert flint.Encoder.from_pretrained(tmp_path / "model.partial").encode_queries(["bap"]).isfinite().all()


def test_a_collapsed_model_is_not_saved(recipe, examples, tmp_path):
    network = starting_network(recipe, CPU)
    network.pooler.doc_latents.data[:] = network.pooler.doc_latents.data[0].clone()
    flint.Encoder(network).save_pretrained(tmp_path / "start")
    with pytest.raises(FlintError, match=r"collapsed.*1\.000"):
        train(
            examples, tmp_path / "model", replace(recipe, backbone=str(tmp_path / "start"), dropout=0.0, pooler_lr=0.0)
        )
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("preset", "kind", "ratio"), [("paper-bert", "bert", 4), ("paper-modernbert", "modernbert", 2)]
)
def test_the_presets_train_the_papers_shapes(cli, examples, tmp_path, preset, kind, ratio):
    backbone = tiny.save(tmp_path / "bare", tiny.backbone(kind), {})
    settings = [f"--set={setting}" for setting in ("batch=4", "freeze_steps=1", "sharp_start=true")]
    cli("train", examples, "model", "--preset", preset, "--backbone", backbone, "--steps", 2, *settings)
    weights = load_file("model/model.safetensors")
    assert weights["pooler.expand.weight"].shape == (ratio * tiny.WIDTH, tiny.WIDTH)
    assert ("doc_linear.weight" in weights) == (kind == "bert")
    assert flint.Encoder.from_pretrained("model").settings.doc_maxlen == WHOLE


def test_the_bert_presets_schedule():
    rates = [PRESETS["paper-bert"].rate(step, 154_000) for step in (1999, 4000, 135_500)]
    assert rates == pytest.approx([0.5, 1, 0.5], abs=1e-3)


def test_pairs_get_hard_negatives_and_a_teachers_scores(cli, recipe, beir, colbert):
    settings = ["--set=ways=4", "--set=batch=4", "--set=loss=kl", "--steps=2", f"--backbone={recipe.backbone}"]
    cli("train", beir, "model", "--miner", colbert, *settings)
    teacher, mined = flint.Encoder.from_pretrained(colbert, vectors="all"), list(open_examples("model.examples"))
    assert [example.passages[:1] for example in mined] == [example.passages for example in open_examples(beir)]
    assert all(len(set(example.passages)) == 4 for example in mined)
    query, passages, scores, _ = mined[0]
    assert scores == pytest.approx([score for _, score in sorted(teacher.rerank(query, passages))], abs=0.01)
    everything = [score for _, score in teacher.rerank(query, [example.passages[0] for example in mined])]
    assert min(scores) > everything[50]


def test_a_cross_encoder_can_be_the_teacher(beir, colbert, tmp_path):
    config = tiny.backbone().config
    config.num_labels, config.architectures, config.initializer_range = 1, ["BertForSequenceClassification"], 0.5
    model = transformers.BertForSequenceClassification(config).eval()
    folder = tiny.save(tmp_path / "cross", model, {}, prefix="")
    mining.mine(beir, tmp_path / "mined", 2, colbert, folder)
    query, passages, scores, _ = open_examples(tmp_path / "mined").get(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [model(**tokenizer(query, passage, return_tensors="pt")).logits.item() for passage in passages]
    assert scores == pytest.approx(expected, abs=1e-3)
