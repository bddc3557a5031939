"""The stock classes, running FLINT."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from colbert import Checkpoint, Indexer, IndexUpdater, Searcher
from colbert.indexing.codecs.residual import ResidualCodec
from colbert.indexing.collection_encoder import CollectionEncoder
from colbert.infra import ColBERTConfig, Run, RunConfig
from colbert.modeling.colbert import ColBERT

import flint_colbert as flint
from flint_colbert import FlintConfig, FlintError
from flint_colbert.model.settings import WHOLE
from flint_colbert.plaid import files
from flint_colbert.plaid.codec import Codec

SCORE_ERROR = 0.05 if tiny.ON_GPU else 1e-3  # on a GPU, stock scores in float16


@pytest.fixture(autouse=True)
def root(tmp_path):
    flint.register()
    # Stock sets CUDA_VISIBLE_DEVICES.
    with patch.dict(os.environ), Run().context(RunConfig(root=str(tmp_path), avoid_fork_if_possible=True)):
        yield


def lengths(path):
    return {length for file in Path(path).glob("doclens.*.json") for length in json.loads(file.read_text())}


@pytest.fixture
def searcher(colbert, passages):
    Indexer(colbert, FlintConfig(nbits=4)).index("docs", passages)
    return Searcher("docs")


@pytest.mark.parametrize(("backbone", "vectors"), [("colbert", 16), ("colbert", 64), ("modern", 32)])
def test_stock_indexes_and_searches_v_vectors(request, backbone, vectors, passages):
    path = Indexer(request.getfixturevalue(backbone), FlintConfig(vectors=vectors)).index("docs", passages)
    searcher = Searcher("docs")
    assert lengths(path) == {vectors} and searcher.encode("bap").shape == (1, vectors, tiny.DIM)
    assert (searcher.config.nbits, searcher.config.doc_maxlen, searcher.config.query_maxlen) == (2, WHOLE, WHOLE)
    assert list(searcher.collection) == passages and searcher.collection[-1] == passages[-1]
    ranking = searcher.search_all({n: passages[n] for n in (5, 50)}, k=3).todict()
    assert {n: hits[0][0] for n, hits in ranking.items()} == {5: 5, 50: 50}


def test_both_builders_write_the_same_vectors_and_open_each_others_index(searcher, colbert, passages, tmp_path):
    ours = flint.Index.build(tmp_path / "ours", passages, colbert, nbits=4)
    for name in ("0.codes.pt", "0.residuals.pt", "ivf.pid.pt"):
        assert (ours.path / name).read_bytes() == Path(searcher.index, name).read_bytes()
    pids, _, scores = Searcher(str(ours.path)).search(passages[7], k=3)
    hits = flint.Index.open(searcher.index).search(passages[7], k=3)
    assert pids == [int(hit.id) for hit in hits] and scores == pytest.approx(
        [hit.score for hit in hits], abs=SCORE_ERROR
    )


@pytest.mark.parametrize("nbits", [1, 2, 4, 8])
def test_our_codec_is_stocks(nbits):
    vectors = torch.nn.functional.normalize(torch.randn(500, 128, generator=torch.manual_seed(0)))
    ours = Codec.train(vectors, 16, nbits)
    stock = ResidualCodec(ColBERTConfig(nbits=nbits), ours.centroids, 0.0, ours.cutoffs, ours.weights)
    theirs, (codes, residuals) = stock.compress(vectors), ours.compress(vectors)
    assert torch.equal(theirs.codes, codes)
    assert (theirs.residuals != residuals).float().mean() <= (0.05 if tiny.ON_GPU else 0)
    torch.testing.assert_close(ours.decompress(codes, theirs.residuals), stock.decompress(theirs), **tiny.AS_STOCK)


def test_a_plain_checkpoint_and_config_stay_token_level_and_equal_our_baseline(colbert):
    stock, texts = Checkpoint(colbert, ColBERTConfig(checkpoint=colbert), verbose=0), tiny.texts(5, 3, 25)
    ours = flint.Encoder.from_pretrained(colbert, vectors="all")
    assert type(stock) is Checkpoint
    torch.testing.assert_close(stock.queryFromText(texts), ours.encode_queries(texts), **tiny.AS_STOCK)
    torch.testing.assert_close(
        stock.docFromText(texts, keep_dims=False), ours.encode(texts, "document"), **tiny.AS_STOCK
    )


def test_swapping_the_checkpoints_name_is_enough(colbert, passages, tmp_path):
    checkpoint = str(flint.convert(colbert, tmp_path / "flint-16", vectors=16))
    assert lengths(Indexer(checkpoint, ColBERTConfig(nbits=2, doc_maxlen=40)).index("docs", passages)) == {16}
    assert Searcher("docs", config=ColBERTConfig()).checkpoint.encoder.settings.doc_maxlen == 40
    assert Checkpoint(checkpoint).docFromText(passages[:2]).shape == (2, 16, tiny.DIM)
    with pytest.raises(FlintError, match="would drop the pooler"):
        ColBERT(checkpoint, ColBERTConfig())


def test_two_ranks_in_spawned_workers_write_what_one_writes(searcher, colbert, passages):
    with Run().context(RunConfig(nranks=2)):
        path = Indexer(colbert, FlintConfig(nbits=4)).index("two", passages)
    if tiny.ON_GPU:  # other batches round differently there, which moves the centroids
        two, one = (flint.Index.open(folder).search_many(passages[::9], k=1) for folder in (path, searcher.index))
        assert [hits[0].id for hits in two] == [hits[0].id for hits in one] == list(map(str, range(0, 120, 9)))
    else:
        assert Path(path, "0.residuals.pt").read_bytes() == Path(searcher.index, "0.residuals.pt").read_bytes()


def test_a_script_needs_no_guard_faiss_or_compiler_and_a_dead_worker_is_an_error(colbert, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import sys
sys.modules["faiss"] = None
import flint_colbert as flint
from colbert import Indexer, Searcher
from colbert.infra import Run, RunConfig
if __name__ != "__main__":
    sys.exit(1)
Indexer({colbert!r}, flint.FlintConfig()).index("docs", ["bap dor " * 20, "kus lav " * 20])
print("found", flint.accelerate(Searcher("docs")).search("kus lav " * 20)[0])
with Run().context(RunConfig(nranks=2)):
    Indexer({colbert!r}, flint.FlintConfig()).index("two", ["bap dor", "kus lav"])
""")
    environment = {**os.environ, "CXX": "/bin/false", "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    result = tiny.python(script, cwd=tmp_path, env=environment)
    assert "found [1, 0]" in result.stdout, result.stderr
    assert "FlintError: an indexing worker died" in result.stderr


def test_without_the_plugin_stock_refuses_and_names_it(searcher, colbert, tmp_path):
    checkpoint = str(flint.convert(colbert, tmp_path / "flint-32"))
    program = f"""
from colbert import Checkpoint, Indexer, Searcher
for make, name in [(Indexer, {checkpoint!r}), (Checkpoint, {checkpoint!r}), (Searcher, {searcher.index!r})]:
    try:
        make(name)
    except KeyError as error:
        print(error)
"""
    assert tiny.python("-c", program).stdout.count("call flint_colbert.register()") == 3


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8])
def test_a_few_documents_are_indexed(colbert, passages, count):
    Indexer(colbert, FlintConfig()).index("docs", passages[:count])
    assert Searcher("docs").search(passages[count - 1], k=1000)[0][0] == count - 1


