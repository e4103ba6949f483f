"""Writes that either finish or leave the old file as it was."""

import glob
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spotfuse.errors import InputError

PathLike = str | os.PathLike[str]


def refuse_existing(path: PathLike, overwrite: bool = False) -> None:
    """Call this before long work whose result goes to `path`."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if not overwrite and os.path.lexists(path):
        raise InputError(f"{path} already exists; use --overwrite to replace it")


@contextmanager
def atomic_write(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` if the block succeeds."""
    refuse_existing(path, overwrite)
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_partial(target.parent, glob.escape(_stem(target) + target.suffix))
    temporary = target.with_name(f".{_stem(target)}.{secrets.token_hex(4)}.part{target.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if overwrite or not _link(temporary, target):
            refuse_existing(path, overwrite)
            os.replace(temporary, target)
        sync_folder(target.parent)
    except UnicodeEncodeError as error:  # from a command line or a path in another encoding
        raise InputError(f"cannot store the name {error.object[:80]!a}: it is not UTF-8") from None
    except (OSError, RuntimeError) as error:
        # torch fails again while closing, which hides a full disk behind its own words.
        cause: BaseException | None = error
        while cause and not getattr(cause, "errno", None):
            cause = cause.__context__
        if isinstance(cause, OSError) and cause.errno and cause.filename in (None, str(temporary)):
            raise OSError(cause.errno, os.strerror(cause.errno), str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_partial(folder: Path, pattern: str) -> None:
    """Remove what killed writes of the files of this pattern left behind."""
    stem, suffix = os.path.splitext(pattern)
    part = f".{'[0-9a-f]' * 8}.part"
    for name in (f".{stem}{part}{suffix}", f"..{stem}{part}{part}{suffix}"):  # a write in a write
        for path in folder.glob(name):
            with suppress(OSError):  # it is another user's
                path.unlink()


def _stem(path: Path) -> str:
    """Short enough to add to, and still this file's alone."""
    stem = path.stem
    return stem if len(stem) <= 50 else f"{stem[:42]}{zlib.crc32(os.fsencode(stem)):08x}"


def _link(source: Path, target: Path) -> bool:
    """Unlike a rename, a link cannot replace a file that appeared during the write."""
    try:
        os.link(source, target)
    except OSError:  # the file exists, or the file system has no links
        return False
    return True


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
