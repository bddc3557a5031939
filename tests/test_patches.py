import shutil
import subprocess
from pathlib import Path

import colbert as stock
import tiny

import flint_colbert as flint

PATCHES = sorted(Path(__file__).parent.parent.glob("patches/*.patch"))


def test_a_patched_copy_of_colbert_searches_flint_with_no_import_of_ours(colbert, passages, tmp_path):
    shutil.copytree(Path(stock.__file__).parent, tmp_path / "colbert")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply", *PATCHES], cwd=tmp_path, check=True)
    program = f"""
import colbert
colbert.Indexer({str(flint.convert(colbert, tmp_path / "flint-16", vectors=16))!r}).index("docs", {passages[:20]!r})
searcher = colbert.Searcher("docs")
print(colbert.__file__, searcher.search({passages[7]!r})[0][0], searcher.ranker.doclens.unique().tolist())
print(type(searcher.dense_search).__module__)
"""
    result = tiny.python("-c", program, cwd=tmp_path)
    expected = f"{tmp_path / 'colbert' / '__init__.py'} 7 [16]\nflint_colbert.plugin.accelerate\n"
    assert result.stdout.endswith(expected), result.stderr
    # Importing our side first must not trip over the patch's import of it.
    assert tiny.python("-c", "from flint_colbert import FlintConfig", cwd=tmp_path).returncode == 0
