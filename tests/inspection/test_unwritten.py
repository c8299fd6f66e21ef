"""`inspect` says how much of an array would be served as its fill value."""

import json
import os

import h5py
import numpy as np
import pytest

from h5feed_server.tools.inspection.as_text import as_text
from h5feed_server.tools.inspection.report import as_json, report_on
from tests.data.files import write, write_virtual


def shares(path):
    [file] = json.loads(as_json(report_on([path])))["files"]
    return {node["path"]: node["unwritten"] for node in file["tree"]["members"]}


@pytest.mark.parametrize("rows", [0, 8, 10])
@pytest.mark.parametrize(
    "layout",
    [{"chunks": (4, 2)}, {"chunks": (8, 3), "compression": "gzip", "maxshape": (None, 3)}],
)
def test_the_share_is_that_of_the_fill_values_that_h5py_reads(tmp_path, layout, rows):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (10, 3), "i4", **layout)
        array[:rows] = 1
        expected = np.mean(array[:] == 0)
    assert shares(tmp_path / "a.h5") == {"/x": pytest.approx(expected)}
    text = as_text(report_on([tmp_path / "a.h5"]))
    assert (f"! {expected:.0%} was never written" in text) == (rows < 10)


@pytest.mark.parametrize("user_block", [0, 1 << 20])
def test_a_contiguous_array_counts_by_the_holes_in_its_file(tmp_path, user_block):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", userblock_size=user_block) as file:
        file["zeros"] = np.zeros((8, 1 << 16))
        file.create_dataset("none", (8, 1 << 16), "f8")
        file.create_dataset("part", (8, 1 << 16), "f8")[2:4] = 1
    if os.stat(path).st_blocks * 512 >= os.stat(path).st_size:
        pytest.skip("this file system has no holes")
    assert shares(path) == {"/zeros": 0, "/none": 1, "/part": pytest.approx(0.75, abs=0.02)}


def test_a_virtual_array_counts_what_has_no_source(tmp_path):
    source = write(tmp_path / "source.h5", x=np.ones(6, "i4"))
    assert shares(write_virtual(tmp_path / "a.h5", [source], 6, gap=2)) == {"/x": 0.25}


def test_a_file_that_is_shown_as_one_more_like_the_first_is_named(tmp_path):
    write(tmp_path / "part-0.h5", x=np.ones((4, 3)))
    write(tmp_path / "part-1.h5", x={"shape": (4, 3), "dtype": "f8"})
    [remark] = report_on([tmp_path / "part-*.h5"]).remarks
    assert "100% of" in remark and "part-1.h5" in remark
