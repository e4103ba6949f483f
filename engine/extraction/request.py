"""What to extract: the caller's arguments, and what a Tapqir folder's config.yaml adds to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from spotfuse.data.dataset import SIDES
from spotfuse.errors import InputError
from spotfuse.extraction.columns import is_path
from spotfuse.extraction.imscroll import AXES
from spotfuse.files.tapqir_config import read_config

DEFAULT_SIDE = 14
TABLES = ("aois", "controls", "drift", "mapping", "labels", "control_labels")
MOVIES = ("movie", "targets", "beads", "dark_movie", "gain_map")
_BOX_DEFAULTS = {"offset-x": 10, "offset-y": 10, "offset-P": 30}
_LOCAL_DEPTH = 4  # how many trailing parts of a stale path are looked for in the folder


@dataclass(frozen=True)
class Request:
    """The arguments of `spotfuse.extract`. None leaves the choice to config.yaml or a default."""

    movie: Any = None
    aois: Any = None
    controls: Any = None
    drift: Any = None
    offset_box: Sequence[int] | None = None
    dark_movie: Any = None
    offset: Any = None
    gain_map: Any = None
    side: int | None = None
    bin_size: int | None = None
    frame_start: int | None = None
    frame_end: int | None = None
    frame_interval: float | None = None
    axes: str | None = None
    position: int | None = None
    z_slice: int | None = None
    stride: int | None = None
    phases: int | Sequence[int] | None = None
    pixel_size: float | None = None
    aoi_unit: str | None = None
    aoi_origin: float | None = None
    channels: str | Sequence[str] | None = None
    name: str | None = None
    exclude: Sequence[int] = ()
    labels: Any = None
    control_labels: Any = None
    imscroll_axes: str | None = None
    targets: Any = None
    target_channel: int | str | None = None
    target_region: str | Sequence[int] | None = None
    beads: Any = None
    mapping: Any = None
    channel_count: int | None = None
    priors: dict[str, float] | None = None

    @property
    def offset_sources(self) -> int:
        return sum(source is not None for source in (self.offset_box, self.dark_movie, self.offset))

    @property
    def crop_side(self) -> int:
        return self.side or DEFAULT_SIDE

    def paths(self, *names: str) -> list[Path]:
        """The files and folders among these arguments."""
        values = [getattr(self, name) for name in names]
        listed = [each for v in values for each in (v if isinstance(v, list | tuple) else [v])]
        return [Path(each) for each in listed if is_path(each)]

    def check(self) -> None:
        if self.movie is None:
            raise InputError("name a movie, or a folder that holds Tapqir's config.yaml")
        if all(
            v is None for v in (self.aois, self.targets, self.target_channel, self.target_region)
        ):
            raise InputError(
                "name the targets' picture with --targets, or their channel with --target-channel, "
                "or the file that lists the AOIs, with --aois"
            )
        if self.beads is not None and self.mapping is not None:
            raise InputError("give --beads or --mapping, not both")
        if self.offset_sources > 1:
            raise InputError("give only one of --offset-box, --dark-movie and --offset")
        for name in (
            "side",
            "bin_size",
            "frame_start",
            "frame_end",
            "stride",
            "position",
            "z_slice",
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
                raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
        if self.side is not None and self.side not in SIDES:
            raise InputError(f"an AOI's side is {SIDES[0]} to {SIDES[-1]} pixels, not {self.side}")
        box = self.offset_box
        if box is not None and (len(box) != 3 or not all(isinstance(n, Integral) for n in box)):
            raise InputError(f"the dark box is three whole numbers (x, y, size), not {box!r}")
        for name in ("frame_interval", "pixel_size"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"the {name.replace('_', ' ')} must be positive, not {value}")
        if self.aoi_origin not in (None, 0, 0.5, 1):
            raise InputError(f"--aoi-origin is 0, 0.5 or 1, not {self.aoi_origin}")
        if self.imscroll_axes not in (None, *AXES):
            raise InputError(f"imscroll's axes are {' or '.join(AXES)}, not {self.imscroll_axes!r}")
        if self.control_labels is not None and self.controls is None:
            raise InputError("labels for controls need a list of controls")


def as_list(value: Any) -> list[Any]:
    """A per-channel argument as a list. A list of (x, y) pairs is one table, not many."""
    if isinstance(value, list | tuple) and value and not _is_row(value[0]):
        return list(value)
    return [value]


def is_off(value: Any) -> bool:
    """Whether a drift or a mapping is "none": neither given nor to be measured."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first is False or (is_path(first) and str(first) == "none")


def per_channel(items: list[Any], count: int, what: str) -> list[Any]:
    """One item serves every channel."""
    if len(items) not in (1, count):
        raise InputError(f"got {len(items)} {what} for {count} channels: give one, or one for each")
    return items * (count // len(items))


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple | np.ndarray) and all(map(np.isscalar, item))


