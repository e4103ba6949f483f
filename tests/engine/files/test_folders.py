import os
import signal
from pathlib import Path

import pytest
from fitted import tapqir_posterior
from jobs import command, contents, disk_with_room_for, spawn, struck

from harness.tapqir_fit import tapqir_data
from spotfuse import InputError, export, load_fit, save, simulate
from spotfuse.files import atomic_write, write_tapqir_data
from spotfuse.files.folders import RECORD, STAGE, locked, replacing

FIT = "--cpu --passes 6 --out r"
RESULTS = [RECORD, "fit.nc", "report.html", "summary.csv"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.nc", "b.nc"]):
        save(simulate(2, 1, 40, seed=seed), name)


def listing(folder="r"):
    return sorted(path.relative_to(folder).as_posix() for path in contents(folder))


def write(folder, kind, text, *names):
    with replacing(folder, kind, names, overwrite=True) as new:
        for name in names:
            (new / name).write_text(text)


def write_fit(text):
    write("r", "fit", text, "fit.nc", "summary.csv")


def old_results():
    write_fit("old")
    write("r/kinetics", "kinetics", "old", "rates.csv")
    return contents("r")


def test_a_refit_removes_what_was_made_from_the_old_fit_and_nothing_else():
    for line in (f"fit a.nc {FIT} --matlab", "kinetics r --no-plots", "export r"):
        assert command(line) == 0
    mine = [
        "aoi2.png",
        "notes.csv",
        "draft.part",
        "kinetics/states.png",
        "tapqir/cosmos_params.mat",
    ]
    for name in mine:
        Path("r", name).write_text("mine")
    Path("r/kinetics/rates.csv").write_text("edited")
    assert command(f"fit b.nc {FIT} --overwrite") == 0
    assert listing() == sorted([*RESULTS, *mine, "earlier-1/kinetics/rates.csv"])
    assert Path("r/earlier-1/kinetics/rates.csv").read_text() == "edited"


def test_results_that_no_record_lists_are_set_aside():
    old_results()
    for path in Path("r").rglob(RECORD):
        path.unlink()
    Path("r/cosmos_params.mat").write_text("whose?")
    write_fit("new")
    aside = ["earlier-1/cosmos_params.mat", "earlier-1/kinetics/rates.csv"]
    assert listing() == [RECORD, *aside, "fit.nc", "summary.csv"]
    assert not Path("r/kinetics").exists()


def test_a_first_fit_spares_tapqirs_own_results_and_exported_data():
    assert command("export a.nc --out r/tapqir") == 0
    Path("r/cosmos_params.mat").write_text("Tapqir's")
    before = contents("r")
    assert command(f"fit a.nc {FIT}") == 0 and command(f"fit b.nc {FIT} --overwrite") == 0
    assert all(path.read_bytes() == before[path] for path in before if path.name != RECORD)


def test_the_data_being_fitted_stay_even_if_they_were_an_export():
    assert command(f"fit a.nc {FIT}") == 0 and command("export r") == 0
    assert command(f"fit r/tapqir {FIT} --overwrite") == 0
    assert listing() == sorted([*RESULTS, "tapqir/data.tpqr"])


def test_leftovers_of_a_deleted_fit_go_only_when_asked():
    assert command(f"fit a.nc {FIT}") == 0 and command("export r") == 0
    result = load_fit("r")
    for name in RESULTS[1:]:
        Path("r", name).unlink()
    with pytest.raises(InputError, match=r"tapqir.*already exists"):
        result.save("r")
    result.save("r", overwrite=True)
    assert listing() == [RECORD, "fit.nc", "summary.csv"]


def test_an_export_keeps_no_file_of_another_fit_but_keeps_this_ones_data():
    data = tapqir_data()
    export(tapqir_posterior(data), "t", data, matlab=True)
    tables = [RECORD, "cosmos_params.tpqr", "cosmos_summary.csv", "p_specific.csv"]
    export(tapqir_posterior(data), "t", overwrite=True)
    assert listing("t") == sorted([*tables, "data.tpqr"])
    export(tapqir_posterior(data), "t", data, overwrite=True)
    export(tapqir_posterior(tapqir_data(offset=80)), "t", overwrite=True)
    assert listing("t") == tables


def test_a_full_disk_leaves_the_kinetics_of_one_fit():
    assert command(f"fit a.nc {FIT}") == 0 and command("kinetics r --out k --no-plots") == 0
    assert command(f"fit b.nc {FIT} --overwrite") == 0
    before = contents("k")
    with disk_with_room_for(max(map(len, before.values())) // 2):
        status = command("kinetics r --out k --no-plots --overwrite")
    assert "too large" in status and ".part" not in status and contents("k") == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, PermissionError])
@pytest.mark.parametrize("call", range(8))
def test_a_failed_rename_is_undone(error, call, monkeypatch):
    before, replace, calls = old_results(), os.replace, []

    def failing(*paths):
        calls.append(paths)
        if len(calls) == call + 1:
            raise error
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(error):
        write_fit("new")
    assert contents("r") == before


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.parametrize("call", [2, 12])
def test_a_kill_leaves_no_mixture_and_the_next_command_restores_the_old_fit(call):
    assert command(f"fit a.nc {FIT}") == 0 and command("export r") == 0
    before = contents("r")
    line = f"fit b.nc {FIT} --model cosmos --overwrite"  # too short for a checkpoint
    assert spawn(struck, line, "os.replace", call, signal.SIGKILL) == [-signal.SIGKILL]
    left = {path: text for path, text in contents("r").items() if STAGE not in path.parts}
    assert len({before[path] == left[path] for path in left if path in before}) <= 1
    assert not Path("r/fit.nc").exists()
    with locked(Path("r")), locked(Path("r/tapqir")):
        pass
    assert contents("r") == before


def test_the_partial_files_of_a_killed_run_go():
    old_results()
    for name in (".fit.0123abcd.part.nc", "kinetics/.states-2.0123abcd.part.png", ".mine.part.nc"):
        Path("r", name).touch()
    write_fit("new")
    assert listing() == [".mine.part.nc", RECORD, "fit.nc", "summary.csv"]
    Path(".[1] mM.0123abcd.part.tpqr").touch()
    write_tapqir_data(simulate(1, 0, 2), "[1] mM.tpqr")
    assert not list(Path().glob(".*"))


def test_long_names_that_start_alike_can_be_written_at_once():
    with atomic_write("x" * 60 + "1.nc") as one:
        one.write_text("1")
        with atomic_write("x" * 60 + "2.nc") as other:
            other.write_text("2")
    assert len(list(Path().glob("x*"))) == 2


def test_a_record_or_journal_reaches_nothing_outside_its_folder():
    old_results()
    Path("r", RECORD).write_text('{"../a.nc": ["fit", ""]}')
    write_fit("new")
    Path("r", STAGE).mkdir()
    Path("r", STAGE, "moves.json").write_text('[[["taken"], ["..", "a.nc"]]]')
    with pytest.raises(InputError, match="outside its folder"):
        write_fit("newer")
    assert Path("a.nc").exists()
