"""flint compare, and the suites through their real libraries on small copies of their layouts."""

import gzip
import json
import os
import shutil
import zipfile
from pathlib import Path
from unittest.mock import Mock

import datasets
import numpy as np
import pytest
import pytrec_eval
import tiny

import flint_colbert as flint
from flint_colbert.data.suites import open_dataset
from flint_colbert.evaluation import paired
from flint_colbert.evaluation.metrics import score_run


@pytest.fixture
def compare(cli, colbert):
    return lambda *given, **options: cli(
        "compare", *given, "--checkpoint", colbert, "--cache", "cache", "--timed", 12, **options
    )


def test_every_kind_of_system_runs_and_scores_as_trec_eval_does(compare, beir, colbert):
    flint.Index.build("mine", beir, colbert, vectors=16)
    tiny.save(Path("sentences"), tiny.backbone(), {})
    systems = [
        "flint",
        "flint,engine=plaid",
        "mine",
        "colbertv2",
        "hybrid",
        "bm25",
        "single,checkpoint=sentences,nbits=4",
    ]
    systems += ["constbert-distilled,minutes=0.005", "flint-latent-16,minutes=0.005"]
    assert "nDCG@10 is within noise" in compare(beir, *systems, "--report", "ab")
    report = json.loads(Path("ab/report.json").read_text())
    names = {"nDCG@10": "ndcg_cut_10", "MRR@10": "recip_rank", "R@100": "recall_100", "R@1000": "recall_1000"}
    judge = pytrec_eval.RelevanceEvaluator(
        {f"q{n}": {f"d{n}": 1} for n in range(20)}, {"ndcg_cut", "recip_rank", "recall"}
    )
    for system, path in zip(report["systems"], sorted(Path("ab").glob("*.trec")), strict=True):
        scores = judge.evaluate(pytrec_eval.parse_run(path.read_text().splitlines())).values()
        for ours, theirs in names.items():
            values = [0 if ours == "MRR@10" and one[theirs] < 0.1 else one[theirs] for one in scores]
            assert system["quality"][ours]["mean"] == pytest.approx(sum(values) / 20)
    assert "queries cut at 32 tokens" in report["systems"][3]["description"]
    assert report["systems"][0]["quality"]["nDCG@10"]["mean"] > 0.8 and report["systems"][1]["overlap@10"] > 0.8


def test_a_system_equals_itself_and_a_second_run_encodes_no_document(compare, beir, monkeypatch):
    compare(beir, "flint", "--report", "ab")
    monkeypatch.setattr("flint_colbert.index.build.Builder.build", None)
    Path("ab/mine.txt").write_text("mine")
    first, second = json.loads(compare(beir, "flint-32", "flint", "--json", "--report", "ab"))["systems"]
    assert second["overlap@10"] == 1 and second["index_bytes"] == first["index_bytes"]
    assert not any(one["significant"] or one["difference"] for one in second["quality"].values())
    assert sorted(path.name for path in Path("ab").glob("*.t*")) == ["1-flint-32.trec", "2-flint.trec", "mine.txt"]


def test_only_a_real_difference_is_significant():
    base, noise = np.random.default_rng(0).lognormal(0, 0.2, (2, 200))
    assert [paired.speed_up(base * noise * factor, base)["significant"] for factor in (1, 1.05, 1.3)] == [
        False,
        False,
        True,
    ]
    assert [paired.difference(base + np.log(noise) + gap, base)["significant"] for gap in (0, 0.1)] == [False, True]


def test_without_judgments_there_is_overlap(compare, beir):
    out = compare(beir / "corpus.jsonl", "flint", "flint-16", "--queries", beir / "queries.jsonl", "--report", "ab")
    assert "quality is unknown" in out and "nDCG" not in out and "smaller" in out


def test_the_page_is_self_contained_and_text_stays_text(compare, beir):
    folder = shutil.copytree(beir, Path("<i>data"))
    (folder / "queries.jsonl").write_text(
        (beir / "queries.jsonl").read_text().replace('"text": "', '"text": "<script>')
    )
    os.symlink(flint.Index.build("index", beir, tiny.colbert(Path("model"))).path, "$\\bad$<i>")
    compare(folder, "flint,query_maxlen=4", "$\\bad$<i>", "--report", "ab")
    page = Path("ab/report.html").read_text()
    assert "&lt;script&gt;" in page and not any(mark in page for mark in ("<script", "<i>", "http://", "https://"))


