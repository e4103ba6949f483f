"""The program that `fit` steps by default: `program.fused_model` with its parents fused too.

One kernel stands for all the sites above an image, with one record (an AOI in a channel) in each
lane. It takes the draws that those sites would, and they are its reference.
"""

import math
from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from spotfuse.kernels import arguments, sum_to
from spotfuse.kernels.compiler import Buffer, Dual, Kernel, Lanes, constant, exp, log, where
from spotfuse.kernels.elbo.maths import Parents
from spotfuse.kernels.elbo.operator import elbo_given_parents
from spotfuse.kernels.gamma.maths import GammaDraw, beta_draw
from spotfuse.kernels.gamma.noise import Noise
from spotfuse.kernels.special import Odds, dual_exp, dual_log
from spotfuse.model.cosmos.program import background_sd_floor, prior_arguments
from spotfuse.model.cosmos.visits import Visit
from spotfuse.model.inputs import Inputs
from spotfuse.model.objective import FIRST_SITE_DRAW
from spotfuse.model.variables import VARIABLES, Variable, global_variables

BACKGROUND = "background_mean", "background_sd"
TABLE = 4  # numbers for each variable: its guide's limits, and its prior's arguments
# `image_elbo`'s parents: the variable behind each, and which form of it.
PARENTS = {
    "gain": ("gain", "value"),
    "proximity": ("proximity", "value"),
    "pi_logit": ("pi", "logit"),
    "lamda": ("lamda", "value"),
    "height_log_mean": ("height_prior_mean", "log"),
    "height_log_shape": ("height_prior_shape", "log"),
    "width_logit": ("width_prior_mean", "logit"),
    "width_log_size": ("width_prior_size", "log"),
}


def _log_prior(variable: Variable, drawn: dict[str, Dual], first: Lanes, second: Lanes) -> Dual:
    match variable.prior:
        case ("HalfNormal", _):
            scaled = drawn["value"] * (1.0 / first)
            return scaled * scaled * -0.5 + (math.log(2 / math.pi) / 2 - log(first))
        case ("Exponential", _):
            return drawn["value"] * -first + log(first)
        case ("Pareto", _, _):
            return drawn["log"] * (-1.0 - second) + (log(second) + second * log(first))
        case ("Uniform", _, _):
            return Dual(-log(second - first))
        case ("Beta", a, b):
            odds, normaliser = Odds(drawn["logit"]), math.lgamma(a + b) - math.lgamma(a)
            return odds.log_p * (a - 1) + odds.log_q * (b - 1) + (normaliser - math.lgamma(b))
    raise NotImplementedError(f"no kernel has the prior {variable.prior}")


def _draw(
    variable: Variable, q: list[Dual], noise: Callable, low: Lanes, high: Lanes
) -> tuple[dict[str, Dual], Dual]:
    """A global's draw in each form, and the guide's log density."""
    if variable.limits is None:
        gamma = GammaDraw(q[0], q[1], noise(0, 1))
        forms = {"value": dual_exp(gamma.log_value), "log": gamma.log_value}
        return forms, gamma.log_density - gamma.log_value
    beta = beta_draw(q[0], q[1], [noise(0, 2), noise(1, 2)], variable.least_size)
    value = beta.unit * (high - low) + low
    forms = {"value": value, "log": dual_log(value), "logit": beta.logit}
    return forms, beta.log_density - log(high - low)


def parent_names(names: tuple[str, ...]) -> list[str]:
    return [each for each in Parents._fields if PARENTS.get(each, names)[0] in names]


@Kernel
def parents_kernel(
    q_globals: Buffer,  # (row, 2). A variable has a row for each channel, or else one
    q_aois: Buffer,
    records: Buffer,  # the channel; whether it may bind; whether it has images; `TABLE`s
    key: Buffer,
    cotangent: Buffer,
    aois: Lanes,
    channels: Lanes,
    side: Lanes,
    results: Buffer,  # log p - log q, then the parents
    slopes: Buffer,  # of their sum with the cotangent: in each variable's row, then in q_aois
    *,
    names: tuple[str, ...],
) -> None:
    channel, row = records.load(0).to("word"), constant(0, "word")
    forms, terms = {}, []
    for number, name in enumerate(names):
        variable, table = VARIABLES[name], [*map(records.load, _table_columns(number))]
        own = channel if variable.scope == "channel" else constant(0, "word")
        q = [Dual.input(2 * number + i, q_globals.gather((row + own) * 2, i)) for i in (0, 1)]

        def noise(part: int, parts: int, own: Lanes = own, number: int = number) -> Any:
            return Noise(key.at(0), key.at(1), own * parts + part)(FIRST_SITE_DRAW + number)

        forms[name], log_guide = _draw(variable, q, noise, *table[:2])
        rows = channels if variable.scope == "channel" else constant(1.0)
        share, row = rows / (aois * channels), row + rows.to("word")
        terms.append((_log_prior(variable, forms[name], *table[2:]) - log_guide) * share)
        if name == "gain":
            gain = exp(q[0].value)

    log_mean, log_excess = (Dual.input(2 * len(names) + i, q_aois.load(i)) for i in (0, 1))
    mean = dual_exp(log_mean)
    sd = dual_exp(log_excess) + background_sd_floor(mean.value, gain, side)
    for number, (name, value) in enumerate(zip(BACKGROUND, (mean, sd), strict=True), len(names)):
        given = map(records.load, _table_columns(number)[2:])
        terms.append(_log_prior(VARIABLES[name], {"value": value}, *given) * records.load(2))

    parents = {n: forms[name][form] for n, (name, form) in PARENTS.items() if name in forms}
    parents["background_log_mean"] = log_mean
    parents["background_log_shape"] = (log_mean - dual_log(sd)) * 2.0
    pi = parents["pi_logit"]
    parents["pi_logit"] = Dual(where(records.load(1) > 0.0, pi.value, -math.inf), pi.partials)
    outputs = [Dual.sum(terms), *(parents[name] for name in parent_names(names))]
    for column, output in enumerate(outputs):
        results.store(column, output.value)
    pulled = Dual.chain(gain, *((each, cotangent.load(i)) for i, each in enumerate(outputs)))
    for column in range(2 * len(names) + 2):
        slopes.store(column, pulled.partials[column])


