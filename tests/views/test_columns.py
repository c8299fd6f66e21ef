"""Columns, shapes and subsets hold what the samples hold."""

import itertools
import pickle

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_protocol import limits
from tests.daemons import TRANSPORTS
from tests.views.data import DONOR, LABEL, LENGTHS, ROWS, X


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_column_has_every_samples_value(connect, transport):
    rows = connect("rows", transport)
    assert np.array_equal(rows.column("x"), X) and rows.column(b"donor").tolist() == DONOR
    assert rows.view(window=2).column("label").tolist() == [*map(list, itertools.pairwise(LABEL))]
    scores = connect("episodes", transport).column("score")
    assert np.array_equal(scores, np.repeat(np.arange(12) / 2, LENGTHS))
    uneven = connect("uneven", transport)
    assert [uneven.fields["donor"].categories[code] for code in uneven.column("donor")] == DONOR


def test_shapes_are_those_of_the_samples(connect):
    uneven, lengths = connect("uneven"), (np.arange(ROWS) % 7 + 1).tolist()
    for name in ("tokens", "padded"):
        assert uneven.shapes(name).tolist() == [[length] for length in lengths]
    assert uneven.shapes("points").tolist() == [[length, 2] for length in lengths]
    assert uneven.view(window=2, fields="points").shapes("points")[5:7].tolist() == [
        [2, 7, 2],
        [2, 7, 2],
    ]
    assert uneven.shapes("donor").shape == (ROWS, 0)
    episodes = connect("episodes").view(sample="item")
    assert episodes.shapes("state").tolist() == [[length, 2] for length in LENGTHS]
    assert connect("exposed").subset([0, 0]).shapes("x").tolist() == [[4, 6], [4, 6]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("storage", "needs_the_heap"),
    [
        ({}, False),
        ({"chunks": (7,)}, False),
        ({"chunks": (16,), "compression": "gzip"}, False),
        ({"chunks": (16,), "compression": "lzf"}, True),
    ],
)
def test_the_lengths_of_variable_arrays_come_without_their_values(
    tmp_path, storage, needs_the_heap
):
    lengths, paths = np.arange(40) * 7 % 30 + 1, [tmp_path / "whole.h5", tmp_path / "heapless.h5"]
    with h5py.File(paths[0], "w", userblock_size=512) as file:
        array = file.create_dataset("x", 40, h5py.vlen_dtype("f4"), **storage)
        array[:] = np.array([np.ones(length, "f4") for length in lengths], object)
    paths[1].write_bytes(paths[0].read_bytes().replace(b"GCOL", b"none"))
    with h5feed.open(paths[0], workers=1, fields={"x": {"path": "x", "pad_value": 0}}) as whole:
        assert np.array_equal(whole.subset([9, 3]).shapes("x")[:, 0], lengths[[9, 3]])
        with h5feed.open(paths[1], workers=1) as heapless:
            if needs_the_heap:
                with pytest.raises(h5feed.DataError):
                    heapless.shapes("x")
            else:
                assert np.array_equal(heapless.shapes("x")[:, 0], lengths)


@pytest.mark.slow
def test_long_columns_and_shapes_come_in_pages(serve, tmp_path):
    count = 2 * limits.MAX_SAMPLES_LISTED + 5
    lengths = np.arange(count) % 3
    with h5py.File(tmp_path / "long.h5", "w") as file:
        file["lengths"], file["flat"] = lengths, np.zeros(lengths.sum(), "u1")
    fields = {"n": "lengths", "x": {"path": "flat", "ragged": {"lengths": "lengths"}}}
    daemon = serve({"long": {"files": tmp_path / "long.h5", "fields": fields}}, workers=1)
    chosen = np.random.default_rng(0).integers(count, size=count)
    with daemon.connect("long") as long:
        for dataset, expected in ((long, lengths), (long.subset(chosen), lengths[chosen])):
            assert np.array_equal(dataset.column("n"), expected)
        (tmp_path / "long.h5").unlink()  # Shapes come without the data.
        for dataset, expected in ((long, lengths), (long.subset(chosen), lengths[chosen])):
            assert np.array_equal(dataset.shapes("x")[:, 0], expected)


def test_subsets_compose_and_survive_pickling(connect):
    subset = connect("rows").subset(range(100, 0, -10)).subset([-1, 2, 2, 0])
    for one in (subset, pickle.loads(pickle.dumps(subset))):
        assert len(one) == 4 and np.array_equal(one[:]["x"], X[[10, 80, 80, 100]])
        assert one[-1]["donor"] == "donor 10" and np.array_equal(one.column("x"), one[:]["x"])
    with pytest.raises(IndexError, match="outside the dataset's 4 samples"):
        subset[4]
    with pytest.raises(ValueError, match="sort its indices"):
        subset.subset([1, 0]).items  # noqa: B018
    items = connect("episodes").subset(slice(2, 9)).items
    assert [item.samples for item in items[:4]] == [range(1), range(1, 5), range(5, 7), range(0)]


@pytest.mark.parametrize(
    ("name", "call", "error", "message"),
    [
        ("rows", lambda ds: ds.column("lable"), h5feed.ConfigError, 'did you mean "label"'),
        ("rows", lambda ds: ds.shapes("lable"), h5feed.ConfigError, 'did you mean "label"'),
        ("rows", lambda ds: ds.column(0), ValueError, "name of a field"),
        ("uneven", lambda ds: ds.column("tokens"), h5feed.ConfigError, "differ in shape"),
        ("redacted", lambda ds: ds.shapes("x"), h5feed.ConfigError, "expose"),
        ("rows", lambda ds: ds.subset([]), ValueError, "empty"),
        ("rows", lambda ds: ds.subset([ROWS]), IndexError, "outside"),
        (
            "rows",
            lambda ds: ds.view(crop=[4, 4], crops_per_sample=2**20).column("x"),
            h5feed.ConfigError,
            "limit of a column",
        ),
    ],
)
def test_bad_input_is_named_at_once(connect, name, call, error, message):
    with pytest.raises(error, match=message):
        call(connect(name))
