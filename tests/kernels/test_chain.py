"""Forward-backward, against dense matrices and their derivatives."""

import pytest
import torch
from record_checks import EDGES, chain_problem, check_chain

from spotfuse.kernels.chain.operator import forward_backward


@pytest.mark.parametrize("places", [1, 6])
def test_the_posteriors_are_the_references_derivatives(device, places):
    check_chain(device, "auto", places)


def test_float64_on_a_cpu():
    check_chain("cpu", "auto", 1, torch.float64)


def test_a_long_record_with_states_ruled_out_stays_finite():
    evidence, transition, kind, spot = chain_problem(6, frames=20_000, records=2)
    evidence = evidence.where(evidence > 0.01, 1e-20)
    asked = {"slopes": True, "groups": [edge.shows for edge in EDGES]}
    paths = forward_backward(evidence, EDGES, transition, kind, **spot, **asked)
    assert all(each.isfinite().all() for each in (paths.scale, paths.slopes, paths.spots))
    torch.testing.assert_close(paths.moves.sum(0), torch.ones(20_000, 2), atol=5e-3, rtol=0)
