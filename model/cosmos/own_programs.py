"""Users' own programs: swap a prior, and read from a program's sites what a fit needs to know."""

import re
from collections.abc import Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor

from spotfuse.errors import InputError
from spotfuse.kernels import theta_probs
from spotfuse.model.cosmos import program
from spotfuse.model.inputs import Inputs
from spotfuse.model.objective import sample_sites, site_log_prob
from spotfuse.model.settings import Program
from spotfuse.model.variables import VARIABLES


class _Swap(Messenger):
    def __init__(self, priors: dict[str, Any], inputs: Inputs) -> None:
        super().__init__()
        self.priors, self.inputs, self.unused = priors, inputs, set(priors)

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"] if msg["name"] in self.priors else re.sub(r"_\d$", "", msg["name"])
        if name in self.priors:
            self.unused.discard(name)
            given = self.priors[name]
            prior: Any = given if isinstance(given, dist.Distribution) else given(self.inputs)
            if name == "theta":  # a control still has no specific spot
                stock = msg["fn"].logits
                logits = prior.logits.where(stock[..., 1:2] > -600, stock)
                prior = dist.Categorical(logits=logits, validate_args=False)
            msg["fn"] = prior.expand(
                torch.broadcast_shapes(prior.batch_shape, msg["fn"].batch_shape)
            )


def with_priors(**priors: Any) -> Program:
    """cosmos with these sites' priors replaced, for `fit(program=...)` or stock SVI.

    Each is a Pyro distribution, or a function from `Inputs` to one. `height` stands for `height_1`
    to `height_K`, and so on. Changes above the images alone keep the fused kernel's speed.
    """
    fused = all(name in VARIABLES and VARIABLES[name].prior for name in priors)

    def cosmos_with_priors(inputs: Inputs, *batches: Any, **named: Any) -> None:
        with _Swap(priors, inputs) as swap:
            (program.fused_model if fused else program.model)(inputs, *batches, **named)
        for name in swap.unused:
            raise InputError(f"there is no site {name!r}; help(spotfuse.model.model) lists them")

    return cosmos_with_priors, program.fused_guide if fused else program.guide


class Traced:
    """One run of a program. Each enumerated site has an axis of its own, left of the plates."""

    def __init__(self, pair: Program, inputs: Inputs) -> None:
        with EnumMessenger(first_available_dim=-4):
            guide = poutine.trace(pair[1]).get_trace(inputs)
            model = poutine.trace(poutine.replay(pair[0], guide)).get_trace(inputs)
        self.inputs, self.model, self.guide = inputs, sample_sites(model), sample_sites(guide)
        self.kernel = self.model.get("images", {}).get("infer", {}).get("kernel")
        self.summed = {  # what the model sums out: theta, and any that the user adds
            name: site["infer"]["_enumerate_dim"]
            for name, site in self.model.items()
            if "_enumerate_dim" in site["infer"] and name not in self.guide
        }
        if self.kernel is None and "theta" not in self.summed:
            raise InputError(
                "p(specific) is read from an enumerated site named 'theta', as in "
                "spotfuse.model.model, and this program has none"
            )

    def _per_image(self, sites: dict[str, Any]) -> Iterator[Any]:
        return (s for s in sites.values() if any(p.name == "frames" for p in s["cond_indep_stack"]))

    def _over_patterns(self, values: Tensor) -> Tensor:
        """The mean of (enumerated axes, aoi, frame, channel) under the guide."""
        enumerated = (s for s in self._per_image(self.guide) if "_enumerate_dim" in s["infer"])
        weights = sum(map(site_log_prob, enumerated), self.inputs.number(0.0)).exp()
        terms = (weights * values).where(weights > 0, 0.0)
        return terms.reshape(-1, *terms.shape[-3:]).sum(0)

    def _sum(self, sites: Any) -> Tensor:
        start = self.inputs.number(0.0).expand(self.inputs.usable.shape)
        return sum((site_log_prob(site) * site["scale"] for site in sites), start)

    def image_elbos(self) -> Tensor:
        """(aoi, frame, channel)"""
        joint = self._sum(self._per_image(self.model))
        joint = joint.logsumexp(tuple(self.summed.values()), True) if self.summed else joint
        elbo = self._over_patterns(joint - self._sum(self._per_image(self.guide)))
        return elbo + self.kernel["elbo"] if self.kernel else elbo

    def theta(self, guide: Tensor) -> tuple[Tensor, Tensor]:
        """p(theta | image) as (aoi, frame, channel, K + 1), and each image's prior p(theta > 0)."""
        inputs, on_target = self.inputs, self.inputs.on_target[:, None, None]
        if "theta" not in self.summed:
            drawn = {name: self.kernel[name][None] for name in ("proximity", "pi", "lamda")}
            noise: dict[str, Any] = {"key": inputs.key, "index": inputs.index}
            probs = theta_probs(guide, inputs.side, **drawn, **noise, on_target=on_target)
            return probs, (self.kernel["pi"] * on_target).expand(inputs.usable.shape)
        axes = tuple(self.summed.values())

        def follows(site: Any) -> bool:
            shapes = site["fn"].batch_shape, getattr(site["mask"], "shape", ())
            return any(len(s) >= -axis and s[axis] > 1 for s in shapes for axis in axes)

        def normalised(names: Any) -> Tensor:
            joint = self._sum(self.model[name] for name in names)
            return (joint - joint.logsumexp(axes, True)).exp()

        related = [
            name for name, site in self.model.items() if name in self.summed or follows(site)
        ]
        by_theta = normalised(related).split(1, self.summed["theta"])
        probs = torch.stack([self._over_patterns(each) for each in by_theta], -1)
        probs[..., 1:] *= on_target[..., None]  # exactly 0, not merely 1e-300
        bound = normalised(self.summed) * (self.model["theta"]["value"] > 0)
        return probs, bound.reshape(-1, *bound.shape[-3:]).sum(0) * on_target

    def unused(self, names: list[str]) -> list[str]:
        """Those of these sites whose draw reaches no other site. Trace with gradients on."""
        drawn = [name for name in names if not self.model.get(name, {}).get("is_observed", True)]
        others = (site for name, site in self.model.items() if name not in names)
        total: Any = sum(site_log_prob(site).sum() for site in others)
        values = [self.model[name]["value"] for name in drawn]
        slopes = dict(
            zip(drawn, torch.autograd.grad(total, values, allow_unused=True), strict=True)
        )
        return [name for name in names if slopes.get(name) is None]

    @torch.no_grad()
    def log_probs(self) -> dict[str, float]:
        """Each site's sum, by which a checkpoint knows the program."""
        return {
            f"{part} {name}": float((site_log_prob(site).nan_to_num(0, 0, 0) * site["scale"]).sum())
            for part, sites in (("model", self.model), ("guide", self.guide))
            for name, site in sites.items()
        }