def test_a_tsv_keeps_stocks_line_numbers(colbert, tmp_path):
    (tmp_path / "c.tsv").write_text("id\ttext\n1\tbap dor\n2\tkus lav\tfiz\n")
    Indexer(colbert, FlintConfig()).index("docs", str(tmp_path / "c.tsv"))
    searcher = Searcher("docs")
    assert list(searcher.collection) == ["text", "bap dor", "fiz | kus lav"]


def test_an_error_while_encoding_reaches_the_caller_and_keeps_the_old_index(searcher, colbert, monkeypatch):
    monkeypatch.setattr(CollectionEncoder, "encode_passages", lambda self, passages: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Indexer(colbert, FlintConfig()).index("docs", ["bap"], overwrite=True)
    assert len(Searcher("docs").collection) == 120


@pytest.mark.parametrize("mode", ["reuse", "resume"])
def test_reuse_and_resume_refuse_another_collection(searcher, colbert, passages, mode):
    indexer, before = Indexer(colbert, FlintConfig(nbits=4)), os.stat(searcher.index).st_ino
    assert os.stat(indexer.index("docs", passages, overwrite=mode)).st_ino == before
    with pytest.raises(FlintError, match="different collection"):
        indexer.index("docs", passages[1:], overwrite=mode)


def test_the_whole_query_counts_unless_it_is_cut_on_purpose(searcher, encoder):
    texts = tiny.texts(2, 600, 1300)
    whole = encoder.encode_queries(texts)
    torch.testing.assert_close(searcher.encode(texts).cpu(), whole)
    searcher.configure(query_maxlen=40)
    torch.testing.assert_close(searcher.encode(texts[0])[0].cpu(), encoder.encode([texts[0][: 37 * 4]], "query")[0])
    torch.testing.assert_close(searcher.encode(texts, full_length_search=True).cpu(), whole)


def test_candidates_come_from_all_v_vectors(colbert, passages):
    Indexer(colbert, FlintConfig(vectors=64, query_maxlen=32)).index("docs", passages)
    searcher = Searcher("docs", config=ColBERTConfig(ncells=1))
    assert searcher.ranker.retrieve(searcher.config, searcher.encode("bap"))[1].shape[1] == 64


@pytest.mark.parametrize("make", [FlintConfig, ColBERTConfig])
def test_punctuation_can_be_kept(colbert, make):
    options = {"vectors": "all"} if make is FlintConfig else {}
    checkpoints = [Checkpoint(colbert, make(mask_punctuation=mask, **options)) for mask in (True, False)]
    assert [c.docFromText(["bap , dor ."], bsize=2, keep_dims="flatten")[1] for c in checkpoints] == [[5], [7]]
    assert Checkpoint(colbert).queryFromText(["bap"]).shape == (1, 32, tiny.DIM)


def test_the_adapter_takes_ids_and_gives_float16_where_stock_expects_it(colbert, encoder, passages):
    checkpoint = Checkpoint(colbert, FlintConfig())
    texts = ["bap", passages[0], "dor kus"]
    torch.testing.assert_close(
        checkpoint.query(*checkpoint.query_tokenizer.tensorize(texts)).cpu(), encoder.encode_queries(texts)
    )
    checkpoint.use_gpu = True
    vectors, mask = checkpoint.doc(*checkpoint.doc_tokenizer.tensorize(texts), keep_dims="return_mask")
    torch.testing.assert_close(vectors.cpu(), encoder.encode_documents(texts).half())
    assert mask.all() and CollectionEncoder(FlintConfig(), checkpoint).encode_passages(texts)[0].dtype == torch.float16


@pytest.mark.skipif(not tiny.ON_GPU, reason="needs a GPU")
def test_on_cuda(colbert, passages):
    Indexer(colbert, FlintConfig(precision="float16")).index("docs", passages)
    assert (
        Searcher("docs").search(passages[3])[0][0] == flint.accelerate(Searcher("docs")).search(passages[3])[0][0] == 3
    )


def test_bad_requests_name_their_cause(searcher, colbert, other_colbert):
    with pytest.raises(TypeError, match="vectros"):
        FlintConfig(vectros=32)
    for call, cause in [
        (lambda: Indexer(colbert, FlintConfig()).configure(vectros=16), "no setting named 'vectros'"),
        (lambda: FlintConfig(vectors=31), "vectors must be"),
        (lambda: Indexer(colbert, FlintConfig()).index("new", []), "the collection is empty"),
        (lambda: Indexer(colbert, FlintConfig()).index("new", ["bap", None]), "document 1 is None"),
        (lambda: Indexer(colbert, FlintConfig()).index("docs", ["bap"]), "already exists"),
        (lambda: Indexer(colbert, FlintConfig(pooler="latent")).index("new", ["bap"]), "flint distill"),
        (lambda: Indexer("/no/such/folder", FlintConfig()).index("new", ["bap"]), "/no/such/folder"),
        (lambda: Searcher("docs", checkpoint=other_colbert), f"{colbert}.*{other_colbert}"),
        (lambda: Searcher("docs", config=FlintConfig(vectors=16)), "built with vectors=32"),
    ]:
        with pytest.raises(FlintError, match=cause):
            call()


def test_accelerate_changes_one_searcher_and_agrees_with_stock(searcher, passages):
    fast = flint.accelerate(flint.accelerate(Searcher("docs")))
    assert "dense_search" not in vars(searcher)
    (pids, ranks, scores), (stock_pids, stock_ranks, stock_scores) = (
        s.search(passages[0], k=5) for s in (fast, searcher)
    )
    assert ranks == stock_ranks and scores == pytest.approx(stock_scores, abs=SCORE_ERROR)
    ours, theirs = dict(zip(pids, scores, strict=True)), dict(zip(stock_pids, stock_scores, strict=True))
    assert ours == pytest.approx(theirs, abs=SCORE_ERROR)
    assert pids == stock_pids or tiny.ON_GPU  # where float16 can swap a near tie
    assert [len(fast.search("bap", k=k)[0]) for k in (10, 1000)] == [10, 120]
    assert fast.search("bap", pids=[5, 5, 5])[0] == [5]
    assert sorted(fast.search("bap", filter_fn=lambda pids: pids[pids % 50 == 0])[0]) == [0, 50, 100]
    for options in ({"k": -1}, {"pids": [-1]}, {"pids": [10**9]}):
        with pytest.raises(FlintError):
            fast.search("bap", **options)


def test_an_index_that_stock_built_can_be_accelerated_but_not_searched_with_flint(colbert, passages, tmp_path):
    pytest.importorskip("faiss")
    path = Indexer(colbert, ColBERTConfig(nbits=2)).index("plain", passages[:60])
    assert len(lengths(path)) > 1 and "flint" not in files.read_metadata(Path(path))
    stock, fast = Searcher("plain"), flint.accelerate(Searcher("plain"))
    assert fast.search(passages[3], k=3)[2] == pytest.approx(stock.search(passages[3], k=3)[2], abs=SCORE_ERROR)
    with pytest.raises(FlintError, match=f"{colbert}.*flint-32"):
        Searcher("plain", checkpoint=str(flint.convert(colbert, tmp_path / "flint-32")))


def test_accelerate_follows_stocks_updater(searcher, colbert, passages):
    flint.accelerate(searcher)
    updater, added = IndexUpdater(searcher.config, searcher, colbert), tiny.texts(1, seed=9)
    assert updater.add(added) == searcher.search(added[0], k=1)[0] == [120]
    updater.remove([3])
    assert 3 not in searcher.search(passages[3], k=200)[0]
    updater.remove(updater.add(["bap"]))
    updater.persist_to_disk()
    reopened, index = Searcher("docs"), flint.Index.open(searcher.index)
    assert reopened.search(added[0], k=1)[0] == [120] and reopened.collection[120] == added[0]
    assert len(index) == 120 and "3" not in index and "121" not in index
    assert updater.add(["dor"]) == [122]
    index.add({"other": "kus"})
    with pytest.raises(FlintError, match="another writer"):
        updater.persist_to_disk()
