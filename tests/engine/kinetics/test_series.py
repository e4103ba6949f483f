import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
from binding_records import chain_states, posterior

import spotfuse
from spotfuse import InputError, kinetics
from spotfuse.cli import main
from spotfuse.data.microscope.molecules import TICKS
from spotfuse.files import save_posterior

KON, KOFF, BLEACHING, LABELLED = 0.005, 0.04, 0.02, 0.6
CONDITIONS = list(product((2, 10), (1, 3)))


def certain(states):
    source = posterior(np.where(states, 30.0, -30.0), times=np.arange(states.shape[1]) * 1.0)
    return source.assign(p_specific=source["log_odds"] > 0)


@pytest.fixture(scope="module")
def fits():
    rows = []
    for seed, (amount, power) in enumerate(CONDITIONS, 10):
        scene = {"kon": (KON * amount,), "koff": (KOFF,), "bleaching": BLEACHING * power}
        film = spotfuse.film("bright", seed, targets=200, spacing=0, labelled=LABELLED, **scene)
        rows.append(
            {"fit": certain(film._states[0, :, ::TICKS]), "concentration": amount, "power": power}
        )
    return rows


def assert_holds(table, truths):
    assert ((table["lower"] < truths) & (table["upper"] > truths)).all()
    np.testing.assert_allclose(table["mean"], truths, rtol=0.15)


def test_dark_binders_and_bleaching_are_allowed_for(fits):
    table = kinetics.series(fits, labelled_fraction=LABELLED, level=0.99)
    assert_holds(table, [KON, KOFF, KOFF / KON, BLEACHING])
    assert table.attrs["notes"] == []


def test_a_target_with_room_for_dark_binders_is_recognised():
    random, rows = np.random.default_rng(0), []
    for amount, power in CONDITIONS:
        on, off = KON * amount * LABELLED, KOFF + BLEACHING * power
        chances = np.array([on, off]) * -np.expm1(-on - off) / (on + off)
        rows.append([certain(chain_states(random, 300, 400, *chances)), amount, power, LABELLED])
    columns = ["fit", "concentration", "laser power", "labelled fraction"]
    table = kinetics.series([dict(zip(columns, row, strict=True)) for row in rows], level=0.99)
    assert_holds(table, [KON, KOFF, KOFF / KON, BLEACHING])
    assert "do not seem to block" in table.attrs["notes"][0]


def test_one_power_cannot_give_the_bleaching(fits):
    table = kinetics.series(fits[::2], labelled_fraction=LABELLED)
    assert table.loc["bleaching", ["mean", "lower", "upper"]].isna().all()
    assert any("koff and Kd include it" in note for note in table.attrs["notes"])


def test_the_command_reads_a_table_as_a_spreadsheet_saves_it(fits, tmp_path, monkeypatch, capsys):
    lines = ["Fit;Concentration (nM);Laser power (mW);Notes"]
    blank = {"fit": certain(np.zeros((5, 50), bool)), "concentration": 0, "power": 1}
    for number, row in enumerate([*fits, blank]):
        save_posterior(row["fit"], tmp_path / f"Run {number}" / "fit.nc")
        lines.append(f"Run {number};{row['concentration']},0;{row['power']};")
    (tmp_path / "fits.csv").write_text("\r\n".join(lines), "utf-8-sig")
    arguments = ["series", str(tmp_path / "fits.csv"), "--labelled-fraction", str(LABELLED)]
    monkeypatch.setattr(sys, "argv", ["spotfuse", *arguments])
    with pytest.raises(SystemExit) as stop:
        main()
    printed = capsys.readouterr().out
    assert not stop.value.code and "per nM per second" in printed and "Run 4 is left out" in printed
    expected = kinetics.series(fits, labelled_fraction=LABELLED)["mean"]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "series" / "series.csv")["mean"], expected)
    assert (tmp_path / "series" / "series.png").exists()


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"concentration": -1}, {}, "not negative"),
        ({"concentration": 1}, {"labelled_fraction": 70}, "such as 0.7"),
        ({"concentration": 1, "labelled": 0.5}, {"labelled_fraction": 0.7}, "given twice"),
        ({"power": 1}, {}, "one column concentration"),
        ({"concentration": 1}, {}, "row 1 of the series: .*no such file"),
    ],
)
def test_bad_tables_are_named(row, options, message):
    with pytest.raises(InputError, match=message):
        kinetics.series([{"fit": "nowhere"} | row], **options)
