"""Progress and notes, on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Advance = Callable[[float], None]

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 10


def note(message: str) -> None:
    _console.print(message)


@contextmanager
def progress(description: str, total: float, shown: bool = True) -> Iterator[Advance]:
    """Yield a function to call with each amount done: a bar on a terminal, a line now and then in a log."""
    if not shown or not _console.is_terminal:
        yield _logged(description, total) if shown else lambda amount: None
        return
    columns = TextColumn(description, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, "left", console=_console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def _logged(description: str, total: float) -> Advance:
    started = shown = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        now = time.monotonic()
        if now - shown >= _SECONDS_BETWEEN_LINES and 0 < done < total:
            shown = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            note(f"{description}: {done / total:.0%}, {left} left")

    return advance
