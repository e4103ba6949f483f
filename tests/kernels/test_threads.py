import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from spotfuse.kernels.blocks import cores_for_kernels, kernel_threads, share_out, side_by_side


@pytest.fixture
def three_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


def test_the_kernels_borrow_torchs_threads_from_this_thread_alone(three_threads):
    with cores_for_kernels(), cores_for_kernels(), ThreadPoolExecutor(1) as other:
        assert (torch.get_num_threads(), kernel_threads()) == (1, 3)
        assert other.submit(torch.get_num_threads).result() == 3
    assert torch.get_num_threads() == 3


def test_an_interruption_gives_them_back(three_threads):
    with pytest.raises(KeyboardInterrupt), cores_for_kernels():
        raise KeyboardInterrupt
    assert torch.get_num_threads() == 3
    torch.set_num_threads(2)
    assert kernel_threads() == 2


def test_blocks_run_side_by_side_with_one_torch_thread_each_and_the_callers_mode(three_threads):
    together = threading.Barrier(3, timeout=30)

    def work(number):
        together.wait()
        inner = share_out(lambda each: each * number, range(5))  # with every helper busy
        return inner, torch.get_num_threads(), kernel_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        found = side_by_side(work, range(6), torch.device("cpu"))
    assert found == [([each * n for each in range(5)], 1, 3, False) for n in range(6)]
    assert torch.is_grad_enabled() and torch.get_num_threads() == 3


@pytest.mark.parametrize("in_helper", [False, True])
def test_an_error_on_any_thread_reaches_the_caller_and_ends_the_work(three_threads, in_helper):
    together, failed, done = threading.Barrier(2, timeout=30), threading.Event(), []

    def work(number):
        if number < 2:
            together.wait()
            if (threading.current_thread().name.startswith("spotfuse")) == in_helper:
                failed.set()
                raise IndexError("from the work")
        failed.wait(30)
        time.sleep(0.001)
        done.append(number)

    with pytest.raises(IndexError, match="from the work"):
        share_out(work, range(10_000), most=2)
    assert len(done) < 5_000


FORKS = """
import multiprocessing, torch
def work(_):
    import spotfuse.kernels.blocks
    return torch.ones(1 << 20).sum().item()
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
for _ in range(2):  # before spotfuse is imported here, and after
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map_async(work, [0]).get(60))
    work(0)
print(torch.get_num_threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are not forked")
def test_torch_runs_in_a_forked_worker():
    printed = subprocess.check_output([sys.executable, "-c", FORKS], text=True)
    assert printed.split() == ["1048576.0", "1048576.0", "2"]
