"""Your own Pyro model over SpotImage: one spot on the target, with a LogNormal height."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal

import spotfuse
from spotfuse.model import SpotImage

pyro.set_rng_seed(0)
data = spotfuse.simulate(aois=4, controls=0, frames=100, pi=0.3, lamda=0, proximity=0.01)
images, target = data.images.flatten(0, 2), data.xy.flatten(0, 2).float()
width = torch.full((len(images), 1), 1.4)


def model():
    gain = pyro.sample("gain", dist.LogNormal(2.0, 0.5))
    background = pyro.sample("background", dist.LogNormal(5.0, 0.5))
    height = pyro.sample("height", dist.LogNormal(7.5, 1.0))
    pi = pyro.sample("pi", dist.Beta(2.0, 2.0))
    with pyro.plate("images", len(images)):
        bound = pyro.sample("bound", dist.Bernoulli(pi), infer={"enumerate": "parallel"})
        spot = height.expand_as(width), width, target[:, :1], target[:, 1:]  # each (image, spot)
        image = SpotImage(background, *spot, gain, data.offset, [bound], data.side)
        pyro.sample("image", image, obs=images)


guide = AutoNormal(
    pyro.poutine.block(model, hide=["bound"]),
    init_loc_fn=pyro.infer.autoguide.init_to_mean,
    init_scale=0.01,
)
optimiser = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.99})
svi = SVI(model, guide, optimiser, TraceEnum_ELBO(max_plate_nesting=1))
for _ in range(200):
    svi.step()

estimates = {name: value.item() for name, value in guide.median().items()}
print(", ".join(f"{name} {value:.4g}" for name, value in estimates.items()))
