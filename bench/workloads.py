"""The data and the timed pieces of work that the speed benchmarks share."""

import statistics
import time

import pyro
import torch
from pyro.infer import SVI, TraceEnum_ELBO

import spotfuse
from spotfuse import model
from spotfuse.data import camera_offset
from spotfuse.kernels import ImageGuide, image_elbo, image_log_prob
from spotfuse.kernels.likelihood import reference

# The paper's data set A (Ordabayev et al. 2022), which took Tapqir 87,800 steps of 5,120 images.
SET_A = {"aois": 331, "controls": 526, "frames": 790, "height": 1700, "background": 280}
SET_A |= {"gain": 6.6, "pi": 0.1, "lamda": 0.3, "proximity": 0.55}
TAPQIR_STEPS = 87_800


def set_a(**changes):
    return spotfuse.simulate(**{"offset": camera_offset(), **SET_A, **changes})


def count(data):
    return data.images.shape[:3].numel()


def wait(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()


def seconds(work, device, budget=1.0, warm_up=2):
    """The median time of one call. Short calls are queued several at a time, as in real use."""

    def timed(calls):
        wait(device)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        wait(device)
        return (time.perf_counter() - started) / calls

    once = [timed(1) for _ in range(warm_up)][-1]
    calls = max(1, int(budget / 10 / once))
    return statistics.median(timed(calls) for _ in range(max(3, min(9, int(budget / once)))))


def fit_step(data, device, exact=False, **options):
    """One pass of the fit loop as a callable: Pyro, the kernels and the optimiser."""
    fitter = spotfuse.Fitter(data, device, passes=10**6, model="cosmos", **options)
    fitter.loop.schedule.proposes = lambda done: False  # `fit`'s time includes them
    if exact:
        rule = fitter.model.rule
        rule.camera = rule.camera._replace(offset=data.offset)
        fitter.workload.change(offset=data.offset)
    return fitter.step


def stock_svi_step(data, device):
    """The site-by-site program under Pyro's own SVI and Adam, on all of `data`."""
    inputs = spotfuse.prepare(data, device)
    pyro.clear_param_store()
    elbo = TraceEnum_ELBO(max_plate_nesting=3)
    svi = SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.005}), elbo)
    return lambda: svi.step(inputs)


def likelihood(data, device, offset, compiled_reference=False):
    """`image_log_prob` forward and backward on all of `data`, at the start values."""
    inputs = spotfuse.prepare(data, device)
    q = ImageGuide.unpack(inputs.start["q_images"], inputs.side, inputs.priors.width_limits)
    x, y = q.x_mean + inputs.xy[..., :1], q.y_mean + inputs.xy[..., 1:]
    fields = [each.flatten(0, 2) for each in (q.background_mean, q.height_mean, q.width_mean, x, y)]
    fields.append(inputs.start["q_gain"][0].exp().float())
    leaves = [
        field.clone(memory_format=torch.contiguous_format).requires_grad_() for field in fields
    ]
    images = inputs.images.flatten(0, 2)
    cotangent = torch.rand(len(images), 2**inputs.spots, device=images.device)

    def fused():
        return image_log_prob(images, *leaves, offset)

    def plain():  # float32, and not in chunks, so that the compiler can fuse all it likes
        gain = leaves[5].expand(len(images))
        return reference.image_log_prob(images, *leaves[:5], gain, offset)

    forward = fused
    if compiled_reference:
        images = images.float()
        reference.TERMS_PER_CHUNK[images.device.type] = 1 << 40
        offset.rules(images.device)
        forward = torch.compile(plain, fullgraph=True, dynamic=False)
    return lambda: torch.autograd.grad(forward(), leaves, cotangent)


def elbo(data, device):
    """The inputs, and `image_elbo` with its partial derivatives on them, at the start values."""
    inputs = spotfuse.prepare(data, device)
    guide = inputs.start["q_images"].requires_grad_()
    parents = {name: SET_A[name] for name in ("gain", "proximity", "pi", "lamda")}
    parents |= {"background_mean": 280.0, "background_sd": 1.0}
    parents["key"] = torch.tensor([0, 0], device=device)
    return inputs, lambda: image_elbo(inputs.images, inputs.xy, guide, inputs.offset, **parents)


def some_images(data, images):
    """About this many images: whole AOIs, spread over targets and controls."""
    aois, frames, channels = data.shape
    return data.select(slice(None, None, -(-aois // max(1, round(images / frames / channels)))))
