import os
from pathlib import Path

import pandas as pd
import pytest
from jobs import assert_same_bits, command, contents

from spotfuse import Fitter, load_fit, save, simulate
from spotfuse.cli.jobs.batch import folder_names
from spotfuse.files import write_tapqir_data

OPTIONS = "--cpu --passes 6 --out out"


@pytest.fixture(autouse=True)
def days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, day in enumerate(["mon", "tue", "old/mon"]):
        write_tapqir_data(simulate(2, 1, 40, seed=seed), Path(day, "data.tpqr"))


def statuses():
    return pd.read_csv("out/fits.csv", index_col="folder")["status"].to_dict()


def test_a_bad_data_set_does_not_stop_the_rest(capsys):
    Path("cut.nc").write_bytes(b"\x89HDF\r\n\x1a\n")
    save(simulate(2, 1, 40, channels=2), "=two.nc")
    assert command(f"fit mon/data.tpqr cut.nc tue =two.nc {OPTIONS}") == 1
    out, err = capsys.readouterr()
    assert "truncated or damaged" in err and "3 fitted, 0 skipped, 1 failed" in err
    assert statuses() == {"mon": "fitted", "cut": "failed", "tue": "fitted", "'=two": "fitted"}
    assert sorted(os.listdir("out")) == ["=two", "fits.csv", "mon", "tue"]
    table = pd.read_csv("out/fits.csv", index_col="folder")
    assert "damaged" in table["error"]["cut"] and table["pi[channel1]"].notna().sum() == 1
    assert table["gain"]["tue"] == pytest.approx(float(load_fit("out/tue").posterior["gain"]))
    assert f"{table['gain']['tue']:.4g}" in out
    assert table.loc["tue", ["model", "spots"]].tolist() == ["adaptive", 2]
    assert "not converged" in table["doubts"]["tue"] and "convergence" in out
    assert "tue: Doubt: The fit had not converged" in err
    assert command("fit tue --cpu --passes 6 --out alone") == 0
    assert_same_bits(load_fit("out/tue"), load_fit("alone"))


def test_finished_fits_are_skipped_and_changed_data_is_an_error():
    assert command(f"fit mon tue {OPTIONS}") == 0
    before = contents("out/mon") | contents("out/tue")
    assert command(f"fit tue old/mon mon mon/data.tpqr {OPTIONS}") == 0
    assert statuses() == {"tue": "skipped", "old-mon": "fitted", "mon": "skipped"}
    write_tapqir_data(simulate(2, 1, 40, seed=9), "tue/data.tpqr", overwrite=True)
    assert command(f"fit mon tue old/mon {OPTIONS}") == 1
    assert statuses() == {"mon": "skipped", "tue": "failed", "old-mon": "skipped"}
    assert contents("out/mon") | contents("out/tue") == before
    assert command(f"fit old/mon tue {OPTIONS} --overwrite") == 0
    assert statuses() == {"old-mon": "fitted", "tue": "fitted"}


@pytest.mark.parametrize("archived", [False, True])
def test_another_days_data_take_no_folder_of_the_first(archived):
    write_tapqir_data(simulate(2, 1, 40, seed=5), "old/tue/data.tpqr")
    assert command(f"fit mon tue {OPTIONS}") == 0
    before = contents("out/mon") | contents("out/tue")
    if archived:
        os.renames("mon", "archive/mon")
    assert command(f"fit old/mon old/tue {OPTIONS} --overwrite") == 0
    assert statuses() == {"old-mon": "fitted", "old-tue": "fitted"}
    assert contents("out/mon") | contents("out/tue") == before
    assert command(f"fit {'archive/' * archived}mon old/tue {OPTIONS}") == 0
    assert statuses() == {"mon": "skipped", "old-tue": "skipped"}


def test_ctrl_c_stops_the_whole_batch(monkeypatch):
    def press(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Fitter, "step", press)
    assert command(f"fit mon tue {OPTIONS}") == 130
    assert not Path("out").exists()


def test_somebody_elses_table_stays():
    os.mkdir("out")
    Path("out/fits.csv").write_text("mine")
    assert "already exists" in command(f"fit mon tue {OPTIONS}")
    assert contents("out") == {Path("out/fits.csv"): b"mine"}


def test_bad_settings_are_refused_once():
    assert "seed must be" in command(f"fit mon tue {OPTIONS} --seed -1")


def test_folder_names_are_distinct_and_do_not_depend_on_the_order():
    expected = {
        "/a/x/data.tpqr": "a-x",
        "/b/x/data.tpqr": "b-x",
        "/b/y/data.nc": "y",
        "/c/Run.nc": "c-Run",
        "/d/run.nc": "d-run",
        "/e/checkpoint.nc": "e-checkpoint",
    }
    sources = [*map(Path, expected), Path("/f/both.nc"), Path("/f/both.tpqr"), Path("/data.nc")]
    names = folder_names(sources, Path("out"))
    assert list(names) == sources and len({name.lower() for name in names.values()}) == len(sources)
    assert {path: names[Path(path)] for path in expected} == expected
    assert folder_names(sources[::-1], Path("out")) == names
