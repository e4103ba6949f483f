"""Natural-gradient steps for the globals, and Adam for a user's own parameters."""

from typing import Any

import torch
from torch import Tensor

from spotfuse.model.distributions import AffineBeta, Gamma
from spotfuse.model.inputs import Inputs
from spotfuse.model.variables import VARIABLES, global_variables

LONGEST_STEP = 0.2  # in a log or a logit
# Shares of the images' rate. A global's concentration is slow, since its noise is large.
LOCATION_SHARE, CONCENTRATION_SHARE, ADAM_SHARE = 1.25, 0.35, 0.15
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


class Globals:
    """The globals' parameters, as the rows (location, log concentration) of one tensor."""

    def __init__(self, inputs: Inputs, start: dict[str, Tensor]) -> None:
        variables = global_variables(inputs.learned)
        self.shapes = {f"q_{name}": start[f"q_{name}"].shape for name in variables}
        self.values = torch.cat([start[name].reshape(-1, 2) for name in self.shapes])
        self.last_step = torch.zeros_like(self.values)
        rows = [
            (1, variable.least_size) if variable.limits else (0, 0)
            for variable, shape in zip(variables.values(), self.shapes.values(), strict=True)
            for _ in range(shape[:-1].numel())
        ]
        self.is_beta, self.least_size = self.values.new_tensor(rows).unbind(1)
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

    def _information(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each location's Fisher information, and p. It is the shape for the log of a Gamma's
        mean (p = 0), and size p (1 - p) for the logit of a Beta's mean p."""
        is_beta, least = (flags.to(values.device) for flags in (self.is_beta, self.least_size))
        p = values[..., 0].sigmoid() * is_beta
        return (values[..., 1].exp() + least) * (p * (1 - p) + (1 - is_beta)), p

    def direction(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Newton's step is the gradient over the information, which is 1/2 for a log concentration.

        A Beta's log information is log size + log p (1 - p), with the slope `lean` = 1 - 2p in the
        logit. Stepping in (logit, log information) keeps the two from zigzagging:

            location = (d/d logit - lean d/d log size) / (information + 1)
            log size moves by 2 d/d log size - lean x location
        """
        information, p = self._information(self.values)
        lean, (by_location, by_size) = self.is_beta - 2 * p, gradient.unbind(1)
        stretch = 1 + self.least_size * (-self.values[:, 1]).exp()  # size over spare size
        location = (by_location - lean * by_size) / (information + 1) * LOCATION_SHARE
        return location, 2 * CONCENTRATION_SHARE * by_size * stretch, lean

    def step(self, location: Tensor, concentration: Tensor, lean: Tensor, rate: Tensor) -> None:
        step = torch.stack([location, concentration - lean * location], 1) * rate
        self.values += torch.clamp(step, -LONGEST_STEP, LONGEST_STEP, out=self.last_step)

    def are_still(self, latest: Tensor, change: Tensor, jitter: Tensor) -> bool:
        """From flat traces."""
        latest, change, jitter = (each.view(-1, 2) for each in (latest, change, jitter))
        information, p = self._information(latest)
        tolerance = torch.maximum(2 * information.rsqrt(), 0.01 / (1 - p))
        allowed = torch.stack([DRIFT * tolerance, torch.full_like(tolerance, 0.8)], 1)
        return bool((change.abs() < allowed + 2 * jitter).all())


def adam_step(value: Tensor, gradient: Tensor, moments: Tensor, done: int, rate: Tensor) -> None:
    """`moments` is (2, ...): the running mean of the gradient and of its square."""
    first, second = moments[0].lerp_(gradient, 0.2), moments[1].lerp_(gradient**2, 0.05)
    first, second = first / (1 - 0.8 ** (done + 1)), second / (1 - 0.95 ** (done + 1))
    value += rate * ADAM_SHARE * first / (second.sqrt() + 1e-12)
