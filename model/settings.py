"""What decides a fit's result."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

import numpy as np

from spotfuse.errors import InputError
from spotfuse.kernels.guide import MOST_SPOTS
from spotfuse.model.variables import GLOBALS

Program = tuple[Callable[..., Any], Callable[..., Any]]  # a model and its guide
# Tapqir's two experimental models name the one that is meant to replace them.
MODELS = {"cosmos": "cosmos"} | dict.fromkeys(("adaptive", "cosmos+hmm", "crosstalk"), "adaptive")
MOST_PASSES = 10_000_000
MAX_PASSES = 2000


@dataclass(frozen=True)
class Priors:
    """Names and defaults are those of Tapqir's `config.yaml`."""

    gain_std: float = 50.0
    proximity_rate: float = 1.0
    lamda_rate: float = 1.0
    background_mean_std: float = 1000.0
    background_std_std: float = 100.0
    height_std: float = 10000.0
    width_min: float = 0.75
    width_max: float = 2.25

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"the prior setting {name} must be a positive number: {value!r}")
        if self.width_min >= self.width_max:
            raise InputError(f"width_min {self.width_min} is not below width_max {self.width_max}")

    @property
    def width_limits(self) -> tuple[float, float]:
        return float(self.width_min), float(self.width_max)


@dataclass(frozen=True)
class Settings:
    """The options of `fit` that change its answer.

    model       "adaptive", or "cosmos". Asking for a `program` or a "paper" prior implies cosmos.
    seed        0 to 2^32 - 1. One seed gives the same bits on one machine.
    spots       K, the most spots in an image: 1 to 4. By default 2, or for adaptive from the data.
    priors      `Priors`, or a mapping that changes some of the data's own.
    height_prior, width_prior   "paper", which is cosmos's default, or "learned".
    crosstalk   Adaptive learns it. False means none, and shares (dye, channel) fix it.
    program     "fused", "sites", or your own (model, guide), each called with `Inputs`.
    passes      Run exactly this many, with the schedule stretched to suit.
    max_passes  Cool down and stop by this many, converged or not.
    start       An earlier `Fit` whose globals to start from.
    """

    priors: dict[str, float]  # all of cosmos's; of adaptive's, those that the user has set
    start: dict[str, Any] | None  # an earlier fit's means, by name
    model: str
    spots: int | None
    height_prior: str
    width_prior: str
    program: str | Program
    seed: int = 0
    passes: int | None = None
    max_passes: int = MAX_PASSES
    crosstalk: Any = None

    @classmethod
    def choose(
        cls,
        stored_priors: Mapping[str, float] | None,
        priors: Priors | Mapping[str, float] | None = None,
        start: Any = None,
        model: str | None = None,
        **others: Any,
    ) -> "Settings":
        """From a caller's options, of which None means the default, and the data's own priors."""
        for name in others.keys() - cls.__dataclass_fields__.keys():
            raise TypeError(f"there is no option {name!r}")
        if start is not None and not hasattr(start, "posterior"):
            raise InputError(f"start must be a Fit, such as spotfuse.load_fit gives: {start!r}")
        means = start and {
            n: start.posterior[n].values.tolist() for n in GLOBALS if start.posterior[n].count()
        }
        others = {name: value for name, value in others.items() if value is not None}
        paper = [n for n in ("height_prior", "width_prior") if others.get(n) == "paper"]
        implied = paper + ["program"] * ("program" in others)
        model = model or ("cosmos" if implied else "adaptive")
        model = MODELS.get(model, model)
        if model not in MODELS.values():
            raise InputError(f"model must be 'adaptive' or 'cosmos': {model!r}")
        if model == "adaptive" and implied:
            raise InputError(f"that {implied[0]} belongs to the cosmos model, not the adaptive one")
        given = given_priors(priors, stored_priors)
        usual: dict[str, Any] = {"spots": 2, "height_prior": "paper", "width_prior": "paper"}
        if model == "cosmos":
            given = asdict(Priors(**given))
        else:
            heights = "paper" if "height_std" in given else "learned"
            usual = {"spots": None, "height_prior": heights, "width_prior": "learned"}
        usual["program"] = "fused"
        return cls(given, means, model, **usual | others)

    def __post_init__(self) -> None:
        limits = {"seed": (0, 2**32 - 1), "spots": (1, MOST_SPOTS), "max_passes": (1, MOST_PASSES)}
        limits["passes"] = (1, MOST_PASSES)
        for name, (low, high) in limits.items():
            if (value := getattr(self, name)) is None:
                continue
            if not isinstance(value, Integral) or not low <= int(value) <= high:
                raise InputError(f"{name} must be a whole number from {low} to {high:,}: {value!r}")
            object.__setattr__(self, name, int(value))
        for name, choice in self._spot_priors().items():
            if choice not in ("paper", "learned"):
                raise InputError(f"{name} must be 'paper' or 'learned': {choice!r}")
        object.__setattr__(self, "crosstalk", _shares(self.crosstalk))
        if self.crosstalk and self.model != "adaptive":
            raise InputError("crosstalk belongs to the adaptive model, not to cosmos")
        own = (
            isinstance(self.program, tuple | list) and [*map(callable, self.program)] == [True] * 2
        )
        if not own and self.program not in ("fused", "sites"):
            raise InputError(
                f"program must be 'fused', 'sites' or (model, guide): {self.program!r}"
            )

    def _spot_priors(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if name.endswith("_prior")}

    @property
    def learned(self) -> frozenset[str]:
        chosen = self._spot_priors().items()
        return frozenset(name.removesuffix("_prior") for name, how in chosen if how == "learned")

    @property
    def program_name(self) -> str:
        if isinstance(self.program, str):
            return self.program
        return ", ".join(getattr(part, "__name__", type(part).__name__) for part in self.program)

    def record(self) -> dict[str, Any]:
        """As plain values, for fit.nc and checkpoints."""
        plain = dict(vars(self))
        for name in ("start", "crosstalk"):
            if plain[name] is None:
                del plain[name]
        return plain | {"program": self.program_name}


def _shares(given: Any) -> list[list[float]] | bool | None:
    """None to learn them, False for none, or rows that sum to 1."""
    if given is None or isinstance(given, bool):
        return None if given else given
    try:
        shares = np.array(given, float)
    except (TypeError, ValueError):
        shares = np.empty(0)
    if shares.ndim != 2 or len(shares) != shares.shape[1] or not (shares >= 0).all():
        raise InputError(
            f"crosstalk must be False, or a square table of shares (dye, channel): {given!r}"
        )
    if (
        not (shares.diagonal() > 0).all()
        or not np.linalg.cond(shares / shares.sum(1)[:, None]) < 20
    ):
        raise InputError(f"dyes with this crosstalk cannot be told apart: {shares.tolist()}")
    return (shares / shares.sum(1)[:, None]).tolist()


def given_priors(given: Priors | Mapping[str, float] | None, stored: Mapping | None) -> dict:
    """The prior settings that a user has set. A mapping changes some of those that came with the
    data, where Tapqir lists its defaults too. `Priors` replaces them all."""
    if isinstance(given, Priors):
        return asdict(given)
    usual = asdict(Priors())
    changes = {n: v for n, v in (stored or {}).items() if v != usual.get(n)} | dict(given or {})
    for name in changes.keys() - usual.keys():
        raise InputError(f"there is no prior setting {name!r}; choose from {', '.join(usual)}")
    Priors(**{"width_min": 1e-9, "width_max": 1e9} | changes)  # checks them
    return changes
