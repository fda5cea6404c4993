"""What jaxcp tells its user: errors, notes and progress. All of it goes to stderr."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

T = TypeVar("T")

_held: ContextVar[list[str] | None] = ContextVar("held notes", default=None)


class InputError(ValueError):
    """Something that the user can fix. The message is one line that names the cause and the fix."""


def note(message: str) -> None:
    """Print one line about a choice that was made for the user."""
    if (held := _held.get()) is not None:
        held.append(message)
    elif _speaks():
        print(f"jaxcp: {message}", file=sys.stderr, flush=True)


@contextmanager
def notes_held() -> Iterator[None]:
    """Print the block's notes only once it has succeeded, so that an error in it is the only line."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
    for message in held:
        note(message)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar. A log file gets the finished bar alone. Held notes hide it."""
    columns = TextColumn(f"{label:<12}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=Console(stderr=True), redirect_stdout=False, disable=_held.get() is not None or not _speaks()
    ) as bar:
        yield from bar.track(items, total=total)


def _speaks() -> bool:
    """Of several processes, the first speaks for all."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0
