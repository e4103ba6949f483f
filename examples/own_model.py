"""Change one prior of cosmos, and fit the result as usual."""

import pyro.distributions as dist

import spotfuse
from spotfuse.model import with_priors

data = spotfuse.simulate(aois=4, controls=2, frames=100, height=600, pi=0.3)

# These spots are far dimmer than the paper's HalfNormal(10000) expects. Say so:
program = with_priors(height=dist.LogNormal(6.4, 0.3))

paper, own = spotfuse.fit(data, model="cosmos"), spotfuse.fit(data, program=program)
for name, fit in {"the paper's prior": paper, "a LogNormal": own}.items():
    print(f"with {name}, the calls have an MCC of {fit.summary()['mean']['mcc']:.2f}")
