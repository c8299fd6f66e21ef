"""A view gives what the same keys would give in the config, and costs the daemon little."""

import contextlib
import itertools
import pickle
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_protocol import limits
from h5feed_server.config.nested_selection import nested_selection
from h5feed_server.config.selection import parse_selection
from tests.daemons import TRANSPORTS, wait_for
from tests.views.data import DONOR, LABEL, ROWS, X, episode, write_all


def epoch(dataset):
    with h5feed.Loader(dataset, 64, shuffle=True, seed=3, meta=True) as loader:
        return [{name: [np.asarray(v).tolist() for v in b[name]] for name in b} for b in loader]


def catalogs(daemon):
    """How many the dispatcher has mapped."""
    return Path(f"/proc/{daemon.process.pid}/maps").read_text().count("h5feed-catalog")


@pytest.fixture(scope="module")
def opened(daemon):
    """Opens one of the daemon's tables under further keys, on one private server."""
    (folder := daemon.folder / "own").mkdir()
    tables = write_all(folder)
    with contextlib.ExitStack() as stack:

        def opened(name, **keys):
            with contextlib.chdir(folder):
                return stack.enter_context(h5feed.open(workers=1, **tables[name] | keys))

        yield opened


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("rows", {"crop": [2, 3], "crops_per_sample": 2}),
        ("rows", {"crop": [3, 4], "crop_stride": [2, 2], "where": {"label": [1, 3]}}),
        ("rows", {"crop": [2, 2], "crop_focus": {"field": "x", "share": 0.5}}),
        ("rows", {"window": 4, "stride": 3, "window_pad": [1, 2], "where": {"donor": "donor 0"}}),
        ("rows", {"shuffle_plan": "blocks", "shuffle_buffer": "4KiB"}),
        ("episodes", {"window": 3, "where": {"task": "task 1", "score": {"min": 1}}}),
        ("episodes", {"sample": "item", "where": {"site": "b"}}),
        ("filtered", {"window": 12}),
        ("strided", {"stride": 8}),
        ("uneven", {"where": {"donor": ["donor 3", "donor 11"]}}),
    ],
)
def test_a_view_is_the_dataset_that_its_keys_would_define(connect, opened, name, keys):
    expected = epoch(opened(name, **keys))
    assert epoch(connect(name).view(**keys)) == expected
    assert epoch(opened(name).view(**keys)) == expected


def test_none_removes_a_key_and_those_that_need_it(connect):
    rows = connect("rows")
    cut = rows.view(
        window=3, window_pad=[1, 1], crop=[2, 2], crops_per_sample=2, where={"label": {"max": 3}}
    )
    assert epoch(cut.view(window=None, crop=None, where=None)) == epoch(rows)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_conditions_add_up_and_may_name_fields_that_are_left_out(connect, transport):
    first = connect("filtered", transport).view(where={"label": [1, 2]}, fields=["x", "donor"])
    second = first.view(where={"donor": ["donor 2"]}, fields="x")
    assert list(second.fields) == ["x"]
    assert np.array_equal(second[:]["x"], X[[21, 22, 26, 27]])
    assert np.array_equal(first.view(where=None)[:]["x"], X[10:30])


def test_fields_are_narrowed_within_what_is_served(connect):
    view = connect("narrow").view(fields={"x": {"select": "::-1, 1:", "dtype": np.float16}})
    expected = X[:, 1:, [5, 0, 2]][:, ::-1, 1:].astype("f2")
    assert view[:]["x"].dtype == "f2" and np.array_equal(view[:]["x"], expected)
    assert np.array_equal(view.view(fields={"x": {"select": "0"}})[:]["x"], expected[:, 0])
    codes = connect("uneven").view(fields={"donor": {"dtype": "int8"}})
    assert codes[11]["donor"].dtype == "i1" and codes.fields["donor"].categories[1] == "donor 1"


def test_two_selects_join_as_numpy_would_apply_them():
    array, joined = np.arange(120).reshape(4, 5, 6), 0
    terms = ["1", "-1", ":", "1:", "::-2", "3:0:-1", "9:", "[2, 0, -1]"]
    texts = ["..., 1:", *map(", ".join, itertools.product(terms, repeat=3))][::7]

    def taken(array, text):
        return array[tuple(list(t) if type(t) is tuple else t for t in parse_selection(text))]

    for first, second in itertools.product(texts, [*texts[::3], *terms]):
        with contextlib.suppress(ValueError):
            both = nested_selection(first, second, array.shape)
            assert np.array_equal(taken(array, both), taken(taken(array, first), second)), both
            joined += 1
    assert joined > 500


def test_a_view_of_a_subset_stays_within_it(connect):
    some = connect("rows").subset([31, 7, 6, 31, 12])
    assert np.array_equal(some.view(where={"label": [1]})[:]["x"], X[[31, 6, 31]])
    tiles = some.view(crop=[4, 3], crop_stride=[4, 3])
    assert np.array_equal(np.concatenate(tiles[2:4]["x"], axis=1), X[7]) and len(tiles) == 8
    with pytest.raises(h5feed.ConfigError, match="whole items; take the view first"):
        some.view(window=2)
    with pytest.raises(h5feed.ConfigError, match="no sample of this subset"):
        some.view(where={"label": 0})
    for part in connect("episodes").split([0.5, 0.5], by="item"):
        items = [number for number, item in enumerate(part.items) if item.samples]
        whole = part.view(sample="item")[:]["state"]
        assert [one.tolist() for one in whole] == [episode(item).tolist() for item in items]


