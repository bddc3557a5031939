"""Adding, replacing and deleting."""

import itertools
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from colbert import Searcher
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from tiny import contents

import flint_colbert as flint
from flint_colbert import FlintError, Index, folders
from flint_colbert.index import change, store
from flint_colbert.index.info import describe
from flint_colbert.index.parts import from_originals, to_originals

TEXTS = tiny.texts(40, 29, 45, seed=3)
IDS = ["7", "007", " a b ", "é'; --", *"cdefghijkl"]


@pytest.fixture
def index(tmp_path, encoder, passages):
    return Index.build(tmp_path / "index", {f"d{n}": text for n, text in enumerate(passages)}, encoder)


@pytest.mark.parametrize(("few", "hybrid"), [(0, False), (8192, True)])
def test_an_index_behaves_as_a_dictionary(encoder, tmp_path, monkeypatch, few, hybrid):
    monkeypatch.setattr(store, "CHUNK_ROWS", 6)
    monkeypatch.setattr(change, "_FEW_VECTORS", few)
    names = itertools.count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model = {key: (text, n % 3) for n, (key, text) in enumerate(zip(IDS[:8], TEXTS, strict=False))}
            self.index = Index.build(tmp_path / str(next(names)), self.records(self.model), encoder, hybrid=hybrid)

        def records(self, documents):
            return [{"id": key, "text": text, "group": group} for key, (text, group) in documents.items()]

        @rule(
            new=st.dictionaries(st.sampled_from(IDS), st.tuples(st.sampled_from(TEXTS), st.integers(0, 2)), min_size=1)
        )
        def add_or_replace(self, new):
            assert self.index.add(self.records(new)) == len(new)
            self.model |= new

        @rule(ids=st.sets(st.sampled_from(IDS), max_size=2))
        def delete(self, ids):
            if ids <= self.model.keys():
                self.index.delete(ids)
                self.model = {key: value for key, value in self.model.items() if key not in ids}
            else:
                with pytest.raises(FlintError, match="no document with the id"):
                    self.index.delete(ids)

        @rule()
        def delete_all(self):
            self.index.delete(self.model)
            self.model = {}

        @rule()
        def reopen(self):
            assert describe(self.index.path, verify=True)["documents"] == len(self.model)
            self.index = Index.open(self.index.path, encoder)

        @precondition(lambda self: self.model)
        @rule(group=st.integers(0, 2), k=st.integers(1, 5), every=st.integers(1, 3))
        def filter(self, group, k, every):
            ids = list(self.model)[::every]
            matches = {key for key in ids if self.model[key][1] == group}
            found = [hit.id for hit in self.index.search(TEXTS[0], k, ids, {"group": group})]
            assert len(set(found)) == min(k, len(matches)) and set(found) <= matches

        @invariant()
        def holds_the_model(self):
            hits = self.index.search("bap", k=99)
            assert {hit.id: (hit.text, hit.metadata["group"]) for hit in hits} == self.model
            assert len(hits) == len(self.index) == len(self.model)
            for key, (text, _) in list(self.model.items())[-2:]:
                assert self.index.search(text, k=1)[0].text == self.index.get(key).text == text

    chosen = settings(derandomize=True, database=None, deadline=None, max_examples=8, stateful_step_count=12)
    run_state_machine_as_test(Machine, settings=chosen)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("options", [{}, {"hybrid": True, "passages": True}])
def test_deleted_and_replaced_text_is_in_no_file(encoder, passages, tmp_path, options):
    secrets = [{"id": f"secret{n}", "text": f"{passages[n] * 9} secret{n}", "owner": f"secret{n}"} for n in range(2)]
    index = Index.build(tmp_path / "index", [secrets[0], *enumerate(passages)], encoder, **options)
    index.add([{**secrets[1], "id": "kept"}])
    assert all(secret["id"].encode() in b"".join(contents(tmp_path).values()) for secret in secrets)
    index.delete(["secret0"])
    index.add({"kept": "bap"})
    assert b"secret" not in b"".join(contents(tmp_path).values()) and list(tmp_path.iterdir()) == [index.path]


@pytest.mark.usefixtures("small_chunks")
def test_a_change_shares_the_chunks_that_stay_and_keeps_them_few(encoder, tmp_path):
    texts = tiny.texts(340, 29)
    index = Index.build(tmp_path / "index", texts[:300], encoder)
    inodes = {name: os.stat(index.path / name).st_ino for name in ("centroids.pt", "0.codes.pt", "0.documents.sqlite")}
    for number in range(300, 340):
        index.add({number: texts[number]})
    index.delete(["60", "310"])
    assert inodes == {name: os.stat(index.path / name).st_ino for name in inodes}
    assert len(index.scorer.vectors.chunks) <= 6 + 4


