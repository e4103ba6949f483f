"""`image_elbo` against the float64 reference, on the same noise."""

import math
from dataclasses import replace

import pytest
import torch
from scenes import assert_results_match, assert_values_match, make_guided_scene, real_offset

from spotfuse.kernels import ImageGuide, image_elbo

RULE = real_offset().with_nodes(4)
SCENES = {
    "usual": {},
    "four nodes": {"offset": RULE},
    "learned heights": {"learned": True},
    "dim": {"offset": RULE, "background": 2.0, "gain": 40.0, "height": 300.0},
    "bright": {"offset": RULE, "background": 12_000.0, "gain": 2.0, "height": 50_000.0},
    "edge": {"reach": 0.6},
    "K 1, exact": {"side": 5, "spots": 1, "offset": real_offset()},
    "K 3": {"side": 9, "spots": 3},
    "K 4, P 50": {"count": 5, "side": 50, "spots": 4},
}


@pytest.mark.parametrize("settings", SCENES.values(), ids=SCENES)
def test_value_and_every_gradient_match_the_reference(device, settings):
    scene = make_guided_scene(**settings)
    for step in (4, 5):  # plain and mirrored
        scene.key = (2026, step)
        assert_results_match(scene.score(device), scene.reference())


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("concentration", [1.0, 10.0, 1e4, 1e6, 1e8])
def test_extreme_concentrations(device, concentration, learned):
    scene = make_guided_scene(concentration=concentration, learned=learned)
    assert_results_match(scene.score(device), scene.reference())


@pytest.mark.parametrize(
    "parents",
    [
        {"proximity": 0.02},
        {"proximity": 4.3},
        {"pi": 1e-9},
        {"pi": 1 - 1e-9},
        {"lamda": 1e-6},
        {"lamda": 12.0},
        {"background_sd": 0.4},
        {"background_sd": 600.0},
    ],
    ids=str,
)
def test_extreme_parents(device, parents):
    scene = make_guided_scene()
    scene.parents |= {
        name: torch.full((37,), v, dtype=torch.float64) for name, v in parents.items()
    }
    assert_results_match(scene.score(device), scene.reference())


def test_a_steady_background_with_shapes_near_1e8(device):
    scene = make_guided_scene()
    scene.guide[:, 1] = math.log(5e7)
    mean = scene.guide[:, 0].double().exp()
    scene.parents |= {"background_mean": mean, "background_sd": mean * 1e-4}
    assert_values_match(scene.score(device)[0], scene.reference()[0])


def test_near_certain_presences(device):
    scene = make_guided_scene()
    scene.guide[:, 2::8] = scene.guide[:, 2::8].sign() * 30
    result, expected = scene.score(device), scene.reference()
    for column in (2, 10):  # the reference's own slopes lose their digits here
        assert result[1].pop(column).isfinite().all()
        del expected[1][column]
    assert_results_match(result, expected)


def test_prior_settings_reach_the_kernel(device):
    scene, settings = make_guided_scene(), {"height_prior": 900.0, "width_limits": (1.0, 3.0)}
    assert_results_match(scene.score(device, **settings), scene.reference(**settings))


def test_shared_parents_get_the_sum_of_their_images_gradients(device):
    scene = make_guided_scene(36)
    shapes = {"pi": (3,), "lamda": (3,), "background_mean": (4, 1, 3), "background_sd": (4, 1, 1)}
    for name, values in scene.parents.items():
        shape = shapes.get(name, ())
        scene.parents[name] = values[: math.prod(shape)].reshape(shape)
    for name in ("images", "target", "guide", "on_target"):
        setattr(scene, name, getattr(scene, name).unflatten(0, (4, 3, 3)))
    assert_results_match(scene.score(device), scene.reference())


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("rows", [0, slice(0)], ids=["no batch", "empty"])
def test_no_batch_axis_or_no_images(device, backend, rows):
    scene = make_guided_scene()
    scene.parents = {name: values[rows] for name, values in scene.parents.items()}
    for name in ("images", "target", "guide", "on_target"):
        setattr(scene, name, getattr(scene, name)[rows])
    result = scene.score(device, backend=backend)
    assert result[0].shape == scene.on_target.shape
    assert_results_match(result, scene.reference())


