"""A CSV file gives the same columns however it was saved, or an error that names the cause."""

import numpy as np
import pytest

from h5feed import ConfigError
from h5feed_server.catalog import csv_table
from h5feed_server.catalog.csv_table import read_csv_columns

CLEAN = "id,count,score\n007,3,0.5\nb é,-4,12.25\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean": (CLEAN, [2, 3]),
    "semicolons": (SEMICOLONS, [2, 3]),
    "decimal commas": (SEMICOLONS.replace(".", ","), [2, 3]),
    "tabs": (CLEAN.replace(",", "\t"), [2, 3]),
    "byte-order mark": ("\ufeff" + CLEAN, [2, 3]),
    "Windows line ends": (CLEAN.replace("\n", "\r\n"), [2, 3]),
    "empty rows": (",,\n" + CLEAN.replace("\n", "\n\n , ,\n"), [5, 8]),
    "title": ('"Scores, by\nid";;\nscore;;\n\n' + SEMICOLONS, [6, 7]),
    "spaces": (CLEAN.replace(",", " , "), [2, 3]),
    "empty columns": ("".join(f",{line},,\n" for line in CLEAN.splitlines()), [2, 3]),
    "quotes": ('note,"id",count,score\n"a,\n""b""","007",3,"0.5"\n,b é,-4,12.25', [2, 4]),
}


@pytest.fixture
def read(tmp_path):
    def read(text, *names, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return read_csv_columns(tmp_path / "t.csv", names)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_columns(read, form):
    text, lines = SAVED[form]
    table = read(text, "id", "count", "score")
    assert table.cells["id"] == table.values("id") == ["007", "b é"]
    np.testing.assert_array_equal(table.values("count"), np.array([3, -4]), strict=True)
    np.testing.assert_array_equal(table.values("score"), np.array([0.5, 12.25]), strict=True)
    assert table.lines == lines
    assert read(text, "score").values("score").tolist() == [0.5, 12.25]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "1,234"], [1.5, 1.234]),
        (["1.234", "2"], [1.234, 2.0]),
        (["1", "NA", "1E-3", "\N{MINUS SIGN}inf"], [1.0, np.nan, 0.001, -np.inf]),
        (["007", str(2**63 - 1)], [7, 2**63 - 1]),
    ],
)
def test_numbers_are_given_as_numbers(read, cells, expected):
    values = read("\n".join(["x", *cells]), "x").values("x")
    np.testing.assert_array_equal(values, np.array(expected), strict=True)


@pytest.mark.parametrize(
    "cells", [["1", "X"], ["1_0"], ["01.02.2024"], ["NA", "None"], ["1", str(2**63)], ["a,b"]]
)
def test_other_columns_stay_text(read, cells):
    assert read("\n".join(["x", *cells]), "x").values("x") == cells


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no header"),
        ("Title\nid;xx\na;1\n", 'line 2 is most like a header.*did you mean "xx"'),
        ("x,x\n1,2\n", "line 1: several columns"),
        ("id,x\n\n", "line 1: nothing follows"),
        ("id,x\na,1\nb,1,5\n", "line 3 has 3 cells.*commas in quotes"),
        ("id,x\na,1\nSource: us\n", "line 3 has 1 cell,"),
        ("id,x\na,1\nid,x\nb,2\n", "line 3 repeats the header"),
        ('id,x\na,1\nb,"2\nc,3\n', "line 3: .*close each quote"),
        ("id,x\na," + "1" * 200_000, "line 2: .*under 131,072 characters"),
        ("id;x\na;7\nb;1,234\n", 'line 3: "1,234" .* grouped thousands'),
        ("id;x\na;7\nb;1.234\n", 'line 3: "1.234" .* grouped thousands'),
        ("id;x\na;0.5\nb;1,5\n", "line 3: .* line 2 has a point"),
        ('id,x\na,"1,2"\n', "line 2: .* a list of two"),
        ("id;x\na;1\nb;1.234,5\n", "line 3: .* grouped digits"),
        ("id,x\na,1\nb,#DIV/0!\n", "line 3: .* spreadsheet error"),
        ("id,x\na,12%\n", "line 2: .* a unit"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_unclear_is_named_with_its_line(read, text, message):
    with pytest.raises(ConfigError, match=rf"t\.csv.*{message}"):
        read(text, "x").values("x")


def test_a_file_that_cannot_be_read_is_named_with_the_remedy(read, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"none\.csv cannot be read: No such file"):
        read_csv_columns(tmp_path / "none.csv", ["id"])
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(ConfigError, match='save it as "CSV UTF-8"'):
            read(CLEAN, "id", encoding=encoding)
    monkeypatch.setattr(csv_table, "MAX_BYTES", 10)
    with pytest.raises(ConfigError, match="may have 10 B"):
        read(CLEAN, "id")
