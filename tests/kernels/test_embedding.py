"""Both operators inside other people's pipelines."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from scenes import assert_values_match, make_guided_scene, make_scene, real_offset
from torch.autograd import forward_ad

from spotfuse.kernels import choose_backend, image_log_prob, sum_to
from spotfuse.kernels.elbo import operator as elbo
from spotfuse.kernels.likelihood import operator as likelihood


def log_prob_problem(device, dtype=torch.float32, **options):
    scene = make_scene(offset=real_offset().with_nodes(4))
    function = partial(image_log_prob, scene.images.to(device), offset=scene.offset, **options)
    return function, scene.leaves(device, dtype)


def elbo_problem(device, dtype=torch.float32, **options):
    scene = make_guided_scene(offset=real_offset().with_nodes(4))
    scene.parents["gain"] = scene.parents["gain"][0]
    return scene.function(device, **options), scene.leaves(device, dtype)


@pytest.fixture(params=[log_prob_problem, elbo_problem], ids=["image_log_prob", "image_elbo"])
def problem(request):
    """Makes a function, and the tensors that it takes by name."""
    return request.param


def run(function, leaves):
    values = function(**leaves)
    return values.detach(), *torch.autograd.grad(values.sum(), list(leaves.values()))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_compiles_as_one_graph(device, problem):
    function, leaves = problem(device)
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda **given: function(**given), fullgraph=True, backend=backend)
    result = run(compiled, leaves)  # first, so that the offset's table is moved while tracing
    torch.testing.assert_close(result, run(function, leaves), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert_values_match(compiled(**leaves), result[0])


def test_compiles_for_any_batch_size():
    torch.compiler.reset()
    compiled = torch.compile(image_log_prob, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (9, 20):
        scene = make_scene(count)
        eager, traced = (
            partial(f, scene.images, offset=scene.offset) for f in (image_log_prob, compiled)
        )
        assert_same(run(traced, scene.leaves()), run(eager, scene.leaves()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_then_with_them(device, problem, mode):
    function, leaves = problem(device)
    with mode():
        values = function(**leaves)
    assert not values.requires_grad
    assert_values_match(values, run(function, leaves)[0])


def test_the_reference_trains_after_inference_mode(device, problem):
    function, leaves = problem(device, backend="reference")
    with torch.inference_mode():
        values = function(**leaves)
    assert_values_match(values, run(function, leaves)[0])


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_autocast_costs_no_precision(device, problem, backend):
    function, leaves = problem(device, backend=backend)
    with torch.autocast(device.type, torch.bfloat16):
        result = run(function, leaves)
    torch.testing.assert_close(result, run(function, leaves))


def test_half_precision_parameters_are_widened(device):
    function, leaves = log_prob_problem(device, torch.bfloat16)
    widened = {name: leaf.float() for name, leaf in leaves.items()}
    values, *gradients = run(function, leaves)
    assert_same(values, function(**widened))
    assert all(gradient.dtype == torch.bfloat16 for gradient in gradients)


def test_a_second_derivative_raises(device, problem):
    function, leaves = problem(device)
    for leaf in leaves.values():
        (slope,) = torch.autograd.grad(function(**leaves).sum(), leaf, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(slope.sum(), leaf)


def test_forward_mode_agrees_with_reverse_mode(problem):
    function, leaves = problem("cpu")
    slope = torch.autograd.grad(function(**leaves).sum(), leaves["gain"])[0]
    with forward_ad.dual_level():
        gain = forward_ad.make_dual(leaves["gain"].detach(), torch.ones_like(slope))
        tangent = forward_ad.unpack_dual(function(**leaves | {"gain": gain})).tangent
    assert tangent.sum().item() == pytest.approx(slope.item(), rel=1e-3)


def test_a_graph_can_be_walked_twice_and_inputs_are_left_alone(device, problem):
    function, leaves = problem(device)
    before = {name: leaf.detach().clone() for name, leaf in leaves.items()}
    total, wanted = function(**leaves).sum(), list(leaves.values())
    assert_same(
        torch.autograd.grad(total, wanted, retain_graph=True), torch.autograd.grad(total, wanted)
    )
    assert_same(leaves, before)


def test_the_result_can_be_changed_in_place(device, problem):
    function, leaves = problem(device)
    doubled = run(lambda **given: function(**given).mul_(2), leaves)
    assert_same(doubled, [2 * part for part in run(function, leaves)])


def test_the_operators_pass_opcheck(device, problem, monkeypatch):
    calls, operators = [], {module: module.operator for module in (likelihood, elbo)}

    def spy(operator, *arguments):
        calls.append((operator, arguments))
        return operator(*arguments)

    for module, operator in operators.items():
        monkeypatch.setattr(module, "operator", partial(spy, operator))
    function, leaves = problem(device)
    function(**leaves)
    ((operator, arguments),) = calls
    assert arguments[-1] == choose_backend(device)

    def fresh(tensor):  # opcheck multiplies and compares its inputs, which uint16 cannot do
        copy = tensor.detach().to(torch.float32 if tensor.dtype == torch.uint16 else tensor.dtype)
        return copy.requires_grad_(tensor.requires_grad)

    torch.library.opcheck(
        operator, torch.utils._pytree.tree_map_only(torch.Tensor, fresh, arguments)
    )


@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 1), (1, 4, 5), (3, 4, 5)], ids=str)
def test_sum_to_undoes_a_broadcast(device, shape):
    values = torch.arange(60.0, device=device).reshape(3, 4, 5).requires_grad_()
    total = sum_to(values, shape)
    assert_same(total.float(), values.sum_to_size(shape))
    assert_same(torch.autograd.grad(total.sum(), values)[0], torch.ones_like(values))


@contextmanager
def host_reads_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_nothing_is_read_on_the_host(problem):
    function, leaves = problem("cuda", mask=torch.arange(37).cuda() > 3)
    expected = run(function, leaves)
    with host_reads_forbidden():
        result = run(function, leaves)
    assert_same(result, expected)


@pytest.mark.gpu
def test_runs_on_the_callers_stream(problem):
    function, leaves = problem("cuda")
    expected, gain = run(function, leaves), leaves["gain"].detach().clone()
    leaves["gain"].detach().fill_(1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would see the wrong gain
        leaves["gain"].detach().copy_(gain)
        result = run(function, leaves)
    torch.cuda.synchronize()
    assert_same(result, expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_values(problem):
    key = torch.tensor([1, 0]).cuda()
    function, leaves = problem("cuda", **({"key": key} if problem is elbo_problem else {}))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        first = run(function, leaves)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(function, leaves)
    leaves["gain"].detach().mul_(1.5)
    key.add_(2)
    graph.replay()
    assert_same(result, run(function, leaves))
    assert not torch.equal(result[0], first[0])


def test_the_import_is_light_and_a_cpu_needs_no_triton():
    script = """
import sys, torch
sys.modules["triton"] = None
state = lambda: (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist())
before = state()
from spotfuse.kernels import Offset, image_log_prob
heavy = {"pyro", "xarray", "matplotlib", "pandas", "torch._dynamo"}
assert not (heavy | {"numba", "scipy"}) & set(sys.modules)
spot = torch.ones(4, 1, requires_grad=True)
image_log_prob(torch.full((5, 5), 99.0), 9.0, *spot, 7.0, Offset(90)).sum().backward()
assert not heavy & set(sys.modules) and state() == before and spot.grad.all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
