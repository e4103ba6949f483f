import csv

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spotfuse import InputError
from spotfuse.files import read_table, write_csv
from spotfuse.files.tables import read_offset


def saved(folder, text):
    (folder / "table.csv").write_bytes(text.encode())
    return str(folder / "table.csv")


@pytest.mark.parametrize(
    "text",
    [
        "x,y,on_target\n1.5,-2,1\n30,4.25,0\n",
        "\ufeffDay 2, am\r\n\r\nOn Target;Y;X;note\r\nTRUE;-2;1,5;a\r\n;;;\r\nFALSE;4,25;30;\r\n",
        "# x\ty\ton-target\n1.5\t\N{MINUS SIGN}2\tyes\n# skipped\n3E1\t4.25\tno",
        '"x", "y", "on_target",\r"1,5",-2,1,\r30,"4,25",0,\r',
        "   x     y  on_target\n 1.5    -2  1\n  30  4.25  0\n",
    ],
)
def test_tables_read_alike_however_they_were_saved(tmp_path, text):
    table = read_table(saved(tmp_path, text), ["x", "y"], ["on_target", "aoi"])
    expected = {"x": [1.5, 30], "y": [-2, 4.25], "on_target": [1, 0]}
    assert {name: column.tolist() for name, column in table.items()} == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "no header row names the columns x, y"),
        ("x,y\n", "no rows"),
        ("x,y,X\n1,2,3\n", "column x twice"),
        ("x,y\n1,2\n1,5,2,5\n", "line 3 has 4 cells"),
        ("x,y\n1,2\n3\n", "line 3: y is empty"),
        ("x,y\nNaN,2\n", "line 2: x is 'nan'"),
        ("x,y\n1,2\n#DIV/0!,2\n", "line 3: x is '#div/0!'"),
        ('x,y,note\n1,2,"good\n3,4,ok\n', "line 2 opens a quote"),
        ('x,y,note\n1,2,"\n3,4,"\n5,6,"a"\n', "line 2 opens a quote"),
        ('note;x;y\na;0;0\n"b;1;2\nc";3;4\n', "line 3 opens a quote"),
        ("x\ty\n1,234\t2\n", "line 2: 1,234 may hold"),
        ("x;y\n1.234;2,5\n", "line 2: 1.234 may hold"),
    ],
)
def test_unclear_tables_are_refused_by_line(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_table(saved(tmp_path, text), ["x", "y"])


def test_a_name_may_start_with_a_hash(tmp_path):
    text = "name,x,y\n#1,1,2\n# old,7,7\n#remark\nb,3,4\n#c,5,6\n"
    assert read_table(saved(tmp_path, text), ["x", "y"])["x"].tolist() == [1, 3, 5]
    assert read_table(saved(tmp_path, "x,y\n#1,2\n3,4\n"), ["x", "y"])["x"].tolist() == [3]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    notes=st.lists(st.text('aµß€ ,;"#\n', max_size=6), min_size=1, max_size=5),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    separator=st.sampled_from(",;\t"),
)
def test_no_note_loses_a_row_in_any_encoding(tmp_path_factory, notes, encoding, separator):
    path = tmp_path_factory.mktemp("notes") / "a.csv"
    frame = pd.DataFrame({"x": range(len(notes)), "Größe": notes, "y": 0.5})
    frame.to_csv(path, sep=separator, encoding=encoding, index=False, lineterminator="\r\n")
    assert read_table(path, ["x", "y"])["x"].tolist() == list(range(len(notes)))


@pytest.mark.parametrize("header", ["", "value,weight\n", "Intensity,Counts\n", "ADU,n\n"])
def test_an_offset_histogram_needs_only_two_columns(tmp_path, header):
    assert read_offset(saved(tmp_path, f"{header}90,3\n94,1\n")).mean == 91


def test_unnamed_offset_columns_must_not_look_swapped(tmp_path):
    with pytest.raises(InputError, match="value, weight"):
        read_offset(saved(tmp_path, "3,90\n1,94\n"))


def test_written_text_cannot_become_a_formula(tmp_path):
    frame = pd.DataFrame({"=a": ["@x", "ok\r=1"], "b": [-1.5, 2]}, ["+row", "-3"])
    write_csv(frame, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["", "'=a", "b"], ["'+row", "'@x", "-1.5"], ["-3", "ok\n=1", "2.0"]]
    assert frame.iloc[0, 0] == "@x"


def test_parts_join_under_one_header_without_row_counts(tmp_path):
    write_csv((pd.DataFrame({"a": [n]}) for n in (5, 6)), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "a\n5\n6\n"
