import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tifffile
from fields import filmed, small
from typer.testing import CliRunner

import spotfuse
from spotfuse.cli import build_app

COMMAND = "analyse movie.tif --targets dna.tif --beads beads.tif --out result --no-plots"
SHORT = "--model cosmos --passes 3 --draws 1 --exponentials 1 --frame-end 30"


def analyse(more=""):
    """The steps that were done."""
    done = CliRunner().invoke(build_app(), f"{COMMAND} {SHORT} {more}", catch_exceptions=False)
    return re.findall(r"^== (\w+)$", done.output, re.MULTILINE)


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    folder, film = tmp_path_factory.mktemp("analysed"), small()
    for name, movie in {
        "movie": film.movie[:, 0],
        "dna": film.target_movie,
        "beads": film.beads,
    }.items():
        tifffile.imwrite(folder / f"{name}.tif", movie)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert analyse() == ["extract", "fit", "kinetics"]
    return folder


@pytest.fixture(autouse=True)
def copy(analysed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(analysed, tmp_path / "copy"))


def contents():
    return {path: path.read_bytes() for path in Path("result").rglob("*") if path.is_file()}


def test_only_the_steps_whose_inputs_changed_are_redone():
    assert {"report.html", "data.png", "data_aois.csv", "rates.csv"} <= {p.name for p in contents()}
    assert analyse() == []
    assert analyse("--level 0.9") == ["kinetics"]
    assert analyse("--seed 1") == ["fit", "kinetics"]
    Path("result/data.nc").unlink()
    assert analyse("--seed 1") == ["extract"]


def test_an_edited_table_is_used_if_passed_back_and_is_never_lost():
    table = Path("result/data_aois.csv")
    pd.read_csv(table).drop(index=[0, 1]).to_csv(table, index=False)
    edited = table.read_text()
    assert analyse() == []
    assert analyse(f"--aois {table.as_posix()}") == ["extract", "fit", "kinetics"]
    assert spotfuse.load_fit("result").posterior["aoi"][0] == 3
    assert table.read_text() == edited
    analyse()
    assert table.read_text() != edited == Path("result/data_aois.edited-1.csv").read_text()


def test_a_refusal_leaves_the_results_as_they_were():
    before = contents()
    tifffile.imwrite("dna.tif", filmed([], size=128))
    with pytest.raises(spotfuse.InputError, match=r"no targets were found in dna\.tif"):
        analyse()
    assert contents() == before


def test_another_commands_results_are_not_replaced():
    Path("result/.analyse.json").unlink()
    with pytest.raises(spotfuse.InputError, match="already exists"):
        analyse()
