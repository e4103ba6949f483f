"""How a command ends when it cannot finish."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from spotfuse.errors import InputError

INTERRUPTED = 130
# torch reports a failed allocation as a RuntimeError in one of these wordings.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def one_line(error: BaseException) -> str | None:
    """The cause of an error that a user can put right, or None for a fault of ours."""
    if isinstance(error, InputError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    ):
        if "CUDA" in str(error):
            return "the GPU is out of memory; free some, or fit with a smaller --memory or --cpu"
        return "out of memory; free some, or work on fewer AOIs or frames"
    return None


@contextmanager
def interruptible(message: str) -> Iterator[Callable[[], None]]:
    """Ctrl-C ends the block with `message` and status 130.

    A compiler's or importer's callbacks can swallow KeyboardInterrupt, or turn it into another
    error. The function that this yields raises it again.
    """
    pressed = threading.Event()

    def press(*_: object) -> None:
        pressed.set()
        raise KeyboardInterrupt

    def check() -> None:
        if pressed.is_set():
            raise KeyboardInterrupt

    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if ours:
        signal.signal(signal.SIGINT, press)
    try:
        yield check
    except BaseException as error:
        if not pressed.is_set() and not isinstance(error, KeyboardInterrupt):
            raise
        if message:
            typer.echo(message, err=True)
        raise typer.Exit(INTERRUPTED) from None
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
