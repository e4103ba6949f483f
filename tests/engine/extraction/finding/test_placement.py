import numpy as np
import pandas as pd
import pytest
from fields import filmed, moving, small

from harness.places import compare
from spotfuse import InputError, extract
from spotfuse.data.microscope import optics
from spotfuse.extraction import ExtractionWarning

pytestmark = pytest.mark.filterwarnings("error")
FILM = small()
TABLE = np.c_[1:101, FILM.drift]


def in_field(data):
    return data.xy.numpy() + np.asarray(data.corners)


def assert_right(data, shift=(0, 0), channel=0, film=FILM, within=0.12):
    """Every target is followed through every frame."""
    score = compare(
        in_field(data)[data.on_target, :, channel], film.places[:, None] + film.drift + shift
    )
    assert (score["found"], score["false"]) == (1, 0)
    assert score["position"] < within


@pytest.mark.parametrize("beads", [False, True])
@pytest.mark.parametrize("picture", [False, True])
def test_the_movies_alone_are_enough(beads, picture):
    targets = FILM.target_movie[:8].mean(0) if picture else FILM.target_movie
    data = extract(FILM.movie, targets=targets, beads=FILM.beads if beads else None)
    assert_right(data, within=0.15 if picture else 0.12)
    assert (~data.on_target).sum() == 20
    assert data.lost is None


def test_the_targets_may_be_a_channel_and_mirrored():
    movie = np.stack(
        [FILM.movie[:, 0], FILM.target_movie[..., ::-1], np.roll(FILM.movie[:, 0], 3, 1)], 1
    )
    data = extract(movie, target_channel=2)
    assert data.shape[2] == 2
    assert_right(data)
    assert_right(data, (0, 3), channel=1)


@pytest.mark.parametrize("beads", [None, np.hstack(FILM.beads)], ids=["events", "beads"])
def test_a_split_view(beads):
    movie = np.concatenate([FILM.target_movie, FILM.movie[:, 0]], -1)
    assert_right(extract(movie, target_region="left", beads=beads), (128, 0))


def test_a_list_is_not_drawn_to_the_other_half_of_a_split_view():
    listed = np.add(FILM.places, (128, 0))
    movie = np.concatenate([FILM.target_movie, FILM.movie[:, 0]], -1)
    np.testing.assert_array_equal(extract(movie, listed).positions[:, 0], listed)
    movie[..., 128:] = filmed([], 100, size=128)
    with pytest.warns(ExtractionWarning, match="show their pattern 12. pixels away"):
        np.testing.assert_array_equal(extract(movie, listed).positions[:, 0], listed)


def test_the_tables_pass_back(tmp_path):
    film = small(target_loss=0.004)
    first = extract(film.movie, targets=film.target_movie, frame_start=3, tables=tmp_path / "data")
    lost = np.sort(np.ceil(film.lost[(film.lost > 2) & (film.lost <= 99)]) + 1)
    np.testing.assert_array_equal(np.sort(first.lost[np.isfinite(first.lost)]), lost)
    tables = {name: tmp_path / f"data_{name}.csv" for name in ("aois", "drift", "mapping")}
    pd.read_csv(tables["aois"]).drop(index=0).to_csv(tables["aois"], index=False)
    for extra in ({}, {"targets": film.target_movie}):
        again = extract(film.movie, **tables, frame_start=3, **extra)
        np.testing.assert_allclose(in_field(again), in_field(first)[1:], atol=1e-3)
        np.testing.assert_array_equal(again.lost, first.lost[1:])
        np.testing.assert_array_equal(again.aoi_numbers, first.aoi_numbers[1:])


def test_right_tables_are_left_as_they_are():
    listed = FILM.places + np.random.default_rng(0).normal(0, 0.4, FILM.places.shape)
    np.testing.assert_array_equal(extract(FILM.movie, listed, drift=TABLE).positions[:, 0], listed)


def test_a_list_gets_the_drift_and_the_mapping_that_it_lacks():
    assert_right(extract(FILM.movie, FILM.places))
    unmapped = optics.in_target_view(FILM.scene, FILM.places)
    assert_right(extract(FILM.movie, unmapped, beads=FILM.beads, drift=TABLE))
    with pytest.warns(ExtractionWarning, match=r"lie 5\.\d pixels from the listed targets"):
        assert_right(extract(FILM.movie, unmapped, drift=TABLE))
    left = extract(FILM.movie, unmapped, drift="none", mapping="none")
    np.testing.assert_array_equal(left.positions[:, 0], unmapped)
    assert not np.ptp(left.xy.numpy(), axis=1).any()


@pytest.mark.parametrize(
    ("table", "cause", "source"),
    [
        (TABLE * (1, -1, -1), "its sign is wrong", {"aois": FILM.places}),
        (TABLE * (1, 1, -1), "the sign of its y is wrong", {"targets": FILM.target_movie}),
        (TABLE * (1, 0.2, 0.2), "another movie's", {"aois": FILM.places}),
    ],
)
def test_a_wrong_drift_table_is_refused(table, cause, source):
    with pytest.raises(InputError, match=f"the drift table does not fit the movie.*{cause}"):
        extract(FILM.movie, drift=table, **source)


def test_a_given_mapping_is_checked_against_the_events():
    seen = optics.in_target_view(FILM.scene, FILM.places)
    given = {"movie": FILM.movie, "targets": FILM.target_movie}
    with pytest.raises(InputError, match=r"does not fit the movie: it misses .* by 6\.0 pixels"):
        extract(**given, mapping=np.c_[seen, np.add(FILM.places, (6, 0))])
    with pytest.warns(ExtractionWarning, match="inverted"):
        assert_right(extract(**given, beads=FILM.beads[::-1]))
    with pytest.warns(ExtractionWarning, match="so the AOIs were moved there"):  # the stage moved
        data = extract(FILM.movie, targets=FILM.target_movie[90:].mean(0), beads=FILM.beads)
    assert_right(data, within=0.15)


def test_targets_that_were_filmed_at_another_time_give_no_drift():
    still = filmed(moving(np.tile(FILM.places, (100, 1, 1))), 100, size=128)
    with pytest.warns(ExtractionWarning, match="not filmed together"):
        assert_right(extract(FILM.movie, targets=still))


def test_without_binding_no_mapping_is_made_up():
    film = small(kon=(0.0,), view=(0, 0, 0, 1))
    with pytest.warns(ExtractionWarning, match="do not gather on the targets"):
        assert_right(extract(film.movie, targets=film.target_movie), film=film)


def test_the_targets_of_another_field_are_refused():
    with pytest.raises(InputError, match="no mapping fits: the binder returns to"):
        extract(FILM.movie, targets=FILM.beads[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target_channel": 2}, "holds 1 channel .* --target-channel"),
        ({"target_region": "middle"}, "left, right, top, bottom"),
        ({"target_region": (100, 0, 64, 64)}, "reaches outside"),
        ({"targets": "none.tif"}, "none.tif does not exist"),
        ({"target_channel": 1, "mapping": "map.csv"}, "map.csv: no such file"),
        ({"target_channel": 1, "beads": "a", "mapping": "b"}, "not both"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        extract(FILM.target_movie[:4], **arguments)
