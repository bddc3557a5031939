import json
import os

os.environ["OMP_NUM_THREADS"] = "1"  # each worker has a core; idle OpenMP threads would spin on the other's

import pytest
import tiny
import torch

import flint_colbert as flint
from flint_colbert.cli.main import run
from flint_colbert.index import build, store


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(store, "CHUNK_ROWS", 50)
    monkeypatch.setattr(build, "_BLOCK", {"cpu": 16, "other": 16})


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def colbert(tmp_path_factory):
    return str(tiny.colbert(tmp_path_factory.mktemp("models") / "colbert"))


@pytest.fixture(scope="session")
def other_colbert(tmp_path_factory):
    return str(tiny.colbert(tmp_path_factory.mktemp("models") / "other", seed=1))


@pytest.fixture(scope="session")
def modern(tmp_path_factory):
    return str(tiny.colbert(tmp_path_factory.mktemp("models") / "modern", "modernbert"))


@pytest.fixture(scope="session")
def encoder(colbert):
    return flint.Encoder.from_pretrained(colbert)


@pytest.fixture(scope="session")
def passages():
    return tiny.texts(
        120, shortest=29
    )  # as queries, shorter ones would be mostly [MASK], which is noise in a random model


@pytest.fixture(scope="session")
def beir(tmp_path_factory, passages):
    """A data set whose queries are the starts of their documents."""
    folder = tmp_path_factory.mktemp("beir")
    corpus = [{"_id": f"d{n}", "title": "", "text": text} for n, text in enumerate(passages)]
    queries = [{"_id": f"q{n}", "text": " ".join(text.split()[:29])} for n, text in enumerate(passages)]
    for name, records in {"corpus": corpus, "queries": queries}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "qrels").mkdir()
    for split, numbers in {"test": range(20), "train": range(20, 120)}.items():
        rows = "".join(f"q{n}\td{n}\t1\n" for n in numbers)
        (folder / "qrels" / f"{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + rows)
    return folder


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in `tmp_path`. Returns its stdout, or with `fails` its one line of error."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, fails=False):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if fails:
            assert (out, len(err.splitlines())) == ("", 1)
        return err if fails else out

    return call
