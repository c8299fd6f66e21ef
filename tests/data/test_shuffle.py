"""The shuffle plan follows from the chunks and the config, and from nothing else."""

import warnings

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_protocol.order import PlainOrder
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import planned
from tests.data.oracle import assert_same
from tests.protocol.tiny_client import Client, indices

ROWS, BLOCK = 2560, 64
VALUES = counting(ROWS, 256)
"""In blocks of 64 KiB."""


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    return write(tmp_path_factory.mktemp("shuffle") / "hostile.h5", x=gzip(VALUES, BLOCK, 32))


def order_of(plan):
    return PlainOrder(plan, seed=0, shuffle=True).samples(0, np.arange(0, plan.samples))


def is_full(plan):
    return len(plan.sizes()) <= plan.window


@pytest.mark.parametrize(
    "array",
    [{"data": VALUES}, {"data": VALUES, "chunks": (BLOCK, 256)}, gzip(VALUES, 1, 256)],
    ids=["contiguous", "unfiltered chunks", "a gzip chunk a row"],
)
def test_cheap_samples_get_a_full_permutation_under_any_buffer(tmp_path, array):
    found = planned(write(tmp_path / "cheap.h5", x=array), shuffle_buffer="1KiB")
    assert not found.plan.groups and not found.mixing


def test_costly_data_that_fits_the_buffer_gets_a_full_permutation(hostile):
    found = planned(hostile, shuffle_buffer=VALUES.nbytes)
    assert is_full(found.plan) and not found.mixing


def test_larger_data_is_mixed_across_as_many_blocks_as_the_buffer_holds(hostile):
    found = planned(hostile, shuffle_buffer=VALUES.nbytes // 2)
    assert found.plan.sizes().tolist() == [BLOCK] * 40 and not found.mixing
    for window in np.split(order_of(found.plan), 2):
        assert len(set(window // BLOCK)) == 20
        assert len(set(window[:64] // BLOCK)) > 15


@pytest.mark.parametrize("images", [{"data": VALUES}, gzip(VALUES, BLOCK, 32)])
def test_labels_never_decide_the_plan(tmp_path, images):
    path = write(tmp_path / "labelled.h5", x=images, y=gzip(counting(ROWS, dtype="<i8"), 1000))
    both, alone = (planned(path, fields=f, shuffle_buffer="16KiB") for f in (["x", "y"], ["x"]))
    assert np.array_equal(order_of(both.plan), order_of(alone.plan))
    assert both.mixing == alone.mixing


def test_the_order_is_the_same_at_any_worker_count_memory_and_batch_size(opened, hostile):
    keys = {"shuffle_buffer": "1MiB"}
    first = epoch(opened(hostile, **keys), 32, shuffle=True, seed=5)
    assert sorted(first["_index"]) == list(range(ROWS))
    other = epoch(opened(hostile, workers=1, memory="2MiB", **keys), 27, shuffle=True, seed=5)
    assert np.array_equal(other["_index"], first["_index"])
    assert_same(first["x"], VALUES[first["_index"]])
    assert_same(other["x"], first["x"])


@pytest.mark.slow
def test_a_poor_mix_gets_one_warning_whose_remedy_works(opened, hostile):
    dataset = opened(hostile, shuffle_buffer="256KiB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(h5feed.Loader(dataset, 512))
        assert not caught
        loader = h5feed.Loader(dataset, 512, shuffle=True)
        list(loader), list(loader)
    [message] = [str(one.message) for one in caught]
    assert "4 of 40 blocks of 64 KiB" in message and "h5feed pack" in message
    advised = message.split('shuffle_buffer = "')[1].split('"')[0]
    assert not planned(hostile, shuffle_buffer=advised).mixing
    memory = message.split('memory = "')[1].split('"')[0]
    mended = opened(hostile, shuffle_buffer=advised, memory=memory)
    assert len(epoch(mended, 64, shuffle=True)["x"]) == ROWS


def test_windows_of_rows_belong_to_the_block_of_their_first_row(hostile):
    plan = planned(hostile, window=5, stride=2, window_pad=[2, 0], shuffle_buffer="1MiB").plan
    first_rows = np.maximum(np.arange(plan.samples) * 2 - 2, 0)
    assert plan.sizes().tolist() == np.bincount(first_rows // BLOCK).tolist()


@pytest.mark.slow
def test_a_block_larger_than_the_budget_is_read_in_order_and_shuffled(opened, tmp_path):
    values = counting(1024, 1024)
    path = write(tmp_path / "large.h5", x=gzip(values, 1024, 64))
    dataset = opened(path, workers=1, memory="2MiB")
    assert_same(epoch(dataset, 16)["x"], values)
    shuffled = epoch(dataset, 16, shuffle=True)
    assert_same(shuffled["x"], values[shuffled["_index"]])


@pytest.mark.parametrize("chunks", [None, (1, 1000, 1024)], ids=["contiguous", "chunked"])
def test_a_sample_that_is_split_across_workers_arrives_whole(opened, tmp_path, chunks):
    values = counting(1, 4500, 1024)
    with h5py.File(tmp_path / "grids.h5", "w") as file:
        file.create_dataset("grid", data=values, chunks=chunks)
    batch = opened(tmp_path / "grids.h5", items="/grid", sample="item")[[0, 0]]["data"]
    assert np.array_equal(batch, [values, values])


@pytest.mark.slow
def test_samples_outside_the_lease_that_a_client_names_are_right_too(serve, hostile):
    daemon = serve({"hostile": {"files": hostile, "shuffle_buffer": "1MiB"}}, workers=1)
    with Client(daemon.tcp) as client:
        client.begin("hostile")
        client.send("lease", number=0, epoch=0, starts=indices([0]), stops=indices([BLOCK]))
        for start in (0, 0, 9 * BLOCK, BLOCK // 2):
            batch = client.read(BLOCK, start=start, cuts=[[0, 0, BLOCK]])
            assert np.array_equal(batch["x"], VALUES[start : start + BLOCK])
