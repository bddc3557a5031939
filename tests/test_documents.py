"""Metadata and filters, passages, hybrid search and migration."""

import json
import os
from itertools import pairwise
from pathlib import Path

import pytest
import tiny
from colbert import Indexer, Searcher
from colbert.infra import ColBERTConfig, Run, RunConfig
from tiny import contents

import flint_colbert as flint
from flint_colbert import FlintError, Index
from flint_colbert.index.passages import OVERLAP, PIECES, split_passages
from flint_colbert.index.snapshot import Snapshot
from flint_colbert.index.words import import_bm25s, terms

RECORDS = {
    "a": {"year": 2019, "lang": "en", "tags": ["x", "y"], "draft": True, "code": "007", "user": 2**60},
    "b": {"year": "2021", "lang": "de", "tags": ["y"], "draft": False, "code": "7", "user": 2**60 + 1},
    "c": {"year": 2022.5, "lang": "en'; --", "source": {"day": "2024-02-01"}},
    "d": {},
}


@pytest.fixture(scope="module")
def described(tmp_path_factory, encoder, passages):
    documents = [*({"id": key, "text": "bap", **rest} for key, rest in RECORDS.items()), *enumerate(passages)]
    return Index.build(tmp_path_factory.mktemp("described") / "index", documents, encoder)


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({"lang": "en"}, "a"),
        ({"lang": "en'; --"}, "c"),
        ({"lang": ["en", "de"]}, "ab"),
        ({"lang": []}, ""),
        ({"year": 2021}, "b"),
        ({"year": "2019"}, "a"),
        ({"year": {"gt": 2019, "lte": 2022.5}}, "bc"),
        ({"tags": "y", "lang": {"ne": "de"}}, "a"),
        ({"draft": False}, "b"),
        ({"code": "7"}, "b"),
        ({"user": 2**60}, "a"),
        ({"source.day": {"gte": "2024-01-31"}}, "c"),
    ],
)
def test_a_filter_gives_all_that_it_matches(described, passages, where, ids):
    hits = described.search(passages[0], k=3, where=where)
    assert {hit.id: hit.metadata for hit in hits} == {key: RECORDS[key] for key in ids}


@pytest.mark.parametrize(
    ("where", "cause"),
    [({"lnag": "en"}, "field lnag; the fields are"), ({"year": {">": 1}}, "operator"), ({"year": None}, "where.year")],
)
def test_a_bad_filter_is_named(described, where, cause):
    with pytest.raises(FlintError, match=cause):
        described.search("bap", where=where)


def test_passages_are_bounded_and_overlap(encoder):
    text = " ".join(tiny.texts(60, 3, 40))
    spans = split_passages(encoder.network.tokenizer, text)
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    assert all(len(text[start:end].split()) <= PIECES for start, end in spans)
    assert all(len(text[start:end].split()) >= OVERLAP for (_, end), (start, _) in pairwise(spans))


def test_a_folder_is_searched_by_passage_and_each_file_ranks_once(cli, colbert, passages):
    Path("notes/deep").mkdir(parents=True)
    long = " ".join(tiny.texts(500, 40, 40, seed=5)) + "\n" + "kus nuz " * 15
    for name, text in {"deep/Long.MD": long, "short.txt": passages[0], ".hidden.txt": "bap", "x.pdf": "bap"}.items():
        Path("notes", name).write_text(text)
    Path("outside.txt").write_text("bap")
    Path("notes/link.txt").symlink_to(Path("outside.txt").resolve())
    cli("index", "notes", "index", "--checkpoint", colbert)
    first, second = json.loads(cli("search", "index", "kus nuz " * 15, "--json"))
    assert (first["id"], second["id"], second["text"]) == ("deep/Long.MD", "short.txt", passages[0])
    assert (
        first["text"] == long[slice(*first["span"])] and first["text"].endswith("kus nuz") and len(first["text"]) < 800
    )
    assert Index.open("index").get("deep/Long.MD").text == long