def _table_columns(number: int) -> range:
    return range(3 + TABLE * number, 3 + TABLE * (number + 1))


def _records(inputs: Inputs) -> Tensor:
    """What `parents_kernel` reads of each record, made once."""
    if "_records" not in vars(inputs):
        frames, zero = inputs.aoi_frames, inputs.number(0.0)
        columns = [torch.arange(frames.shape[2], device=frames.device)]
        columns += [inputs.may_bind[:, None, None], frames > 0]
        for name in (*global_variables(inputs.learned), *BACKGROUND):
            limits = VARIABLES[name].limits
            columns += [zero + each for each in (limits(inputs) if limits else (0, 0))]
            columns += [*prior_arguments(name, inputs), zero][:2]
        vars(inputs)["_records"] = arguments.stacked(columns, frames.shape)
    return vars(inputs)["_records"]


class _Parents(torch.autograd.Function):
    """The backward pass runs the kernel again, so that no Jacobian is kept for each record."""

    @staticmethod
    def forward(
        ctx: Any, q_globals: Tensor, q_aois: Tensor, inputs: Inputs, aois: int, backend: str
    ) -> Tensor:
        names, records = tuple(global_variables(inputs.learned)), _records(inputs)
        shape, backend = records.shape[1:], arguments.kernel_backend(backend, records)
        given = q_globals.float(), arguments.columns(q_aois, shape), records, inputs.key
        sizes = float(aois), float(shape[2]), float(inputs.side)

        def run(cotangent: Tensor | None) -> tuple[Tensor, Tensor]:
            results = records.new_empty(1 + len(parent_names(names)), *shape)
            slopes = records.new_empty(2 * len(names) + 2, *shape)
            weights = records if cotangent is None else cotangent.contiguous()  # any will do
            parents_kernel(
                backend, shape.numel(), *given, weights, *sizes, results, slopes, names=names
            )
            return results, slopes

        ctx.run, ctx.names = run, names
        return run(None)[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        slopes = ctx.run(cotangent)[1]
        channels = slopes.shape[-1]
        sums = sum_to(slopes[:-2], (len(slopes) - 2, 1, 1, channels)).view(-1, 2, channels)
        rows = [
            (each if VARIABLES[name].scope == "channel" else sum_to(each, (2, 1))).T
            for name, each in zip(ctx.names, sums, strict=True)
        ]
        return torch.cat(rows), slopes[-2:].movedim(0, -1), None, None, None


def draw_parents(
    q_globals: Tensor, q_aois: Tensor, inputs: Inputs, aois: int, backend: str = "auto"
) -> Tensor:
    """(1 + parents, aoi, 1, channel): each record's share of log p - log q, then `parent_names`.
    The inputs' AOIs are some of `aois`, which share out the globals' sites."""
    return _Parents.apply(q_globals, q_aois, inputs, aois, backend)


def compact_model(inputs: Inputs, visit: Visit, aois: int) -> None:
    """Of the parameters `q_globals`, `q_aois`, and `q_images` for the images that are visited."""
    assert inputs.key is not None
    above = draw_parents(pyro.param("q_globals"), pyro.param("q_aois"), inputs, aois)
    log_ratio, parents = above.split([1, len(above) - 1])
    names = parent_names(tuple(global_variables(inputs.learned)))
    elbo = elbo_given_parents(
        visit.images,
        visit.xy,
        pyro.param("q_images"),
        visit.offset,
        dict(zip(names, visit.of_records(parents), strict=True)),
        visit.usable,
        visit.index,
        inputs.key,
        inputs.priors.height_std,
        inputs.priors.width_limits,
    )
    with pyro.plate("aois", len(log_ratio[0]), dim=-3, device="cpu"):
        factor = dist.Unit(visit.elbo(elbo) + log_ratio[0], validate_args=False)
        pyro.sample("records", factor, obs=factor.sample(), infer={"is_auxiliary": True})


def compact_guide(inputs: Inputs, visit: Visit, aois: int) -> None:
    """Every draw is made in the model's kernels."""
