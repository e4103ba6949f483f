"""Run commands in this process or in real ones, and compare the fits that they make."""

import multiprocessing
import os
import shlex
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr

from spotfuse.cli import main
from spotfuse.inference import checkpoint

BOTH_MODELS = pytest.mark.parametrize("model", ["cosmos", "adaptive"])
PATIENCE = 300  # seconds; a first run compiles
# Children of a server that has done the imports start at once.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
PROCESSES.set_forkserver_preload(
    ["spotfuse.cli.jobs", "spotfuse.plots", "h5netcdf", "spotfuse.kernels.compiler.numba_backend"]
)


def command(line):
    """0, another exit status, or the error's text."""
    with mock.patch.object(sys, "argv", ["spotfuse", *shlex.split(line)]):
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(folder, environment, function, arguments):
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(f"rank{environment.get('RANK', 0)}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.exit(function(*arguments))


def spawn(function, *arguments, ranks=1):
    """The exit statuses of `function` in a process for each rank, as torchrun would start them.

    Each works in the current folder and prints to rank<N>.log.
    """
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    group |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    if sys.platform == "linux":
        group["GLOO_SOCKET_IFNAME"] = "lo"
    children = []
    try:
        for rank in map(str, range(ranks)):
            environment = group | {"RANK": rank, "LOCAL_RANK": rank}
            job = (os.getcwd(), environment, function, arguments)
            children.append(PROCESSES.Process(target=_child, args=job))
            children[-1].start()
        for child in children:
            child.join(PATIENCE)
            assert child.exitcode is not None, "a process hangs"
        return [child.exitcode for child in children]
    finally:
        for child in children:
            if child.is_alive():
                child.kill()


def printed(rank=0):
    return Path(f"rank{rank}.log").read_text()


@contextmanager
def disk_with_room_for(size):
    """No file may grow past `size` bytes, which fails a write as a full disk does."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def always_due():
    """Checkpoints at every tenth pass, however fast the fit."""
    return mock.patch.multiple(checkpoint, SHORTEST_INTERVAL=0, WORK_PER_WRITE=0)


def struck(line, target, call, signal_number, rank=0):
    """Run a command, and signal its process just before the call'th call of `target`."""
    patch = mock.patch(target, new=None)
    original, calls = getattr(patch.getter(), patch.attribute), []

    def counted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call and int(os.environ["RANK"]) == rank:
            os.kill(os.getpid(), signal_number)
        return original(*arguments, **keywords)

    with always_due(), mock.patch(target, counted):
        return command(line)


def assert_same_bits(one, other):
    ignored = {"seconds": 0, "backend": "", "format_version": 0}
    timeless = (fit.posterior.assign_attrs(ignored) for fit in (one, other))
    xr.testing.assert_identical(*timeless)


def assert_same_result(one, other):
    """Sums in another order move the last bits, and nothing that matters."""
    a, b = one.posterior, other.posterior
    assert a.attrs["fingerprint"] == b.attrs["fingerprint"]
    assert abs(one.elbo - other.elbo) / a.attrs["images"] < 0.01
    assert np.isclose(a["call"], b["call"], equal_nan=True).mean() >= 0.998
    np.testing.assert_allclose(a["gain"], b["gain"], rtol=1e-3)
    for name in ("proximity", "pi", "lamda"):
        np.testing.assert_allclose(a[name], b[name], rtol=1e-2)
    xr.testing.assert_equal(a.coords.to_dataset(), b.coords.to_dataset())
