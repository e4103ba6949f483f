"""The camera's offset, and how many nodes it needs on the user's own images."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from spotfuse.kernels.blocks import block_pixels
from spotfuse.kernels.histogram import Histogram
from spotfuse.kernels.likelihood.reference import pixel_log_prob, spot_images

NODE_LADDER = (2, 3, 4, 5, 6, 8, 12, 16)
TOLERANCE = 0.005
PIXELS_PER_CRITERION = 1600  # eight images of 14 x 14
# A pattern that a spot's absence or presence makes absurd needs only relative accuracy.
RELATIVE_ALLOWANCE = 1e-5
ABSENT_CONTRAST = 2.0  # the most that a spot which is not there adds, in backgrounds
ABSENT_WIDTH = 1.75


def demanding_images(images: Tensor, usable: Tensor | None = None) -> Tensor:
    """A few of `images` (..., P, P), on the CPU: those where a rule is most likely to fail.

    The choice depends on content alone, so that it can be repeated on a union of choices.
    """
    side = images.shape[-1]
    flat = images.reshape(-1, side * side)
    rows = max(1, block_pixels(images.device) // side**2)
    scores = torch.empty(4, len(flat), dtype=torch.float32, device=images.device)
    for block, score in zip(flat.split(rows), scores.split(rows, 1), strict=True):
        pixels = block.float().nan_to_num_()
        total = pixels.sum(1)
        arbitrary = total * 0.618034 % 1
        score.copy_(torch.stack([total, pixels.amin(1), -pixels.amax(1), arbitrary]))
    if usable is not None:
        scores.masked_fill_(~usable.reshape(-1), math.inf)
    worst = scores.topk(min(len(flat), max(2, PIXELS_PER_CRITERION // side**2)), largest=False)
    chosen = worst.indices[worst.values < math.inf].unique().tolist()
    picked = [flat[index : index + 1].float() for index in chosen]  # uint16 has no fancy indexing
    return torch.cat([flat[:0].float(), *picked]).reshape(-1, side, side).cpu()


def _probe_means(pixels: Tensor, offset: Histogram, gain: float, absent_spots: bool) -> Tensor:
    """(probes, images, P, P): mean images with the spots that are there, with none, and with an
    absent one as bright as the brightest."""
    signal = (pixels - offset.mean).where(pixels > offset.lowest, math.nan)
    background = signal.flatten(1).nanquantile(0.4, dim=1).nan_to_num().clamp(min=gain / 2)
    background = background[:, None, None].expand_as(signal)
    signal = signal.where(~signal.isnan(), background)
    smooth = torch.nn.functional.avg_pool2d(signal[:, None], 3, 1, 1, count_include_pad=False)
    probes = [smooth[:, 0].maximum(background), background]
    if absent_spots:
        count, side = len(pixels), pixels.shape[-1]
        peak = (signal - background).max().minimum(ABSENT_CONTRAST * background)
        turn = torch.arange(count, dtype=pixels.dtype)  # each image in another quadrant
        x, y = ((half % 2 + 0.5) * side / 2 for half in (turn, turn // 2))
        width = torch.full_like(turn, ABSENT_WIDTH)
        probes.append(background + peak * spot_images(2 * math.pi * width**2, width, x, y, side))
    return torch.stack(probes)


class Offset(Histogram):
    """An immutable histogram of the camera's offset. `Offset(90)` is a constant one."""

    def compress(
        self,
        images: Any,
        gain: float | Tensor,
        tolerance: float = TOLERANCE,
        *,
        absent_spots: bool = True,
        fewest_nodes: int = 1,
    ) -> Self:
        """The fewest nodes that stay within `tolerance` nats per image of the exact sum.

        The error is measured on the most demanding of `images` (..., P, P): with their spots,
        without them, and with a spot that is not there. The ladder of counts ends in the exact sum.
        """
        images = torch.as_tensor(images)
        gain = float(gain.detach() if isinstance(gain, Tensor) else gain)
        if images.ndim < 2 or images.shape[-1] != images.shape[-2] or images.numel() == 0:
            raise ValueError(
                f"compress needs images of shape (..., P, P), not {tuple(images.shape)}"
            )
        if not (0 < gain < math.inf and tolerance >= 0):
            raise ValueError(f"compress needs a positive gain and tolerance: {gain}, {tolerance}")
        exact = self.with_nodes(len(self.values))
        ladder = [nodes for nodes in NODE_LADDER if fewest_nodes <= nodes < exact.nodes]
        if not ladder:
            return exact
        pixels = demanding_images(images.detach()).double()
        means = _probe_means(pixels, self, gain, absent_spots)
        scale = pixels.new_tensor(gain)
        rows = max(1, (1 << 17) // (pixels[0].numel() * exact.nodes))

        def log_probs(candidate: Histogram, rows: int) -> Tensor:
            blocks = zip(pixels.split(rows), means.split(rows, 1), strict=True)
            return torch.cat(
                [pixel_log_prob(*at, scale, candidate).sum((2, 3)) for at in blocks], 1
            )

        truth = log_probs(exact, rows)
        allowance = RELATIVE_ALLOWANCE * (truth - truth.amax(0)).abs()
        for nodes in ladder:
            rule = self.with_nodes(nodes)
            error = float(((log_probs(rule, len(pixels)) - truth).abs() - allowance).max())
            if error <= tolerance:
                return self.with_nodes(nodes, error)
        return exact