class Switches(NamedTuple):
    """Tapqir's options that act on its config.yaml. None where they are not given."""

    box: tuple[int | None, ...] = (None, None, None)  # x, y, size
    frame_range: bool | None = None
    use_offtarget: bool | None = None
    num_channels: int | None = None
    labels: bool | None = None


def tapqir_folder(movie: Any) -> Path | None:
    """The Tapqir folder that `movie` names, directly or through its config.yaml."""
    sources = movie if isinstance(movie, list | tuple) else [movie]
    if len(sources) != 1 or not is_path(sources[0]):
        return None
    path = Path(sources[0])
    if path.name == "config.yaml":
        return path.absolute().parent.parent if path.absolute().parent.name == ".tapqir" else None
    return path if (path / ".tapqir" / "config.yaml").is_file() else None


def configured(request: Request, folder: Path | None, switches: Switches) -> Request:
    """The request's own settings win, then the switches, then the folder's config.yaml."""
    config = {} if folder is None else read_config(folder)
    if config is None:
        raise InputError(f"name a movie, or a Tapqir folder: {folder} has no .tapqir/config.yaml")
    given = {
        **dict(zip(_BOX_DEFAULTS, switches.box, strict=True)),
        "frame-range": switches.frame_range,
        "use-offtarget": switches.use_offtarget,
        "num-channels": switches.num_channels,
        "labels": switches.labels,
    }
    config = {k: v for k, v in [*config.items(), *given.items()] if v is not None}
    box_in_parts = any(part is not None for part in switches.box)
    if box_in_parts and request.offset_box is not None:
        raise InputError("give --offset-box or --offset-x, --offset-y and --offset-P, not both")
    if box_in_parts or (folder and not request.offset_sources):
        box = [config.get(key, default) for key, default in _BOX_DEFAULTS.items()]
        request = replace(request, offset_box=box)
    if folder:
        request = _fill(request, config, folder)
    request = replace(request, channel_count=switches.num_channels)
    if switches.frame_range is False:
        request = replace(request, frame_start=None, frame_end=None)
    if switches.use_offtarget is False:
        request = replace(request, controls=None, control_labels=None)
    return request


def _fill(request: Request, config: dict[str, Any], folder: Path) -> Request:
    channels = config["channels"]
    count = config.get("num-channels") or len(channels)
    if channels and not (isinstance(count, int) and 0 < count <= len(channels)):
        raise InputError(f"the config in {folder} lists {len(channels)} channels, not {count!r}")
    channels = channels[:count] if channels else []

    def paths(key: str, partly: bool = False) -> list[Path | None] | None:
        found = [_locate(entry[key], folder) if entry.get(key) else None for entry in channels]
        if len(set(found)) < len({str(entry.get(key) or None) for entry in channels}):
            raise InputError(f"the config in {folder} has {key} paths that no longer exist")
        if any(found) and not all(found) and not partly:
            raise InputError(
                f"the config in {folder} has no {key} for channel {found.index(None) + 1}"
            )
        return found if any(found) else None

    def labels(key: str) -> list[Path | None] | None:
        """Labels that are switched off are still taken, if they are there."""
        found = paths(key, partly=True) or []
        found = [p if p and (config.get("labels") or p.exists()) else None for p in found]
        return found if any(found) else None

    names = [str(entry["name"]) for entry in channels if entry.get("name")]
    controls = request.controls is None and config.get("use-offtarget") is not False
    ranged = config.get("frame-range")
    stored = {
        "movie": paths("glimpse-folder") or folder,
        "aois": paths("ontarget-aoiinfo"),
        "controls": paths("offtarget-aoiinfo") if controls else None,
        "drift": paths("driftlist"),
        "side": config.get("P"),
        "bin_size": config.get("bin-size"),
        "frame_start": config.get("frame-start") if ranged else None,
        "frame_end": config.get("frame-end") if ranged else None,
        "channels": names if names and len(set(names)) == len(channels) else None,
        "name": config.get("dataset"),
        # Labels go by AOI number, so they belong to the configured lists alone.
        "labels": labels("ontarget-labels") if request.aois is None else None,
        "priors": config["priors"],
    }
    if stored["controls"]:
        stored["control_labels"] = labels("offtarget-labels")
    return replace(request, **{k: v for k, v in stored.items() if getattr(request, k) is None})


def _locate(text: Any, folder: Path) -> Path:
    """Tapqir stores absolute paths, which go stale when the folder is copied elsewhere."""
    path = folder / Path(str(text)).expanduser()
    parts = PureWindowsPath(str(text)).parts  # splits at either kind of slash
    moved = [folder.joinpath(*parts[-n:]) for n in range(min(len(parts), _LOCAL_DEPTH), 0, -1)]
    return next((candidate for candidate in (path, *moved) if candidate.exists()), path)
