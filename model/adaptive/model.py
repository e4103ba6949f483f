"""The adaptive model as the fit loop sees it.

Its passes fit each image's spots with cosmos's program, blind to the targets and with the heights'
and widths' priors learned. Its rounds then decide what is specific, from whole records.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spotfuse.kernels.blocks import Result, cores_for_kernels, side_by_side
from spotfuse.kernels.guide import MOST_SPOTS, ImageGuide, empty_guide
from spotfuse.model.adaptive import levelling, shifts, summaries, survey
from spotfuse.model.adaptive.exchange import Known, RecordPriors, Tallies
from spotfuse.model.adaptive.exposure import transition
from spotfuse.model.adaptive.learning import CONTROLS_FROM, Learned
from spotfuse.model.adaptive.records import Records, blocks
from spotfuse.model.camera import Camera
from spotfuse.model.cosmos.model import Cosmos
from spotfuse.model.cosmos.spot_search import usual_width
from spotfuse.model.cosmos.trials import try_proposals
from spotfuse.model.distributions import AffineBeta, Gamma
from spotfuse.model.inputs import Inputs
from spotfuse.model.interface import Chunk, Chunks, Footprint, Pacing, Summary
from spotfuse.model.settings import Settings

ROUND_BYTES = 3200  # an image's likelihoods, beliefs and tallies
# The rounds have settled when the counts of bound frames, of bindings and of nonspecific spots
# change by less than this share, or by a tenth of their chance variation.
SETTLED = 0.003
STILL_GAIN = 0.04  # in its log, between the first two windows; the cool-down does the rest
CLEAR_PROPOSAL = 3.0  # nats
NARROWEST = 0.9  # of the fitted spots' width
SHIFT_SEARCHES = 4, 7  # after these rounds
FEWEST_ROUNDS = CONTROLS_FROM + 4
REPORTED = {  # the name in the posterior: that in `Learned`
    "proximity": "jitter",
    "shift_sd": "shift_sd",
    "height_prior_mean": "mean_height",
    "height_prior_shape": "height_shape",
    "width_prior_mean": "width",
    "nonspecific_stay": "stay",
    "exposure": "exposure",
}


class Adaptive(Cosmos):
    """See `interface.Model`."""

    calibrates = True
    pacing = Pacing(at_full_rate=8, cool_down=4, window=4, elbo_rise=1.0, rounds=60)

    @staticmethod
    def footprint(settings: Settings) -> Footprint:
        spots = Cosmos.footprint(replace(settings, spots=settings.spots or MOST_SPOTS))
        # A CPU's rounds take a block of a chunk at a time, so its chunks need be no smaller.
        on_cpu = spots.chunk_bytes["cpu"] * ROUND_BYTES / spots.working
        chunk_bytes = spots.chunk_bytes | {"cpu": on_cpu}
        return spots._replace(
            working=ROUND_BYTES, result=spots.result + 12, chunk_bytes=chunk_bytes, pixel_copies=1
        )

    def __init__(self, chunks: Chunks, settings: Settings) -> None:
        super().__init__(chunks, settings)
        self.unused = ["pi", "proximity"] + ["gain"] * (chunks.inputs.read_variance is not None)
        self.learned: Learned | None = None  # until the first round
        self.tallies: Tallies | None = None
        self._known: Known | None = None
        self._traced = self.held.new_zeros((2 + len(REPORTED)) * chunks.inputs.usable.shape[2])
        # A step is the usual gap between frame numbers. Kind 0 leads into the first frame.
        gaps = np.diff(chunks.frames).clip(1)
        gaps = (gaps / np.median(gaps)).clip(1) if len(gaps) else gaps
        self.steps, kind = np.unique(gaps, return_inverse=True)
        self.kind = torch.tensor([0, *kind + 1], dtype=torch.int32, device=chunks.device)
        self.regular = (self.kind[1:] == 1).float()[:, None]

    def _configure(self, camera: Camera) -> None:
        chunks, settings = self.chunks, self.settings
        chunks.edit(lambda inputs: levelling.levelled(inputs, camera))
        found = chunks.gather([survey.sample(chunk.inputs, chunks.aois) for chunk in chunks])
        samples = [
            torch.from_numpy(np.concatenate(channel)) for channel in zip(*found, strict=True)
        ]
        with cores_for_kernels():  # one thread, so that no sum depends on how many there are
            priors, spots = survey.choose(samples, camera, settings.priors)
            chunks.change(
                priors=priors, spots=settings.spots or spots, learned=settings.learned, blind=True
            )

    def _gains(self) -> tuple[float, float]:
        """As fitted, and as the pixels' variance gives it. The first is a few percent off, since no
        camera's noise has just a Gamma's skew, and takes in whatever the spots' fit leaves over."""
        fitted = super().camera.gain
        measured = self.chunks.inputs.known_gain or fitted
        return fitted, float(np.clip(measured, 0.8 * fitted, 1.25 * fitted))

    @property
    def camera(self) -> Camera:
        """With the fitted gain, the more precise, unless the variance shows it too high."""
        fitted, measured = self._gains()
        agree = fitted - measured <= 3 * self.chunks.inputs.known_gain_error
        return super().camera._replace(gain=fitted if agree else measured)

    def is_still(self, latest: Tensor, change: Tensor, jitter: Tensor) -> bool:
        """The gain alone: the rounds learn the rest again, with the dim spots integrated out."""
        gain = self.globals.split(change[: self.globals.values.numel()].view(-1, 2))["q_gain"]
        return bool(gain[0].abs() < STILL_GAIN)

    def propose(self, chunk: Chunk, done: int) -> int:
        """Once, and only the clear cases: the rounds integrate doubtful spots afresh."""
        if done != self.pacing.check_every:
            return 0
        guide, above = chunk.state["q_images"], self.above(chunk)
        return try_proposals(chunk.inputs, guide, above, done, bar=CLEAR_PROPOSAL)

    def state(self) -> dict[str, Any]:
        if self.learned is None or self.tallies is None:
            return super().state()
        rounds = {"learned": asdict(self.learned), "tallies": self.tallies._asdict()}
        return super().state() | _each(lambda value: torch.tensor(np.asarray(value)), rounds)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if "learned" in state:
            learned, tallies = (
                _each(lambda value: value.numpy().copy()[()], state[name])
                for name in ("learned", "tallies")
            )
            self.learned, self.tallies = Learned(**learned), Tallies(**tallies)

    def _find_known(self) -> Known:
        inputs, each = self.chunks.inputs, []
        for chunk in self.chunks:
            found = chunk.inputs.on_target, self.above(chunk)["background_mean"][:, 0]
            each.append([v.cpu().numpy() for v in (*found, chunk.inputs.aoi_frames[:, 0] > 0)])
            each[-1].append(_read_variance(chunk.inputs))
        on_target, mean, used, read = map(
            np.concatenate, zip(*self.chunks.gather(each), strict=True)
        )
        light = (np.log(mean) - (np.log(mean) * used).sum(0) / used.sum(0).clip(1)) * used
        error, learns = (
            np.sqrt(4 * np.pi * (mean * self.camera.gain + read)),
            "height" in inputs.learned,
        )
        given = self.settings.priors
        # A camera's fixed pattern is steady and sharp, and would draw a free width down to itself.
        fitted = self.globals.guides(inputs)["width_prior_mean"].mean.cpu().numpy()
        least = np.maximum(
            NARROWEST * fitted.clip(max=usual_width(inputs)), given.get("width_min", 0)
        )
        widths = least, given.get("width_max", inputs.side / 2)
        gain = np.full(mean.shape[1], self._gains()[1])  # the evidence leans on the variance itself
        return Known(
            on_target,
            self.chunks.clearance,
            gain,
            light,
            error,
            self.steps,
            inputs.side,
            inputs.priors,
            widths,
            learns,
        )

    def _now(self) -> tuple[Known, Learned]:
        """Before the first round, what it would start from."""
        inputs, known = self.chunks.inputs, self._known or self._find_known()
        if self.learned:
            return known, self.learned
        means = {n: each.mean.cpu().numpy() for n, each in self.globals.guides(inputs).items()}
        one = np.ones_like(means["lamda"])
        # A user's HalfNormal has this mean and this shape.
        height = means.get("height_prior_mean", inputs.priors.height_std * (2 / np.pi) ** 0.5 * one)
        shape = means.get("height_prior_shape", 2 / (np.pi - 2) * one)
        return known, Learned.start(known, height, shape, means["width_prior_mean"], means["lamda"])

    def _each_block(
        self, chunk: Chunk, priors: RecordPriors, use: Callable[[slice, Records], Result]
    ) -> list[Result]:
        above, first = self.above(chunk), chunk.rows.start

        def work(aois: slice) -> Result:
            own = (each[..., first + aois.start : first + aois.stop, :] for each in priors)
            flat = RecordPriors(*(each.reshape(*each.shape[:-2], -1) for each in own))
            return use(aois, Records(chunk, aois, flat, self.kind, above))

        return side_by_side(work, blocks(chunk), self.chunks.device)

    def _with_shifts_found(self, learned: Learned) -> Learned:
        found = []
        for chunk in self.chunks:
            inputs, first = chunk.inputs, chunk.rows.start
            for aois in blocks(chunk):
                packed, side = chunk.state["q_images"][aois], inputs.side
                guide = ImageGuide.unpack(packed, side, inputs.priors.width_limits)
                usable = (inputs.usable & inputs.on_target[:, None, None])[aois].cpu().numpy()
                rows = slice(first + aois.start, first + aois.stop)
                found.append(shifts.search(guide, usable, side, learned, rows))
        every = np.concatenate(self.chunks.gather(found), 1)
        return replace(learned, shift=every[:2], shift_variance=every[2])

    def refine(self) -> bool:
        self._known, learned = self._now()
        if learned.rounds in SHIFT_SEARCHES:
            learned = self._with_shifts_found(learned)
        priors, chunks = learned.record_priors(self._known), self.chunks
        found = []
        for chunk in chunks:
            found += self._each_block(chunk, priors, lambda _, each: each.tallies(self.regular))
        sums = np.concatenate(chunks.gather(found), 1)
        last, now = self.tallies, Tallies(*sums.reshape(len(sums), *learned.height.shape))
        self.learned, self.tallies = learned.updated(now, self._known), now
        means = _means(self._known, self.learned)
        self._traced.copy_(torch.tensor(np.concatenate(list(means.values()))))
        if last is None or self.learned.rounds < FEWEST_ROUNDS:
            return False
        totals = np.stack([now.bound, now.binds, now.inner_spots])
        changes = totals - [last.bound, last.binds, last.inner_spots]
        changes[0] = abs(changes[0])  # record by record
        allowed = np.maximum(SETTLED * totals.sum(1), 0.1 * np.sqrt(totals.sum(1) + 1))
        return bool((abs(changes.sum(1)) < allowed).all())

    def begin_summary(self) -> None:
        self._final = self._now()

    def summarise(self, chunk: Chunk) -> Summary:
        (known, learned), inputs = self._final, chunk.inputs
        shape, device, widths = inputs.usable.shape, inputs.xy.device, inputs.priors.width_limits
        guide = empty_guide(shape, inputs.spots, device)
        rows, group = slice(chunk.rows.start, chunk.rows.stop), known.on_target.astype(int)
        steps = np.stack([transition(learned.on, learned.off, s) for s in [0.5, *self.steps]], -1)
        start = np.stack([1 - learned.starts_bound, learned.starts_bound], -1)
        first = (start[..., None] * steps[..., 0]).sum(-2)
        share = _specific_share(known, learned) * known.on_target[:, None]

        def of_records(values: np.ndarray, aois: slice) -> Tensor:
            """(..., record) from (aoi, channel, ...) of the whole data set."""
            return torch.tensor(values[rows][aois], device=device).flatten(0, 1).movedim(0, -1)

        def by_aoi(values: Tensor) -> Tensor:
            return values.unflatten(1, (-1, shape[2])).transpose(0, 1)

        def summary(aois: slice, records: Records) -> dict[str, Tensor]:
            chances = of_records(steps[group], aois)[:, :, self.kind[1:].long()]
            each = summaries.chain_evidence(records, chances, of_records(first[group], aois))
            log_odds, specific = records.log_odds().double(), of_records(share, aois)
            bound, unbound = 1 / (1 + (-log_odds).exp()), 1 / (1 + log_odds.exp())
            spots, chosen = summaries.specific_spot(records, (bound * specific).float(), widths)
            guide[aois] = by_aoi(spots.pack(inputs.side, widths))
            each["theta"] = theta = summaries.theta_log_probs(bound, unbound, specific, chosen)
            log_odds = (theta[..., 1:].amax(-1) - theta[..., 0]).where(specific > 0, log_odds)
            each["prior_log_odds"] = log_odds - summaries.own_log_ratio(records)
            return {name: by_aoi(values).float() for name, values in each.items()}

        found = self._each_block(chunk, learned.record_priors(known), summary)
        others = {name: torch.cat([each[name] for each in found]) for name in found[0]}
        per_aoi = {"shift_x": learned.shift[0], "shift_y": learned.shift[1]}
        per_aoi |= {"specific_height": learned.height}
        others |= {name: torch.tensor(v[rows], device=device) for name, v in per_aoi.items()}
        slopes = torch.tensor(inputs.slopes, device=device).unbind(-1)
        others |= dict(zip(("slope_x", "slope_y"), slopes, strict=True))
        theta, used = others.pop("theta"), inputs.aoi_frames > 0
        others = {
            n: v.where(used if v.ndim == 3 else used[:, 0], np.nan) for n, v in others.items()
        }
        return Summary(guide, theta, others | self._backgrounds(chunk))

    def estimates(self, bound: Tensor, on_target: Tensor) -> dict[str, Any]:
        known, learned = self._final
        found = self.globals.guides(self.chunks.inputs)
        if (gain := self.camera.gain) != self._gains()[0]:
            shape = (gain / self.chunks.inputs.known_gain_error) ** 2
            found["gain"] = Gamma(*torch.tensor([gain, shape], dtype=torch.float64))
        means = {name: torch.tensor(mean) for name, mean in _means(known, learned).items()}
        for name, field in (REPORTED | {"lamda": "density"}).items():
            variance = torch.tensor(learned.variances.get(field, 1.0) + 0 * learned.width)
            found[name] = Gamma(means[name], 1 / variance.clamp(1e-8, 1))
        for name in ("nonspecific_stay", "exposure"):
            size = (found[name].concentration * (1 / means[name] - 1)).clamp(min=2)
            found[name] = AffineBeta(means[name], size, 0.0, 1.0)
        if not known.learns_heights:
            del found["height_prior_mean"], found["height_prior_shape"]
        found["proximity"] = Gamma(means["proximity"][0], found["proximity"].concentration[0])
        # Frames that remember each other are worth fewer independent ones, but one for each AOI.
        memory = torch.tensor(learned.memory)
        size = (on_target * (1 - memory) / (1 + memory)).clamp(min=known.on_target.sum()) + 1
        found["pi"] = AffineBeta((bound + 0.5) / (on_target + 1), size, 0.0, 1.0)
        false_pi = torch.tensor(learned.pi[0] * (not known.on_target.all()))
        return found | {"p_binding": torch.tensor(learned.p_binding), "false_pi": false_pi}

    def trace(self) -> Tensor:
        return torch.cat([super().trace(), self._traced])

    def traces(self, history: Tensor) -> dict[str, Tensor]:
        """What the rounds learn is level until the first of them."""
        spots, rounds = history.split([history.shape[1] - len(self._traced), len(self._traced)], 1)
        means, is_round = _means(*self._final), rounds.any(1)
        first = torch.cat([rounds[is_round], torch.tensor(np.concatenate([*means.values()]))[None]])
        columns = rounds.where(is_round[:, None], first[0]).unflatten(1, (len(means), -1)).unbind(1)
        found = super().traces(spots) | dict(zip(means, columns, strict=True))
        return found | {"proximity": found["proximity"][:, 0]}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"proximity_widening": 1.0, "rounds": int(self._final[1].rounds)}


