"""Time stamps that say when frames left the camera's buffer, and not when they were taken."""

import numpy as np

# Where no interval is stated, a buffer is told from bursts of real frames by these:
_HANDOVER = 0.02  # seconds, at most, between frames that leave a buffer together
_LARGEST_BUFFER = 64  # frames


def unbunched(stamps: np.ndarray, interval: float | None = None) -> np.ndarray:
    """Seconds, with each bunch spread back over the wait before it; `stamps` itself if none is.

    `interval` is what the header states between frames. A wait that is longer than its bunch can
    explain is a real gap, and stays.
    """
    steps = np.diff(stamps)
    if not (np.isfinite(steps) & (steps >= 0)).all():
        return stamps
    waits = steps > (interval / 2 if interval else _HANDOVER)
    if waits.all() or not waits.any():
        return stamps
    # The camera's pace: the wait from one bunch's end to the next one's, over the frames it brings.
    ends = np.flatnonzero(np.append(waits, True))
    sizes, spans = np.diff(ends, prepend=-1), np.diff(stamps[ends])
    pace = float(np.median(spans / sizes[1:]))
    stated = interval is not None and abs(pace / interval - 1) < 0.25
    if not stated and (len(ends) < 3 or np.median(sizes) > _LARGEST_BUFFER):
        return stamps  # a fast movie with pauses
    if 2 * _spread(spans / sizes[:-1]) + 0.05 < _spread(spans / sizes[1:]):
        # The waits match the bunches before them: each has its first frame's time, not its last's.
        backwards = -stamps[::-1]
        mended = unbunched(backwards, interval)
        return stamps if mended is backwards else -mended[::-1]
    if not stated:
        waits |= steps > min(pace / 4, _HANDOVER)
    if waits.all():
        return stamps
    ends = np.flatnonzero(np.append(waits, True))
    sizes = np.diff(ends, prepend=-1)
    spans = np.diff(stamps[ends], prepend=-np.inf)
    spacings = np.where(spans > (sizes + 0.5) * pace, pace, spans / sizes)
    times = np.repeat(stamps[ends], sizes)
    if sizes[-1] < sizes[-2] and spans[-1] < (sizes[-2] + 0.5) * pace:  # a part-filled last buffer
        times[-sizes[-1] :] = stamps[ends[-2]] + sizes[-1] * spacings[-1]
    return times - (np.repeat(ends, sizes) - np.arange(len(stamps))) * np.repeat(spacings, sizes)


def _spread(paces: np.ndarray) -> float:
    """Relative, and blind to a few gaps."""
    return float(np.median(np.abs(paces / np.median(paces) - 1)))
