"""The shapes, layouts, masks and mistakes that `image_log_prob` meets."""

import math
from dataclasses import replace

import pytest
import torch
from scenes import PARAMETERS, Scene, assert_results_match, make_scene, real_offset

from spotfuse.kernels import choose_backend, image_log_prob

each_backend = pytest.mark.parametrize("backend", ["auto", "reference"])


def reshaped(scene, batch, **batches):
    """The first elements of each argument, with the batch shape given for it, or else `batch`."""

    def cut(values, shape):
        return values[: math.prod(shape)].reshape((*shape, *values.shape[1:]))

    given = scene.parameters | {"gain": scene.parameters["gain"] + torch.arange(37) / 10}
    parameters = {name: cut(given[name], batches.get(name, batch)) for name in PARAMETERS}
    images = cut(scene.images, batches.get("images", batch))
    return Scene(images, parameters, scene.offset, cut(scene.cotangent, batch))


@each_backend
@pytest.mark.parametrize("batch", [(), (1,), (0,), (3, 0, 2), (33,), (2, 3, 1, 4)], ids=str)
def test_any_batch_shape(device, backend, batch):
    scene = make_scene()
    values, gradients = reshaped(scene, batch, gain=()).score(device, backend=backend)
    assert values.shape == (*batch, 4) and gradients["x"].shape == (*batch, 2)
    flat = reshaped(scene, (math.prod(batch),), gain=()).reference()
    gradients = {name: slope.reshape(flat[1][name].shape) for name, slope in gradients.items()}
    assert_results_match((values.reshape(-1, 4), gradients), flat)


@pytest.mark.parametrize(
    "batches",
    [
        {"images": (3,), "gain": ()},
        {"images": (), "background": (4, 1), "gain": (3,)},
        {"background": (), "height": (3,), "width": (), "x": (4, 1), "y": (1, 1)},
    ],
)
def test_batch_axes_broadcast(device, batches):
    scene = reshaped(make_scene(), (4, 3), **batches)
    assert_results_match(scene.score(device), scene.reference())


def test_plain_numbers_serve_as_background_and_gain(device):
    scene = make_scene()
    leaves, images = scene.leaves(device), scene.images.to(device)
    numbers = {"background": 150, "gain": 7.0}
    tensors = {name: torch.tensor(float(value)) for name, value in numbers.items()}
    first, second = (
        image_log_prob(images, **leaves | given, offset=scene.offset)
        for given in (numbers, tensors)
    )
    assert first.dtype == torch.float32 and torch.equal(first, second)


def test_non_contiguous_arguments(device):
    scene = make_scene()
    canvas = torch.zeros((20, 2 * 37, 17), dtype=torch.int16, device=device)
    window = canvas.permute(1, 2, 0)[1::2, 2:16, 3:17]
    window.copy_(scene.images.view(torch.int16))
    leaves = scene.leaves(device)
    strided = {name: torch.stack([2 * leaf, leaf], -1)[..., 1] for name, leaf in leaves.items()}
    values = image_log_prob(window.view(torch.uint16), **strided, offset=scene.offset)
    values.backward(scene.cotangent.to(values).T.contiguous().T)
    gradients = {name: leaf.grad.cpu().double() for name, leaf in leaves.items()}
    assert_results_match((values, gradients), scene.reference())


@each_backend
def test_a_masked_image_scores_zero_and_its_nans_reach_nothing(device, backend):
    scene, mask = make_scene(), torch.arange(37) % 4 > 0
    values, gradients = replace(scene, cotangent=scene.cotangent * mask[:, None]).reference()
    for name in PARAMETERS[:-1]:
        scene.parameters[name][~mask] = math.nan
    result = scene.score(device, backend=backend, mask=mask.to(device))
    assert not result[0][~mask].any()
    assert_results_match(result, (values * mask[:, None], gradients))


@each_backend
@pytest.mark.parametrize("nodes", [4, 47])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, math.nan) for name in PARAMETERS),
        ("background", -20.0),
        ("background", math.inf),
        ("height", -1e5),
        ("height", math.inf),
        ("width", 0.0),
        ("gain", 0.0),
        ("gain", -7.0),
    ],
)
def test_an_invalid_parameter_spoils_its_own_image_and_no_other(
    device, backend, nodes, name, value
):
    scene = reshaped(make_scene(offset=real_offset().with_nodes(nodes)), (3,))
    before = scene.score(device, backend=backend)[0]
    scene.parameters[name][1] = value
    after = scene.score(device, backend=backend)[0]
    assert not after[1, 3].isfinite()
    torch.testing.assert_close(after[::2], before[::2], atol=0.02, rtol=2e-5)


SPOT_FIELDS = PARAMETERS[1:5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.ones(37, 14, 13)}, r"shape \(..., P, P\)"),
        ({"images": torch.ones(14)}, r"shape \(..., P, P\)"),
        ({"images": torch.ones(65, 65)}, "pixels wide"),
        ({"images": torch.ones(14, 14, requires_grad=True)}, "no gradient for images"),
        ({"images": torch.ones(5, 14, 14)}, r"do not broadcast: images \(5,\)"),
        ({"mask": torch.ones(5, dtype=torch.bool)}, "do not broadcast"),
        ({"x": torch.ones(37, 3)}, r"shape \(..., K\)"),
        (dict.fromkeys(SPOT_FIELDS, torch.ones(5)), "must be 1 to 4"),
        (dict.fromkeys(SPOT_FIELDS, torch.ones(0)), "must be 1 to 4"),
        ({"x": torch.ones(37, 2, device="meta")}, "x is on meta"),
        ({"backend": "fast"}, "backend must be"),
        ({"backend": "numba", "x": torch.ones(2).double()}, "float32"),
    ],
)
def test_mistakes_are_named(change, message):
    scene = make_scene()
    arguments = {"images": scene.images, "offset": scene.offset} | scene.parameters
    with pytest.raises(ValueError, match=message):
        image_log_prob(**arguments | change)


def test_the_fast_back_end_is_chosen(device):
    assert choose_backend(device) == {"cpu": "numba", "cuda": "triton"}[device.type]
    assert choose_backend(torch.device("mps")) == "reference"
