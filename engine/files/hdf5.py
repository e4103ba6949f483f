"""The bytes of an HDF5 file, which the library reads and writes only through these classes.

Given a path, it would lock the file, which some drives refuse. It checks no pixel, and can loop for
ever on damage. So our files end in a CRC-32 of each BLOCK bytes, past the end that HDF5 knows of.
Other readers ignore those, and a program that edits the file cuts them off.
"""

import io
import os
import struct
import zlib
from pathlib import Path
from typing import Any

from spotfuse.errors import InputError

BLOCK = 1 << 16
_HEAP = b"GCOL\x01\0\0\0"


class PatientFile(io.FileIO):
    """Keeps a write's error for later, because HDF5 crashes the process after a failed write."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0


def append_checksums(path: Path) -> None:
    with path.open("r+b") as file:
        sums = [zlib.crc32(block) for block in iter(lambda: file.read(BLOCK), b"")]
        file.write(struct.pack(f"<{len(sums)}I", *sums))


class CheckedFile(io.BufferedReader):
    """Checks each block when it is first read, so that some rows cost only those rows."""

    damage: str | None = None

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        start = self.read(48).ljust(48, b"\0")
        # Where the superblock says that the file ends, by the superblock's version.
        (self.end,) = struct.unpack_from("<Q", start, {0: 40, 1: 40}.get(start[8], 28))
        self.size, blocks = self.seek(0, os.SEEK_END), -(-self.end // BLOCK)
        self.unchecked: dict[int, int] = {}
        if self.size - self.end == 4 * blocks:
            sums = struct.unpack(f"<{blocks}I", self._at(self.end, 4 * blocks))
            self.unchecked = dict(enumerate(sums))
        elif 0 < self.size - self.end < 4 * blocks:
            self.damage = "its end is missing"
        self.seek(0)

    def __exit__(self, *_: Any) -> None:
        self.close()
        if self.damage:  # whatever the libraries made of it
            raise InputError(f"truncated or damaged ({self.damage})")

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        for block in range(start // BLOCK, -(-(start + len(buffer)) // BLOCK)):
            if (expected := self.unchecked.pop(block, None)) is not None:
                first = block * BLOCK
                if zlib.crc32(self._at(first, min(BLOCK, self.end - first))) != expected:
                    self.damage = f"a checksum fails after byte {first:,}"
        if self._at(start, len(_HEAP)) == _HEAP and not self._heap_is_whole(start):
            self.damage = "its strings are unreadable"
        if self.damage:
            raise OSError(self.damage)
        self.seek(start)
        return super().readinto(buffer)

    def _at(self, start: int, size: int) -> bytes:
        self.seek(start)
        return self.read(size)

    def _heap_is_whole(self, start: int) -> bool:
        """For files without checksums: HDF5 never steps past a heap's entry of length 0."""
        (size,) = struct.unpack("<Q", self._at(start + 8, 8))
        heap, place = self._at(start, min(size, self.size)), 16
        while place + 16 <= len(heap):
            index, length = struct.unpack_from("<H6xQ", heap, place)
            if not index:  # the free space, which fills the rest
                return place + length == size
            place += 16 + -(-length // 8) * 8
        return place <= size
