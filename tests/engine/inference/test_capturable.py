"""What keeps a GPU fit fast, and shows on a CPU too: a pass that can be captured, few builds."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import spotfuse
from spotfuse.data import camera_offset
from spotfuse.kernels import blocks
from spotfuse.kernels.elbo.operator import elbo_kernel

# Reading a value on the host, making a tensor from host data, and shapes that depend on values.
BREAKS_A_GRAPH = {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "equal"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view or "lift_fresh" in operation.__name__:
            self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("model", "height_prior", "done"),
    [
        ("cosmos", "paper", 1),
        ("cosmos", "paper", 7),
        ("cosmos", "learned", 7),
        ("adaptive", None, 1),
    ],
)
def test_a_pass_is_few_operations_that_neither_read_nor_send_values(
    model, height_prior, done, monkeypatch
):
    monkeypatch.setattr(blocks, "kernel_threads", lambda: 1)  # or some would go unseen
    data = spotfuse.simulate(aois=2, controls=1, frames=8, channels=2)
    fitter = spotfuse.Fitter(data, "cpu", height_prior=height_prior, model=model)
    fitter.model.pads = True  # as on a GPU
    for _ in range(done):
        fitter.step()
    with Operations() as seen:
        fitter.step()
    assert "image_elbo" in seen.names and ("nonzero_static" in seen.names) == (done == 7)
    assert not BREAKS_A_GRAPH & set(seen.names)
    assert len([name for name in seen.names if "empty" not in name]) < 90  # and 6 kernels more


def test_the_padding_that_a_graph_needs_changes_no_bit():
    data, found = spotfuse.simulate(aois=3, controls=2, frames=60, channels=2), []
    for pads in (False, True):
        fitter = spotfuse.Fitter(data, "cpu", model="cosmos", max_passes=30)
        fitter.model.pads = pads
        while not fitter.done:
            fitter.step()
        found.append(fitter.result().posterior)
    assert found[0].equals(found[1])


def test_a_fit_needs_one_build_of_the_elbo_kernel(device, monkeypatch):
    monkeypatch.setattr(elbo_kernel, "_compiled", {})
    spotfuse.fit(spotfuse.simulate(aois=2, controls=1, frames=8), device, passes=24, model="cosmos")
    assert len(elbo_kernel._compiled) == 1


@pytest.mark.gpu
def test_graph_replay_gives_the_bits_of_plain_steps(monkeypatch):
    data = spotfuse.simulate(frames=100, offset=camera_offset(), background=280, height=1700)
    replayed = spotfuse.Fitter(data, "cuda", max_passes=40, model="cosmos")
    for _ in range(3):
        replayed.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        replayed.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    while not replayed.done:
        replayed.step()
    monkeypatch.setattr("spotfuse.inference.passes.Replayed.__call__", lambda self: self.function())
    plain = spotfuse.fit(data, "cuda", max_passes=40, model="cosmos")
    assert replayed.result().posterior["log_odds"].equals(plain.posterior["log_odds"])
    assert replayed.result().elbo == plain.elbo
