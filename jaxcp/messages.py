"""What jaxcp tells its user: errors, notes and progress. All of it goes to stderr."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

T = TypeVar("T")


class InputError(ValueError):
    """Something that the user can fix. The message is one line that names the cause and the fix."""


def note(message: str) -> None:
    """Print one line about a choice that was made for the user."""
    print(f"jaxcp: {message}", file=sys.stderr, flush=True)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar. A log file gets the finished bar alone."""
    columns = TextColumn(f"{label:<12}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        yield from bar.track(items, total=total)