def test_the_commands_add_filter_and_delete(cli, colbert):
    Path("c.csv").write_text("Ref;Summary;Text;Year\n1;bap;x;1999\n2;dor;y;2020\n")
    Path("more.jsonl").write_text('{"id": 2, "contents": "kus", "Year": 2021}\n{"id": 3, "contents": "lav"}')
    cli("index", "c.csv", "index", "--checkpoint", colbert, "--id-column", "ref", "--text-column", "summary")
    cli("add", "index", "more.jsonl")
    (hit,) = json.loads(cli("search", "index", "bap", "--where", "Year>=2000", "--json"))
    assert (hit["id"], hit["text"], hit["metadata"]) == ("2", "kus", {"Year": 2021})
    cli("delete", "index", "2", "3")
    assert cli("search", "index", "bap", "--where", "Year>=2000") == ""
    assert json.loads(cli("info", "index", "--verify", "--json"))["fields"] == ["Text", "Year"]
    assert "no document with the id 2" in cli("delete", "index", "1", "2", fails=True)
    assert "no column is named nope" in cli("add", "index", "c.csv", "--id-column", "nope", fails=True)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("count", "error"), [(40, 1e-5), (120, 0.1)])
def test_bm25_over_chunks_is_bm25s_over_the_whole(encoder, passages, tmp_path, count, error):
    Index.build(tmp_path / "index", passages[:count], encoder, hybrid=True)
    model, query = import_bm25s().BM25(), passages[7] + " unheard"
    model.index(terms(passages[:count]), show_progress=False)
    ours = Snapshot.open(tmp_path / "index")._words.scores(query)
    assert ours == pytest.approx(model.get_scores(terms([query])[0]), rel=error)  # each chunk has its own mean length


def test_hybrid_search_finds_a_word_that_the_model_does_not_know(encoder, passages, tmp_path):
    documents = [f"{text} {'zyzzyva' if n == 70 else 'aardvark'}" for n, text in enumerate(passages)]
    plain, hybrid = (Index.build(tmp_path / str(on), documents, encoder, hybrid=on) for on in (False, True))
    assert plain.search("zyzzyva")[0].id != "70" == hybrid.search("zyzzyva")[0].id
    assert len(hybrid.search("the of", k=7)) == 7 and hybrid.search("zyzzyva", ids=["3"])[0].id == "3"


def test_counting_words_does_not_start_jax(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").write_text("")
    (tmp_path / "jax" / "lax.py").write_text("def top_k(*given): raise SystemExit('JAX was started')")
    code = "from flint_colbert.index.words import terms; print(terms(['the tides'])); import jax.lax"
    result = tiny.python("-c", code, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "[['tide']]\n"), result.stderr


def test_migration_pools_a_stock_index_and_leaves_it_untouched(cli, colbert, passages, tmp_path, monkeypatch):
    pytest.importorskip("faiss")
    flint.register()
    Path("c.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(passages[:60], 1)))
    with monkeypatch.context() as patch, Run().context(RunConfig(root=str(tmp_path), avoid_fork_if_possible=True)):
        patch.setattr("os.environ", dict(os.environ))
        old = Path(Indexer(colbert, ColBERTConfig(nbits=4)).index("old", "c.tsv"))
    before = contents(old)
    with monkeypatch.context() as patch:
        patch.setattr(flint.Encoder, "encode", None)
        cli("migrate", old, "bare")
        cli("migrate", old, "with-texts", "--collection", "c.tsv", "--vectors", 16)
    assert Searcher(str(tmp_path / "bare")).search(passages[8], k=1)[0] == [9]
    hit = Index.open("with-texts").search(passages[8])[0]
    assert (hit.id, hit.text) == ("9", passages[8]) and set(Index.open("with-texts").scorer.vectors.lengths) == {16}
    Path("few.tsv").write_text("0\tbap\n")
    assert "another number" in cli("migrate", old, "new", "--collection", "few.tsv", fails=True)
    assert "left untouched" in cli("migrate", old, old, "--overwrite", fails=True)
    assert "already pooled" in cli("migrate", "bare", "new", fails=True)
    assert contents(old) == before and not Path("new").exists()


def test_migration_keeps_our_ids_and_the_gaps_of_deleted_rows(colbert, passages, tmp_path):
    old = Index.build(tmp_path / "old", {f"d{n}": text for n, text in enumerate(passages[:20])}, colbert, vectors="all")
    old.delete(["d0", "d19"])
    new = Index.open(flint.migrate(old.path, tmp_path / "new"))
    assert len(new) == 18 and new.search(passages[4])[0].id == "d4" and new.scorer.rows.tolist() == [*range(1, 19)]
