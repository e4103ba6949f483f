"""Writes that either finish or leave the old file as it was, one command at a time in a folder."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from spotfuse.errors import InputError

PathLike = str | os.PathLike[str]
LOCK = ".spotfuse.lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on some cluster file systems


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
    temporary = target.with_name(f".{target.stem[:50]}.{secrets.token_hex(4)}.part{target.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if overwrite or not _link(temporary, target):
            refuse_existing(path, overwrite)
            os.replace(temporary, target)
        _sync_folder(target.parent)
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


def remove_partial(folder: Path, names: Iterable[str]) -> None:
    """Remove what killed writes of these files left behind. Nobody may be writing them now."""
    for name in map(Path, names):
        for dots in (".", ".."):  # a write within a write adds one
            for path in folder.glob(f"{dots}{name.stem}.{'[0-9a-f]' * 8}*.part{name.suffix}"):
                path.unlink(missing_ok=True)


def _link(source: Path, target: Path) -> bool:
    """Unlike a rename, a link cannot replace a file that appeared during the write."""
    try:
        os.link(source, target)
    except OSError:  # the file exists, or the file system has no links
        return False
    return True


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and hold it, which also shows that it can be written to."""
    new = not os.path.lexists(folder)
    # Never a soft lock: one that a killed job left would refuse the command that resumes it.
    lock = FileLock(folder / LOCK, blocking=False, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another spotfuse command is writing to {folder}") from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        if error.errno not in _NO_LOCKS:
            raise InputError(f"cannot write to {folder}: {cause}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
        if new:
            with suppress(OSError):  # it holds results or checkpoints
                folder.rmdir()
