"""Screen the data and cut it into chunks, which live on the device or visit it from the host."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from spotfuse.data import Dataset, check_offset, screen, upsets
from spotfuse.data.camera.calibration import Calibration
from spotfuse.errors import InputError
from spotfuse.inference.memory import Plan
from spotfuse.inference.ranks import Ranks
from spotfuse.kernels.blocks import spans
from spotfuse.model.camera import Camera
from spotfuse.model.inputs import Inputs
from spotfuse.model.interface import Chunk

MOST_IMAGES = 2**31  # the noise is indexed by 32-bit numbers
PER_IMAGE = ("images", "xy", "on_target", "usable", "index", "read_variance")


def shard_shapes(data: Dataset, ranks: Ranks) -> list[tuple[int, ...]]:
    shapes = ranks.share((*data.shape, data.side))
    if len({shape[1:] for shape in shapes}) > 1:
        raise InputError(f"the ranks' shards differ in more than their AOI counts: {shapes}")
    return shapes


class Workload:
    """This rank's chunks, as `model.interface.Chunks`. The counts are of every rank."""

    def __init__(
        self,
        data: Dataset,
        seed: int,
        device: torch.device,
        plan: Plan,
        ranks: Ranks,
        calibration: Calibration | None = None,
    ) -> None:
        self.calibration = calibration
        self.maps: list[dict[str, np.ndarray]] = []  # each chunk's
        self.device, self.ranks, self.streamed = device, ranks, plan.streamed
        shapes = shard_shapes(data, ranks)
        self.aois = sum(shape[0] for shape in shapes)
        self.frames = data.frame_numbers
        self.clearance = _clearance(data, ranks)
        self.images_per_aoi = data.shape[1] * data.shape[2]
        if self.aois * self.images_per_aoi >= MOST_IMAGES:
            raise InputError(f"a fit takes fewer than {MOST_IMAGES:,} images")
        first = sum(shape[0] for shape in shapes[: ranks.rank])
        self.key = torch.tensor([seed, 0], device=device)
        self.chunks: list[Chunk] = []
        self.counts: Counter[str] = Counter()
        digests: list[bytes] = []
        found = [
            self._add_chunk(data.select(rows), first + rows.start, digests)
            for rows in spans(data.shape[0], plan.aois_per_chunk)
        ]
        for counts in self.gather(found):
            self.counts.update(counts)
        check_offset(self.counts)
        self._leave_out_upsets(*data.shape[1:])
        if not self.counts["images"]:
            raise InputError("every AOI is masked, so there is nothing to fit")
        self.fingerprint = ranks.fingerprint(digests, data.offset)

    @property
    def inputs(self) -> Inputs:
        return self.chunks[0].inputs

    def change(self, **fields: Any) -> None:
        self.edit(lambda inputs: replace(inputs, **fields))

    def edit(self, function: Callable[[Inputs], Inputs]) -> None:
        for chunk in self.chunks:
            chunk.inputs = function(chunk.inputs)

    def gather(self, each: list[Any]) -> list[Any]:
        return [value for rank in self.ranks.share(each) for value in rank]

    def __iter__(self) -> Iterator[Chunk]:
        for chunk in self.chunks:
            if not self.streamed:
                yield chunk
                continue
            tensors = {n: v.to(self.device, copy=True) for n, v in _per_image(chunk.inputs).items()}
            state = {name: value.to(self.device, copy=True) for name, value in chunk.state.items()}
            yield Chunk(chunk.rows, replace(chunk.inputs, **tensors), state)
            for name, value in state.items():
                home = chunk.state.get(name)
                chunk.state[name] = value.cpu() if home is None else home.copy_(value)

    def _leave_out_upsets(self, frames: int, channels: int) -> None:
        every, camera = -(-self.aois // upsets.MOST_AOIS), Camera(self.inputs.offset)
        found = [
            upsets.features(chunk.inputs.images[row], chunk.inputs.usable[row], camera)
            for chunk in self.chunks
            for row in range(-chunk.rows.start % every, len(chunk.rows), every)
        ]
        upset = upsets.find_upsets(self.gather(found), frames, channels)
        self.upset_frames = self.frames[np.flatnonzero(upset.any(1))]
        dropped = []
        for chunk in self.chunks if upset.any() else ():
            out = chunk.inputs.usable & chunk.inputs.usable.new_tensor(upset)
            chunk.inputs = replace(chunk.inputs, usable=chunk.inputs.usable & ~out)
            dropped.append(int(out.sum()))
        self.counts["upset"] = sum(self.gather(dropped))
        self.counts["images"] -= self.counts["upset"]

    def _add_chunk(self, data: Dataset, first: int, digests: list[bytes]) -> dict[str, int]:
        device, rows = self.device, range(first, first + data.shape[0])
        there = data.to(device)
        raw, mask = there.images.contiguous(), there.mask
        digests += there.aoi_digests()
        camera: dict[str, Any]
        if known := self.calibration:
            images, usable, counts, variance, maps = known.apply(there)
            camera = {"offset": known.typical_offset, "read_variance": variance}
            self.maps.append(maps)
        else:
            (images, usable, counts), camera = screen(raw, data.offset), {"offset": data.offset}
        ends = (row * self.images_per_aoi for row in (rows.start, rows.stop))
        inputs = Inputs(
            images,
            there.xy.float().movedim(-1, 0).contiguous().movedim(0, -1),
            there.on_target.clone(),  # autograd saves it, which a tensor of inference mode forbids
            usable & mask[:, None, None],
            **camera,
            key=self.key,
            index=torch.arange(*ends, dtype=torch.int32, device=device).view(data.shape),
        )
        if self.streamed:
            at_home: dict[str, Any] = {"images": data.images} if images is raw else {}
            at_home |= {n: v.cpu() for n, v in _per_image(inputs).items() if n not in at_home}
            inputs = replace(inputs, **at_home)
        self.chunks.append(Chunk(rows, inputs))
        totals = {name: int(count[mask].sum()) for name, count in counts.items()}
        return totals | {"images": int(inputs.usable.sum())}


def _per_image(inputs: Inputs) -> dict[str, Any]:
    return {name: value for name in PER_IMAGE if (value := getattr(inputs, name)) is not None}


def _clearance(data: Dataset, ranks: Ranks) -> np.ndarray:
    on_target = np.concatenate(ranks.share(data.on_target.cpu().numpy()))
    places = ranks.share(data.positions)
    if any(each is None or not np.isfinite(each).all() for each in places) or not on_target.any():
        return np.full(len(on_target), np.inf)
    from scipy.spatial import KDTree

    at = np.concatenate(places)[:, 0]
    nearest = KDTree(at[on_target]).query(at, 2)[0]
    return np.where(on_target, nearest[:, 1], nearest[:, 0])
