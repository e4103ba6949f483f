"""Other people's readers, with their failures as one line."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spotfuse.errors import InputError


def optional(module: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"to read {path}, run: pip install 'spotfuse[formats]'") from None


@contextmanager
def read_as(path: Path, what: str) -> Iterator[None]:
    open(path, "rb").close()  # a missing file gets the usual error
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # readers and their codecs raise many types
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{path} cannot be read as {what}, or is truncated: {cause}") from None
