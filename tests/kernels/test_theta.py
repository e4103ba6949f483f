"""`theta_probs` against the float64 reference, on the same noise."""

from dataclasses import replace

import pytest
import torch
from scenes import make_guided_scene

from spotfuse.kernels.guide import spot_count


@pytest.mark.parametrize(
    "settings",
    [{}, {"side": 5, "spots": 1}, {"side": 9, "spots": 3}, {"concentration": 1e7}],
    ids=str,
)
def test_theta_probs_match_the_reference_in_relative_terms(device, settings):
    scene = make_guided_scene(**settings)
    probs, expected = scene.theta(device), scene.theta(dtype=torch.float64)
    assert probs.shape == (37, spot_count(scene.guide) + 1)
    torch.testing.assert_close(probs.double(), expected, rtol=2e-3, atol=1e-35)
    torch.testing.assert_close(probs.sum(-1), torch.ones(37), rtol=0, atol=1e-5)
    assert not probs[~scene.on_target, 1:].any() and probs[scene.on_target, 1].max() > 0.5


def test_theta_is_zero_where_every_image_is_a_control(device):
    scene = replace(make_guided_scene(), on_target=torch.tensor(False))
    assert scene.theta(device).tolist() == [[1, 0, 0]] * 37


def test_the_thread_count_changes_no_bit():
    scene, before, results = make_guided_scene(2500), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(scene.theta())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
