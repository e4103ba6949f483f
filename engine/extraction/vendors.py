"""Nikon's, Andor's, Princeton Instruments' and Zeiss's movies, through the `formats` extra."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.frames import Plane, Scale, read_raw_planes, written_bytes
from spotfuse.extraction.libraries import optional, read_as
from spotfuse.extraction.stacks import Stack, count_planes, scatter

_SPE_HEADER_BYTES = 4100


def _raw_stack(path: Path, starts: Iterable[int], shape: Any, dtype: np.dtype) -> Stack:
    size = shape[0] * shape[1] * dtype.itemsize
    end = written_bytes(path, size)
    planes = [Plane(path, start) if start + size <= end else None for start in starts]
    read = partial(read_raw_planes, shape=shape, dtype=dtype)
    return Stack(str(path), "T", (len(planes),), planes, read, shape, dtype)


def _sif(path: Path) -> Stack:
    frames, info = optional("sif_parser", path).np_open(str(path), lazy="memmap")
    stack = _raw_stack(path, [tile[2] for tile in info["tile"]], frames.shape[1:], frames.dtype)
    stack.interval = info["CycleTime"]
    ticks = np.array([info.get(f"timestamp_of_{n}", 0) for n in range(len(frames))], float)
    if ticks.any():  # microseconds, in 32 bits
        stack.times = np.unwrap(ticks, period=2**32) / 1e6
    return stack


def _spe(path: Path) -> Stack:
    imageio = optional("imageio.v3", path)
    with imageio.imopen(path, "r", plugin="SPE", check_filesize=False) as file:
        found, header = file.properties(index=...), file.metadata(sdt_control=False)
    count, shape = count_planes(found.shape[:1], path), tuple(map(int, found.shape[1:]))
    stride, regions = shape[0] * shape[1] * found.dtype.itemsize, header.get("ROIs", ())
    if "__xml" in header:  # version 3 may put bytes between frames, which imageio takes for pixels
        blocks = ElementTree.fromstring(header["__xml"]).findall("{*}DataFormat//{*}DataBlock")
        stride, regions = int(blocks[0].attrib["stride"]), blocks[1:]
    if len(regions) > 1:
        raise InputError(f"{path} holds {len(regions)} regions of the chip: export one as a TIFF")
    return _raw_stack(
        path, (_SPE_HEADER_BYTES + n * stride for n in range(count)), shape, found.dtype
    )


def _nd2(path: Path) -> Stack:
    nd2 = optional("nd2", path)
    with nd2.ND2File(path) as file:
        if file.is_rgb:
            raise InputError(f"{path} holds colour images, not camera counts")
        loops = {axis: size for axis, size in file.sizes.items() if axis not in "CYX"}
        shape, channels = (file.sizes["Y"], file.sizes["X"]), file.sizes.get("C", 1)
        sizes = (*loops.values(), channels)
        # A stored frame holds every channel. An acquisition that was stopped has fewer frames.
        stored = range(min(file.attributes.sequenceCount, count_planes(sizes, path) // channels))
        planes: list[Any] = [(frame, channel) for frame in stored for channel in range(channels)]
        planes += [None] * (count_planes(sizes, path) - len(planes))

        def read(chosen: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]:
            with read_as(path, "an ND2 movie"), nd2.ND2File(path) as file:
                for frame, channel in chosen:  # copied, since the file's map closes with it
                    yield file.read_frame(frame).reshape(-1, *shape)[channel].copy()

        axes = "".join(loops) + "C"
        stack = Stack(str(path), axes, sizes, planes, read, shape, file.dtype, certain=True)
        if not file.is_legacy:
            stamps = [file.frame_metadata(n).channels[0].time.relativeTimeMs for n in stored]
            stack.times = np.full(len(planes), np.nan)
            stack.times[: len(stamps) * channels] = np.repeat(stamps, channels) / 1000
            stack.channels = [each.channel.name for each in file.metadata.channels]
            volume = file.metadata.channels[0].volume
            stack.scale = (
                Scale.of(*volume.axesCalibration[:2]) if volume.axesCalibrated[0] else None
            )
    return stack


def _czi(path: Path) -> Stack:
    czifile = optional("czifile", path)
    with czifile.CziFile(str(path)) as file:
        # Blocks that are stored smaller than they are make up a pyramid of previews.
        blocks = {n: b for n, b in enumerate(file.subblock_directory) if b.shape == b.stored_shape}
        first = next(iter(blocks.values()))
        shape = (first.shape[first.axes.index("Y")], first.shape[first.axes.index("X")])
        outer = [n for n, axis in enumerate(first.axes) if axis not in "YX0"]
        places = np.array([block.start for block in blocks.values()])[:, outer]
        places -= places.min(0)
        alike = all(np.prod(block.shape) == np.prod(shape) for block in blocks.values())
        if not alike or len(np.unique(places, axis=0)) < len(places):
            raise InputError(f"{path} holds colour images or a mosaic, not a camera's frames")
        axes = "".join(first.axes[n] for n in outer).replace("S", "P")  # a scene is a position
        sizes, dtype = tuple((places.max(0) + 1).tolist()), np.dtype(file.dtype)

        def read(chosen: Iterable[int]) -> Iterator[np.ndarray]:
            with read_as(path, "a CZI movie"), czifile.CziFile(str(path)) as file:
                for number in chosen:
                    pixels = file.subblock_directory[number].data_segment().data(resize=False)
                    yield pixels.reshape(shape).astype(dtype, copy=False)

        planes = scatter(places.tolist(), sizes, blocks)
        stack = Stack(str(path), axes, sizes, planes, read, shape, dtype, certain=True)
        xml = ElementTree.fromstring(file.metadata() or "<none/>")
        stack.channels = [c.get("Name", "") for c in xml.findall(".//Dimensions/Channels/Channel")]
        query = ".//Scaling//Distance[@Id='{}']/Value"  # in metres
        width, height = (1e6 * float(xml.findtext(query.format(axis)) or 0) for axis in "XY")
        stack.scale = Scale.of(width, height)
        for attachment in file.attachments() if file.header.attachment_directory_position else ():
            if attachment.attachment_entry.name == "TimeStamps" and "T" in axes:
                stamps = np.append(attachment.data(), np.full(max(sizes), np.nan))
                stack.times = stamps[np.indices(sizes)[axes.index("T")].ravel()]
    return stack


READERS: dict[str, Callable[[Path], Stack]] = {
    ".nd2": _nd2,
    ".sif": _sif,
    ".spe": _spe,
    ".czi": _czi,
}


def read_vendor_stack(path: Path) -> Stack:
    with read_as(path, f"a {path.suffix} movie"):
        return READERS[path.suffix.lower()](path)
