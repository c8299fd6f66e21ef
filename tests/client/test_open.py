"""`h5feed.open`, and the life of its private server."""

import os
import signal
import threading
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

import h5feed
from h5feed._net.connection import daemon_status
from tests.client.data import ROWS, labels, order, write_rows
from tests.client.trainers import Script, run_script
from tests.daemons import has_ended, wait_for

SERVER_OF = """
        from h5feed._net.connection import daemon_status
        def server_of(dataset):
            return daemon_status(str(dataset._parts[0].served.connector.target.addresses[0]))["pid"]
"""


def server_of(dataset):
    return psutil.Process(
        daemon_status(str(dataset._parts[0].served.connector.target.addresses[0]))["pid"]
    )


def all_end(server):
    """A condition that the server and the workers that it has now are gone."""
    processes = [server, *server.children()]
    assert len(processes) > 1
    return lambda: all(map(has_ended, processes))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("open") / "train.h5")


@pytest.fixture(scope="module")
def opened(file):
    """Keeps one private server alive for the calls that say `workers=1`."""
    with h5feed.open(file, workers=1) as dataset:
        yield dataset


def test_calls_in_a_process_share_a_server_where_their_settings_agree(opened, file):
    with h5feed.open(str(file), workers=np.int64(1), fields=["y"]) as same:
        assert server_of(same) == server_of(opened)
    with h5feed.open(file, workers=1, memory="64MiB") as other:
        assert server_of(other) != server_of(opened)
        ended = all_end(server_of(other))
        kept = other[:8]
    wait_for(ended)
    assert labels(kept) == list(range(8))


@pytest.mark.slow
def test_other_hdf5_variables_get_another_server_which_keeps_them(opened, file, monkeypatch):
    monkeypatch.setenv("HDF5_VDS_PREFIX", "/first")
    with h5feed.open(file, workers=1) as dataset:
        server = server_of(dataset)
        assert server != server_of(opened)
        monkeypatch.setenv("HDF5_VDS_PREFIX", "/second")
        monkeypatch.setenv("HDF5_PLUGIN_PATH", "/second")
        before, ended = server.environ(), all_end(server)
        server.kill()
        wait_for(ended)
        assert labels(dataset[3]) == 3
        after = server_of(dataset).environ()
    assert before["HDF5_VDS_PREFIX"] == after["HDF5_VDS_PREFIX"] == "/first"
    assert before.get("HDF5_PLUGIN_PATH") == after.get("HDF5_PLUGIN_PATH")


def test_only_its_owner_can_reach_a_private_server(opened):
    path = opened._parts[0].served.connector.target.addresses[0].path
    assert [one.stat().st_mode & 0o777 for one in (path, path.parent)] == [0o600, 0o700]
    assert not server_of(opened).net_connections("inet")


def test_keys_may_be_pythons_and_numpys_own_values(opened, file):
    fields = {"x": {"path": "x", "dtype": np.float32, "select": "0, :2"}, "y": "y"}
    keys = {"fields": fields, "window": np.int8(2), "window_pad": (0, 0), "crop": None}
    with h5feed.open(iter([file, file]), workers=1, **keys) as dataset:
        assert len(dataset) == 2 * (ROWS - 1)
        assert dataset.fields["x"] == ((2,), np.float32)
        assert dataset[-1]["y"].tolist() == [98, 99]


@pytest.mark.parametrize("kind", [bytes, np.bytes_, lambda name: np.array([name])[0, ...]])
def test_paths_items_and_fields_may_be_bytes(opened, tmp_path, kind):
    path = os.fsencode(tmp_path) + b"/d\xe9j\xe0.h5"
    with h5py.File(path, "w") as file:
        file[b"caf\xe9/x"], file[b"caf\xe9/\xff"] = np.arange(3), np.arange(3, 6)
        file[b"caf\xe9"].attrs["label"] = 7
    item, x, odd, label = map(kind, (b"caf\xe9", b"x", b"\xff", b"label"))
    tables = {b"x": x, b"\xff": {b"path": odd}, "label": {"attr": label}}
    for files, fields in ((kind(path), [x, odd]), (np.array([path]), tables)):
        with h5feed.open(files, workers=1, items=item, fields=fields) as dataset:
            assert (dataset[1]["x"], dataset[1]["\udcff"]) == (1, 4)
            assert dataset[1].get("label") == (7 if fields is tables else None)
            for chosen in (b"\xff", [b"\xff"], np.array([b"\xff"])):
                assert list(next(iter(h5feed.Loader(dataset, fields=chosen)))) == ["\udcff"]


