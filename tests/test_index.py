import json
import shutil
import sys

import pytest
import tiny
import torch
from tiny import contents

import flint_colbert as flint
from flint_colbert import Encoder, FlintError, Index, folders
from flint_colbert.index import build
from flint_colbert.index.snapshot import Snapshot


@pytest.fixture
def index(tmp_path, encoder):
    return Index.build(tmp_path / "index", {"a": "bap dor", "b": "kus lav"}, encoder)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("vectors", "nbits"), [(16, 1), (32, 2), (64, 4), ("all", 2)])
def test_ids_and_texts_come_back_from_a_moved_index(colbert, passages, tmp_path, vectors, nbits):
    documents = {f"00{n}'; DROP TABLE é": text for n, text in enumerate(passages)}
    Index.build(tmp_path / "built", documents, colbert, vectors=vectors, nbits=nbits).close()
    with Index.open(shutil.move(tmp_path / "built", tmp_path / "moved? #1")) as index:
        assert len(index) == 120 and len(index.scorer.vectors.chunks) == 3
        for key, text in list(documents.items())[::17]:
            hits = index.search(text, k=500)
            assert (hits[0].id, hits[0].text) == (key, text) and len(hits) == 120
        assert index.search_many(passages[:4], k=3) == [index.search(text, k=3) for text in passages[:4]]
        wanted = list(documents)[::55]
        assert {hit.id for hit in index.search("bap", ids=wanted * 2)} == set(wanted)
    assert [path.name for path in tmp_path.iterdir()] == ["moved? #1"]


def test_scores_follow_exact_maxsim(encoder, passages, tmp_path):
    hits = Index.build(tmp_path / "index", passages, encoder, nbits=4).search(passages[0], k=120)
    exact = dict(encoder.rerank(passages[0], passages))
    assert [hit.score for hit in hits] == pytest.approx([exact[int(hit.id)] for hit in hits], abs=0.25)


def test_a_build_needs_no_faiss_and_leaves_the_random_state_alone(encoder, passages, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    encoder.encode_queries(["bap"])
    state = torch.get_rng_state()
    assert Index.build(tmp_path / "index", passages, encoder).search(passages[9])[0].id == "9"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("documents", ["typo.tsv", [], ["bap", None], [("a", "bap"), ("a", "dor")]])
def test_a_failed_overwrite_leaves_the_old_index_and_nothing_else(index, encoder, tmp_path, documents):
    before = contents(tmp_path)
    with pytest.raises(FlintError):
        Index.build(index.path, documents, encoder, overwrite=True)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [index.path]


@pytest.mark.parametrize("atomic", [True, False])
def test_an_overwrite_keeps_what_is_not_ours_and_open_readers_working(index, encoder, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(folders, "_exchange", lambda one, other: False)
    old = Snapshot.open(index.path)
    (index.path / "notes").mkdir()
    mine = {"model.pt": b"mine", "notes/todo.txt": b"mine too"}
    for name, content in mine.items():
        (index.path / name).write_bytes(content)
    assert [hit.id for hit in Index.build(index.path, {"new": "fiz"}, encoder, overwrite=True).search("fiz")] == ["new"]
    assert mine.items() <= contents(index.path).items()
    assert old.documents(["a"])[0].text == "bap dor"
    assert [hit.id for hit in index.search("bap dor")] == ["new"]


def test_a_replacement_killed_between_its_two_steps_is_undone(index):
    root = folders.Workspace(index.path).root
    root.mkdir()
    index.path.rename(root / "previous")
    assert len(Index.open(index.path)) == 2


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("survives", [2, 7])
def test_an_interrupted_build_resumes_without_encoding_again(encoder, passages, tmp_path, monkeypatch, survives):
    monkeypatch.setattr(build, "POINTS_PER_CENTROID", 3)  # so that the sample is not the whole collection
    blocks, encode = [], encoder.encode

    def failing(texts, side, **options):
        if len(blocks) == survives:
            blocks.append([])
            raise KeyboardInterrupt
        blocks.append(texts)
        return encode(texts, side, **options)

    Index.build(tmp_path / "unbroken", passages, encoder)
    monkeypatch.setattr(encoder, "encode", failing)
    with pytest.raises(KeyboardInterrupt):
        Index.build(tmp_path / "index", passages, encoder)
    assert not (tmp_path / "index").exists()
    Index.build(tmp_path / "index", passages, encoder)
    assert sorted(text for block in blocks for text in block) == sorted(passages)
    assert contents(tmp_path / "index") == contents(tmp_path / "unbroken")


def test_an_interrupted_build_is_not_resumed_with_other_texts(encoder, passages, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(build.files, "finish_index", lambda *arguments, **options: 1 / 0)
        Index.build(tmp_path / "index", passages, encoder)
    assert Index.build(tmp_path / "index", passages[::-1], encoder).search(passages[0])[0].id == "119"


def test_one_writer_at_a_time(index, encoder):
    with folders.workspace(index.path), pytest.raises(FlintError, match="another process is writing"):
        Index.build(index.path, ["bap"], encoder, overwrite=True)


def test_the_checkpoint_is_recognised_by_its_weights(index, colbert, other_colbert, tmp_path):
    copy = flint.convert(colbert, tmp_path / "copy", vectors=16)
    assert Index.open(index.path, copy).search("bap") == index.search("bap")
    for other in (other_colbert, Encoder.from_pretrained(other_colbert)):
        with pytest.raises(FlintError, match=f"{colbert}.*{other_colbert}"):
            Index.open(index.path, other)


@pytest.mark.parametrize("name", ["0.codes.pt", "0.residuals.pt", "ivf.pid.pt", "metadata.json", "0.documents.sqlite"])
def test_a_truncated_file_is_named(index, name):
    (index.path / name).write_bytes((index.path / name).read_bytes()[:150])
    with pytest.raises(FlintError, match=name):
        Index.open(index.path)


def test_bad_requests_name_their_cause(index, encoder, tmp_path):
    newer = shutil.copytree(index.path, tmp_path / "newer")
    (newer / "metadata.json").write_text(json.dumps({"flint": {"format": 99}}))
    for call, cause in [
        (lambda: Index.build(index.path, ["bap"], encoder), "already exists"),
        (lambda: Index.build(tmp_path, ["bap"], encoder, overwrite=True), "is not an index"),
        (lambda: Index.build(tmp_path / "new", ["bap"], encoder, nbits=3), "nbits must be"),
        (lambda: Index.open(tmp_path / "typo"), "no index at"),
        (lambda: Index.open(newer), "upgrade flint-colbert"),
        (lambda: index.search("bap", k=-1), "k must be"),
        (lambda: index.search(""), "the query is empty"),
        (lambda: index.search("bap", ids=["z"]), "no document with the id z"),
        (lambda: index.search("bap", ids="a"), "not one string"),
    ]:
        with pytest.raises(FlintError, match=cause):
            call()


def test_a_search_prints_nothing(index, capfd):
    index.search(tiny.texts(1)[0])
    assert capfd.readouterr() == ("", "")