def test_bad_requests_name_their_cause(compare, beir, colbert, monkeypatch):
    monkeypatch.setattr("flint_colbert.model.source.snapshot_download", Mock(side_effect=OSError("no hub")))
    flint.Index.build("other", ["bap"], colbert)
    for arguments, cause in [
        ([beir, "flint", "constbert"], "pinecone/ConstBERT"),
        ([beir, "flint,vectros=16"], "a setting of flint must be"),
        ([beir, "flint,nbits=two"], "nbits cannot be 'two'"),
        ([beir, "hybrid", "--engine", "plaid"], "no hybrid"),
        ([beir, "other"], "like d0, the documents like 0"),
        ([beir, "flint", "--report", "other"], "not a report"),
        (["typo", "flint"], "is not a suite"),
        (["browsecomp-plus", "flint"], "--queries"),
        (["crumb/typo", "flint"], "legal_qa"),
    ]:
        assert cause in compare(*arguments, fails=True)


def test_beir_and_trec_tot_load_through_ir_datasets(beir, tmp_path):
    (tmp_path / "beir/scifact").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "beir/scifact/source.zip", "w") as archive:
        for name in ("corpus.jsonl", "queries.jsonl", "qrels/test.tsv"):
            archive.write(beir / name, f"scifact/{name}")
    (tot := tmp_path / "trec-tot/2025").mkdir(parents=True)
    document = {"id": "9", "title": "Heat", "url": "", "text": "a film"}
    (tot / "trec-tot-2025-corpus.jsonl.gz").write_bytes(gzip.compress(json.dumps(document).encode()))
    for split in ("dev1", "test"):
        (tot / f"{split}-2025-queries.jsonl").write_text('{"query_id": "9", "query": "which film"}\n')
    (tot / "dev1-2025-qrel.txt").write_text("9 0 9 1\n")
    program = f"""
from pathlib import Path
from flint_colbert.data.suites import open_dataset
given = Path({str(tot / "dev1-2025-qrel.txt")!r})
for name, qrels in [("beir/scifact", None), ("trec-tot/2025/dev1", None), ("trec-tot/2025/test", given)]:
    data = open_dataset(name, qrels=qrels)
    print(data.size, len(data.queries), len(data.judgments), data.drops_self, len(next(data.documents()).text) == 13)
"""
    result = tiny.python("-c", program, env={**os.environ, "IR_DATASETS_HOME": str(tmp_path)})
    assert result.stdout.splitlines() == ["120 20 20 True False", *["1 1 1 False True"] * 2], result.stderr


def hub_copy(name, split, **configs):
    """A folder that `datasets` takes for the hub's data set of that name."""
    lines = []
    for config, rows in configs.items():
        datasets.Dataset.from_list(rows).to_parquet(Path(name, config, f"{split}.parquet"))
        lines.append(f"- config_name: {config}\n  data_files:\n  - split: {split}\n    path: {config}/*.parquet\n")
    Path(name, "README.md").write_text(f"---\nconfigs:\n{''.join(lines)}---\n")


@pytest.mark.parametrize(("task", "max_p", "mrr"), [("clinical_trial", True, 1 / 2), ("legal_qa", False, 1 / 3)])
def test_crumb_scores_by_document_where_its_task_does(tmp_path, monkeypatch, task, max_p, mrr):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    corpus = [{"document_id": key, "document_content": "bap", "parent_id": key[0]} for key in ("a:0", "a:1", "b:0")]
    labels = {"passage_qrels": [{"id": "b:0", "label": 1.0}], "full_document_qrels": [{"id": "b", "label": 1.0}]}
    query = {"query_id": "q", "query_content": "bap", "use_max_p": max_p, **labels}
    hub_copy("jfkback/crumb", task, passage_corpus=corpus, evaluation_queries=[query])
    assert score_run({"q": {"a:0": 3, "a:1": 2, "b:0": 1}}, open_dataset(f"crumb/{task}"))["MRR@10"] == pytest.approx(
        mrr
    )


def test_browsecomp_counts_a_query_with_no_results_as_zero(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    hub_copy("Tevatron/browsecomp-plus-corpus", "train", default=[{"docid": "5", "text": "bap", "url": ""}])
    Path("queries.tsv").write_text("1\twhy\n2\thow\n")
    Path("qrels.txt").write_text("1 Q0 5 1\n2 Q0 5 1\n")
    dataset = open_dataset("browsecomp-plus", queries=Path("queries.tsv"), qrels=Path("qrels.txt"))
    assert score_run({"1": {"5": 1.0}}, dataset)["nDCG@10"] == 0.5