def test_noise_follows_the_index_and_not_the_place_in_the_batch(device):
    scene, order = make_guided_scene(), torch.arange(37).flip(0)[:20]
    whole = scene.score(device)[0]
    part = replace(
        scene,
        images=scene.images.view(torch.int16)[order].view(torch.uint16),
        target=scene.target[order],
        guide=scene.guide[order],
        parents={name: values[order] for name, values in scene.parents.items()},
        on_target=scene.on_target[order],
    )
    assert_values_match(part.score(device, index=order.to(device))[0], whole[order])
    assert (part.score(device)[0] - whole[order]).abs().median() > 1


def test_large_seeds_steps_and_indices(device):
    scene, index = (
        replace(make_guided_scene(), key=(2**32 - 1, 3 << 30)),
        2**32 - 1 - torch.arange(37),
    )
    assert_results_match(scene.score(device, index=index.to(device)), scene.reference(index=index))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_masked_image_adds_nothing_even_if_nan(device, backend):
    scene, mask = make_guided_scene(), torch.arange(37) % 4 > 0
    expected = scene.reference(mask=mask)
    scene.guide[~mask] = scene.target[~mask] = math.nan
    result = scene.score(device, backend=backend, mask=mask.to(device))
    assert not any(part[~mask].any() for part in (result[0], *result[1].values()))
    assert_results_match(result, expected)


@pytest.mark.parametrize("column", range(10))
def test_a_nan_in_the_guide_spoils_its_own_image_and_no_other(device, column):
    scene = make_guided_scene()
    scene.guide[7, column] = math.nan
    assert scene.score(device)[0].isnan().nonzero().tolist() == [[7]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, math.nan) for name in make_guided_scene().parents),
        *((name, -0.5) for name in ("gain", "proximity", "pi", "lamda", "background_sd")),
        ("pi", 1.5),
    ],
)
def test_an_invalid_parent_spoils_its_own_image_and_no_other(device, name, value):
    scene = make_guided_scene()
    scene.parents[name][7] = value
    assert (~scene.score(device)[0].isfinite()).nonzero().tolist() == [[7]]


def test_the_thread_count_changes_no_bit():
    scene, before, results = make_guided_scene(2500), torch.get_num_threads(), []
    scene.parents["gain"] = scene.parents["gain"][0]
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(scene.score())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_packing_a_guide_round_trips():
    packed = make_guided_scene().guide.double()
    torch.testing.assert_close(ImageGuide.unpack(packed, 14, (1, 3)).pack(14, (1, 3)), packed)
    origin = ImageGuide.unpack(torch.zeros(10), 14, (1, 3))
    assert [float(field) for field in origin] == [1, 1, 0, 1, 1, 2, 3, 0, 0, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"guide": torch.zeros(37, 17)}, r"2 \+ 8K"),
        ({"guide": torch.zeros(37, 42)}, "must be 1 to 4"),
        ({"target": torch.zeros(37, 3)}, "target must have shape"),
        ({"target": torch.zeros(2, requires_grad=True)}, "no gradient for target"),
        ({"key": torch.zeros(2)}, "key must be an int64"),
        ({"pi": torch.ones(5)}, r"do not broadcast.*pi \(5,\)"),
        ({"width_limits": (2.0, 1.0)}, "width_limits"),
        ({"height_prior": -1.0}, "height_prior"),
    ],
)
def test_mistakes_are_named(change, message):
    scene = make_guided_scene()
    arguments = {name: getattr(scene, name) for name in ("images", "target", "guide", "offset")}
    with pytest.raises(ValueError, match=message):
        image_elbo(**arguments | scene.parents | {"key": torch.tensor(scene.key)} | change)


@pytest.mark.gpu
def test_a_batch_past_two_billion_pixels():
    scene = make_guided_scene(32)
    copies = 2**31 // scene.images.numel() + 1000
    images = torch.zeros((copies, *scene.images.shape), dtype=torch.int16, device="cuda")
    images[-1] = scene.images.view(torch.int16).cuda()
    last = torch.arange(copies, device="cuda")[:, None] == copies - 1
    large, index = replace(scene, images=images.view(torch.uint16)), torch.arange(32).cuda()
    leaves, small = large.leaves("cuda"), scene.leaves(dtype=torch.float64)
    values = large.function("cuda", mask=last, index=index)(**leaves)
    expected = scene.function()(**small)
    (values.sum().cpu() + expected.sum()).backward()
    gradients = [
        {p: leaf.grad.cpu().double() for p, leaf in each.items()} for each in (leaves, small)
    ]
    assert_results_match((values[-1], gradients[0]), (expected, gradients[1]))
