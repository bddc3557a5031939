"""The page's charts, as SVG data addresses."""

import base64
import io
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from flint_colbert.evaluation.compare import Report

COLOURS = ("#5b6470", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False, "font.size": 10}


def draw(report: Report) -> dict[str, str]:
    """Each chart under its title."""
    charts: dict[str, Callable[[Any, Report, list[Any]], None]] = {
        "Search time against query length": partial(_by_length, step="search"),
        "End-to-end time against query length": partial(_by_length, step="total"),
        "Quality against latency": _quality,
        "Index size": _size,
    }
    return {title: _svg(chart, report) for title, chart in charts.items()}


def _svg(chart: Callable[[Any, Report, list[Any]], None], report: Report) -> str:
    with rc_context(_STYLE):
        figure, buffer = Figure(figsize=(5.2, 3.3), layout="constrained"), io.BytesIO()
        chart(figure.subplots(), report, list(zip(report["systems"], cycle(COLOURS))))
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _label(system: Report) -> str:
    name: str = system["name"]
    return name if len(name) <= 30 else "..." + name[-27:]


def _by_length(axes: Any, report: Report, systems: list[Any], step: str) -> None:
    lines = [
        axes.plot(report["words"], system["ms_by_words"][step], "o-", color=colour)[0] for system, colour in systems
    ]
    axes.set(xlabel="words in the query", ylabel="median ms", xlim=(0, None), ylim=(0, None))
    axes.legend(lines, [_label(system) for system, _ in systems], frameon=False)


def _quality(axes: Any, report: Report, systems: list[Any]) -> None:
    marks = []
    for system, colour in systems:
        score = system["quality"].get("nDCG@10", {"mean": system["overlap@10"]})
        margin = None if score.get("low") is None else score["high"] - score["difference"]
        place = system["latency_ms"]["total"]["p50"], score["mean"]
        marks.append(axes.errorbar(*place, yerr=margin, fmt="o", color=colour, capsize=3, markersize=7))
    judged = bool(report["systems"][0]["quality"])
    axes.margins(0.15)
    axes.set(xlabel="median ms, end to end", xlim=(0, 1.15 * axes.dataLim.xmax))
    axes.set_ylabel(
        "nDCG@10, with the interval of\nits difference from the first" if judged else "overlap with the first"
    )
    axes.legend(marks, [_label(system) for system, _ in systems], frameon=False)


def _size(axes: Any, report: Report, systems: list[Any]) -> None:
    megabytes = [system["index_bytes"] / 1e6 for system, _ in systems]
    axes.bar_label(
        axes.barh(range(len(systems)), megabytes, 0.6, color=[c for _, c in systems]), fmt="{:,.1f}", padding=3
    )
    axes.set_yticks(range(len(systems)), [_label(system) for system, _ in systems])
    axes.margins(x=0.12)
    axes.set(xlabel="MB, without the texts")
    axes.invert_yaxis()
