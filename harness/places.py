"""How the places that were found compare with the true ones."""

import numpy as np
from scipy.spatial import KDTree


def rms(misses: np.ndarray) -> float:
    """Of the lengths of (..., 2)."""
    return float(np.sqrt(np.square(misses).sum(-1).mean()))


def compare(found: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Both are (target, frame, 2). A target is found if its mean place is right to a pixel."""
    distance, row = KDTree(true.mean(1)).query(found.mean(1))
    right = distance < 1
    hits = len(set(row[right]))
    position = rms(found[right] - true[row[right]])
    return {"found": hits / len(true), "false": 1 - hits / len(found), "position": position}
