"""From sightings to events, in which one molecule stays, and to the sites where events recur."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.special import pdtrc

from spotfuse.extraction.finding.spots import Sightings

_GAP = 3  # steps from one sighting of a molecule to its next, at most


def group_means(groups: np.ndarray, xy: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(group, 2)"""
    sums = np.stack([np.bincount(groups, weights * axis) for axis in xy.T], -1)
    return sums / np.maximum(np.bincount(groups, weights), 1e-30)[:, None]


def link(seen: Sightings, still: np.ndarray) -> np.ndarray:
    """Each sighting's event, given the places `still` (sighting, 2) that are rid of drift."""
    # In space and time, so that the nearest neighbour of a place at a later step is of that step.
    reach = max(1.2, seen.width)
    points = np.c_[still, 2 * reach * seen.step]
    tree, following = KDTree(points, balanced_tree=False), np.full(len(still), len(still))
    for gap in range(1, _GAP + 1):
        ends = np.flatnonzero(following == len(still))
        later = points[ends] + (0, 0, 2 * reach * gap)
        following[ends] = tree.query(later, distance_upper_bound=reach)[1]
    rows = np.flatnonzero(following < len(still))
    graph = coo_array((np.ones(len(rows)), (rows, following[rows])), (len(still),) * 2)
    return connected_components(graph, directed=False)[1]


class Sites(NamedTuple):
    xy: np.ndarray  # (site, 2), the busiest first
    recurring: np.ndarray  # (site,): has more events than chance would put there
    of_event: np.ndarray  # (event,)


def find_sites(seen: Sightings, still: np.ndarray, events: np.ndarray, reach: float) -> Sites:
    """Each event joins the busiest place within `reach` of it."""
    centres = group_means(events, still, seen.error**-2)
    # The root makes several visits count for more than one that is as long.
    weights = np.sqrt(np.bincount(events))
    # Cells keep the pairs few, however many events a site has.
    grid = np.rint(centres * 3 / reach) @ (1, 1j)
    cell = np.unique(grid, return_inverse=True)[1]
    places, mass = group_means(cell, centres, weights), np.bincount(cell, weights)
    a, b = KDTree(places, balanced_tree=False).query_pairs(reach, output_type="ndarray").T
    a, b = np.r_[a, b], np.r_[b, a]
    near = 1 - np.square(places[a] - places[b]).sum(1) / reach**2
    busy = mass + np.bincount(a, mass[b] * near, len(mass))
    leader = np.argsort(np.argsort(-busy, kind="stable"))  # each cell's rank, then its best peer's
    np.minimum.at(leader, a, leader[b])
    site = np.unique(leader[cell], return_inverse=True)[1]
    area = np.prod(np.ptp(centres, axis=0) + 10 * reach)
    chance = len(centres) * np.pi * reach**2 / area
    recurring = pdtrc(np.bincount(site) - 2, chance) < 1 / len(centres)  # NaN for a lone event
    return Sites(group_means(site, centres, weights), recurring & (np.bincount(site) > 1), site)
