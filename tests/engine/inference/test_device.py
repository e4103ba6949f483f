"""An untried card is checked before a fit trusts it. The cards here are stand-ins."""

from contextlib import nullcontext

import pytest
import torch
from typer.testing import CliRunner

import spotfuse
from spotfuse import InputError
from spotfuse.cli import build_app
from spotfuse.inference import device as devices
from spotfuse.inference.passes import Replayed
from spotfuse.kernels import choose_backend, self_check
from spotfuse.kernels.compiler import launch
from spotfuse.model.cosmos.self_check import results

CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)


def test_sound_kernels_pass(device):
    assert self_check.find_fault(device, choose_backend(device), results) is None


def test_a_kernel_that_is_slightly_wrong_is_named(monkeypatch):
    sound = self_check.theta_probs

    def wrong(*arguments, backend, **named):
        return sound(*arguments, backend=backend, **named) * (1 if backend == "reference" else 1.01)

    monkeypatch.setattr(self_check, "theta_probs", wrong)
    assert "theta_probs differs from the reference" in self_check.find_fault(CPU, "numba")


def test_a_failed_build_is_a_cause_and_no_traceback(monkeypatch):
    def no_compiler(kernel, backend, *_, **__):
        if backend == "triton":
            raise RuntimeError("Failed to find C compiler.\nPlease specify via CC")

    monkeypatch.setattr(launch.Kernel, "__call__", no_compiler)
    assert self_check.find_fault(CPU, "triton").endswith("compiler (Failed to find C compiler.)")


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A card whose `capability` and `fault` a test sets, and which counts its `checks`."""
    state = {"capability": (7, 5), "fault": None, "checks": 0}

    def find_fault(*_):
        state["checks"] += 1
        return state["fault"]

    answers = {
        "is_available": True,
        "current_device": 0,
        "device_count": 1,
        "get_device_name": "T4",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: state["capability"])
    monkeypatch.setattr(self_check, "find_fault", find_fault)
    monkeypatch.setattr(launch, "HAS_TRITON", True)
    monkeypatch.setattr(launch, "CHECKED", set())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    devices._fault.cache_clear()
    yield state
    devices._fault.cache_clear()


def test_a_card_is_checked_once_and_an_old_one_waits_for_that(card):
    pytest.importorskip("triton")
    assert choose_backend(CARD) == "reference"
    for _ in range(2):
        assert devices.choose_device(None).device == CARD
        devices._fault.cache_clear()  # as in a new process
    assert card["checks"] == 1 and choose_backend(CARD) == "triton"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fault": "its sums differ"}, "its sums differ"),
        ({"capability": (7, 0)}, "capability is 7.0"),
    ],
)
def test_the_default_becomes_the_cpu_and_says_why(card, change, cause, tmp_path):
    card |= change
    choice = devices.choose_device(None)
    assert choice.device == CPU and cause in choice.describe()
    assert CliRunner().invoke(build_app(), ["info"]).stdout.count(cause) == 2
    spotfuse.save(spotfuse.simulate(1, 1, 2), tmp_path)
    done = CliRunner().invoke(
        build_app(), ["fit", str(tmp_path), "--cuda", "--out", str(tmp_path / "fit")]
    )
    assert isinstance(done.exception, InputError) and cause in str(done.exception)


def test_one_ranks_bad_card_sends_them_all_to_the_cpu(card):
    ranks = devices.Ranks(sharded=False)
    ranks.share = lambda value: [value, None if value is None else "its sums differ"]
    assert devices.choose_device(None, ranks) == (CPU, "its sums differ")


def test_a_failed_capture_runs_without_the_graph(monkeypatch):
    def fail(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(Replayed, "_capture", fail)
    calls = []
    replayed = Replayed(lambda: calls.append(1), CARD)
    for _ in range(3):
        replayed()
    assert len(calls) == 3
