import numpy as np
import pytest
from fields import filmed, moving, small
from scipy.io import savemat

from harness.places import rms
from spotfuse import InputError
from spotfuse.data.microscope import optics
from spotfuse.extraction import find_mapping, find_targets
from spotfuse.extraction.finding.mapping import match
from spotfuse.extraction.finding.sources import read_mapping


@pytest.mark.parametrize("seed", range(12))
def test_any_turn_mirror_or_shift_is_found_among_unpaired_spots(seed):
    random = np.random.default_rng(seed)
    turn = random.uniform(0.9, 1.1) * np.exp(2j * np.pi * random.random())
    matrix = np.array([[turn.real, turn.imag], [-turn.imag, turn.real]]) * (1, (-1) ** seed)
    start, shift = random.uniform(0, 300, (120, 2)), random.uniform(-300, 300, 2)
    true = start @ matrix + shift
    others = random.uniform(0, 300, (60, 2)) @ matrix + shift
    end = np.vstack([true[::2] + random.normal(0, 0.1, (60, 2)), others])
    assert rms(match(start, random.permutation(end))(start) - true) < 0.08
    assert match(start, random.uniform(0, 300, (120, 2))) is None


def test_a_lens_that_distorts_is_followed():
    start = np.random.default_rng(0).uniform(0, 512, (200, 2))
    true = start + (3, 1) + 1.5 * ((start - 256) / 256) ** 2
    mapping = match(start, true + np.random.default_rng(1).normal(0, 0.05, true.shape))
    assert mapping.kind == "quadratic"
    assert rms(mapping(start) - true) < 0.03
    assert mapping.residual == pytest.approx(0.07, abs=0.01)


def test_beads_and_events_give_the_same_mapping():
    film = small()
    seen = optics.in_target_view(film.scene, film.places)
    by_events = find_mapping(targets=find_targets(film.target_movie), movie=film.movie)
    for mapping in (find_mapping(film.beads), by_events):
        assert rms(mapping(seen) - film.places) < 0.1


def test_beads_that_cannot_map_are_refused():
    beads, places = small().beads, np.random.default_rng(0).uniform(8, 120, (1, 25, 2))
    other = filmed(moving(places, 2e4), size=128)[0]
    for pictures, cause in [
        (np.stack([beads[0], filmed([], size=128)[0]]), "too few beads .* picture 2 .* blank"),
        (np.stack([beads[0], other]), "no mapping fits .* not the same pattern"),
        (beads[0], "shows one channel"),
    ]:
        with pytest.raises(InputError, match=cause):
            find_mapping(pictures)


@pytest.mark.parametrize("axes", ["tiff", "glimpse"])
@pytest.mark.parametrize("variable", ["fitparmvector", "mappingpoints"])
def test_imscrolls_mapping_counts_from_one_in_its_own_axes(axes, variable, tmp_path):
    matrix, first = (
        np.array([[1.01, 0.02, 5], [0, 0.99, -3]]),
        np.random.default_rng(0).uniform(1, 400, (12, 2)),
    )
    second, points = first @ matrix[:, :2].T + matrix[:, 2], np.ones((12, 12))
    points[:, 2:4], points[:, 8:10] = first, second
    savemat(path := tmp_path / "fitparms.dat", {variable: matrix if "fit" in variable else points})
    order = slice(None, None, -1 if axes == "glimpse" else 1)
    np.testing.assert_allclose(
        read_mapping(path, axes)(first[:, order] - 1), second[:, order] - 1, atol=1e-6
    )


def test_pairs_that_no_mapping_fits_are_refused():
    with pytest.raises(InputError, match="no mapping fits the mapping table: its 20 pairs miss"):
        read_mapping(np.random.default_rng(0).uniform(0, 100, (20, 4)), None)
