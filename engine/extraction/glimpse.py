"""Glimpse movies: a folder with header.mat and 0.glimpse, 1.glimpse, ..."""

from pathlib import Path
from typing import Any

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.frames import Movie, Plane, Setting, read_raw_planes, written_bytes
from spotfuse.extraction.matlab import read_mat

HEADER = "header.mat"


def open_glimpse(folder: Path) -> Movie:
    path = folder / HEADER
    header = read_mat(path, "vid").get("vid")
    if not isinstance(header, dict):
        raise InputError(f"{path} is not a Glimpse header: it holds no structure named vid")

    def field(*names: str, least: int, length: int = 1) -> np.ndarray:
        values = _numbers(next((header[name] for name in names if name in header), []))
        if len(values) < length:
            raise InputError(f"{path} has {len(values)} entries in {names[0]}, not {length}")
        values = values[:length]
        if not ((values >= least) & (values < 2**53) & (values == np.floor(values))).all():
            raise InputError(f"{path} has an impossible value in {names[0]}")
        return values.astype(np.int64)

    shape = int(field("height", "ht", least=1)[0]), int(field("width", "wi", least=1)[0])
    claimed = int(field("nframes", least=1)[0])
    files = field("filenumber", least=0, length=claimed)
    positions = field("offset", least=0, length=claimed)
    frame_bytes = 2 * shape[0] * shape[1]
    if (np.abs(np.diff(positions))[np.diff(files) == 0] < frame_bytes).any():
        raise InputError(f"{path} places frames closer than {shape[1]} x {shape[0]} 16-bit pixels")

    paths = {number: folder / f"{number}.glimpse" for number in np.unique(files).tolist()}
    sizes = {n: written_bytes(file, frame_bytes) for n, file in paths.items() if file.exists()}
    if not any(size > frame_bytes // 2 for size in sizes.values()):  # blank, rather than cut short
        sizes = {number: paths[number].stat().st_size for number in sizes}
    planes: list[Plane] = []
    damage = None
    for number, position in zip(files.tolist(), positions.tolist(), strict=True):
        if position + frame_bytes > sizes.get(number, 0):
            damage = (
                f"holds {len(planes)} of the {claimed} frames that its header claims: "
                f"{paths[number].name} is {'truncated' if number in sizes else 'missing'}"
            )
            break
        planes.append(Plane(paths[number], position))

    start = _numbers(header.get("time1", []))
    return Movie(
        name=str(folder),
        count=len(planes),
        shape=shape,
        dtype=np.dtype(np.uint16),
        read=lambda frames: read_raw_planes((planes[i] for i in frames), shape, np.dtype(">u2")),
        decode=_add_32768,
        kind="glimpse",
        times=_seconds(_numbers(header.get("ttb", [])), len(planes)),
        start_time=float(start[0]) if len(start) else None,
        settings=_settings(header, claimed)[: len(planes)],
        damage=damage,
    )


def _settings(header: dict[str, Any], count: int) -> list[Setting]:
    def per_frame(name: str) -> np.ndarray:
        """(frame, value), or zeros if it is not recorded for every frame."""
        values = np.atleast_1d(header.get(name, []))
        values = values.T if len(values) < count else values
        known = len(values) >= count and values.dtype.kind in "uifb"
        return np.nan_to_num(values[:count]).reshape(count, -1) if known else np.zeros((count, 1))

    names = dict(enumerate(str(name).strip() for name in np.ravel(header.get("laser_names", []))))
    filters, fields = per_frame("filters")[:, 0], per_frame("field")[:, 0]
    settings, turns = [], np.ptp(filters) > 0
    for lasers, wheel, field in zip(per_frame("lasers"), filters, fields, strict=True):
        lit = [names.get(n) or f"laser {n + 1}" for n in np.flatnonzero(lasers).tolist()]
        light = " + ".join(lit) or "no laser"
        light += f" filter {wheel:g}" if turns else ""
        settings.append(Setting(light, int(field)))
    return settings


def _numbers(value: Any) -> np.ndarray:
    """SciPy returns MATLAB's narrow storage types, whose products would overflow."""
    values = np.ravel(value)
    return values.astype(float) if values.dtype.kind in "uif" else np.empty(0)


def _add_32768(stored: np.ndarray) -> np.ndarray:
    """Adding 32768 to a signed 16-bit number flips its top bit."""
    counts = stored.astype(np.uint16)
    counts ^= 0x8000
    return counts


def _seconds(milliseconds: np.ndarray, count: int) -> np.ndarray | None:
    if len(milliseconds) < count:
        return None
    # The clock has 32 bits, so it can wrap round during a movie.
    return np.unwrap(milliseconds[:count], period=2**32) / 1000
