"""The camera offset's histogram, and the tables in which the kernels read it."""

import math
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spotfuse.kernels.quadrature import prefix_rules

MOST_RULES = 1 << 16  # one for each count of a 16-bit camera
FRACTIONAL_RULES = 4096  # for bins that are not whole counts apart
BINS_PER_TILE = 4
TABLE_HEADER = 5
NO_WEIGHT = -1e30  # log2 of a padding node's weight


def _vector(numbers: Any) -> NDArray[np.float64]:
    if isinstance(numbers, Tensor):
        numbers = numbers.detach().cpu().double().numpy()
    return np.atleast_1d(np.array(numbers, dtype=np.float64))


class Histogram:
    """`values` ascend and `weights` sum to 1. The kernels sum `nodes` terms for each pixel: every
    bin, or a Gauss rule whose measured `error` is in nats per image.
    """

    values: NDArray[np.float64]
    weights: NDArray[np.float64]
    mean: float
    variance: float
    lowest: float
    span: float
    nodes: int
    error: float
    compressed: bool
    rules_per_count: float
    _tables: dict[str, Tensor]
    _tables_by_nodes: dict[int, dict[str, Tensor]]  # shared with every `with_nodes` of it

    def __init__(self, values: Any, weights: Any = None) -> None:
        values = _vector(values)
        weights = np.ones_like(values) if weights is None else _vector(weights)
        if values.ndim != 1 or values.shape != weights.shape:
            raise ValueError(
                f"the offset needs one weight for each value, but its values have shape "
                f"{values.shape} and its weights {weights.shape}"
            )
        if not (np.isfinite(values).all() and np.isfinite(weights).all()):
            raise ValueError("the offset holds NaN or infinity")
        if (weights < 0).any():
            raise ValueError("the offset has negative weights")
        if not weights.sum() > 0:
            raise ValueError("the offset has no positive weight")
        values, bins = np.unique(values[weights > 0], return_inverse=True)
        weights = np.bincount(bins, weights[weights > 0]) / weights.sum()
        values.flags.writeable = weights.flags.writeable = False
        mean, span = float(values @ weights), float(values[-1] - values[0])
        whole_counts = span <= MOST_RULES and not np.any((values - values[0]) % 1)
        vars(self).update(
            values=values,
            weights=weights,
            mean=mean,
            variance=float((values - mean) ** 2 @ weights),
            lowest=float(values[0]),
            span=span,
            rules_per_count=1.0 if whole_counts else FRACTIONAL_RULES / span,
            _tables_by_nodes={},
        )
        self._use_nodes(len(values), 0.0)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("an Offset is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("an Offset is immutable")

    def __getstate__(self) -> dict[str, Any]:
        """Without the tables, which belong to one device and one version of the kernels."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _tables_by_nodes={})
        self.values.flags.writeable = self.weights.flags.writeable = False  # a copy is writeable
        self._use_nodes(self.nodes, self.error)

    def __repr__(self) -> str:
        summed = f"{self.nodes} nodes, error {self.error:.1g}" if self.compressed else "exact"
        spread = f"mean {self.mean:.6g}, sd {math.sqrt(self.variance):.3g}"
        return f"Offset({len(self.values)} bins, {spread}, {summed})"

    def with_nodes(self, nodes: int, error: float = math.nan) -> Self:
        """The Gauss rule of so many nodes, unchecked. As many as there are bins is exact."""
        if nodes < min(2, len(self.values)):
            raise ValueError(f"a rule for {len(self.values)} bins needs 2 nodes or more: {nodes}")
        changed = object.__new__(type(self))
        vars(changed).update(vars(self))
        changed._use_nodes(min(nodes, len(self.values)), error)
        return changed

    @property
    def rule_nodes(self) -> int:
        """What the kernels unroll: 0 where they loop over the bins."""
        return self.nodes if self.compressed or self.nodes == 1 else 0

    def rules(self, device: torch.device) -> Tensor:
        """float64 (rules, nodes, 2): each node's distance above `lowest`, and log2 of its weight.

        Rule 0 is the whole histogram's. A compressed offset has more: rule i, of the bins that
        lie below a pixel for which ceil((pixel - lowest) x rules_per_count) is i.
        """
        return self._on(device, "rules")

    def table(self, device: torch.device) -> Tensor:
        """float32: lowest, span, rules_per_count, the tiles of bins and the least log2 weight of
        any rule's first node. Then `rules`, flat."""
        return self._on(device, "table")

    def _on(self, device: torch.device, name: str) -> Tensor:
        key = f"{name} {device}"
        if key not in self._tables:
            self._tables[key] = self._tables[f"{name} cpu"].to(device)
        return self._tables[key]

    def _use_nodes(self, nodes: int, error: float) -> None:
        if nodes not in self._tables_by_nodes:
            self._tables_by_nodes[nodes] = self._build_tables(nodes)
        compressed, tables = nodes < len(self.values), self._tables_by_nodes[nodes]
        error = error if compressed else 0.0
        vars(self).update(nodes=nodes, error=error, compressed=compressed, _tables=tables)

    def _build_tables(self, nodes: int) -> dict[str, Tensor]:
        above = self.values - self.lowest
        places, weights = above[None], self.weights[None]
        if nodes < len(self.values):
            places, weights = prefix_rules(above, self.weights, nodes)
            edges = np.arange(math.ceil(self.span * self.rules_per_count) + 1)
            last_bins = np.searchsorted(above, edges / self.rules_per_count, side="right") - 1
            places, weights = (np.vstack([part[-1], part[last_bins]]) for part in (places, weights))
        log_weights = np.log2(weights, out=np.full_like(weights, NO_WEIGHT), where=weights > 0)
        rules = np.stack([places, log_weights], -1)
        tiles, lightest_first = math.ceil(nodes / BINS_PER_TILE), log_weights[:, 0].min()
        header = [self.lowest, self.span, self.rules_per_count, tiles, lightest_first]
        padding = [0.0, NO_WEIGHT] * BINS_PER_TILE
        table = np.concatenate([header, rules.ravel(), padding]).astype(np.float32)
        with torch.inference_mode(False):
            return {"rules cpu": torch.from_numpy(rules), "table cpu": torch.from_numpy(table)}
