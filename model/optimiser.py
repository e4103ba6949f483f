"""Natural-gradient steps for the globals, and Adam for a user's own parameters."""

from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels import arguments
from spotfuse.kernels.compiler import Buffer, Dual, Kernel, exp, maximum, minimum
from spotfuse.kernels.special import Odds
from spotfuse.model.distributions import AffineBeta, Gamma
from spotfuse.model.inputs import Inputs
from spotfuse.model.variables import VARIABLES, global_variables

LONGEST_STEP = 0.2  # in a log or a logit
# Shares of the images' rate. A global's concentration is slow, since its noise is large.
LOCATION_SHARE, CONCENTRATION_SHARE, ADAM_SHARE = 1.25, 0.35, 0.15
# An extra step over this, where one is lengthened, overshoots toward 0, where the ELBO is flat.
LONGEST_EXTRA = 0.04
DRIFT = 0.4  # a global is still if it moves by this share of two posterior sd, or of 1%


def global_guide(name: str, parameter: Tensor, inputs: Inputs) -> Gamma | AffineBeta:
    """From (..., 2): the log or logit of the mean, and the log of the shape or the spare size."""
    variable, (location, concentration) = VARIABLES[name], parameter.exp().unbind(-1)
    if variable.limits is None:
        return Gamma(location, concentration)
    low, high = variable.limits(inputs)
    mean = low + (high - low) * (location / (1 + location))
    return AffineBeta(mean, concentration + variable.least_size, low, high)


def global_parameter(name: str, mean: Tensor, concentration: Any, inputs: Inputs) -> Tensor:
    """The inverse of `global_guide`."""
    variable = VARIABLES[name]
    if variable.limits is not None:
        low, high = variable.limits(inputs)
        mean, concentration = (mean - low) / (high - mean), concentration - variable.least_size
    return torch.stack(torch.broadcast_tensors(mean, concentration + 0 * mean), -1).log()


def clamp(value: Any, low: float, high: float) -> Any:
    return minimum(maximum(value, low), high)


def _information(p: Any, size: Any, is_beta: Any) -> Any:
    """A location's Fisher information. It is the shape for the log of a Gamma's mean (p = 0), and
    size p (1 - p) for the logit of a Beta's mean p."""
    return size * (p * (1.0 - p) + (1.0 - is_beta))


@Kernel
def global_step_kernel(
    values: Buffer, gradient: Buffer, kinds: Buffer, pace: Buffer, step: Buffer
) -> None:
    """Newton's step is the gradient over the information, which is 1/2 for a log concentration.

    A Beta's log information is log size + log p (1 - p), with the slope `lean` = 1 - 2p in the
    logit. Stepping in (logit, log information) keeps the two from zigzagging:

        location = (d/d logit - lean d/d log size) / (information + 1)
        log size moves by 2 d/d log size - lean x location
    """
    (is_beta, least), (rate, times) = (map(each.load, (0, 1)) for each in (kinds, pace))
    p, spare = Odds(Dual(values.load(0))).p * is_beta, exp(values.load(1))
    lean, by_size = is_beta - p * 2.0, gradient.load(1)
    location = (gradient.load(0) - lean * by_size) * LOCATION_SHARE
    location = location / (_information(p, spare + least, is_beta) + 1.0)
    location = location + clamp(location * (times - 1.0), -LONGEST_EXTRA, LONGEST_EXTRA)
    size = by_size * (2 * CONCENTRATION_SHARE) * (least / spare + 1.0) - lean * location
    for column, move in enumerate((location, size)):
        step.store(column, clamp(move * rate, -LONGEST_STEP, LONGEST_STEP))


class Globals:
    """The globals' parameters, as the rows (location, log concentration) of one tensor."""

    def __init__(self, inputs: Inputs, start: dict[str, Tensor]) -> None:
        variables = global_variables(inputs.learned)
        self.shapes = {f"q_{name}": start[f"q_{name}"].shape for name in variables}
        self.values = torch.cat([start[name].reshape(-1, 2) for name in self.shapes])
        self.last_step = self.values.new_zeros(2, len(self.values), dtype=torch.float32).T
        rows = [
            (1, variable.least_size) if variable.limits else (0, 0)
            for variable, shape in zip(variables.values(), self.shapes.values(), strict=True)
            for _ in range(shape[:-1].numel())
        ]
        self.kinds = self.last_step.new_tensor(rows).T.contiguous()  # is a Beta; its least size
        self.pace = torch.ones_like(self.kinds)  # each row's rate, and its step's lengthening
        self.named = self.split(self.values)

    def split(self, values: Tensor) -> dict[str, Tensor]:
        """Views by parameter name, of (..., rows, columns)."""
        pieces = values.split([shape[:-1].numel() for shape in self.shapes.values()], -2)
        return {
            name: piece.view(*values.shape[:-2], *shape[:-1], values.shape[-1])
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def guides(self, inputs: Inputs, values: Tensor | None = None) -> dict[str, Any]:
        """By variable name, at the present parameters or at `values` (..., rows, 2)."""
        named = self.named if values is None else self.split(values)
        return {name[2:]: global_guide(name[2:], each, inputs) for name, each in named.items()}

    def step(self, gradient: Tensor, backend: str = "auto") -> None:
        rows, backend = self.values.shape[:1], arguments.kernel_backend(backend, gradient)
        given = (arguments.columns(each, rows) for each in (self.values, gradient))
        global_step_kernel(backend, len(gradient), *given, self.kinds, self.pace, self.last_step.T)
        self.values += self.last_step

    def are_still(self, latest: Tensor, change: Tensor, jitter: Tensor) -> bool:
        """From flat traces."""
        latest, change, jitter = (each.view(-1, 2) for each in (latest, change, jitter))
        is_beta, least = self.kinds.cpu()
        p = latest[:, 0].sigmoid() * is_beta
        information = _information(p, latest[:, 1].exp() + least, is_beta)
        tolerance = torch.maximum(2 * information.rsqrt(), 0.01 / (1 - p))
        allowed = torch.stack([DRIFT * tolerance, torch.full_like(tolerance, 0.8)], 1)
        return bool((change.abs() < allowed + 2 * jitter).all())


def adam_step(value: Tensor, gradient: Tensor, moments: Tensor, done: int, rate: Tensor) -> None:
    """`moments` is (2, ...): the running mean of the gradient and of its square."""
    first, second = moments[0].lerp_(gradient, 0.2), moments[1].lerp_(gradient**2, 0.05)
    first, second = first / (1 - 0.8 ** (done + 1)), second / (1 - 0.95 ** (done + 1))
    value += rate * ADAM_SHARE * first / (second.sqrt() + 1e-12)
