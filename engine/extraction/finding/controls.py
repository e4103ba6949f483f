"""Places with no target, which share the targets' light and surface."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import Delaunay, KDTree

from spotfuse.extraction.finding.targets import Targets

FEWEST, SHARE = 20, 0.25  # how many are wanted: at least, and for each target
_TRIES = 50  # for each


def choose_controls(
    targets: Targets, side: int, allowed: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """(control, 2), each near a different target.

    No spot reaches into a control's crop, unless the field is too crowded for that.
    """
    xy, width, random = targets.xy[targets.usable], targets.width, np.random.default_rng(0)
    count, taken, spots = max(FEWEST, round(SHARE * len(xy))), np.empty((0, 2)), KDTree(targets.xy)
    # Beyond the targets, the field may be dark or belong to another channel.
    among = Delaunay(xy, qhull_options="QJ") if len(xy) >= FEWEST else None
    for room in np.linspace(max(side / 2 + 2 * width, 4 * width), 4 * width, 3):
        for target in np.resize(random.permutation(xy), (max(2 * count, len(xy)), 2)):
            away = room * random.uniform(1, 3, _TRIES) * np.exp(2j * np.pi * random.random(_TRIES))
            at = target + np.c_[away.real, away.imag]
            at = at[(spots.query(at)[0] > room) & allowed(at)]
            pictured = (at > targets.corner) & (at < targets.corner + targets.picture.shape[::-1])
            at = at[among.find_simplex(at) >= 0 if among else pictured.all(1)]
            at = at[(np.square(at[:, None] - taken).sum(-1) > room**2).all(1)]
            if len(taken := np.vstack([taken, at[:1]])) == count:
                return taken
    return taken
