import json
from pathlib import Path

import ir_measures
import pytest
import tiny

from flint_colbert.data.dataset import Dataset
from flint_colbert.evaluation.metrics import score_run

INPUTS = Path(__file__).parent / "inputs"


def test_help_does_not_import_torch():
    program = (
        "import sys; from flint_colbert.cli.main import run; run(['train', '--help']); print('torch' in sys.modules)"
    )
    out = tiny.python("-c", program).stdout
    assert "--preset" in out and out.endswith("False\n")


def test_convert_index_search_and_info(cli, colbert, beir, passages):
    assert cli("convert", colbert, "flint-16", "--vectors", 16) == ""
    assert cli("index", beir, "index", "--checkpoint", "flint-16", "--nbits", 4) == ""
    hits = json.loads(cli("search", "index", passages[8], "-k", 3, "--json"))
    assert len(hits) == 3 and hits[0] == {"id": "d8", "score": hits[0]["score"], "text": passages[8]}
    assert cli("search", "index", passages[8]).splitlines()[0].split()[::2][:2] == ["1", "d8"]
    index, checkpoint = (json.loads(cli("info", name, "--json")) for name in ("index", "flint-16"))
    assert (index["documents"], index["stored_vectors"], index["nbits"]) == (120, 120 * 16, 4)
    assert index["index_bytes"] + index["text_bytes"] == sum(path.stat().st_size for path in Path("index").iterdir())
    assert (checkpoint["fingerprint"], checkpoint["pooler"]) == (index["fingerprint"], "anchor")


def test_evaluate_agrees_with_trec_eval_on_our_run_file(cli, colbert, beir):
    cli("index", beir, "index", "--checkpoint", colbert)
    for _ in range(2):  # our own earlier run may be replaced
        cli("search", "index", "--queries", beir / "queries.jsonl", "--run", "out.trec", "-k", 100)
    assert Path("out.trec").read_text() == cli("search", "index", "--queries", beir, "-k", 100)
    qrels, run = {f"q{n}": {f"d{n}": 1} for n in range(20)}, ir_measures.read_trec_run("out.trec")
    expected = ir_measures.pytrec_eval.calc_aggregate([ir_measures.nDCG @ 10], qrels, run)
    indexed, exact = (
        json.loads(cli("evaluate", beir, "--checkpoint", colbert, "--json", *x)) for x in ([], ["--exact"])
    )
    assert indexed["nDCG@10"] == pytest.approx(expected[ir_measures.nDCG @ 10])
    assert exact["nDCG@10"] > 0.9 and (exact["R@1000"], exact["queries"]) == (1, 20)


def test_metrics_drop_the_query_itself_and_count_a_query_with_no_hits():
    judgments = {"a": {"x": 1}, "b": {"b": 1}, "c": {"x": 1}}
    dataset = Dataset([], dict.fromkeys(judgments, ""), judgments)
    scores = score_run({"a": {"a": 2.0, "x": 1.0}, "b": {"b": 1.0}, "unjudged": {"x": 1.0}}, dataset)
    assert scores == pytest.approx(dict.fromkeys(["nDCG@10", "MRR@10", "R@100", "R@1000"], 2 / 3))


def test_a_document_cannot_drive_the_terminal_or_break_a_run(cli, colbert):
    Path("c.jsonl").write_text(json.dumps({"id": "a b", "text": "bap \x1b[2J\n[bold]dor"}))
    cli("index", "c.jsonl", "index", "--checkpoint", colbert)
    assert cli("search", "index", "bap").endswith("a b  bap [2J [bold]dor\n")
    assert "white space" in cli("search", "index", "--queries", "c.jsonl", "--run", "out.trec", fails=True)
    assert not list(Path().glob("*out.trec*"))


def test_bad_input_is_one_line_and_changes_nothing(cli, colbert, beir):
    cli("index", INPUTS / "string-ids.tsv", "index", "--checkpoint", colbert)
    Path("empty.tsv").touch()
    Path("mine.txt").write_text("my notes")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    ours = ["--checkpoint", colbert]
    for arguments, cause in [
        (["index", "typo.tsv", "index", "--overwrite", *ours], "typo.tsv does not exist"),
        (["index", "empty.tsv", "new", *ours], "empty.tsv is empty"),
        (["index", INPUTS / "repeated-id.tsv", "new", *ours], "id a, at lines 1 and 3"),
        (["index", INPUTS / "broken-line.tsv", "index", "--overwrite", *ours], "broken-line.tsv, line 2"),
        (["index", beir, "new", "--checkpoint", "./typo"], "unknown checkpoint ./typo"),
        (["index", beir, "index", *ours], "already exists"),
        (["index", beir, "mine.txt", "--overwrite", *ours], "not an index"),
        (["index", beir, "mine.txt/new", *ours], "mine.txt"),
        (["index", beir, "new", "--vectors", "many", *ours], "vectors must be"),
        (["search", "index", "bap", "-k", 0], "k must be"),
        (["search", "index", "bap", "-k", "ten"], "-k"),
        (["search", "index", " "], "the query is empty"),
        (["search", "index"], "either a query or --queries"),
        (["search", "typo", "bap"], "no index at"),
        (["search", "index", "--queries", beir, "--run", "mine.txt"], "not a run"),
        (["convert", colbert, "index"], "already exists"),
        (["distill", colbert, "new", "--collection", "empty.tsv"], "empty.tsv is empty"),
        (["distill", colbert, "new", "--collection", beir, "--minutes", 0], "minutes"),
        (["train", beir, "new", "--set", "learning_rate=1"], "sets nothing"),
        (["train", beir, "new", "--set", "batch=0.5"], "batch must be"),
        (["train", beir, "new", "--preset", "paper"], "paper-bert, paper-modernbert"),
        (["train", "typo.jsonl", "new"], "typo.jsonl does not exist"),
        (["evaluate", beir, "--split", "dev", *ours], "has no dev"),
        (["info", beir], "not a checkpoint"),
        (["indx"], "indx"),
    ]:
        assert cause in cli(*arguments, fails=True)
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_the_demo_shows_both_systems(cli, colbert):
    out = cli("demo", "--checkpoint", colbert, "--passages", 20)
    assert out.count("\n  1 ") == 4 and "20 passages" in out and out.count(" MB") == 2 and out.count(" ms") == 8


def test_a_command_exits_quietly_after_triton_is_imported():
    pytest.importorskip("triton")
    result = tiny.python("-c", "import triton; from flint_colbert.cli.main import main; main()", "--version")
    assert (result.returncode, result.stderr) == (0, "")
