"""`Offset`, its Gauss rules, and the choice of a rule."""

import copy
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_scene, real_offset

from spotfuse.kernels import Offset, image_log_prob

CPU = torch.device("cpu")


def test_bins_are_sorted_merged_and_normalised():
    offset = Offset(torch.tensor([92, 90, 92, 50]), [1, 2, 1, 0])
    assert offset.values.tolist() == [90, 92] and offset.weights.tolist() == [0.5, 0.5]
    assert (offset.mean, offset.variance, offset.lowest) == (91, 1, 90)
    assert (offset.nodes, offset.error, offset.compressed) == (2, 0, False)
    assert repr(offset) == "Offset(2 bins, mean 91, sd 1, exact)"
    assert (Offset(90).nodes, Offset(90).mean, Offset(90).variance) == (1, 90, 0)


@pytest.mark.parametrize(
    ("values", "weights", "message"),
    [
        ([1, 2], [1], "one weight for each value"),
        ([[1, 2]], [[1, 1]], "one weight for each value"),
        ([1, math.nan], [1, 1], "NaN"),
        ([1, 2], [1, math.inf], "infinity"),
        ([1, 2], [2, -1], "negative"),
        ([1, 2], [0, 0], "no positive weight"),
        ([], [], "no positive weight"),
    ],
)
def test_a_bad_histogram_is_refused(values, weights, message):
    with pytest.raises(ValueError, match=message):
        Offset(values, weights)


def test_a_pickle_that_holds_another_versions_tables_is_not_misread():
    scene = make_scene(2, offset=real_offset().with_nodes(4))
    stale = vars(scene.offset) | {"_tables": {"table cpu": scene.offset.table(CPU)[1:]}}
    unpickled = object.__new__(Offset)
    unpickled.__setstate__(stale)
    assert replace(scene, offset=unpickled).score()[0].equal(scene.score()[0])
    assert b"torch" not in pickle.dumps(unpickled)


def test_a_rule_is_built_once_however_it_is_reached():
    offset = real_offset()
    assert offset.with_nodes(3).with_nodes(4, 0.1).table(CPU) is offset.with_nodes(4).table(CPU)


@pytest.mark.parametrize(
    "duplicate", [lambda same: same, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_an_offset_and_its_copies_are_immutable(duplicate):
    values = np.arange(80.0, 90.0)
    offset = duplicate(Offset(values, values).with_nodes(3, 1e-3))
    values[:] = 0
    offset.with_nodes(2)
    assert (offset.values[0], offset.nodes, offset.error) == (80, 3, 1e-3)
    with pytest.raises(AttributeError, match="immutable"):
        offset.lowest = 0
    with pytest.raises(AttributeError, match="immutable"):
        del offset.lowest
    for array in (offset.values, offset.weights):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.integers(3, 200), st.integers(2, 16), st.integers(1, 4), st.floats(0, 6), st.integers(0, 99)
)
def test_each_rule_keeps_the_moments_of_the_bins_below_its_pixel(bins, nodes, gap, spread, seed):
    random = np.random.default_rng(seed)
    above = np.append(0, random.integers(1, gap + 1, bins - 1).cumsum())
    offset = Offset(70 + above, np.exp(spread * random.normal(size=bins)))
    offset = offset.with_nodes(min(nodes, bins - 1))
    places, log_weights = offset.rules(CPU).numpy().transpose(2, 0, 1)
    counts = np.append(math.inf, np.arange(1, offset.span + 1))[:, None]
    places, weights = places[: len(counts)], np.exp2(log_weights[: len(counts)])
    assert (places >= 0).all() and (places < counts).all()
    for power in range(2 * offset.nodes):
        expected = (offset.weights * (above < counts)) @ above.astype(float) ** power
        np.testing.assert_allclose((weights * places**power).sum(1), expected, rtol=1e-6)


def test_a_rule_of_a_binomial_has_the_known_nodes():
    offset = Offset(np.arange(17), [math.comb(16, k) for k in range(17)]).with_nodes(2)
    np.testing.assert_allclose(offset.rules(CPU)[0], [[6, -1], [10, -1]])  # mean -+ sd


def worst_error(scene, offset):
    """In nats, over the patterns that are not absurd."""
    exact, values = scene.reference()[0], replace(scene, offset=offset).reference()[0]
    return ((values - exact).abs() - 1e-5 * (exact.amax(1, keepdim=True) - exact)).max().item()


@pytest.mark.parametrize(("background", "gain"), [(280, 6.7), (150, 2), (25, 7), (10, 7)])
def test_compression_meets_its_tolerance(device, background, gain):
    scene = make_scene(
        24, offset=real_offset(), background=background, gain=gain, height=20 * background
    )
    scene.parameters["gain"] = torch.tensor(float(gain))
    offset = scene.offset.compress(scene.images.to(device), gain)
    assert offset.compressed and 0 <= offset.error <= 0.005
    assert worst_error(scene, offset) <= 0.005
    assert f"{offset.nodes} nodes, error" in repr(offset)
    np.testing.assert_array_equal(offset.values, scene.offset.values)


def test_ordinary_images_need_few_nodes_where_no_spot_is_imagined():
    scene = make_scene(offset=real_offset())
    assert scene.offset.compress(scene.images, 7.0, 0.005, absent_spots=False).nodes <= 4


def test_the_ladder_follows_the_tolerance_and_ends_in_the_exact_sum():
    scene = make_scene(4, offset=real_offset(), background=10.0)
    rules = [scene.offset.with_nodes(2).compress(scene.images, 7, t) for t in (10, 0.005, 0)]
    assert rules[0].nodes < rules[1].nodes < rules[2].nodes == 47
    assert not rules[2].compressed and rules[2].error == 0
    assert Offset(90).compress(scene.images.numpy(), 7).nodes == 1


def test_one_dim_image_among_many_bright_ones_sets_the_rule():
    bright, dim = (
        make_scene(n, offset=real_offset(), background=b) for n, b in ((300, 400.0), (1, 10.0))
    )
    images = bright.images.clone()
    images[123] = dim.images[0]
    assert worst_error(dim, bright.offset.compress(bright.images, 8.4)) > 0.005
    assert worst_error(dim, bright.offset.compress(images, 8.4)) <= 0.005


@pytest.mark.parametrize(
    ("shape", "gain", "tolerance"),
    [((0, 5, 5), 7, 1), ((5, 4), 7, 1), ((5, 5), 0, 1), ((5, 5), math.nan, 1), ((5, 5), 7, -1)],
)
def test_compress_refuses_nonsense(shape, gain, tolerance):
    with pytest.raises(ValueError, match="compress needs"):
        real_offset().compress(torch.full(shape, 300.0), gain, tolerance)


def test_the_mean_offset_alone_is_no_rule():
    with pytest.raises(ValueError, match="2 nodes or more"):
        real_offset().with_nodes(1)


def test_a_table_can_first_move_to_a_device_inside_compiled_code():
    scene = make_scene(offset=real_offset())
    torch.compiler.reset()
    compiled = torch.compile(image_log_prob, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        images, leaves = scene.images.to("meta"), scene.leaves("meta")
        assert compiled(images, **leaves, offset=scene.offset, backend="triton").shape == (37, 4)
    assert scene.offset.table(images.device).shape == scene.offset.table(CPU).shape
