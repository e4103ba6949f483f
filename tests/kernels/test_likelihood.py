"""`image_log_prob` against Tapqir, SciPy and the float64 reference."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import (
    TAPQIR_CASES,
    assert_results_match,
    make_scene,
    real_offset,
    tapqir_case,
)
from scipy import special, stats

from spotfuse.kernels import Offset, image_log_prob
from spotfuse.kernels.likelihood.reference import TERMS_PER_CHUNK

OFFSETS = {"constant": Offset(90), "exact": real_offset(), "rule": real_offset().with_nodes(4)}
each_offset = pytest.mark.parametrize("offset", OFFSETS.values(), ids=OFFSETS)


@pytest.mark.parametrize("case", TAPQIR_CASES)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_matches_tapqir_exact_and_compressed(device, backend, case):
    scene, expected = tapqir_case(case)
    assert_results_match(scene.score(device, backend=backend), expected)
    compressed = scene.compressed()
    assert compressed.offset.nodes <= 16
    assert_results_match(compressed.score(device, backend=backend), expected)


@pytest.mark.parametrize("case", TAPQIR_CASES)
def test_float64_parameters_give_tapqirs_digits(device, case):
    scene, expected = tapqir_case(case)
    leaves = scene.leaves(device, torch.float64)
    assert (
        image_log_prob(scene.images.to(device), **leaves, offset=scene.offset).dtype
        == torch.float64
    )
    torch.testing.assert_close(scene.score(device, torch.float64), expected, rtol=1e-7, atol=1e-8)


REGIMES = {
    "usual": {},
    "shape 0.05": {"background": 2.0, "gain": 40.0, "height": 300.0},
    "shape about 4": {"background": 32.0, "height": 300.0},
    "shape 130": {"background": 1100.0},
    "shape 5,000": {"background": 12_000.0, "gain": 2.0, "height": 50_000.0},
    "shape 50,000": {"background": 30_000.0, "gain": 0.5, "height": 50_000.0},
    "bright spots": {"height": 200_000.0},
    "spots at and past the edge": {"reach": 0.6},
}


@each_offset
@pytest.mark.parametrize("settings", REGIMES.values(), ids=REGIMES)
def test_matches_the_reference_from_dim_to_bright(device, settings, offset):
    scene = make_scene(12, offset=offset, **settings)
    assert_results_match(scene.score(device), scene.reference())


@pytest.mark.parametrize("summed", ["exact", "rule"])
@pytest.mark.parametrize("background", [1.0, 30.0, 300.0])
def test_offset_terms_inside_and_past_float32s_range(device, summed, background):
    """The offset's span, in gains, runs from 20 to 500. Spots that are absent or not there push
    its terms to both ends of that range."""
    for gain in np.geomspace(0.08, 2.0, 12):
        settings = {"background": background, "height": 20_000.0, "gain": gain}
        scene = make_scene(4, offset=OFFSETS[summed], **settings)
        assert_results_match(scene.score(device), scene.reference())


@pytest.mark.parametrize("nodes", [4, 61])
def test_an_offset_whose_lowest_bins_weigh_almost_nothing(device, nodes):
    offset = Offset(np.arange(60, 121), stats.norm.pdf(np.arange(60, 121), 90, 1.5))
    scene = make_scene(4, offset=offset.with_nodes(nodes), background=40.0)
    pixels = scene.images.float()
    pixels[0, 0] = torch.arange(61, 89, 2)
    scene = replace(scene, images=pixels.to(torch.uint16))
    assert offset.weights[0] < 1e-80
    assert_results_match(scene.score(device), scene.reference())


@each_offset
def test_negative_heights_dent_the_background(device, offset):
    scene = make_scene(4, offset=offset, background=3000.0, gain=1.0)
    scene.parameters["height"] = -3 * scene.parameters["height"] / 2
    pixels = scene.images.float()
    pixels[:, 4:10, 4:10] = 140.0  # so far below the shape that a spot's own factor would overflow
    scene = replace(scene, images=pixels.to(torch.uint16))
    assert_results_match(scene.score(device), scene.reference())


@pytest.mark.parametrize(
    ("side", "spots", "offset"),
    [(5, 4, "exact"), (5, 1, "constant"), (31, 3, "rule"), (50, 4, "rule")],
)
def test_matches_the_reference_for_other_sizes(device, side, spots, offset):
    scene = make_scene(3, side, spots, OFFSETS[offset])
    assert_results_match(scene.score(device), scene.reference())


def scipy_log_prob(scene):
    """Straight from the model's definition."""
    b, h, w, x, y, gain = (value.double().numpy() for value in scene.parameters.values())
    pixels = scene.images.numpy().astype(float)
    rows, columns = np.indices(pixels.shape[1:])[..., None, None]
    spots = h * stats.norm.pdf(columns, x, w) * stats.norm.pdf(rows, y, w)
    patterns = np.arange(2 ** h.shape[1]) >> np.arange(h.shape[1])[:, None] & 1
    mean = b[:, None] + spots @ patterns  # (row, column, image, pattern)
    above = np.moveaxis(pixels, 0, -1)[..., None, None] - scene.offset.values
    terms = stats.gamma.logpdf(np.where(above > 0, above, 1), mean[..., None] / gain, scale=gain)
    each = special.logsumexp(np.where(above > 0, terms, -np.inf), -1, scene.offset.weights)
    return torch.from_numpy(np.where(above[..., 0] > 0, each, 0).sum((0, 1)))


