"""Fused kernels: tensors in, tensors out.

Each operator has a folder: `maths` for one image in float32, which both fast back ends run,
`operator`, and a `reference` in plain PyTorch that shares no formula with it on purpose.
"""

from spotfuse.kernels.compiler import choose_backend
from spotfuse.kernels.elbo.operator import image_elbo
from spotfuse.kernels.evidence.operator import image_evidence
from spotfuse.kernels.gamma.operator import keyed_gamma
from spotfuse.kernels.guide import ImageGuide
from spotfuse.kernels.likelihood.operator import image_log_prob
from spotfuse.kernels.natural_step import natural_step
from spotfuse.kernels.offset import Offset
from spotfuse.kernels.pixel_offset import PixelOffset
from spotfuse.kernels.registration import sum_to
from spotfuse.kernels.theta.operator import theta_probs

__all__ = [
    "ImageGuide",
    "Offset",
    "PixelOffset",
    "choose_backend",
    "image_elbo",
    "image_evidence",
    "image_log_prob",
    "keyed_gamma",
    "natural_step",
    "sum_to",
    "theta_probs",
]
