"""Direct access to a dataset's fields, items and samples."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_protocol.limits import MAX_BATCH
from tests.client.data import BAD_SAMPLE, ROWS, labels, order
from tests.client.trainers import Child, run_script
from tests.daemons import wait_for


def test_fields_describe_one_sample(connect):
    fields = connect("kinds").fields
    assert {name: (field.shape, field.dtype) for name, field in fields.items()} == {
        "big": ((20, 20), np.dtype("=f8")),
        "odd": ((3001,), np.dtype("u1")),
        "pair": ((), np.dtype([("a", "u1"), ("b", "f4")])),
        "ragged": ((None,), np.dtype("i2")),
        "text": ((), np.dtype(object)),
    }


def test_fields_under_a_transform_are_the_first_samples(connect):
    assert connect("noisy").fields["noise"] == ((), np.dtype("i8"))


def test_samples_are_chosen_as_in_numpy(connect, transport):
    rows, numbers = connect("rows", transport), np.arange(ROWS)
    assert len(rows) == ROWS
    for index in (
        *(0, 99, -1, -100, np.uint8(7), np.array(7)),
        *([9, 2, 2], [-1, 0, -100], [5], range(9, 0, -4), np.array([3, 1], ">u2")),
        *(np.array([-3], "i1"), numbers[::-7], numbers % 3 == 0),
        *(slice(None), slice(5, 9), slice(-3, 1000), slice(None, None, -9)),
    ):
        assert labels(rows[index]) == numbers[index].tolist(), index


def test_the_callers_indices_are_left_as_they_are(rows):
    indices = np.array([-1, -2])
    assert labels(rows[indices]) == [99, 98]
    assert indices.tolist() == [-1, -2]


def test_one_sample_has_no_batch_axis(connect):
    sample = connect("kinds")[3]
    assert sample["text"] == "é3"
    assert sample["ragged"].tolist() == [0, 1, 2]
    assert sample["big"].shape == (20, 20)
    assert sample["pair"]["b"] == 1.5


@pytest.mark.parametrize("index", [[], slice(5, 5), range(0), np.zeros(30, bool)])
def test_an_empty_batch_has_every_field(connect, index):
    batch = connect("kinds")[index]
    assert batch["text"] == batch["ragged"] == []
    assert (batch["big"].shape, batch["big"].dtype) == ((0, 20, 20), np.float64)


def test_a_bad_index_is_an_index_error_that_harms_nothing(rows):
    for index in (100, -101, [0, 100], np.array([2**64 - 1], "u8"), range(10**15)):
        with pytest.raises(IndexError, match="outside the dataset's 100 samples"):
            rows[index]
    for index in (
        *(1.0, None, True, ..., "x", b"\1", (1, 2), 2**70, object()),
        *([0.5], [[1, 2]], [[1], [2, 3]], [None], ["1"], [True, False]),
        *(slice("a", None), slice(0, 5, 0)),
    ):
        with pytest.raises(IndexError):
            rows[index]
    assert labels(rows[1]) == 1


def test_too_many_samples_at_once_are_refused(rows):
    with pytest.raises(ValueError, match="take them in parts"):
        rows[np.zeros(MAX_BATCH + 1, int)]


def test_a_loop_over_a_dataset_ends_at_its_last_sample(connect):
    assert [labels(sample) for sample in connect("tiny")] == [0, 1, 2]


def test_direct_access_draws_afresh(connect):
    noisy, crops = connect("noisy"), connect("crops")
    assert len({*noisy[[5, 5]]["noise"], *noisy[[5, 5]]["noise"], noisy[5]["noise"]}) == 5
    assert len({crops[0]["v"][0, 0] for _ in range(10)}) > 1


def test_a_data_error_costs_only_its_own_request(connect):
    picky = connect("picky")
    with pytest.raises(h5feed.DataError, match="unlucky"):
        picky[[1, BAD_SAMPLE]]
    assert labels(picky[[2, 1]]) == [2, 1]


def test_items_tell_which_samples_they_hold(connect, daemon):
    crops = connect("crops")
    file = str(daemon.folder / "volumes.h5")
    assert [(item.file, item.path, item.samples) for item in crops.items] == [
        (file, f"/scan_{at}", range(10 * at, 10 * at + 10)) for at in range(6)
    ]
    assert set(crops[crops.items[4].samples]["v"].ravel() // 10_000) == {4}


@pytest.mark.slow
def test_items_are_a_sequence_however_many(tmp_path):
    with h5py.File(tmp_path / "items.h5", "w") as file:
        file["item_0"] = np.arange(2)
        for number in range(1, 4100):
            file.copy("item_0", f"item_{number}")
    with h5feed.open(tmp_path / "items.h5", items="/item_*") as dataset:
        items = dataset.items
        assert len(items) == 4100
        assert items[np.int64(-1)].samples == range(8198, 8200)
        assert [item.path for item in items[4094:4098]] == [f"/item_{n}" for n in range(4094, 4098)]
        for index in (4100, -4101):
            with pytest.raises(IndexError, match="4100 items"):
                items[index]


def test_a_pickled_dataset_works_in_another_process(connect, transport):
    rows = connect("rows", transport)
    rows[0]
    code = "import pickle; print(labels(pickle.loads(bytes.fromhex(sys.argv[1]))[[4, 2]]))"
    assert run_script(code, pickle.dumps(rows).hex()) == "[4, 2]\n"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_closing_a_copy_leaves_the_original_open(rows, duplicate):
    with duplicate(rows) as other:
        assert labels(other[3]) == 3
    assert labels(rows[4]) == 4


def test_parent_and_child_read_at_the_same_time(connect, transport):
    rows = connect("rows", transport)

    def read(numbers):
        assert [labels(rows[at]) for at in numbers] == list(numbers)

    read(range(5))
    with Child(lambda: (read(range(50)), rows.close())):
        read(range(50, 100))
    read(range(5))


def test_a_child_does_not_get_the_answer_to_a_thread_of_its_parent(connect, gate):
    gated = connect("gated")
    reader = threading.Thread(target=gated.__getitem__, args=[4])
    reader.start()
    wait_for(lambda: gated._parts[0].served.queue.pending)

    def child():
        gate.unlink()
        assert labels(gated[2]) == 2

    with Child(child):
        reader.join()


def test_connect_takes_bytes(daemon):
    for address in (daemon.ipc.encode(), [daemon.tcp.encode()]):
        with h5feed.connect(b"rows", address, token=b"") as rows:
            assert labels(rows[3]) == 3
            with pytest.raises(IndexError, match=r"ds\[0\]\['x'\]"):
                rows[b"x"]


def test_threads_share_a_dataset(connect, transport):
    rows = connect("rows", transport)
    asked = np.random.default_rng(0).integers(ROWS, size=(200, 5)).tolist()
    with ThreadPoolExecutor(8) as pool:
        assert list(map(labels, pool.map(rows.__getitem__, asked))) == asked


def test_use_after_close_is_a_value_error(daemon):
    with daemon.connect("rows") as rows:
        batches = iter(loader := h5feed.Loader(rows, 4))
        unpickled = pickle.loads(pickle.dumps(loader))
        kept = [next(batches), rows[4:8]]
    unpickled.dataset.close()
    rows.close()
    for use in (
        lambda: rows[0],
        lambda: rows[[]],
        lambda: rows.items[0],
        lambda: pickle.dumps(rows),
        lambda: h5feed.Loader(rows),
        lambda: next(batches),
        lambda: next(iter(loader)),
        lambda: next(iter(unpickled)),
    ):
        with pytest.raises(ValueError, match="closed"):
            use()
    assert order(kept) == list(range(8))


def test_the_address_comes_from_the_environment(daemon, monkeypatch):
    monkeypatch.setenv("H5FEED_ADDRESS", f"ipc://{daemon.folder}/absent.sock, {daemon.tcp}")
    with h5feed.connect("tiny") as tiny:
        assert labels(tiny[:]) == [0, 1, 2]


def test_an_unknown_dataset_names_the_nearest(connect):
    with pytest.raises(h5feed.ConfigError, match=r'"rowz".*"rows"'):
        connect("rowz")


def test_an_absent_daemon_is_named_with_the_remedy(daemon):
    with pytest.raises(h5feed.ServerUnavailable, match=r"absent\.sock.*h5feed serve"):
        h5feed.connect("rows", f"ipc://{daemon.folder}/absent.sock", timeout=0.1)
