"""Checkpoints: one file for each rank, which any number of ranks can read back."""

import pickle
import re
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spotfuse.errors import InputError
from spotfuse.files import atomic_write
from spotfuse.inference.workload import Workload

NAME = re.compile(r"pass-(\d+)-aois-(\d+)-(\d+)\.pt")
UNREADABLE = (
    RuntimeError,
    OSError,
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    pickle.PickleError,
    zipfile.BadZipFile,
)
SHORTEST_INTERVAL = 2.0  # seconds
WORK_PER_WRITE = 30  # writing takes a thirtieth of the time
GUESSED_BYTES_PER_SECOND = 2e8  # until a write has been timed


class Checkpoints:
    """`identity` is what the fit must agree on. `overwrite` drops another fit's files."""

    def __init__(
        self, folder: Path, identity: dict[str, Any], workload: Workload, overwrite: bool
    ) -> None:
        self.folder, self.identity, self.overwrite = folder, identity, overwrite
        self.chunks, self.aois, self.ranks = workload.chunks, workload.aois, workload.ranks
        self.home = "cpu" if workload.streamed else workload.device
        self.last_written = time.monotonic()
        self.write_seconds: float | None = None

    def restore(self) -> dict[str, Any] | None:
        """Fill in the chunks' state from the newest whole checkpoint, and return the rest."""
        ours = range(self.chunks[0].rows.start, self.chunks[-1].rows.stop)
        try:
            with self.ranks.together():
                done, files = self._newest()
                saved = [
                    self._read(path)
                    for first, stop, path in files
                    if first < ours.stop and ours.start < stop
                ]
            if len(set(self.ranks.share(done))) > 1:
                raise InputError(f"the ranks do not all see the same files in {self.folder}")
        except InputError:
            if not self.overwrite:
                raise
            done, saved = None, []
        self._clear(keep=done)
        if not saved:
            return None
        pieces = [piece for content in saved for piece in content["chunks"]]
        for chunk in self.chunks:
            chunk.state = {
                name: _rows(pieces, name, chunk.rows).to(self.home) for name in pieces[0][1]
            }
        return saved[0]["shared"]

    def due(self) -> bool:
        size = sum(value.nbytes for chunk in self.chunks for value in chunk.state.values())
        cost = self.write_seconds or size / GUESSED_BYTES_PER_SECOND
        waited = time.monotonic() - self.last_written
        return all(self.ranks.share(waited >= max(SHORTEST_INTERVAL, WORK_PER_WRITE * cost)))

    def write(self, done: int, shared: dict[str, Any]) -> None:
        started = time.monotonic()
        name = f"pass-{done}-aois-{self.chunks[0].rows.start}-{self.chunks[-1].rows.stop}.pt"
        pieces = [(chunk.rows.start, chunk.state) for chunk in self.chunks]
        with (
            self.ranks.together(),  # the old files go only once the new set is whole
            atomic_write(self.folder / name, overwrite=True) as path,
            path.open("wb") as file,
        ):
            torch.save({"identity": self.identity, "shared": shared, "chunks": pieces}, file)
        self._clear(keep=done)
        self.last_written = time.monotonic()
        self.write_seconds = self.last_written - started

    def _clear(self, keep: int | None) -> None:
        with self.ranks.together():
            if self.ranks.rank == 0:
                remove_checkpoints(self.folder, keep)

    def _newest(self) -> tuple[int | None, list[tuple[int, int, Path]]]:
        """The last pass whose files cover every AOI, and each file's run of AOIs."""
        found = [(NAME.fullmatch(path.name), path) for path in self.folder.glob("pass-*")]
        files = sorted((int(m[1]), int(m[2]), int(m[3]), path) for m, path in found if m)
        for newest in sorted({file[0] for file in files}, reverse=True):
            covering: dict[int, list[tuple[int, int, Path]]] = {0: []}
            for done, first, stop, path in files:
                if done == newest and first in covering:
                    covering[stop] = [*covering[first], (first, stop, path)]
            if self.aois in covering:
                return newest, covering[self.aois]
        # Nothing whole. Reading one still tells whether it is another fit's.
        for *_, path in files[:1]:
            self._read(path)
        return None, []

    def _read(self, path: Path) -> dict[str, Any]:
        advice = "delete it, or use --overwrite, to start again"
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums
                if archive.testzip():
                    raise zipfile.BadZipFile
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            identity = dict(content["identity"])
        except UNREADABLE as error:
            raise InputError(f"the checkpoint {path} is damaged; {advice}") from error
        # Priors come last, since they also differ when the model does.
        for name, value in sorted(self.identity.items(), key=lambda item: item[0] == "priors"):
            if not _agree(identity.get(name), value):
                other = "other" if name.endswith("s") else "another"
                raise InputError(f"the checkpoint in {self.folder} has {other} {name}; {advice}")
        return content


def _agree(saved: Any, value: Any) -> bool:
    if isinstance(value, Tensor):  # sums, whose rounding depends on the device and the ranks
        alike = isinstance(saved, Tensor) and saved.shape == value.shape
        return alike and torch.allclose(saved, value, rtol=1e-5, atol=1e-6)
    return saved == value


def _rows(pieces: list[tuple[int, dict[str, Tensor]]], name: str, rows: range) -> Tensor:
    """These AOIs' rows, laid out in memory as they were."""
    like = pieces[0][1][name]
    outermost_first = sorted(range(like.ndim), key=lambda axis: (-like.stride()[axis], -axis))
    joined = torch.empty_permuted((len(rows), *like.shape[1:]), outermost_first, dtype=like.dtype)
    for first, state in pieces:
        start, stop = max(first, rows.start), min(first + len(state[name]), rows.stop)
        if start < stop:
            joined[start - rows.start : stop - rows.start] = state[name][
                start - first : stop - first
            ]
    return joined


def remove_checkpoints(folder: Path, keep: int | None = None) -> None:
    """Remove our own files, half-written ones too, but for those of pass `keep`."""
    for path in [*folder.glob("pass-*-aois-*.pt"), *folder.glob(".pass-*-aois-*.part.pt")]:
        if not path.name.startswith(f"pass-{keep}-"):
            path.unlink(missing_ok=True)
    with suppress(OSError):  # it holds other files
        folder.rmdir()