UNUSUAL_BINS = {
    "camera": real_offset(),
    "fractional": Offset(88.3 + 0.37 * np.arange(30), stats.norm.pdf(np.linspace(-2, 2, 30))),
    "gapped": Offset([80, 81, 84, 90, 91, 92, 99, 110, 111], [1, 2, 5, 9, 9, 7, 3, 1, 1]),
    "two bins": Offset([88, 93], [1, 3]),
    "negative": Offset(np.arange(-6, 7), 7 - abs(np.arange(-6, 7))),
}


@pytest.mark.parametrize("offset", UNUSUAL_BINS.values(), ids=UNUSUAL_BINS)
def test_pixels_at_below_and_among_the_offsets_bins(device, offset):
    scene = make_scene(4, offset=offset, background=60.0)
    pixels = scene.images.float()
    pixels[0, 0, :5] = math.ceil(offset.lowest) + torch.tensor([-50.0, -1, 0, 1, 2])
    pixels[1, 3] = torch.linspace(offset.lowest + 1, offset.values[-1] + 1, 14).round()
    pixels[2] = math.floor(offset.lowest)
    scene = replace(scene, images=pixels.clamp(min=0).to(torch.uint16))
    expected = scene.reference()
    torch.testing.assert_close(expected[0], scipy_log_prob(scene))
    assert_results_match(scene.score(device), expected)
    assert_results_match(scene.compressed().score(device), expected)


@each_offset
def test_an_image_with_no_pixel_above_the_offset_scores_zero(device, offset):
    scene = make_scene(2, offset=offset)
    blank = torch.from_numpy(np.full((2, 14, 14), offset.lowest, np.uint16))
    values, gradients = replace(scene, images=blank).score(device)
    assert not values.any() and not any(slope.any() for slope in gradients.values())


@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
)
def test_every_pixel_type_gives_the_same_result(device, dtype):
    scene = make_scene(side=5, spots=1, background=50.0, height=200.0)
    assert 127 < scene.images.numpy().max() < 256
    converted = replace(scene, images=torch.from_numpy(scene.images.numpy().astype(dtype)))
    assert_results_match(converted.score(device), scene.reference())


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_signed_pixels_keep_their_sign(device, dtype):
    scene = make_scene(side=5, spots=1)
    shifted = replace(scene, images=(scene.images.int() - 300).to(dtype), offset=Offset(-210))
    assert shifted.images.min() < 0 < shifted.images.max()
    assert_results_match(shifted.score(device), scene.reference())


def test_fractional_negative_and_nan_pixels(device):
    scene = make_scene(side=5, spots=1)
    pixels = scene.images.float() + 0.4
    pixels[0, 0, :3] = torch.tensor([-3.0, 90.001, 0.0])
    expected = replace(scene, images=pixels.clone()).reference()
    pixels[0, 0, 2] = math.nan  # left out, like the 0 that it replaces
    assert_results_match(replace(scene, images=pixels).score(device), expected)


def test_the_reference_passes_gradcheck_twice_over():
    scene = make_scene(2, 5, 2, UNUSUAL_BINS["gapped"], background=20.0, height=200.0)
    leaves = tuple(scene.leaves(dtype=torch.float64).values())
    for offset in (scene.offset, scene.offset.with_nodes(3)):

        def log_prob(*parameters, offset=offset):
            return image_log_prob(scene.images, *parameters, offset)

        assert torch.autograd.gradcheck(log_prob, leaves)
        assert torch.autograd.gradgradcheck(log_prob, leaves, fast_mode=True)


def test_the_reference_gives_the_same_in_chunks(monkeypatch):
    scene = make_scene(7, 5, 2, real_offset())
    whole = scene.reference()
    monkeypatch.setitem(TERMS_PER_CHUNK, "cpu", 2 * 25 * 4 * 47)
    torch.testing.assert_close(scene.reference(), whole)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_nothing_the_size_of_pixels_by_patterns_is_kept(monkeypatch, backend):
    monkeypatch.setitem(TERMS_PER_CHUNK, "cpu", 1 << 17)
    scene, kept = make_scene(20, offset=real_offset()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda _: None):
        image_log_prob(scene.images, **scene.leaves(), offset=scene.offset, backend=backend)
    assert 0 < sum(kept) < 2 * scene.images.numel()


@pytest.mark.gpu
def test_a_batch_past_two_billion_pixels():
    scene = make_scene(32)
    copies = 2**31 // scene.images.numel() + 1000
    images = torch.zeros((copies, *scene.images.shape), dtype=torch.int16, device="cuda")
    images[-1] = scene.images.view(torch.int16).cuda()
    leaves = scene.leaves("cuda")
    values = image_log_prob(images.view(torch.uint16), **leaves, offset=scene.offset)
    (values * scene.cotangent.to(values)).sum().backward()
    gradients = {name: leaf.grad.cpu().double() for name, leaf in leaves.items()}
    assert not values[:-1].any()  # blank images
    assert_results_match((values[-1], gradients), scene.reference())
