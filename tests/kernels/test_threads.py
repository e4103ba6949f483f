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