def _read_variance(inputs: Inputs) -> np.ndarray:
    """(aoi, channel): of each record's typical pixel."""
    aois, frames, channels = inputs.usable.shape
    if inputs.read_variance is None:
        return np.full((aois, channels), inputs.offset.variance)
    return (
        inputs.read_variance[:, :: -(-frames // 16)]
        .transpose(1, 2)
        .flatten(2)
        .median(2)
        .values.cpu()
        .numpy()
    )


def _each(function: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {
        n: _each(function, v) if isinstance(v, dict) else function(v) for n, v in values.items()
    }


def _specific_share(known: Known, learned: Learned) -> np.ndarray:
    """(channel,) of the targets' bound frames: those beyond chance and what the controls show."""
    false, bound = learned.pi
    share = 1 if known.on_target.all() else 1 - false / bound
    return (share * learned.p_binding).clip(1e-6, 1)


def _means(known: Known, learned: Learned) -> dict[str, np.ndarray]:
    # A spot that comes or goes within an exposure shows, dimly, in one frame more than its dwell.
    fewest = 1 - learned.exposure * (1 - learned.stay) * (learned.stay > 0.1)
    at_once = (learned.nonspecific_height / learned.mean_height).clip(fewest, 1)
    return {
        "pi": (learned.pi[1] * _specific_share(known, learned)).clip(1e-9, 1 - 1e-9),
        "lamda": learned.clear_density * (known.side + 1) ** 2 * at_once,
    } | {name: getattr(learned, field).clip(1e-9) for name, field in REPORTED.items()}
