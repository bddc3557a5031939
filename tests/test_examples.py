import gzip
import json

import datasets
import pytest

from flint_colbert import FlintError
from flint_colbert.data.examples import open_examples


@pytest.fixture
def by_ids(tmp_path):
    (tmp_path / "queries.tsv").write_text("7\twhy\n")
    (tmp_path / "collection.tsv").write_text("0\tright\n1\twrong\n2\tworse\n")

    def open_file(content, name="examples.json"):
        (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith("gz") else content.encode())
        return open_examples(tmp_path / name, tmp_path / "queries.tsv", tmp_path / "collection.tsv")

    return open_file


def plain(examples):
    return [example[:3] for example in examples]


@pytest.mark.parametrize("name", ["examples.json", "examples.json.gz"])
def test_colberts_examples_and_triples(by_ids, name):
    examples = by_ids('\ufeff[7, [0, 9.5], [1, 2], [2, -1]]\r\n\r\n[7, 0, 2]\n7\t0\t1\n"7";0;1', name)
    assert plain(examples) == [
        ("why", ["right", "wrong", "worse"], [9.5, 2, -1]),
        ("why", ["right", "worse"], None),
        ("why", ["right", "wrong"], None),
        ("why", ["right", "wrong"], None),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[7, 0", "JSON"),
        ("7 0 1\r7 0 2", "carriage returns"),
        ("[7]", "expected a query id"),
        ("[7, [0, 1], 2]", "expected a query id"),
        ('[7, [0, "high"]]', "not a finite number"),
        ("[7, [0, NaN]]", "not a finite number"),
        ("[7, 0, 99]", "the id 99 is not in .*collection.tsv"),
        ("[8, 0, 1]", "the id 8 is not in .*queries.tsv"),
    ],
)
def test_a_malformed_example_names_its_file_and_line(by_ids, line, cause):
    with pytest.raises(FlintError, match=f"examples.json, line 3: .*{cause}"):
        list(by_ids(f"[7, 0, 1]\n\n{line}\n"))


@pytest.mark.parametrize(
    ("name", "content", "passages"),
    [
        ("p.jsonl", '{"query": "why", "title": "T", "positive": "right"}', ["T | right"]),
        ("p.jsonl", '{"query": "why", "pos": ["right"], "neg": ["wrong", "worse"]}', ["right", "wrong", "worse"]),
        ("p.csv", "Answer;Question\nright;why\n", ["right"]),
        ("p.tsv", "why\tright\n", ["right"]),
        ("triples.tsv", "why\tright\twrong\n", ["right", "wrong"]),
    ],
)
def test_texts(tmp_path, name, content, passages):
    (tmp_path / name).write_text(content)
    assert plain(open_examples(tmp_path / name)) == [("why", passages, None)]


def test_ids_are_not_taken_for_texts(tmp_path):
    (tmp_path / "triples.tsv").write_text("7\t0\t1\n")
    with pytest.raises(FlintError, match="holds ids"):
        open_examples(tmp_path / "triples.tsv")


def test_a_beir_train_split(beir, passages):
    assert [example.passages for example in open_examples(beir)] == [[text] for text in passages[20:]]


@pytest.mark.parametrize("stored", ["parquet", "save_to_disk"])
def test_the_ms_marco_en_bge_layout(tmp_path, stored, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    ids, scores = ([[5, 4]], [[0.9, 0.1]]) if stored == "parquet" else (["[5, 4]"], ["[0.9, 0.1]"])
    parts = {
        "train": {"query_id": [1], "document_ids": ids, "scores": scores},
        "queries": {"query_id": [1], "text": ["why"]},
        "documents": {"document_id": [4, 5], "text": ["wrong", "right"]},
    }
    folder = tmp_path / "set"
    folder.mkdir()
    for name, columns in parts.items():
        part = datasets.Dataset.from_dict(columns)
        part.to_parquet(folder / f"{name}.parquet") if stored == "parquet" else part.save_to_disk(folder / name)
    configs = [{"config_name": name, "data_files": f"{name}.parquet"} for name in parts]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert plain(open_examples(folder)) == [("why", ["right", "wrong"], [0.9, 0.1])]
