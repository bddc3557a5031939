"""The guides' examples, with a tiny checkpoint in the place of ColBERTv2."""

import ast
import os
import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import typer
from colbert.infra import Run, RunConfig

import flint_colbert as flint
from flint_colbert.cli.main import app
from flint_colbert.serving import langchain, pyterrier

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Each Python block, and the arguments of each flint command."""
    for kind, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        lines = block.replace("\\\n", " ").splitlines()
        yield from (
            [block] if kind == "python" else (shlex.split(line)[1:] for line in lines if line.startswith("flint "))
        )


@pytest.fixture
def follow(cli, colbert, beir, passages, monkeypatch, tmp_path, capsys):
    """Run a guide from top to bottom. Returns what each of its Python blocks printed."""
    monkeypatch.setattr("flint_colbert.model.source._download", lambda name: Path(colbert))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("collection.tsv").write_text("".join(f"{n}\t{text}\n" for n, text in enumerate(passages[:30])))
    Path("queries.tsv").write_text(f"1\t{passages[0]}\n")
    Path("more.jsonl").write_text('{"id": "new", "text": "bap", "year": 2021}')
    shutil.copytree(beir, "my-data")

    def run(name):
        printed = []
        for example in examples(ROOT / "docs" / name):
            if isinstance(example, list):
                cli(*example)
            else:
                example = example.replace("why does dough swell?", passages[7])
                exec(example.replace("colbert-ir/colbertv2.0", colbert), {})
                printed.append(capsys.readouterr().out)
        return printed

    with patch.dict(os.environ), Run().context(RunConfig(root=str(tmp_path))):
        yield run


def test_swapping(follow):
    flint.Index.build("old-index", "collection.tsv", vectors="all")
    assert {line.split()[0] for line in follow("swap.md")[-1].splitlines()} == {"new", "note-1"}


def test_comparing(follow):
    follow("compare.md")
    assert "constbert-distilled" in Path("ab/report.html").read_text()


def test_each_integration_finds_the_passage(follow, passages):
    index = flint.Index.build("my-index", "collection.tsv")
    found = [ast.literal_eval(printed) for printed in follow("integrations.md")]
    assert [(ids[0], len(ids)) for ids in found] == [("7", 3)] * 4
    assert [one.id for one in langchain.FlintRetriever(index=index).invoke("bap", ids=["5"])] == ["5"]
    retriever = pyterrier.FlintRetriever(index)
    assert (retriever % 2 >> retriever).search(passages[7]).equals((retriever % 2).search(passages[7]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    commands = typer.main.get_command(app).commands
    for name, *arguments in (example for example in examples(page) if isinstance(example, list)):
        commands[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert linked.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]
