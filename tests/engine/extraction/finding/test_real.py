"""Other people's movies, which are not part of the project."""

from pathlib import Path

import numpy as np
import pytest

from spotfuse import extract
from spotfuse.extraction import find_drift

DATA = Path(__file__).parents[5] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the real movies are not here")


def test_polymerases_that_run_along_dna_do_not_move_the_stage():
    assert np.abs(find_drift(DATA / "real" / "movie.tif")[:, 1:]).max() < 0.6


def test_two_channels_are_mapped_by_the_molecules_that_they_share():
    data = extract(DATA / "formats" / "two_channels.tif", axes="CYX", target_channel=1, offset=0)
    light = data.images.numpy()[:, 0, 0].astype(float)
    contrast = light[:, 6:8, 6:8].mean((1, 2)) - np.median(light, (1, 2))
    assert np.median(contrast[data.on_target]) > 3 * contrast[~data.on_target].std()
