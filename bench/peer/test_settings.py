import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.peer.settings import Setting, bin_offset, candidate_settings, default_setting

SET_A = (857, 790, 1)


def test_runs_of_entries_become_their_middle_entry():
    values = np.array([80, 85, 86, 88, 89, 90, 91, 95, 99])
    binned, weights = bin_offset(values, np.arange(1.0, 10.0), 3)
    assert binned.tolist() == [80, 86, 90, 99]
    assert weights.tolist() == [1, 9, 18, 17]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 60), st.integers(1, 21))
def test_binning_keeps_the_lowest_entry_the_weight_and_the_types(entries, bin_size):
    values, weights = np.arange(entries, dtype=np.int32), np.ones(entries, np.float32)
    binned, summed = bin_offset(values, weights, bin_size)
    assert (binned[0], summed[0], summed.sum()) == (0, 1, entries)
    assert len(binned) == 1 + np.ceil((entries - 1) / bin_size)
    assert (np.diff(binned) > 0).all()
    assert (binned.dtype, summed.dtype) == (np.int32, np.float32)


def test_gpu_candidates_start_at_the_default_and_reach_large_batches():
    candidates = candidate_settings("cuda", SET_A)
    assert candidates[0] == default_setting == Setting(True, 10, 512, 1)
    assert max(s.aois * s.frames for s in candidates) == pytest.approx(500_000, rel=0.01)
    kinds = {(s.keops, s.bin_size) for s in candidates}
    assert kinds == {(True, 1), (False, 1), (True, 21), (False, 21)}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_small_data_with_a_constant_offset_leaves_only_the_choice_of_keops(device):
    candidates = candidate_settings(device, (4, 100, 1), offset_bins=1)
    assert candidates == [Setting(True, 4, 100), Setting(False, 4, 100)]


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="must be positive"):
        Setting(aois=0)
