"""Checks of the Triton kernels for `TRITON_INTERPRET=1 python tests/interpreted.py [NAME]...`.

Triton reads that switch on import. The interpreter's time goes with the pixels in an image and
the terms in its sum, not with the number of images.
"""

import sys
from dataclasses import replace
from functools import partial

import torch
from record_checks import check_chain, check_evidence
from scenes import (
    Scene,
    assert_results_match,
    make_guided_scene,
    make_scene,
    real_offset,
    tapqir_case,
)
from step_formulas import check_follow_proximity, check_natural_step

from spotfuse.kernels import Offset, keyed_gamma

RULE, FEW_BINS = real_offset().with_nodes(3), Offset([85, 87, 88.5, 90, 94], [1, 3, 5, 4, 1])


def check_tapqir(case, compressed):
    scene, expected = tapqir_case(case)
    assert_results_match(
        (scene.compressed() if compressed else scene).score(backend="triton"), expected
    )


def check_tapqir_cases_at_once(cases):
    """They share a size and an offset, and each has its own gain."""
    scenes, results = zip(*map(tapqir_case, cases), strict=True)
    parameters = {
        name: torch.stack([scene.parameters[name] for scene in scenes]) for name in results[0][1]
    }
    parameters["gain"] = parameters["gain"][:, None]
    images, cotangent = (
        torch.stack([getattr(s, n) for s in scenes]) for n in ("images", "cotangent")
    )
    values, slopes = Scene(images, parameters, scenes[0].offset, cotangent).score(backend="triton")
    slopes["gain"] = slopes["gain"][:, 0]
    for i, expected in enumerate(results):
        assert_results_match((values[i], {name: s[i] for name, s in slopes.items()}), expected)


def check_against_reference(make, count=3, side=5, **settings):
    scene = make(count, side, **settings)
    assert_results_match(scene.score(backend="triton"), scene.reference())


def check_low_float_pixels():
    scene = make_scene(33, 5, 1, RULE)  # one more than a program takes
    pixels = scene.images.float()
    pixels[0, 0] = RULE.lowest + torch.tensor([-9, 0, 1, 2, 30])
    scene = replace(scene, images=pixels)
    assert_results_match(scene.score(backend="triton"), scene.reference())


def check_theta():
    scene = make_guided_scene(9)
    probs, expected = scene.theta(backend="triton"), scene.theta(dtype=torch.float64)
    torch.testing.assert_close(probs.double(), expected, rtol=2e-3, atol=1e-35)


def check_gamma():
    shapes, key = torch.logspace(-1.3, 8, 30, dtype=torch.float64), torch.tensor([2**32 - 1, 3])
    drawn, expected = (keyed_gamma(shapes, key, 7, backend=b) for b in ("triton", "reference"))
    torch.testing.assert_close(
        drawn * shapes.sqrt(), expected * shapes.sqrt(), rtol=1e-4, atol=1e-4
    )


log_prob, elbo = (
    partial(check_against_reference, make) for make in (make_scene, make_guided_scene)
)
CHECKS = {
    "tapqir-one_offset": partial(check_tapqir, "one_offset", False),
    "tapqir-p14-exact": partial(check_tapqir_cases_at_once, ("real_offset", "dim", "bright")),
    "tapqir-p9_k1-exact": partial(check_tapqir, "p9_k1", False),
    "tapqir-p17_k3-exact": partial(check_tapqir, "p17_k3", False),
    **{
        f"tapqir-{case}-compressed": partial(check_tapqir, case, True)
        for case in ("real_offset", "dim", "bright", "p9_k1", "p17_k3")
    },
    "log_prob-dim": partial(log_prob, offset=RULE, background=2.0, gain=40.0, height=300.0),
    "log_prob-bright": partial(log_prob, offset=RULE, background=12_000.0, gain=2.0),
    "log_prob-rescaled": partial(log_prob, offset=RULE, gain=0.1),
    "log_prob-k4-edge": partial(log_prob, spots=4, reach=0.6),
    "log_prob-low-pixels": check_low_float_pixels,
    "elbo": partial(elbo, offset=RULE),
    "elbo-k1-exact-learned": partial(elbo, spots=1, offset=FEW_BINS, learned=True),
    "elbo-k3-tight": partial(elbo, spots=3, concentration=1e8),
    "theta_probs": check_theta,
    "keyed_gamma": check_gamma,
    "forward_backward": partial(check_chain, "cpu", "triton", 6),
    "image_evidence": partial(check_evidence, "cpu", "triton", read_variance=(5, 5), side=5),
    "natural_step": partial(check_natural_step, "cpu", 2, "triton"),
    "follow_proximity": partial(check_follow_proximity, "cpu", 2, "triton"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        CHECKS[name]()
        print("passed", name, flush=True)