def test_exposed_fields_may_be_named_and_the_transform_stays(connect, opened, daemon):
    view = connect("redacted").view(where={"label": 2})
    assert view[:]["row"].tolist() == list(range(2, ROWS, 5)) and (view[:]["x"] == 1).all()
    assert np.array_equal(connect("redacted").column("label"), LABEL)
    assert connect("exposed").view(window=2, crop=[3, 3])[0]["x"].shape == (2, 3, 3)
    own = opened("rows", transform=lambda sample, rng: {"sum": sample["x"].sum()})
    assert own.view(window=2)[0]["sum"] == X[:2].sum() and own.column("donor").tolist() == DONOR


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"windw": 3}, 'did you mean "window"'),
        ({"window": 0}, "window"),
        ({"window": ROWS + 1}, "there are no samples"),
        ({"crop": [9, 9]}, "less than the crop"),
        ({"crop": object()}, "not valid"),
        ({"where": {"lable": 1}}, 'did you mean "label"'),
        ({"where": {"label": 9}}, "run from 0 to 4"),
        ({"where": {"x": 1}}, "one value for each sample"),
        ({"where": 3}, "expected a table"),
        ({"fields": []}, "by name"),
        ({"fields": {"x": {"select": "9"}}}, "reaches past"),
        ({"fields": {"x": {"dtype": "text"}}}, "number types"),
        ({"fields": {"donor": {"dtype": "int8"}}}, "plain numbers"),
    ],
)
def test_bad_keys_are_named_at_once(connect, keys, message):
    with pytest.raises(h5feed.ConfigError, match=re.escape(message)):
        connect("rows").view(**keys)


def test_expose_is_checked(opened):
    with pytest.raises(h5feed.ConfigError, match="remove expose"):
        opened("rows", expose="label")
    with pytest.raises(h5feed.ConfigError, match=r'expose names "lable".*"label"'):
        opened("rows", expose="lable", transform=lambda sample, rng: sample)


@pytest.mark.slow
def test_a_view_survives_pickling_a_reload_and_a_restart(serve):
    daemon = serve({}, start=False, workers=1)
    tables = write_all(daemon.folder)
    daemon.configure({"data": tables["exposed"]})
    with daemon.start().connect("data") as data:
        view = data.view(where={"label": 1}).view(window=1).subset([5, 2])
        module = daemon.folder / "redacting.py"
        code = module.read_text()
        module.write_text(code.replace("+ 1", "+ 22"))
        daemon.reload()
        assert (data.view(stride=2)[0]["x"] == 1).all()  # It has its dataset's code.
    pickled = pickle.dumps(view)
    assert pickle.loads(pickled)[:]["row"].tolist() == view[:]["row"].tolist() == [26, 11]
    daemon.kill()
    module.write_text(code)
    daemon.start()
    assert pickle.loads(pickled)[:]["row"].tolist() == view[:]["row"].tolist() == [26, 11]
    assert view.column("donor").tolist() == [["donor 2"], ["donor 1"]]


@pytest.mark.slow
def test_views_share_blocks_are_bounded_and_go_with_their_clients(serve, tmp_path):
    volumes = np.random.default_rng(0).integers(9, size=(3, 32, 32, 32), dtype="i2")
    with h5py.File(tmp_path / "volumes.h5", "w") as file:
        file.create_dataset("x", data=volumes, chunks=(1, 16, 16, 16), compression=1)
    daemon = serve({"volumes": {"files": tmp_path / "volumes.h5"}}, workers=1)
    with daemon.connect("volumes") as base, contextlib.ExitStack() as stack:
        figures = []
        for extent in (12, 10, 8, 6):
            view = stack.enter_context(base.view(crop=[extent] * 3, crops_per_sample=64))
            epoch(view)
            if extent in (12, 6):
                status = daemon.status()
                figures.append((status["cache"]["misses"], status["memory"]["blocks"]))
        assert figures[0] == figures[1] and volumes.nbytes <= figures[0][1] <= 3 * volumes.nbytes
        stack.enter_context(base.view(crop=[6] * 3, crops_per_sample=64))
        assert catalogs(daemon) == 5
        for number in range(limits.MAX_DATASET_VIEWS - 4):
            last = stack.enter_context(base.view(stride=number + 1))
        with pytest.raises(h5feed.ConfigError, match="which is the limit; close"):
            base.view(window=2)
        last.close()
        wait_for(lambda: catalogs(daemon) == limits.MAX_DATASET_VIEWS)
        assert len(stack.enter_context(base.view(window=2))) == 2
        stack.close()
        wait_for(lambda: catalogs(daemon) == 1)


@pytest.mark.slow
def test_the_catalogs_of_views_are_bounded_by_memory(serve, tmp_path):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        file["label"] = np.arange(200_000, dtype="i4")
    daemon = serve({"labels": {"files": tmp_path / "labels.h5"}}, workers=1, memory="16MiB")
    with daemon.connect("labels") as base, contextlib.ExitStack() as stack:
        with pytest.raises(h5feed.ConfigError, match=r"catalogs of the views.*raise memory"):
            for least in range(4):
                stack.enter_context(base.view(where={"label": {"min": least}}))
        assert least == 2
        stack.close()
        wait_for(lambda: catalogs(daemon) == 1)
        assert len(base.view(where={"label": {"min": 2}})) == 199_998
