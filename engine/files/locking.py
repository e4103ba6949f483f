"""One command at a time in a folder. The system lets go of the lock when its process dies."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from spotfuse.errors import InputError

LOCK = ".spotfuse.lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on some cluster file systems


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
