import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from spotfuse.kernels.blocks import cores_for_kernels, kernel_threads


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
