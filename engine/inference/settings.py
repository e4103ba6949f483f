"""What decides a fit's result, and where it runs."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral
from typing import Any

import torch

from spotfuse.api.fit import Fit
from spotfuse.errors import InputError
from spotfuse.files.fit_file import GLOBALS
from spotfuse.kernels import choose_backend
from spotfuse.kernels.operators.arguments import MOST_SPOTS
from spotfuse.model import Priors
from spotfuse.model.inputs import HEIGHT_PRIORS

Program = tuple[Callable[..., Any], Callable[..., Any]]  # a model and its guide
MOST_PASSES = 10_000_000
MAX_PASSES = 2000


@dataclass(frozen=True)
class Settings:
    priors: Priors
    start: dict[str, Any] | None  # an earlier fit's means, by name
    seed: int = 0
    spots: int = 2
    height_prior: str = "paper"
    program: str | Program = "fused"
    passes: int | None = None
    max_passes: int = MAX_PASSES

    @classmethod
    def choose(
        cls,
        stored_priors: Mapping[str, float] | None,
        priors: Priors | Mapping[str, float] | None = None,
        start: Fit | None = None,
        **others: Any,
    ) -> "Settings":
        """From a caller's options, and the priors that came with the data."""
        if not isinstance(start, Fit | None):
            raise InputError(f"start must be a Fit, such as spotfuse.load_fit gives: {start!r}")
        means = {n: start.posterior[n].values.tolist() for n in GLOBALS} if start else None
        return cls(choose_priors(priors, stored_priors), means, **others)

    def __post_init__(self) -> None:
        limits = {"seed": (0, 2**32 - 1), "spots": (1, MOST_SPOTS), "max_passes": (1, MOST_PASSES)}
        if self.passes is not None:
            limits["passes"] = (1, MOST_PASSES)
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or not low <= int(value) <= high:
                raise InputError(f"{name} must be a whole number from {low} to {high:,}: {value!r}")
            object.__setattr__(self, name, int(value))
        if self.height_prior not in HEIGHT_PRIORS:
            raise InputError(f"height_prior must be 'paper' or 'learned': {self.height_prior!r}")
        own = (
            isinstance(self.program, tuple | list) and [*map(callable, self.program)] == [True] * 2
        )
        if not own and self.program not in ("fused", "sites"):
            raise InputError(
                f"program must be 'fused', 'sites' or (model, guide): {self.program!r}"
            )

    @property
    def program_name(self) -> str:
        if isinstance(self.program, str):
            return self.program
        return ", ".join(getattr(part, "__name__", type(part).__name__) for part in self.program)

    def record(self) -> dict[str, Any]:
        """As plain values, for fit.nc and checkpoints."""
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        if self.start is None:
            del plain["start"]
        return plain | {"priors": asdict(self.priors), "program": self.program_name}


def choose_priors(given: Priors | Mapping[str, float] | None, stored: Mapping | None) -> Priors:
    """A mapping changes some of the priors that came with the data. `Priors` replaces them all."""
    if isinstance(given, Priors):
        return given
    changes = {**(stored or {}), **(given or {})}
    known = asdict(Priors())
    for name in changes.keys() - known.keys():
        raise InputError(f"there is no prior setting {name!r}; choose from {', '.join(known)}")
    try:
        return Priors(**changes)
    except ValueError as error:
        raise InputError(str(error)) from error


def choose_device(requested: str | torch.device | None) -> torch.device:
    """The device that the kernels will run on: by default a GPU, if Triton can use it."""
    try:
        device = torch.device(requested or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"device must be 'cpu' or 'cuda': {requested!r}") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu' or 'cuda': {requested!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("no CUDA GPU is available to this build of torch; fit on the CPU instead")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
    device = torch.device("cuda", index)
    # Without Triton the CPU's fused kernels are far faster than plain PyTorch on the card.
    return device if choose_backend(device) == "triton" else torch.device("cpu")


def describe_backend(device: torch.device) -> str:
    if device.type == "cuda":
        return f"triton on {torch.cuda.get_device_name(device)}"
    threads = torch.get_num_threads()
    return f"numba on {threads} CPU thread{'s' * (threads > 1)}"