def test_a_transform_may_be_named_in_bytes_and_its_arguments_stay_bytes(
    opened, file, tmp_path, monkeypatch
):
    code = "def tag(sample, rng, raw):\n    return {'first': raw[0]}\n"
    (tmp_path / "tagging.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"transform": b"tagging:tag", "transform_args": {"raw": b"\xff"}}
    with h5feed.open(file, workers=1, **keys) as dataset:
        assert dataset[0]["first"] == 255


def test_a_transform_may_be_a_closure(opened, file):
    factor = 3

    def scale(sample, rng, offset):
        return {"y": factor * sample["y"] + offset}

    arguments = {"offset": np.arange(2)}
    with h5feed.open(file, workers=1, transform=scale, transform_args=arguments) as dataset:
        assert dataset[5]["y"].tolist() == [15, 16]


@pytest.mark.slow
def test_a_relative_path_is_from_the_folder_at_the_call(opened, tmp_path, monkeypatch):
    datasets = []
    for first in (10, 20):
        (folder := tmp_path / f"run [{first}] \udcff").mkdir()
        monkeypatch.chdir(folder)
        write_rows("data.h5", 2, first=first)
        datasets.append(h5feed.open("data.h5", workers=1))
    monkeypatch.chdir("/")
    assert [order(h5feed.Loader(dataset)) for dataset in datasets] == [[10, 11], [20, 21]]


def test_files_that_changed_between_two_opens_are_read_anew(opened, tmp_path):
    path, pattern = write_rows(tmp_path / "a.h5", 2), tmp_path / "*.h5"
    with h5feed.open(pattern, workers=1) as old:
        assert labels(old[:]) == [0, 1]
        write_rows(path, 3, first=10)
        with h5feed.open(pattern, workers=1) as new:
            assert labels(new[:]) == [10, 11, 12]
            write_rows(tmp_path / "b.h5", 1, first=20)
            with h5feed.open(pattern, workers=1) as more:
                assert (labels(more[:]), len(new)) == ([10, 11, 12, 20], 3)
        with pytest.raises(h5feed.DataError, match=r"a\.h5"):
            old[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"files": "absent.h5"}, r"absent\.h5"),
        ({"files": []}, "files"),
        ({"files": None}, "files"),
        ({"feilds": ["x"]}, 'feilds.*"fields"'),
        ({"fields": ["z"]}, 'no "/z"'),
        ({"window": object()}, "neither text"),
        ({"window": 2**70}, "not valid"),
        ({"transform": "augment"}, "module:function"),
        ({"transform": "absent_module:augment"}, "absent_module"),
        ({"transform": print, "transform_args": {"lock": threading.Lock()}}, "cannot be sent"),
        ({"transform_args": {"a": 1}}, "needs a transform"),
        ({"workers": 0}, "workers"),
        ({"memory": "plenty"}, "not a size"),
    ],
)
def test_a_bad_argument_is_a_config_error(opened, file, keys, message):
    with pytest.raises(h5feed.ConfigError, match=message):
        h5feed.open(**{"files": file, "workers": 1} | keys)


def test_a_file_that_is_not_hdf5_is_named(opened):
    with pytest.raises(h5feed.Error, match=r"test_open\.py.*HDF5"):
        h5feed.open(__file__, workers=1)


def test_files_without_an_order_are_refused(file):
    with pytest.raises(ValueError, match="sort"):
        h5feed.open({file})


