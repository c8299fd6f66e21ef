"""The notebook's table, and the figure of some samples."""

import sys
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest

import h5feed
from tests.views.data import HOSTILE


def cells(dataset):
    table = ElementTree.fromstring(dataset._repr_html_())
    assert {element.tag for element in table.iter()} == {"table", "caption", "tr", "th", "td"}
    return table.find("caption").text, [[cell.text for cell in row] for row in table.iter("tr")][1:]


def test_the_table_lists_the_fields_and_escapes_users_text(connect):
    caption, rows = cells(connect("uneven").subset([0]))
    assert caption == "uneven: 1 sample" and ["points", "(varies, 2)", "int64", None] in rows
    hostile = [[HOSTILE, "()", "int64", f'"{HOSTILE}"']]
    assert cells(connect(HOSTILE)) == (f"{HOSTILE}: 120 samples", hostile)


def test_show_prints_where_matplotlib_is_missing(connect, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    connect("uneven").show([11], fields=["donor", "tokens", "points"])
    first, last = capsys.readouterr().out.splitlines()
    assert first == "11: donor = donor 1, tokens = [0 1 2 3 4], points = int64 (5, 2)"
    assert "pip install matplotlib" in last


def test_bad_input_is_named(connect):
    with pytest.raises(h5feed.ConfigError, match='did you mean "label"'):
        connect("rows").show(fields="lable")
    for count in (0, 17):
        with pytest.raises(ValueError, match="from 1 to 16"):
            connect("rows").show(count)


@pytest.mark.slow
def test_show_draws_images_curves_and_values(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    shapes = {"gray": (9, 12), "last": (9, 12, 3), "first": (3, 9, 12), "volume": (7, 9, 12)}
    shapes |= {"signal": (50,), "leads": (2, 50), "label": ()}
    with h5py.File(tmp_path / "kinds.h5", "w") as file:
        for name, shape in shapes.items():
            file[name] = np.random.default_rng(0).normal(size=(5, *shape))
        file["$^$"] = ["$\\nothing$"] * 5
    monkeypatch.setattr(pyplot, "show", lambda: pyplot.gcf().canvas.draw())
    with h5feed.open(tmp_path / "kinds.h5", workers=1) as dataset:
        dataset.show(2)
    drawn = {axes.get_title(): axes for axes in pyplot.gcf().axes}
    pyplot.close()
    assert len(drawn) == 16
    for name, shape in {"gray": (9, 12), "volume": (9, 12), "first": (9, 12, 3)}.items():
        assert drawn[f"{name} [2]"].images[0].get_array().shape == shape
    assert [len(drawn[f"{name} [0]"].lines) for name in ("signal", "leads")] == [1, 2]
    assert drawn["$^$ [0]"].texts[0].get_text() == "$\\nothing$"
