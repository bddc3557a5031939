import gzip
from datetime import date
from pathlib import Path

import datasets
import pytest

from flint_colbert import FlintError
from flint_colbert.data.collection import read_documents, read_queries
from flint_colbert.data.dataset import Dataset
from flint_colbert.data.judgments import read_judgments

INPUTS = Path(__file__).parent / "inputs"
TEXTS = ["Otters hold hands while they sleep.", "Sourdough rises slowly in a cold kitchen.", "The café opens at dawn."]
RIGHT = {
    "string-ids.tsv": (["MED-10", "MED-11", "MED-12"], TEXTS),
    "ids-from-one-with-gap.tsv": ("127", TEXTS),
    "spreadsheet-export.tsv": ("012", TEXTS),
    "colbert-titles.tsv": ("012", [f"{t} | {x}" for t, x in zip(["Animals", "Baking", "Town"], TEXTS, strict=True)]),
    "leading-quote.tsv": ("012", ['"Unclosed quote. ' + TEXTS[0], *TEXTS[1:]]),
    "newline-in-cell.csv": (["007", "7", "8"], ["Otters hold hands,\nwhile they sleep.", *TEXTS[1:]]),
    "beir-with-gaps.jsonl": ("abc", [TEXTS[0], "Baking | " + TEXTS[1], "Town"]),
}


def pairs(source, *options):
    return [document[:2] for document in read_documents(source, *options)]


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", RIGHT)
def test_saved_files_give_their_documents_plain_and_gzipped(name, tmp_path):
    expected = list(zip(*RIGHT[name], strict=True))
    assert list(pairs(INPUTS / name)) == expected
    zipped = write(tmp_path, name.upper() + ".GZ", gzip.compress((INPUTS / name).read_bytes()))
    assert list(pairs(zipped)) == expected


@pytest.mark.parametrize(
    "content",
    [
        'id;text\na;one, two\nb;"say ""hi"""\n',
        'My export\n\nText,ID\n"one, two",a\n,\n"say ""hi""",b\n',
        'sep=;\r\nDoc ID;Passage;\r\na;one, two;\r\nb;"say ""hi""";\r\n',
        'a\tone, two\nb\t"say ""hi"""\n',
        'a\tone, two\rb\tsay "hi"',
        '"a","one, two"\n"b","say ""hi"""\n',
        'pid\tnote\ttext\na\tx\tone, two\npid\tnote\ttext\nb\t\tsay "hi"\n',
    ],
)
def test_other_spellings_give_the_same_documents(content, tmp_path):
    assert dict(pairs(write(tmp_path, "c.csv", content))) == {"a": "one, two", "b": 'say "hi"'}


def test_quotes_in_colberts_format_are_text(tmp_path):
    content = '0\t"To be\n1\tor not"\n2\t"that is the question"\n'
    assert [text for _, text in pairs(write(tmp_path, "c.tsv", content))] == [
        '"To be',
        'or not"',
        '"that is the question"',
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("repeated-id.tsv", None, "repeats the id a, at lines 1 and 3"),
        ("broken-line.tsv", None, "broken-line.tsv, line 2"),
        ("absent.tsv", None, "does not exist"),
        ("c.tsv", "\n\n", "is empty"),
        ("c.tsv", "id\ttext\n", "is empty"),
        ("c.tsv", "a\tcafé\n".encode("latin-1"), "not UTF-8"),
        ("c.tsv.gz", gzip.compress(b"a\tb\n" * 99, mtime=0)[:-9], "not a whole gzip"),
        ("c.csv", "id,text\na,one, two\n", "line 2"),
        ("c.tsv", "Monthly report\t\n0\tone\n", "line 1: one cell is filled"),
        ("c.csv", "a,one, two\n", "cannot tell"),
        ("c.csv", 'id,text\na,"one\nb,two\n', "quotes do not match"),
        ("c.csv", "id,summary\na,one\n", "no column is named text"),
        ("c.jsonl", '{"_id": "a", "text": "x"}\n{"_id": \n', "line 2"),
        ("c.jsonl", '{"_id": "a", "text": 7}\n', "not text"),
        ("c.jsonl", '{"_id": null, "text": "x"}\n', "an id must be"),
        ("c.jsonl", '{"id": 1, "title": "t", "summary": "x"}\n', "no column is named text"),
        ("c.tsv", "Otters hold hands.\tMED-10\n", "text seems to come before the id"),
        ("c.jsonl", '{"text": "x"}\n', "no column is named id"),
    ],
)
def test_a_bad_file_names_its_fault(name, content, cause, tmp_path):
    with pytest.raises(FlintError, match=cause):
        list(pairs(INPUTS / name if content is None else write(tmp_path, name, content)))


