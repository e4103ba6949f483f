"""The time axis: a chain that steps once a frame, or one that runs between time stamps."""

from dataclasses import dataclass

import numpy as np

from spotfuse.errors import InputError

# Time steps within about 2% of each other share a transition matrix, taken at their mean.
STEP_RESOLUTION = 0.02


@dataclass(frozen=True)
class Clock:
    """Chains count in ticks: one frame, or the median time between stamps."""

    unit: str
    elapsed: np.ndarray  # (frame,) since the first frame, in `unit`
    tick: float  # in `unit`
    steps: np.ndarray  # (kind,) the distinct steps, in ticks
    kind: np.ndarray  # (frame - 1,) index into steps
    continuous: bool  # whether a chain may also switch, and switch back, between two frames

    @classmethod
    def of(cls, unit: str, frames: np.ndarray, times: np.ndarray | None) -> "Clock":
        if unit not in ("frame", "second"):
            raise InputError(f"unit must be 'frame' or 'second', not {unit!r}")
        return cls._of_frames(frames) if unit == "frame" else cls._of_seconds(times)

    @classmethod
    def _of_frames(cls, numbers: np.ndarray) -> "Clock":
        gaps = np.diff(numbers.astype(np.float64))
        if not np.all((gaps >= 1) & (gaps == np.round(gaps))):
            raise InputError("frame numbers must be whole numbers in increasing order")
        steps, kind = np.unique(gaps, return_inverse=True)
        return cls("frame", np.append(0, gaps.cumsum()), 1.0, steps, kind, continuous=False)

    @classmethod
    def _of_seconds(cls, times: np.ndarray | None) -> "Clock":
        if times is None or len(times) < 2:
            raise InputError("rates per second need time stamps on at least two frames")
        gaps = np.diff(times)
        if not np.all(np.isfinite(gaps) & (gaps > 0)):
            raise InputError("rates per second need time stamps that increase with every frame")
        tick = float(np.median(gaps))
        _, kind = np.unique(np.round(np.log(gaps / tick) / STEP_RESOLUTION), return_inverse=True)
        steps = np.bincount(kind, gaps / tick) / np.bincount(kind)
        return cls("second", times - times[0], tick, steps, kind, continuous=True)

    @property
    def meaning(self) -> str:
        """What `constant` returns, in words."""
        return f"{'rate' if self.continuous else 'probability'} per {self.unit}"

    def constant(self, leave: np.ndarray) -> np.ndarray:
        """The reported constant of a state that is left within one tick with chance `leave`."""
        if not self.continuous:
            return leave
        with np.errstate(divide="ignore"):
            return -np.log1p(-leave) / self.tick

    def transitions(self, leave: np.ndarray, jump: np.ndarray) -> np.ndarray:
        """(..., kind, state, next) from (..., state) and the destinations (..., state, next)."""
        identity = np.eye(leave.shape[-1])
        if self.continuous:
            generator = -np.log1p(-leave)[..., None] * (jump - identity)
            return _exponential(generator[..., None, :, :] * self.steps[:, None, None])
        one_frame = identity + leave[..., None] * (jump - identity)
        powers = np.empty((*leave.shape[:-1], len(self.steps), *identity.shape))
        for kind, frames in enumerate(self.steps):
            powers[..., kind, :, :] = np.linalg.matrix_power(one_frame, int(frames))
        return powers


def _exponential(generator: np.ndarray) -> np.ndarray:
    """Scaling and squaring of a batch; with uneven frames, SciPy's `expm` slows a fit 2.6-fold."""
    squarings = max(0, int(np.ceil(np.log2(np.abs(generator).max() * 16))))
    small, identity = generator / 2.0**squarings, np.eye(generator.shape[-1])
    series = identity
    for order in range(8, 0, -1):
        series = identity + small @ series / order
    return np.linalg.matrix_power(series, 2**squarings)
