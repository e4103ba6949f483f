import os
import runpy
from pathlib import Path

import pyro
import pytest
import torch
from pyro.util import get_rng_state, set_rng_state

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """An example's variables once it has run. None of them writes a file."""
    monkeypatch.chdir(tmp_path)
    state = get_rng_state()
    with pyro.get_param_store().scope(), torch.random.fork_rng([]):
        yield lambda name: runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    set_rng_state(state)
    assert not os.listdir()


def test_crops_in_memory_become_p_specific(run):
    found = run("crops_in_memory.py")
    assert found["p_specific"].shape == (8, 200) and found["agreement"] > 0.995


def test_a_network_learns_to_locate_spots_through_the_likelihood(run):
    found = run("train_network.py")
    assert found["error"] < 0.25 * found["true_x"].std()


def test_a_users_own_model_recovers_the_truth(run):
    found = run("spot_image_svi.py")
    truth = {"gain": 7, "background": 150, "height": 3000, "pi": found["data"].labels.mean()}
    assert found["estimates"] == pytest.approx(truth, rel=0.05)


@pytest.mark.slow
def test_a_changed_prior_finds_dim_spots(run):
    found = run("own_model.py")
    assert found["own"].summary()["mean"]["mcc"] > found["paper"].summary()["mean"]["mcc"] + 0.15
