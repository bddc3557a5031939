"""The `flint compare` commands behind the paper's tables, at its settings.

python experiments/paper_tables.py TABLE [--models FLINT CONSTBERT COLBERT] [--run]

trec-tot needs the test split's judgments as trec-tot-qrels.txt in the working folder. browsecomp needs its
decoded queries as browsecomp-queries.tsv, and its judgments as browsecomp-qrels.txt.
"""

import argparse
import shlex
import subprocess
import sys

from flint_colbert.data.suites import CRUMB_TASKS

BEIR = """trec-covid nfcorpus nq hotpotqa fiqa arguana webis-touche2020/v2 quora dbpedia-entity scidocs fever
climate-fever scifact"""
TABLES = {
    "beir": [[f"beir/{name}"] for name in BEIR.split()],
    "crumb": [[f"crumb/{task}"] for task in CRUMB_TASKS],
    "trec-tot": [["trec-tot/2025/test", "--qrels", "trec-tot-qrels.txt"]],
    "browsecomp": [["browsecomp-plus", "--queries", "browsecomp-queries.tsv", "--qrels", "browsecomp-qrels.txt"]],
}
SEARCH = "engine=plaid,ncells=4,centroid_score_threshold=0.4,ndocs=4096,query_maxlen=512"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--models", nargs=3, default=["himankhanda/flint-bert-base", "constbert", "colbertv2-whole"])
    parser.add_argument("--run", action="store_true")
    given = parser.parse_args()
    pooled, constbert, tokens = (f"{model},{SEARCH}" for model in given.models)
    for name, *options in TABLES[given.table]:
        systems = constbert, f"{pooled},doc_maxlen=512", f"{tokens},doc_maxlen=512"
        command = ["compare", name, *systems, *options, "-k", "1000", "--report", name.replace("/", "-")]
        print("flint", shlex.join(command), flush=True)
        if given.run:
            subprocess.run([sys.executable, "-m", "flint_colbert", *command], check=True)