@pytest.mark.slow
def test_a_killed_server_is_started_again(opened, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    with h5feed.open(file.name, workers=1) as dataset:
        loader = h5feed.Loader(dataset, 4, shuffle=True, fixed_epoch=0, prefetch=2)
        expected = order(loader)
        first = next(batches := iter(loader))
        monkeypatch.chdir("/")
        ended = all_end(server := server_of(dataset))
        server.kill()
        wait_for(ended)
        assert order([first, *batches]) == expected
        assert loader.stats["reconnects"] == 1
    assert labels(opened[7]) == 7


@pytest.mark.slow
def test_a_script_needs_no_guard_and_may_define_its_transform(file, tmp_path):
    (tmp_path / "beside.py").write_text("OFFSET = 1000\n")
    code = """
        import beside
        print("top")
        def shift(sample, rng):
            return {"y": sample["y"] + beside.OFFSET}
        train = h5feed.open(sys.argv[1], workers=1, transform=shift)
        if not os.fork():
            sys.exit(train[1]["y"].item() != 1001)
        print(os.wait()[1], next(iter(h5feed.Loader(train, 2)))["y"].tolist())
    """
    options = {"file": tmp_path / "train.py", "env": {"PYTHONUNBUFFERED": "1"}}
    assert run_script(code, file, **options) == "top\n0 [1000, 1001]\n"


@pytest.mark.slow
def test_the_server_outlasts_ctrl_c_but_not_a_killed_trainer(file):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        train = h5feed.open(sys.argv[1], workers=1)
        batches = iter(h5feed.Loader(train, 4))
        try:
            print(server_of(train), flush=True)
            time.sleep(100)
        except KeyboardInterrupt:
            print(labels(next(batches)), server_of(train), flush=True)
        input()
    """
    with Script(SERVER_OF + code, file, start_new_session=True) as trainer:
        server = psutil.Process(int(trainer.line()))
        ended, address = all_end(server), server.cmdline()[-2]
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.line() == f"[0, 1, 2, 3] {server.pid}"
        trainer.kill()
        wait_for(ended)
        assert trainer.stderr.read() == ""
    assert not Path(address.removeprefix("ipc://")).exists()


@pytest.mark.slow
def test_ranks_of_a_launch_share_a_server_that_ends_with_the_last(file):
    code = """
        train = h5feed.open(sys.argv[1], workers=1)
        print(server_of(train), flush=True)
        input()
        loader = h5feed.Loader(train, 25, rank=int(os.environ["RANK"]))
        print([labels(batch)[0] for batch in loader], server_of(train))
    """

    def rank(number):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "WORLD_SIZE": "2", "RANK": number}
        return Script(SERVER_OF + code, file, env=env)

    with rank("0") as first, rank("1") as second:
        [pid] = {first.line(), second.line()}
        ended = all_end(psutil.Process(int(pid)))
        for trainer, starts in ((first, [0, 50]), (second, [25, 75])):
            print(file=trainer.stdin, flush=True)
            assert trainer.line() == f"{starts} {pid}"
            assert trainer.wait(30) == 0
        wait_for(ended)


def test_a_launch_is_told_by_its_marks_and_handed_to_children():
    code = """
        import multiprocessing, subprocess
        from h5feed._net.private import private_target

        def address(**marks):
            with mock.patch.dict(os.environ, marks):
                return str(private_target(1, None).addresses[0])

        from unittest import mock
        for one, other in [("MASTER_ADDR", "MASTER_PORT"), ("SLURM_JOB_ID", "SLURM_STEP_ID")]:
            assert address(**{one: "1", other: "2"}) == address(**{one: "1", other: "2"})
            assert address(**{one: "1", other: "2"}) != address(**{one: "1", other: "3"})
            assert address(**{one: "1"}) != address(**{one: "1"})

        context = multiprocessing.get_context("fork")
        queue = context.SimpleQueue()
        for _ in range(2):
            (child := context.Process(target=lambda: queue.put(address()))).start()
            child.join()
        assert queue.get() == queue.get()

        ask = "import h5feed._net.private as p; print(p.private_target(1, None).addresses[0])"
        print(private_target(1, None).addresses[0], flush=True)
        subprocess.run([sys.executable, "-c", ask])
    """
    own, childs = run_script(code).split()
    assert own == childs


def test_an_open_file_is_refused_with_the_remedy(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, pytest.raises(ValueError, match="filename"):
        h5feed.open(file)