def test_an_index_that_grows_from_ten_does_not_pile_up_rounding_errors(encoder, tmp_path):
    texts = list(enumerate(tiny.texts(1300, 29, 40)))
    grown, whole = Index.build(tmp_path / "grown", texts[:10], encoder), Index.build(tmp_path / "whole", texts, encoder)
    for start, end in itertools.pairwise([10, 20, 40, 80, 160, 320, 480, 640, 1000, 1300]):
        grown.add(texts[start:end])
    assert len(grown.scorer.vectors.codec.centroids) == len(whole.scorer.vectors.codec.centroids)
    exact = encoder.encode_documents(text for _, text in texts[:40])
    stored = (torch.stack([*map(one.scorer.vectors.vectors, range(40))]) for one in (grown, whole))
    ours, fresh = ((exact - vectors).square().sum(dim=2).mean() for vectors in stored)
    rounding = (exact.flatten(0, 1) - from_originals(to_originals(exact.flatten(0, 1)))).square().sum(dim=1).mean()
    assert ours < fresh + 1.5 * rounding  # the oldest rows have been through seven sets of centroids


@pytest.mark.usefixtures("small_chunks")
def test_stock_opens_it_after_any_change_with_its_passage_ids_unmoved(index, passages):
    flint.register()
    index.delete([f"d{n}" for n in range(100)])
    index.add({"d110": TEXTS[0], "new": TEXTS[1]})
    searcher = Searcher(str(index.path))
    for pid, text in {119: passages[119], 120: TEXTS[0], 121: TEXTS[1]}.items():
        assert searcher.search(text, k=1)[0] == [pid] and searcher.collection[pid] == text
    assert {5, 110}.isdisjoint(searcher.search(passages[5], k=1000)[0]) and searcher.collection[5] == ""
    index.delete([hit.id for hit in index.search("bap", k=100)])
    assert (
        flint.accelerate(Searcher(str(index.path))).search("bap")[0] == Searcher(str(index.path)).search("bap")[0] == []
    )


def test_threads_searching_during_writes_get_the_answer_from_before_or_after(index, encoder, passages):
    reader, done = Index.open(index.path, encoder), threading.Event()
    answers = [index.search(passages[0], k=5)]

    def read():
        seen = [reader.search(passages[0], k=5)]
        while not done.wait(0.05):
            seen.append(reader.search(passages[0], k=5))
        return [*seen, reader.search(passages[0], k=5)]

    with ThreadPoolExecutor(16) as pool:
        readers = [pool.submit(read) for _ in range(16)]
        try:
            for number in range(4):
                index.add({f"copy{number}": passages[0] + " bap" * number})
                answers.append(index.search(passages[0], k=5))
        finally:
            done.set()
    for seen in readers:
        places = [answers.index(answer) for answer in seen.result()]
        assert places == sorted(places) and places[-1] == 4


def test_a_bad_change_changes_nothing(index, tmp_path):
    before = contents(tmp_path)
    for call, cause in [
        (lambda: index.add([("x", "bap"), ("y", None)]), "document y is None"),
        (lambda: index.add([("x", "bap"), ("x", "dor")]), "repeats the id x"),
        (lambda: index.add(["bap"]), "item 0 has no id"),
        (lambda: index.add("typo.tsv"), "does not exist"),
        (lambda: index.delete(["d1", "typo"]), "no document with the id typo"),
        (lambda: index.delete("d1"), "not one string"),
        (lambda: index.search("bap", k=100_001), "the limit is 100,000"),
    ]:
        with pytest.raises(FlintError, match=cause):
            call()
    with folders.workspace(index.path), pytest.raises(FlintError, match="another process is writing"):
        index.delete(["d1"])
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [index.path]


@pytest.mark.parametrize("room", [1000, 50_000])
def test_a_full_disk_leaves_the_old_index(index, encoder, passages, room):
    before, limits = contents(index.path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for write in (
        lambda: index.add({"new": "bap"}),
        lambda: index.delete(["d3"]),
        lambda: Index.build(index.path, passages, encoder, overwrite=True),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises((FlintError, OSError), match=r"cannot write|too large"):
                write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(index.path) == before
    assert index.add({"later": "dor"}) == 1 and describe(index.path, verify=True)


def test_a_kill_at_any_moment_leaves_the_old_index_or_the_new(colbert):
    result = tiny.python(Path(__file__).parents[1] / "experiments" / "kills.py", 16, "--checkpoint", colbert)
    assert result.returncode == 0, result.stdout + result.stderr


def test_verify_names_an_altered_file(index, tmp_path):
    for name in [path.name for path in index.path.iterdir()]:
        copy = shutil.copytree(index.path, tmp_path / f"altered-{name}")
        content = bytearray((copy / name).read_bytes())
        content[content.rfind(b"120") if name == "metadata.json" else len(content) // 2] ^= 2
        (copy / name).write_bytes(content)
        with pytest.raises(FlintError, match=name):
            describe(copy, verify=True)