def test_python_collections():
    assert dict(pairs(["x", "y"])) == {"0": "x", "1": "y"}
    assert dict(pairs({7: "x", "07": {"title": "t", "text": "y"}})) == {"7": "x", "07": "t | y"}
    assert dict(pairs(iter([("a", "x"), {"_id": "b", "text": "y"}]))) == {"a": "x", "b": "y"}
    for bad in (None, float("nan"), "\ud800"):
        with pytest.raises(FlintError, match="document 1 is"):
            list(pairs(["x", bad]))


def test_an_empty_query_is_named(tmp_path):
    with pytest.raises(FlintError, match="query q2 is empty"):
        read_queries(write(tmp_path, "q.tsv", "q1\twhy\nq2\t \n"))


@pytest.mark.parametrize(
    "content",
    [
        "query-id\tcorpus-id\tscore\nq\td\t2\n",
        "q\td\t2\n",
        "q 0 d 2\n\n",
        "q\t0\td\t2\n",
        "Score;Query-ID;Corpus-ID\n2.0;q;d\n",
    ],
)
def test_judgments(content, tmp_path):
    assert read_judgments(write(tmp_path, "qrels.tsv", content)) == {"q": {"d": 2}}


@pytest.mark.parametrize(("row", "cause"), [("x\t0\t1", "like x, the queries like q"), ("q\ty\t1", "like y.*like 0")])
def test_judgments_that_match_nothing_show_an_id_from_each_side(row, cause, tmp_path):
    for name, content in {"collection.tsv": "0\ttext", "queries.tsv": "q\twhy", "qrels.tsv": row}.items():
        write(tmp_path, name, content)
    with pytest.raises(FlintError, match=cause):
        Dataset.open(tmp_path)


@pytest.mark.parametrize("name", ["c.parquet", "c.parquet.gz"])
def test_parquet_and_hugging_face_datasets_keep_their_other_columns(tmp_path, name):
    table = datasets.Dataset.from_dict({"Body": ["x", "y"], "DocID": [7, 8], "day": [date(2024, 2, 1), None]})
    table.to_parquet(tmp_path / "c.parquet")
    write(tmp_path, "c.parquet.gz", gzip.compress((tmp_path / "c.parquet").read_bytes()))
    for source in (tmp_path / name, table, table.to_pandas()):
        assert list(read_documents(source)) == [("7", "x", {"day": "2024-02-01"}), ("8", "y", None)]
    with pytest.raises(FlintError, match="not a whole Parquet"):
        pairs(write(tmp_path, "cut.parquet", (tmp_path / "c.parquet").read_bytes()[:-9]))


def test_a_json_array_is_read_as_its_records(tmp_path):
    assert pairs(write(tmp_path, "c.json", '\n[\n {"id": "a",\n "text": "x"}\n]')) == [("a", "x")]


def test_columns_can_be_named(tmp_path):
    path = write(tmp_path, "c.csv", "Export\nid,Ticket No.,title\n1,T-7,why\n")
    assert list(read_documents(path, {"id": "ticket no", "text": "title"})) == [("T-7", "why", {"id": "1"})]
    with pytest.raises(FlintError, match="no column is named"):
        pairs(write(tmp_path, "bare.tsv", "1\twhy\n"), {"text": "summary"})
