"""Places with no target, which share the targets' light and surface."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import Delaunay, KDTree

FEWEST, SHARE = 20, 0.25  # how many are wanted: at least, and for each target
_TRIES = 50  # for each


def choose_controls(
    targets: np.ndarray, spots: np.ndarray, allowed: Callable[[np.ndarray], np.ndarray], side: int, width: float
) -> np.ndarray:
    """(control, 2), each beside a different target, clear of `spots` and where `allowed`.

    No spot reaches into a control's crop, unless the field is too crowded for that.
    """
    random, count = np.random.default_rng(0), max(FEWEST, round(SHARE * len(targets)))
    taken, nearest = np.empty((0, 2)), KDTree(spots)
    # Beyond the targets, the field may be dark or belong to another channel.
    among = Delaunay(targets, qhull_options="QJ") if len(targets) >= FEWEST else None
    for room in np.linspace(max(side / 2 + 2 * width, 4 * width), 4 * width, 3):
        for target in np.resize(random.permutation(targets), (max(2 * count, len(targets)), 2)):
            away = room * random.uniform(1, 3, _TRIES) * np.exp(2j * np.pi * random.random(_TRIES))
            at = target + np.c_[away.real, away.imag]
            clear = (nearest.query(at)[0] > room) & allowed(at)
            at = at[clear & (among.find_simplex(at) >= 0) if among else clear]
            at = at[(np.square(at[:, None] - taken).sum(-1) > room**2).all(1)]
            if len(taken := np.vstack([taken, at[:1]])) == count:
                return taken
    return taken
