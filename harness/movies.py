"""Settings of `simulate` for the harder movies."""

from typing import Any

import numpy as np

PRIORS = ("paper", "learned")
NO_LOSS = 0.003  # of MCC: about two calls in 2,500


def two_populations(dim: float, bright: float) -> dict[str, np.ndarray]:
    """Every other AOI of the usual ten has the dim spots."""
    return {"height": np.tile([dim, bright], 5)[:, None, None]}


def camera(gain: float, background: float) -> dict[str, float]:
    """Settings at which spots stand as far above the background's noise as at the defaults."""
    height = 3000 * (gain * background / (7 * 150)) ** 0.5
    return {"gain": gain, "background": background, "height": height}


def decay(frames: int) -> dict[str, Any]:
    return {"frames": frames, "background": np.geomspace(450, 150, frames)[:, None]}
