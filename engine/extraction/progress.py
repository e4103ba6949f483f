"""A bar on the terminal for each pass over a movie."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_SHOWN = ContextVar("progress is shown", default=False)
Item = TypeVar("Item")


@contextmanager
def shown(wanted: bool) -> Iterator[None]:
    token = _SHOWN.set(wanted)
    try:
        yield
    finally:
        _SHOWN.reset(token)


def tracked(items: Iterable[Item], total: int, label: str) -> Iterable[Item]:
    if not _SHOWN.get():
        return items
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    console = Console(stderr=True)
    hidden = not console.is_terminal
    return track(items, escape(label), total, console=console, transient=True, disable=hidden)
