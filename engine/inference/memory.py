"""How many AOIs to work on at once, and whether the data can stay on the device."""

import math
from numbers import Real
from typing import NamedTuple

import torch

from spotfuse.data import Dataset
from spotfuse.data.arrays import main_memory
from spotfuse.errors import InputError
from spotfuse.kernels.blocks import block_pixels
from spotfuse.model.interface import Footprint

IMAGES_PER_ROUND = 4000  # of the final ELBO: small data sets are repeated up to this many
BLOCK_BYTES_PER_PIXEL = 28  # in screening, start values, proposals and summaries


class Plan(NamedTuple):
    aois_per_chunk: int
    streamed: bool


def _size(count: float) -> str:
    """Rounded up, so that a size that is named as needed is enough."""
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB")
    return f"{math.ceil(10 * count / unit) / 10:,.1f} {name}"


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return 0.9 * (torch.cuda.mem_get_info(device)[0] + cached)
    return main_memory()


def plan_chunks(
    data: Dataset,
    model: Footprint,
    device: torch.device,
    budget: float | None,
    gathered: int,
    pixel_bytes: int = 0,
) -> Plan:
    """`gathered` counts the other ranks' AOIs, whose results will come to this one.
    `pixel_bytes` are those of a calibrated pixel."""
    aois, frames, channels = data.shape
    per_aoi, area = frames * channels, data.side**2
    held = area * (pixel_bytes or data.images.element_size()) + 13  # with target, index and mask
    state, working, result, in_block, chunk_bytes, copies, picks = model
    in_block += BLOCK_BYTES_PER_PIXEL * area
    picked = (held + state) * picks
    particles = max(1, IMAGES_PER_ROUND // (aois * per_aoi))
    if budget is not None and not (isinstance(budget, Real) and budget > 0):
        raise InputError(f"memory must be a positive number of bytes: {budget!r}")
    budget = budget or _free_bytes(device)

    def needed(chunk_aois: int, resident_aois: int) -> float:
        images = chunk_aois * per_aoi
        block = min(images, block_pixels(device) // area) * in_block
        busiest = max(images * max(working + picked, result) + block, images * particles * working)
        pools = working + (working + picked) * picks  # of a whole pass's graph, and a partial one's
        graph = images * pools * (device.type == "cuda" and resident_aois == aois)
        return resident_aois * per_aoi * (held + state) + busiest + graph

    def largest(streamed: bool) -> int:
        chunk = min(max(int(chunk_bytes[device.type] / working // per_aoi), 1), aois)
        # While streaming, a chunk arrives before the last has gone.
        while chunk and needed(chunk, min(2 * chunk, aois) if streamed else aois) > budget:
            chunk = chunk * 3 // 4
        return chunk

    resident, streaming = largest(streamed=False), largest(streamed=True)
    if not streaming:
        raise InputError(
            f"one AOI of {per_aoi:,} images needs {_size(needed(1, min(2, aois)))} of "
            f"{device.type} memory, but the budget is {_size(budget)}"
        )
    streamed = 4 * resident < streaming
    on_host = (
        result + (state if streamed or device.type == "cpu" else 0) + held * data.images.is_cpu
    )
    on_host += copies * held * (streamed or device.type == "cpu")
    host = per_aoi * (aois * on_host + 2 * gathered * result)
    if host > (installed := _free_bytes(torch.device("cpu"))):
        raise InputError(
            f"fitting {(aois + gathered) * per_aoi:,} images needs {_size(host)} of main memory, "
            f"but this machine has {_size(installed)}"
        )
    chunks = -(-aois // (streaming if streamed else resident))
    return Plan(-(-aois // chunks), streamed)
