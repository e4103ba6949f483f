"""cosmos as the fit loop sees it."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spotfuse.errors import InputError
from spotfuse.kernels import keyed_gamma, natural_step, theta_probs
from spotfuse.kernels.guide import column_count
from spotfuse.kernels.offset import demanding_images
from spotfuse.model.camera import Camera, OffsetRule
from spotfuse.model.cosmos import (
    compact,
    pacing,
    program,
    proposals,
    start,
    trials,
    updates,
    visits,
)
from spotfuse.model.cosmos.own_programs import Traced
from spotfuse.model.distributions import AffineBeta, Gamma
from spotfuse.model.interface import Chunk, Chunks, Footprint, Pacing, Summary
from spotfuse.model.objective import Objective
from spotfuse.model.optimiser import Globals, adam_step, global_parameter
from spotfuse.model.settings import Priors, Settings
from spotfuse.model.variables import VARIABLES

PROGRAMS = {
    "fused": (program.fused_model, program.fused_guide),
    "sites": (program.model, program.guide),
}
MOST_WIDENING = 200.0  # of the variance that is reported for the proximity
THETA_DRAWS, SITE_THETA_DRAWS = 128, 64
THETA_STEPS, GLOBAL_STEP = 1 << 31, 3 << 30  # steps of the noise that no pass reaches


class Cosmos:
    """See `interface.Model`."""

    calibrates = False

    @staticmethod
    def footprint(settings: Settings) -> Footprint:
        spots, columns = settings.spots or 2, column_count(settings.spots or 2)
        # A fused chunk on a CPU stays below the size at which malloc returns pages.
        working, chunk = 8 * columns + 130, {"cpu": 70e6, "cuda": 1.2e9}
        if settings.program != "fused":
            working, chunk = 2000 * (2**spots + spots), {"cpu": 400e6, "cuda": 16e9}
        if not isinstance(settings.program, str):  # its parameters may span the AOIs
            chunk = dict.fromkeys(chunk, 1e18)
        state, picks = 4 * columns + 6, pacing.skips_images(settings)
        return Footprint(state, working, 40 + 68 * spots, 300 * spots, chunk, picks=picks)

    def __init__(self, chunks: Chunks, settings: Settings) -> None:
        self.chunks, self.settings, chosen = chunks, settings, settings.program
        self.replayable, self.own = chosen == "fused", not isinstance(chosen, str)
        pair = PROGRAMS[chosen] if isinstance(chosen, str) else chosen
        self.objective = Objective(pair, chunks.aois, chunks.device, self.replayable, self.own)
        stepped = compact.compact_model, compact.compact_guide
        self.compact = Objective(stepped, chunks.aois, chunks.device, fused=True, own=False)
        self.rate = torch.zeros((), dtype=torch.float32, device=chunks.device)
        self.camera_rate = self.rate.clone()
        self.most_lengthening = torch.ones((), dtype=torch.float64, device=chunks.device)
        self.turn = torch.zeros((), dtype=torch.uint8, device=chunks.device)
        self.skips = pacing.skips_images(settings)
        self.sizes: dict[int, int] = {}  # of each chunk's partial visits, by its first AOI
        self.pads = chunks.device.type != "cpu"  # its partial visits to those sizes
        self.held = torch.zeros(2, dtype=torch.float64, device=chunks.device)  # `follow`'s counts
        self.moments: dict[str, Tensor] = {}
        self.unused: list[str] = []  # globals that a user's program leaves out
        self._survey()

    def _survey(self) -> None:
        chunks = self.chunks
        found = [
            (start.measure_noise(inputs).cpu(), demanding_images(inputs.images, inputs.usable))
            for inputs in (chunk.inputs for chunk in chunks)
        ]
        noise, sample = map(torch.cat, zip(*chunks.gather(found), strict=True))
        camera = start.rough_camera(noise, chunks.inputs)
        self._configure(camera)
        height_noise = start.height_noise(noise, chunks.inputs)
        camera = camera._replace(gain=self._earlier().get("gain", camera.gain))
        self.rule = OffsetRule(camera, demanding_images(sample))
        chunks.change(height_noise=height_noise.to(chunks.device), offset=self.rule.camera.offset)

    def _earlier(self) -> dict[str, Any]:
        """An earlier fit's means. One that calibrated several channels has a gain for each."""
        means = dict(self.settings.start or {})
        if gains := means.pop("gain", None):
            means |= {} if self.chunks.inputs.known_gain else {"gain": float(np.nanmean(gains))}
        return means

    def _configure(self, camera: Camera) -> None:
        settings = self.settings
        priors = Priors(**settings.priors)
        self.chunks.change(priors=priors, spots=settings.spots, learned=settings.learned)

    @property
    def camera(self) -> Camera:
        return self.rule.camera._replace(gain=float(self.globals.named["q_gain"][0].exp()))

    @property
    def pacing(self) -> Pacing:
        return pacing.choose(self.settings, self.held, self.globals.named["q_lamda"])

    def identity(self) -> dict[str, Any]:
        """A user's program is known by what it computes at the start values, not by its name."""
        if not self.own:
            return {}
        self.start()
        found = []
        for chunk in self.chunks:
            with self.objective.supplying(chunk, self.globals.named | chunk.state, at_means=True):
                found.append(Traced(self.objective.program, chunk.inputs).log_probs())
        totals: Counter[str] = Counter()
        for each in self.chunks.gather(found):
            totals.update(each)
        return {"sites": [*totals], "model": torch.tensor([*totals.values()], dtype=torch.float64)}

    def start(self) -> None:
        chunks, inputs, camera, counts = self.chunks, self.chunks.inputs, self.rule.camera, []
        for chunk in chunks:
            chunk.state |= start.local_start(chunk.inputs, camera)
            if self.skips:
                chunk.state["elbo"] = chunk.inputs.xy.new_zeros(chunk.inputs.usable.shape)
            counts.append(start.tallies(chunk.inputs, chunk.state["q_images"]).cpu())
        totals = torch.cat(chunks.gather(counts)).sum(0).to(chunks.device)
        values = start.global_start(totals, camera.gain, inputs)
        for name, given in self._earlier().items():
            mean, limits = totals.new_tensor(given), VARIABLES[name].limits
            if mean.ndim and len(mean) != len(totals):
                raise InputError(
                    f"the start has {len(mean)} channels, but the data has {len(totals)}"
                )
            mean = mean.clamp(max=0.999 * limits(inputs)[1]) if limits else mean
            # Its width belongs to the earlier data.
            values[f"q_{name}"][..., 0] = global_parameter(name, mean, 3.0, inputs)[..., 0]
        self.globals = Globals(inputs, values)
        for chunk in chunks if self.own else ():
            shared = {name: value.clone().requires_grad_() for name, value in values.items()}
            with torch.enable_grad(), self.objective.supplying(chunk, shared | chunk.state):
                traced = Traced(self.objective.program, chunk.inputs)
                self.unused = traced.unused([*self.globals.guides(inputs)])

    def state(self) -> dict[str, Any]:
        return {
            "globals": {name: value.clone() for name, value in self.globals.named.items()},
            "extra": self.objective.extra,
            "moments": self.moments,
            "held": self.held,
            "last_step": self.globals.last_step,
            "offset": self.rule.state,
        }

    def restore(self, state: dict[str, Any]) -> None:
        values, self.objective.extra, self.moments = (
            {name: value.to(self.chunks.device, copy=True) for name, value in state[part].items()}
            for part in ("globals", "extra", "moments")
        )
        self.globals = Globals(self.chunks.inputs, values)
        self.globals.last_step.copy_(state["last_step"])
        self.held.copy_(state["held"])
        self.rule.restore(*state["offset"])
        self.chunks.change(offset=self.rule.camera.offset)

    def pace(self, done: int, rate: float, whole: int) -> bool:
        self.done, self.whole = done, whole > 0
        self.rate.fill_(rate)
        self.turn.fill_(done // 2 % visits.EMPTY)
        # Only the fused kernel's gradient in the proximity is quiet enough for long steps.
        lengthens = self.replayable and done >= pacing.SETTLED
        self.most_lengthening.fill_(pacing.MOST_LENGTHENING if lengthens else 1)
        rates = self.globals.split(self.globals.pace[0, :, None].fill_(rate))
        # Every pixel bears on the gain and the backgrounds, so a part of them would shake those.
        self.camera_rate.fill_(
            pacing.camera_rate(done, whole) if self.skips and done >= 2 else rate
        )
        rates["q_gain"].copy_(self.camera_rate)
        for name in self.unused:
            rates[f"q_{name}"].zero_()
        due = done == pacing.WHOLE or (done and done % pacing.USUAL.check_every == 0)
        return bool(self.skips and due and self._assign_periods())

    def _assign_periods(self) -> bool:
        before, proximity = dict(self.sizes), self.globals.guides(self.chunks.inputs)["proximity"]
        for chunk in self.chunks:
            size, first = visits.assign_periods(chunk, proximity.mean), chunk.rows.start
            if not size <= self.sizes.get(first, 0) <= 1.1 * size:
                self.sizes[first] = int(1.02 * size)  # with some to spare, so that graphs last
        return self.sizes != before

    def update(self, chunk: Chunk) -> dict[str, Tensor]:
        shared, steps = self.globals.named, self.globals.split(self.globals.last_step)
        if self.whole:
            visit = visits.Visit(chunk)
        else:
            size = self.sizes[chunk.rows.start] if self.pads else None
            visit = visits.PartialVisit(chunk, self.turn, size)
        held = updates.follow(visit, shared["q_proximity"], steps["q_proximity"])
        local = {"q_aois": chunk.state["q_aois"], "q_images": visit.guide}
        if self.replayable:
            given = local | {"q_globals": self.globals.values}
            elbo, slopes = self.compact.gradients(chunk, given, [], visit, self.chunks.aois)
        else:
            elbo, slopes = self.objective.gradients(chunk, shared | local, self.unused)
            slopes["q_globals"] = torch.cat([slopes[name].view(-1, 2) for name in shared])
        natural_step(visit.guide, slopes["q_images"], self.rate, chunk.inputs.side)
        if self.whole:
            updates.step_backgrounds(chunk, slopes["q_aois"], shared["q_gain"], self.camera_rate)
        sums = {
            "elbo": elbo,
            "visits": visit.finish(),
            "held": held,
            "globals": slopes["q_globals"],
        }
        return sums | {f"extra {name}": slopes[name] for name in self.objective.extra}

    def update_shared(self, sums: dict[str, Tensor]) -> None:
        times = updates.lengthening(self.held.copy_(sums["held"]), self.most_lengthening)
        self.globals.split(self.globals.pace[1, :, None])["q_proximity"].copy_(times)
        self.globals.step(sums["globals"])
        for name, value in self.objective.extra.items():
            moments = self.moments.setdefault(name, value.new_zeros(2, *value.shape))
            adam_step(value, sums[f"extra {name}"].to(value.dtype), moments, self.done, self.rate)

    def above(self, chunk: Chunk) -> dict[str, Tensor]:
        """The means of the variables above the chunk's images."""
        means = {name: each.mean for name, each in self.globals.guides(chunk.inputs).items()}
        q_aois, q_gain = chunk.state["q_aois"], self.globals.named["q_gain"]
        return means | program.background_point(q_aois, q_gain, chunk.inputs)

    def propose(self, chunk: Chunk, done: int) -> int:
        arguments = chunk.inputs, chunk.state["q_images"], self.above(chunk), done
        if not self.own:
            if "height" not in chunk.inputs.learned:
                proposals.blur_unlikely(*arguments[:2], arguments[2]["lamda"])
            bar = pacing.proposal_bar(self.pacing, done)
            return 0 if bar is None else trials.try_proposals(*arguments, bar=bar)

        def elbo(guide: Tensor) -> Tensor:
            parameters = self.globals.named | chunk.state | {"q_images": guide}
            with self.objective.supplying(chunk, parameters):
                return Traced(self.objective.program, chunk.inputs).image_elbos()

        return trials.try_under(elbo, *arguments)

    def trace(self) -> Tensor:
        return self.globals.values.flatten()

    def is_still(self, latest: Tensor, change: Tensor, jitter: Tensor) -> bool:
        return self.globals.are_still(latest, change, jitter)

    def review(self, thorough: bool) -> bool:
        nodes, gain = self.rule.state[0], self.camera.gain
        if thorough or self.rule.is_stale(gain):
            self.rule.measure(gain)
        if changed := self.rule.state[0] != nodes:
            self.chunks.change(offset=self.rule.camera.offset)
        return changed

    def refine(self) -> bool:
        return True

    def begin_summary(self) -> None:
        """Each chunk's summary stands alone."""

    def elbo(self, chunk: Chunk, particles: int) -> Tensor:
        # Asking for a gradient picks the kernel that the passes ran: no second one is compiled.
        guide = {"q_images": chunk.state["q_images"].detach().requires_grad_()}
        with torch.set_grad_enabled(self.replayable):
            parameters = self.globals.named | chunk.state | guide
            return self.objective.elbo(chunk, parameters, 1 if self.own else particles).detach()

    def summarise(self, chunk: Chunk) -> Summary:
        inputs, guide = chunk.inputs, chunk.state["q_images"]
        probs, prior = self._theta(chunk) if self.replayable else self._theta_from_sites(chunk)
        others = {"prior_log_odds": prior.logit().expand(inputs.usable.shape).float()}
        return Summary(guide, probs.log().float(), others | self._backgrounds(chunk))

    def _backgrounds(self, chunk: Chunk) -> dict[str, Tensor]:
        above, used = self.above(chunk), chunk.inputs.aoi_frames > 0
        return {n: v.where(used, math.nan)[:, 0] for n, v in above.items() if v.ndim == 3}

    def _theta(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """p(theta | image), and the prior that it holds: the mean of these same draws of pi."""
        inputs, key, draws = chunk.inputs, self.chunks.key, {}
        key[1] = GLOBAL_STEP
        guides = self.globals.guides(inputs, self.globals.values.repeat(THETA_DRAWS, 1, 1))
        for number, (name, guide) in enumerate(guides.items()):
            noise = keyed_gamma(torch.stack(guide.gamma_shapes()), key, number)
            draws[name] = guide.from_unit_gammas(noise.unbind())
        key[1] = THETA_STEPS
        given = {name: draws[name] for name in ("proximity", "pi", "lamda")}
        given |= {"key": key, "on_target": inputs.on_target[:, None, None], "index": inputs.index}
        return theta_probs(chunk.state["q_images"], inputs.side, **given), draws["pi"].mean(0)

    def _theta_from_sites(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        probs = prior = chunk.inputs.number(0.0)
        for draw in range(SITE_THETA_DRAWS):
            self.chunks.key[1] = THETA_STEPS + draw
            with self.objective.supplying(chunk, self.globals.named | chunk.state):
                found = Traced(self.objective.program, chunk.inputs).theta(chunk.state["q_images"])
            probs, prior = probs + found[0], prior + found[1]
        return probs / SITE_THETA_DRAWS, prior / SITE_THETA_DRAWS

    def estimates(self, bound: Tensor, on_target: Tensor) -> dict[str, Gamma | AffineBeta]:
        found = self.globals.guides(self.chunks.inputs)
        narrow, widening = found["proximity"], updates.lengthening(self.held, MOST_WIDENING)
        size = 2 + (narrow.concentration - 2) / widening
        found["proximity"] = AffineBeta(narrow.mean, size, narrow.low, narrow.high)
        found |= {name: Gamma(*[found[name].mean * math.nan] * 2) for name in self.unused}
        if "pi" in self.unused:  # it is still the share that is bound
            found["pi"] = AffineBeta((bound + 0.5) / (on_target + 1), on_target + 1, 0.0, 1.0)
        return found

    def traces(self, history: Tensor) -> dict[str, Tensor]:
        values = history.unflatten(1, (-1, 2)).to(self.chunks.device)
        guides = self.globals.guides(self.chunks.inputs, values)
        return {name: guide.mean for name, guide in guides.items() if name not in self.unused}

    def facts(self) -> dict[str, Any]:
        return {
            "spots": self.chunks.inputs.spots,
            "priors_used": asdict(self.chunks.inputs.priors),
            "proximity_widening": math.sqrt(updates.lengthening(self.held, MOST_WIDENING)),
            "offset_nodes": self.rule.state[0],
            "offset_error": self.rule.state[1],
        }
