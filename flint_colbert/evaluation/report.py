"""A comparison as tables, and as a folder with JSON, TREC runs and one self-contained page."""

import re
from pathlib import Path

import jinja2
import ujson

from flint_colbert.data.runs import run_lines
from flint_colbert.errors import FlintError
from flint_colbert.evaluation import charts
from flint_colbert.evaluation.compare import Report
from flint_colbert.evaluation.metrics import Run
from flint_colbert.folders import absolute, is_occupied, new_folder
from flint_colbert.progress import note

_OURS = re.compile(r"report\.(html|json)|\d+-[\w.-]*\.trec")


def tables(report: Report) -> dict[str, list[list[str]]]:
    """Each table's rows, under its title. The first row is the header."""
    systems = report["systems"]
    quality = [["system", *systems[0]["quality"], "overlap@10", "index MB"]]
    times = [["system", "step", "mean", "p50", "p95", "p99"]]
    for system in systems:
        scores = [f"{one['mean']:.3f}{'*' if one.get('significant') else ''}" for one in system["quality"].values()]
        quality.append([system["name"], *scores, f"{system['overlap@10']:.2f}", f"{system['index_bytes'] / 1e6:,.1f}"])
        for step, figures in system["latency_ms"].items():
            name = system["name"] if step == "encoding" else ""
            times.append([name, step, *(f"{figures[column]:,.2f}" for column in times[0][2:])])
    starred = ". * marks a significant difference from the first system" if systems[0]["quality"] else ""
    return {
        f"{report['queries']:,} queries on {report['documents']:,} documents{starred}": quality,
        f"Milliseconds for one query, over {report['timed_queries']} of them at k={report['k']}": times,
    }


def require_report_path(path: Path) -> None:
    """A report may replace an earlier one, and nothing else."""
    folder = absolute(path)
    if is_occupied(folder) and not ((folder / "report.html").is_file() and (folder / "report.json").is_file()):
        raise FlintError(f"{path} exists and is not a report that flint wrote; choose another path")


def write_report(path: Path, report: Report, runs: list[Run]) -> None:
    require_report_path(path)
    with new_folder(path, overwrite=True, replaces=_OURS.fullmatch) as folder:
        (folder / "report.json").write_text(ujson.dumps(report, indent=2) + "\n")
        (folder / "report.html").write_text(page(report), encoding="utf-8")
        for number, (system, run) in enumerate(zip(report["systems"], runs, strict=True), start=1):
            name = re.sub(r"[^\w.]+", "-", system["name"])[-60:]
            try:
                lines = "".join(run_lines(key, hits.items()) for key, hits in run.items())
                (folder / f"{number}-{name}.trec").write_text(lines, encoding="utf-8")
            except FlintError as error:
                note(f"No run file for {system['name']!r}: {error}")


def page(report: Report) -> str:
    loader = jinja2.PackageLoader("flint_colbert.evaluation", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    return template.render(report=report, tables=tables(report), charts=charts.draw(report), colours=charts.COLOURS)
