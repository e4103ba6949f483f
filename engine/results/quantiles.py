"""Central intervals of millions of Gammas and Betas, from small tables of SciPy's quantiles.

The tables hold quantiles of the log (Gamma) or logit (Beta), standardised so that they are nearly
linear in the table's coordinates. Errors are under 0.5% of the distribution's sd. Only operations
whose bits do not depend on how threads split a tensor are used: no `lerp`, `sigmoid` or `addcmul`.
"""

import math
from functools import lru_cache

import numpy as np
import scipy
import torch
from torch import Tensor

from spotfuse.errors import InputError
from spotfuse.kernels.guide import from_logit

# A concentration c has the coordinate log(1 + 1 / sqrt c), which is 0 at the normal limit.
LEAST_CONCENTRATION = 1e-4
ROWS, COLUMNS = 384, 81
ROW_STEP = math.log1p(LEAST_CONCENTRATION**-0.5) / (ROWS - 1)
UNDERFLOW = 1e-100


def tail_probabilities(level: float) -> np.ndarray:
    if not 0 < level < 1:
        raise InputError(f"the interval's level must lie between 0 and 1, as 0.95 does: {level}")
    return np.array([(1 - level) / 2, (1 + level) / 2])


def gamma_interval(mean: Tensor, shape: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """Lower and upper limits of Gamma(shape, rate = shape / mean)."""
    scale = shape.clamp(min=LEAST_CONCENTRATION).rsqrt()
    row, down = _cell(scale.log1p() / ROW_STEP, ROWS)
    lower, upper = (
        mean * (scale * _interpolate(table, row, down)).exp()
        for table in _gamma_table(level, mean.device)
    )
    return lower, upper


def beta_interval(
    mean: Tensor, size: Tensor, low: float, high: float, level: float
) -> tuple[Tensor, Tensor]:
    """Lower and upper limits of AffineBeta(mean, size, low, high), for sizes of 2 and more."""
    first = (size * (mean - low) / (high - low)).clamp(min=LEAST_CONCENTRATION)
    second = (size * (high - mean) / (high - low)).clamp(min=LEAST_CONCENTRATION)
    small, large = torch.minimum(first, second), torch.maximum(first, second)
    row, down = _cell(small.rsqrt().log1p() / ROW_STEP, ROWS)
    column, across = _cell((1 + small) / (1 + large) * (COLUMNS - 1), COLUMNS)
    cell = column * ROWS + row
    centre = (first / second).log()
    # The table is of Beta(small, large): mirror it where the mean is in the upper half.
    scale = (1 / small + 1 / large).sqrt().copysign(second - first)
    limits = []
    for table in _beta_table(level, mean.device):
        left = _interpolate(table, cell, down)
        right = _interpolate(table[ROWS:], cell, down)
        limits.append(from_logit(centre + scale * (left + across * (right - left)), low, high))
    return torch.minimum(*limits), torch.maximum(*limits)


def _cell(position: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The node below each position, and the distance from it. NaN stays in the distance."""
    below = position.nan_to_num(0).floor().clamp(0, nodes - 2)
    return below.int(), position - below


def _interpolate(table: Tensor, index: Tensor, fraction: Tensor) -> Tensor:
    here, after = (
        nodes.index_select(0, index.reshape(-1)).view(index.shape) for nodes in (table, table[1:])
    )
    return here + fraction * (after - here)


def _row_concentrations() -> np.ndarray:
    """Of every row but the first, whose concentration is infinite."""
    return np.expm1(ROW_STEP * np.arange(1, ROWS)) ** -2


def _with_normal_row(table: np.ndarray, level: float, device: torch.device) -> Tensor:
    """From (2, columns, ROWS - 1) to (2, columns x ROWS)."""
    normal = scipy.special.ndtri(tail_probabilities(level))[:, None, None]
    table = np.concatenate([np.broadcast_to(normal, (*table.shape[:2], 1)), table], -1)
    return torch.tensor(table.reshape(2, -1), dtype=torch.float32, device=device)


def _log_gamma_quantiles(level: float) -> np.ndarray:
    """log(quantile / mean) x sqrt(shape), as (2, 1, ROWS - 1)."""
    tails, shape = tail_probabilities(level)[:, None, None], _row_concentrations()
    quantile = scipy.special.gammaincinv(shape, tails)
    near_zero = (np.log(tails) + scipy.special.gammaln(shape + 1)) / shape
    log = np.where(quantile > UNDERFLOW, np.log(quantile.clip(UNDERFLOW)), near_zero)
    return (log - np.log(shape)) * np.sqrt(shape)


@lru_cache(maxsize=16)
def _gamma_table(level: float, device: torch.device) -> Tensor:
    return _with_normal_row(_log_gamma_quantiles(level), level, device)


@lru_cache(maxsize=16)
def _beta_table(level: float, device: torch.device) -> Tensor:
    tails, small = tail_probabilities(level)[:, None, None], _row_concentrations()
    ratio = np.linspace(0, 1, COLUMNS)[1:, None]
    # Sizes under 2 are never looked up; the floor keeps their quantiles away from 1.
    large = np.maximum((1 + small) / ratio - 1, 0.5)
    quantile = scipy.special.betaincinv(small, large, tails)
    near_zero = (np.log(tails * small) + scipy.special.betaln(small, large)) / small
    logit = np.where(
        quantile > UNDERFLOW, scipy.special.logit(quantile.clip(UNDERFLOW, 1 - 1e-16)), near_zero
    )
    table = (logit - np.log(small / large)) / np.sqrt(1 / small + 1 / large)
    # As the larger concentration grows, a Beta's odds become a Gamma.
    return _with_normal_row(np.concatenate([_log_gamma_quantiles(level), table], 1), level, device)
