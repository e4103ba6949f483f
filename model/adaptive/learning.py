"""What the adaptive model learns from whole records, and its EM updates.

Every rank holds all of this on the host, since it is a few numbers for each AOI. Heights, places
and widths take Fisher-scoring steps on each frame's measurement, which unlike plain EM do not slow
down for dim spots. Arrays are (aoi, channel) unless they say otherwise.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spotfuse.kernels.evidence.layout import BRIEF, CELLS, GRID, MOSTLY
from spotfuse.model.adaptive.exchange import Array, Known, RecordPriors, Tallies
from spotfuse.model.adaptive.exposure import Frame, transition

Found = dict[str, Array]
# The outermost cells also catch spots that lie just beyond them, so they have their own density.
INNER = np.pad(np.ones((GRID - 2, GRID - 2), np.float32), 1).ravel()
CELL_IN_WIDTHS, CELL_IN_JITTERS = 0.55, 0.65
FIRST_JITTER, FIRST_SHIFT_SD = 0.25, 0.5  # in widths
# Spots linger only after these rounds. Until a target's shift is known, a lingering spot would
# explain its long dwells better than binding does.
FINDING_SHIFTS = 3
# Later steps are damped, or one doubtful dwell can be taken and dropped in turn for ever.
FULL_STEPS, DAMPING = 12, 0.4
# The controls' binding is let in after this round, once the nonspecific spots have had their due.
CONTROLS_FROM, FIRST_FALSE_RATE, CLIMBING = 5, 2e-5, 1.05
EVEN_ODDS = (1.5, 5.0)  # nats at which real binding is as likely as chance; by the controls alone
FEWEST_CLEAR = 0.2  # of the AOIs
DIMMEST = 1.2  # a mean height is at least this many standard errors
SHAPES = (2.0, 100.0)  # of a height's Gamma
PERSISTENT = 0.25  # their least squared cv in long dwells: dim spots hide how much molecules differ
NONSPECIFIC_RATIO_SD = 0.3  # of the log of their mean height over the specific spots'
LIGHT_POWER_SD = 0.5  # heights go as the background to a power, which is 1 if all light is excited


@dataclass(frozen=True)
class Learned:
    """Fields from `on` down are (channel,), and the first four of those (2, channel): for the
    controls, whose binding is all false, and for the targets."""

    rounds: int
    shift: Array  # (2, aoi, channel): where the target is, less where it was listed
    shift_variance: Array
    height: Array
    hidden_light: Array
    on: Array  # the chance of binding by the next frame
    off: Array
    starts_bound: Array
    pi: Array
    p_binding: Array  # that the targets bind more often than chance would have them
    exposure: Array
    mean_shift: Array  # (2, channel)
    shift_sd: Array
    jitter: Array
    width: Array
    mean_height: Array
    light_power: Array
    height_spread: Array  # sd of the AOIs' log heights about that line
    height_shape: Array
    nonspecific_height: Array
    nonspecific_shape: Array
    density: Array  # (2, channel): nonspecific spots per pixel, in the outer cells and the inner
    clear_density: Array
    stay: Array  # the chance that one is still there in the next frame
    variances: Found  # of the logs of what is reported

    @classmethod
    def start(
        cls, known: Known, height: Array, shape: Array, width: Array, lamda: Array
    ) -> "Learned":
        """From the fitted spots' distribution."""
        one, each = np.ones_like(width), np.ones_like(known.log_light)
        chain = np.array([[FIRST_FALSE_RATE], [0.05]]) * one
        density = lamda.clip(0.01) / 2 / (known.side + 1) ** 2
        shape = shape.clip(SHAPES[0], 10) if known.learns_heights else shape
        return cls(
            rounds=0,
            shift=np.stack([0 * each] * 2),
            shift_variance=(FIRST_SHIFT_SD * width) ** 2 * each,
            height=height * np.exp(0.5 * known.log_light * known.learns_heights),
            hidden_light=0 * each,
            on=chain,
            off=0.25 + 0 * chain,
            starts_bound=4 * chain,
            pi=4 * chain,
            p_binding=one,
            exposure=0.5 * one,
            mean_shift=0 * chain,
            shift_sd=FIRST_SHIFT_SD * width,
            jitter=FIRST_JITTER * width.mean() * one,
            width=width,
            mean_height=height,
            light_power=0.5 * one * known.learns_heights,
            height_spread=0.2 * one,
            height_shape=shape,
            nonspecific_height=height,
            nonspecific_shape=np.minimum(shape, 5),
            density=np.stack([density] * 2),
            clear_density=density,
            stay=0 * one,
            variances={},
        )

    @property
    def cell(self) -> Array:
        return np.maximum(CELL_IN_WIDTHS * self.width, CELL_IN_JITTERS * self.jitter)

    @property
    def memory(self) -> Array:
        """The correlation of a target's state from one frame to the next."""
        return (1 - self.on[1] - self.off[1]).clip(0)

    def record_priors(self, known: Known) -> RecordPriors:
        """Each (..., aoi, channel)."""
        group, each = known.on_target.astype(int), np.ones_like(self.height)
        # A shift's Occam factor is its posterior's area over its prior's. The grid is centred on
        # it, which suits a nonspecific spot just as well, so that area is at least a cell's.
        variance = np.maximum(self.shift_variance, self.cell**2 / (2 * np.pi)) / self.shift_sd**2
        offset = ((self.shift - self.mean_shift[:, None]) ** 2).sum(0) / self.shift_sd**2
        frame = Frame.of(self.on, self.off).mixed(self.exposure)
        first = np.stack([1 - self.starts_bound, self.starts_bound], -1)[..., None, :].repeat(2, -2)
        lead_ins = np.stack([first, *(transition(self.on, self.off, s - 1) for s in known.steps)])
        joint = np.einsum("kgcab,gcbsme->masekgc", lead_ins, frame)
        joint = joint.reshape(2, -1, *joint.shape[-3:])[..., group, :] + 1e-30
        nonspecific = self.nonspecific_height * np.exp(self.light_power * known.log_light)
        # A molecule keeps its brightness through a dwell, so a dim one would pay for it in every
        # frame. The specific heights' prior has twice their variance or more to allow for that.
        memory = known.learns_heights * self.memory
        return RecordPriors(
            known.gain * each,
            self.shift,
            self.shift_variance,
            (variance * np.exp(-offset / 2)).clip(1e-12, 1),
            self.jitter * each,
            self.width * each,
            self.cell * each,
            self.height,
            each / np.maximum((1 + memory) / self.height_shape, PERSISTENT * memory),
            self.height_shape * each,
            self._floored(nonspecific, known),
            self.nonspecific_shape * each,
            self.hidden_light,
            self.exposure * each,
            (self.stay / 0.5).clip(max=1) * each,
            (self.rounds < FINDING_SHIFTS) * each,
            joint.sum(0).swapaxes(0, 1),
            joint / joint.sum(0),
            self._lingering(known)[..., None, :] * each,
        )

    def _floored(self, height: Array, known: Known) -> Array:
        return np.maximum(height, DIMMEST * self.width * known.height_error)

    def _lingering(self, known: Known) -> Array:
        """(kind, 4, channel). Arrivals balance departures at the learned density."""
        outer, inner = self.density * self.cell**2
        spots = inner * INNER.sum() + outer * (CELLS - INNER.sum())
        taken = -np.expm1(-spots)
        stay = np.vstack([0 * self.stay, self.stay ** known.steps[:, None]])
        arrive = (taken * (1 - stay) / (1 - taken * stay)).clip(max=0.99)
        return np.stack([stay, arrive * inner / spots, arrive * outer / spots, arrive], 1)

    def updated(self, t: Tallies, known: Known) -> "Learned":
        changes: dict[str, Any] = {"rounds": self.rounds + 1, "variances": {}}
        for part in (self._chain, self._places, self._width, self._nonspecific, self._heights):
            changes |= part(t, known, changes["variances"])
        changes["hidden_light"] = t.hidden_light / t.frames.clip(1)
        if self.rounds >= FULL_STEPS:
            for name in changes.keys() - {"rounds", "variances"}:
                changes[name] = DAMPING * getattr(self, name) + (1 - DAMPING) * changes[name]
        return replace(self, **changes)

    def _chain(self, t: Tallies, known: Known, variances: Found) -> Found:
        def by_group(values: Array) -> Array:
            return np.stack([values[~known.on_target].sum(0), values[known.on_target].sum(0)])

        # The pseudo-counts are small, so that binding which does not exceed chance dies away.
        on = (by_group(t.binds) + 0.01) / (by_group(t.binds + t.stays_unbound) + 1)
        off = (t.leaves.sum(0) + 0.5) / ((t.leaves + t.stays_bound).sum(0) + 1) + 0 * on
        events, bound, frames = map(by_group, (t.binds + t.starts_bound, t.bound, t.frames))
        pi = (bound + 0.01) / (frames + 0.02).clip(1)
        starts = (by_group(t.starts_bound) + pi) / (by_group(1.0 * (t.frames > 0)) + 1)
        if self.rounds < CONTROLS_FROM:
            on[0], starts[0] = self.on[0], self.starts_bound[0]
        partial = Frame.of(on, off).filled[..., [BRIEF, MOSTLY], :, :].sum((-3, -2, -1))
        entering = np.stack([by_group(t.frames - t.enters_bound), by_group(t.enters_bound)], -1)
        expected = (partial * entering).sum((0, 2))
        exposure = ((t.partial.sum(0) + 0.5) / (expected + 1)).clip(1e-3, 1 - 1e-3)
        if self.rounds < FULL_STEPS:  # EM would creep up on a full exposure, so it steps twice
            exposure = np.maximum(exposure, 2 * exposure - self.exposure).clip(max=1 - 1e-3)
        variances["exposure"] = 1 / (t.partial.sum(0) + 0.5)
        return {
            "on": on.clip(1e-7, 1 - 1e-4),
            "off": off.clip(1e-7, 1 - 1e-4),
            "pi": pi,
            "p_binding": self._beats_chance(events, bound, frames, known),
            "starts_bound": starts.clip(1e-7, 1 - 1e-7),
            "exposure": exposure,
        }

    def _beats_chance(self, events: Array, bound: Array, frames: Array, known: Known) -> Array:
        """From a likelihood-ratio test of the targets' events against the controls'.

        There may be few controls or none, so as many frames again as the targets have stand in,
        with the nonspecific spots that arrive near enough to a target to pass for its binder. That
        is further for a dim one that lingers, as the chain follows only one of those at a time.
        """
        snr = self.nonspecific_height / (self.width * np.median(known.height_error, 0))
        spread = (
            self.shift_sd**2 + self.jitter**2 + self.width**2 * self.stay / (1 + (snr / 4) ** 4)
        )
        chance = self.density[1] * (1 - self.stay) * (2 * np.pi * spread + self.cell**2)
        # Controls speak alone once their own rate has stopped climbing, and only of dwells. Events
        # of one frame are each too doubtful to be counted, and for them `chance` is exact.
        climbing = events[0] > CLIMBING * (self.on[0] * frames[0] + 0.5)
        events = np.maximum(events, bound * (1 - self.stay))  # a long one is worth several
        stand_ins = np.maximum(chance, events[0] / frames[0].clip(1)) * frames[1]

        def gain(false: Array, span: Array) -> Array:
            counts, spans = np.stack([false, events[1]]) + 1e-9, np.stack([span, frames[1]]) + 1e-9
            rates = counts / spans
            gain = (counts * np.log(rates * spans.sum(0) / counts.sum(0))).sum(0)
            return np.where(rates[1] > rates[0], gain, -gain)

        with_both = gain(events[0] + stand_ins, frames.sum(0)) - EVEN_ODDS[0]
        alone = gain(events[0], frames[0]) - EVEN_ODDS[1]
        speaks = (
            ~climbing
            & (self.memory > 0.5)
            & (self.rounds > CONTROLS_FROM + 1)
            & (alone > with_both)
        )
        return 0.5 + 0.5 * np.tanh(np.where(speaks, alone, with_both))

    def _places(self, t: Tallies, known: Known, variances: Found) -> Found:
        """Each shift is Normal about the channel's mean shift, which is Normal(0, width^2 / 4)."""
        precision, width = t.x_u + 1e-12, self.width.mean()
        measured = self.shift + np.stack([t.x_ux, t.x_uy]) / precision
        spread = self.shift_sd**2
        for _ in range(5):
            weight = known.on_target[:, None] / (1 / precision + spread)
            mean = (weight * measured).sum(1) / (weight.sum(0) + 4 / self.width**2)
            excess = ((measured - mean[:, None]) ** 2).mean(0) - 1 / precision
            spread, doubt = _variance(
                weight**2, weight**2 * excess, 0.3 * self.width, spread, axes=2
            )
            least = FIRST_SHIFT_SD if self.rounds < FINDING_SHIFTS else 0.02
            spread = spread.clip((least * self.width) ** 2, (1.5 * self.width) ** 2)
        # Real binding holds a target's shift in place, so that it cannot wander to false events.
        # A control's is held as firmly as the typical target's.
        targets = precision[known.on_target] if known.on_target.any() else precision
        held = 1 / spread + np.median(targets, 0) * ~known.on_target[:, None]
        variance = 1 / (precision + held)
        shift = variance * (precision * measured + held * mean[:, None])

        moved = shift - self.shift
        excess = t.x_uu_excess - moved[0] * t.x_uux - moved[1] * t.x_uuy
        excess = excess + t.x_uu * ((moved**2).mean(0) + variance)
        sums = t.x_uu[known.on_target].ravel(), excess[known.on_target].ravel()
        square, error = _variance(*sums, 0.15 * width, self.jitter[0] ** 2, axes=2)
        # The prior Exponential(rate) has the slope -rate / 2s in s^2.
        square = square - error * known.priors.proximity_rate / (2 * self.jitter)
        jitter = np.sqrt(square.clip(self.jitter**2 / 2)).clip(0.02 * width, known.side / 4)
        if self.p_binding.max() < 0.5:  # with nothing bound, it would grow to take in any spot
            jitter = np.minimum(jitter, np.maximum(0.8 * self.jitter, FIRST_JITTER * width))
        variances |= {"shift_sd": doubt / spread**2 / 4, "jitter": error / jitter**4 / 4}
        found = {"shift": shift, "shift_variance": variance, "mean_shift": mean}
        return found | {"shift_sd": np.sqrt(spread), "jitter": jitter}

    def _width(self, t: Tallies, known: Known, variances: Found) -> Found:
        variances["width"] = 1 / (t.w_u.sum(0) + 1000)  # the fitted spots' width is good to 3%
        step = (t.w_uw.sum(0) * variances["width"]).clip(-0.1, 0.1)
        return {"width": (self.width * np.exp(step)).clip(*known.width_limits)}

    def _nonspecific(self, t: Tallies, known: Known, variances: Found) -> Found:
        cells = np.array([[CELLS - INNER.sum()], [INNER.sum()]])
        spots = np.stack([t.grid_spots - t.inner_spots, t.inner_spots])
        area = t.frames * cells[..., None] * self.cell**2
        prior = known.priors.lamda_rate * (known.side + 1) ** 2
        density = (spots.sum(1).clip(0) + 1) / (area.sum(1) + prior)
        # What is reported leaves out the AOIs that another target's binder may light. The rim draws
        # dim spots from both its sides, so it counts by half.
        clear = known.clearance > (GRID / 2**0.5 * self.cell + self.width).max()
        clear = (clear | (clear.mean() < FEWEST_CLEAR))[:, None] * np.array([[[0.5]], [[1]]])
        counted, searched = (spots * clear).sum((0, 1)).clip(0) + 1, (area * clear).sum((0, 1))
        stay = ((t.stayed.sum(0) + 0.05) / (t.could_stay.sum(0) + 1)).clip(1e-3, 1 - 1e-4)
        if self.rounds < FINDING_SHIFTS:
            stay = 0 * stay + 0.6 * (self.rounds + 1 == FINDING_SHIFTS)
        variances["density"] = (1 + stay) / (1 - stay) / counted
        variances["stay"] = (1 - stay) / (t.stayed.sum(0) + 0.5)
        return {"density": density, "clear_density": counted / (searched + prior), "stay": stay}

    def _heights(self, t: Tallies, known: Known, variances: Found) -> Found:
        """log height = log mean + power x log light + Normal(0, spread^2), for each AOI."""
        if not known.learns_heights:
            return {}
        light, precision, spread = known.log_light, t.h_u + 1e-12, self.height_spread**2
        measured = np.log(self.height) + (t.h_uh / precision - 1).clip(-0.4, 0.6)
        design = np.stack([np.ones_like(light), light])
        prior = np.array([NONSPECIFIC_RATIO_SD, LIGHT_POWER_SD]) ** -2
        centre = np.stack([np.log(self.nonspecific_height), np.ones_like(spread)], -1)
        for _ in range(5):
            weight = 1 / (1 / precision + spread)
            normal = np.einsum("iac,jac->cij", design * weight, design) + np.diag(prior)
            pull = np.einsum("iac,ac->ci", design, weight * measured) + prior * centre
            mean, power = np.linalg.solve(normal, pull[..., None])[..., 0].T
            line = mean + power * light
            excess = (measured - line) ** 2 - 1 / precision
            spread = _variance(weight**2, weight**2 * excess, 0.15, spread)[0].clip(1e-4, 1)
        trust = spread / (1 / precision + spread)
        height = self._floored(np.exp(line + trust * (measured - line)), known)
        shape, doubt = _shape(t.h_uu, t.h_uuh, t.h_uu_excess, height / self.height)

        pull = (t.n_uh - t.n_u).sum(0) + prior[0] * (mean - np.log(self.nonspecific_height))
        growth = np.exp((pull / (t.n_u.sum(0) + prior[0])).clip(-0.3, 0.3))
        other_shape, _ = _shape(t.n_uu, t.n_uuh, t.n_uu_excess, growth)
        variances |= {"mean_height": np.linalg.inv(normal)[:, 0, 0], "height_shape": doubt}
        return {
            "height": height,
            "mean_height": np.exp(mean),
            "light_power": power,
            "height_spread": np.sqrt(spread),
            "height_shape": shape,
            "nonspecific_height": self.nonspecific_height * growth,
            # With the lighter tail, they would leave an aggregate to the specific spot.
            "nonspecific_shape": np.minimum(other_shape, shape),
        }


def _variance(
    weight: Array, excess: Array, usual_sd: Any, now: Any = 0, axes: int = 1
) -> tuple[Array, Array]:
    """A variance, and its own variance, from sums over the first axis of u^2 and of u^2 times a
    squared error less the measurement's variance. Its prior is wide, about `usual_sd`, and wider
    if the variance is `now` larger."""
    prior = 1 / axes / (4 * (usual_sd**2 + now)) ** 2
    total = weight.sum(0) + prior
    return (excess.sum(0) + prior * usual_sd**2) / total, 2 / axes / total


def _shape(uu: Array, uuh: Array, excess: Array, mean: Array) -> tuple[Array, Array]:
    """A Gamma's shape and the variance of its log, once the heights' mean has become `mean`."""
    excess = (excess - 2 * (mean - 1) * (uuh - uu) + (mean - 1) ** 2 * uu) / mean**2
    square, error = _variance(uu, excess, 0.3)
    square = square.clip(1 / SHAPES[1], 1 / SHAPES[0])
    return 1 / square, error / square**2
