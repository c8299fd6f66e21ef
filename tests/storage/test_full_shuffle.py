"""No shuffle is narrow by default: it is full, from memory, `cache_dir` or a temporary file."""

import contextlib
import json
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

import h5feed
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.mounts import is_in_memory
from tests.daemons import has_ended, wait_for
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import ANOTHER_DEVICE, planned
from tests.released import recording

X, BLOCK = counting(2000, 2048), 200
"""About 16 MiB, in ten blocks."""
TOO_LITTLE = "4MiB"
MIB = 1 << 20

needs_a_temporary_disk = pytest.mark.skipif(
    all(map(is_in_memory, (tempfile.gettempdir(), "/var/tmp"))),
    reason="no temporary folder lies on a disk",
)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("full") / "hostile.h5", x=gzip(X, BLOCK, 256))
    return {"a": {"files": path}}


def unwritten(path, blocks, mebibytes):
    """Compressed blocks of 64 rows that decode to so much each, and take no space."""
    width = mebibytes * MIB // 64
    array = {"shape": (64 * blocks, width), "chunks": (64, width), "dtype": "u1"}
    return write(path, x=array | {"compression": "gzip", "fillvalue": 7})


def mix(plan):
    """The groups in a shuffle window, or "full"."""
    return plan.window if len(plan.sizes()) > plan.window else "full"


def shuffled_order(daemon):
    with daemon.connect("a") as dataset:
        got = epoch(dataset, 50, shuffle=True, seed=1)
    assert np.array_equal(np.sort(got["_index"]), np.arange(len(X)))
    assert np.array_equal(got["x"], X[got["_index"]])
    return got["_index"]


def decoded_once(daemon):
    return X.nbytes <= daemon.status()["storage"]["decoded_bytes"] < 1.5 * X.nbytes


def temporary_files(daemon):
    """The nameless files on disk that the daemon has open, and that could hold the data."""
    found = []
    for descriptor in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            status, target = descriptor.stat(), os.readlink(descriptor)
            nameless = stat.S_ISREG(status.st_mode) and not status.st_nlink
            if nameless and status.st_size >= X.nbytes and not target.startswith("/memfd:"):
                found.append(Path(target))
    return found


@pytest.mark.parametrize(
    ("blocks", "mebibytes", "keys", "expected"),
    [
        (200, 64, {}, 64),
        (200, 65, {}, "full"),
        (32, 2000, {}, "full"),
        (60, 65, {}, "full"),
        (200, 65, {"shuffle_plan": "auto"}, 63),
        (200, 65, {"shuffle_plan": "blocks"}, 63),
        (200, 65, {"shuffle_buffer": "4GiB"}, 63),
    ],
)
def test_a_window_of_fewer_than_64_blocks_must_be_asked_for(
    tmp_path, blocks, mebibytes, keys, expected
):
    path = unwritten(tmp_path / "f.h5", blocks, mebibytes)
    hosts = [(16 * MIB, None), (16 * MIB, ANOTHER_DEVICE), (1 << 40, None)]
    first, *others = (planned(path, memory, disk, **keys) for memory, disk in hosts)
    assert mix(first.plan) == expected and not first.mixing
    assert all(other.plan == first.plan for other in others)


@pytest.mark.slow
@needs_a_temporary_disk
def test_each_tier_decodes_once_and_gives_the_same_order(serve, datasets, tmp_path):
    hosts = {
        "memory": {"memory": "64MiB"},
        "cache_dir": {"memory": TOO_LITTLE, "cache_dir": tmp_path / "large"},
        "temporary file": {"memory": TOO_LITTLE},
        "temporary file beside a small cache_dir": {
            "memory": TOO_LITTLE,
            "cache_dir": tmp_path / "small",
            "cache_size": "8MiB",
        },
    }
    orders = []
    for tier, settings in hosts.items():
        daemon = serve(datasets, workers=1, **settings)
        orders += [shuffled_order(daemon), shuffled_order(daemon)]
        assert decoded_once(daemon), tier
        assert len(temporary_files(daemon)) == tier.startswith("temporary"), tier
        daemon.kill()
    assert sum(file.size for file in CacheFolder(tmp_path / "large").entries()) >= X.nbytes
    assert all(np.array_equal(order, orders[0]) for order in orders)
    assert len(set(orders[0][:50] // BLOCK)) >= 9


@pytest.mark.slow
@needs_a_temporary_disk
def test_the_temporary_file_is_shared_and_goes_with_a_killed_server(serve, datasets):
    daemon = serve(datasets | {"b": datasets["a"]}, memory=TOO_LITTLE)
    with daemon.connect("a") as first, daemon.connect("b") as second:
        epoch(first, 50)
        assert not temporary_files(daemon)
        for dataset in first, second:
            epoch(dataset, 50, shuffle=True)
    # A file without a name is freed with its last descriptor, which only these processes have.
    assert len(temporary_files(daemon)) == 1
    workers = daemon.workers()
    daemon.kill()
    assert wait_for(lambda: all(map(has_ended, workers)))


@pytest.mark.slow
@needs_a_temporary_disk
def test_the_temporary_file_goes_with_its_dataset(serve, datasets, tmp_path):
    other = {"b": {"files": write(tmp_path / "other.h5", x=X[:9])}}
    daemon = serve(datasets | other, memory=TOO_LITTLE, workers=1)
    shuffled_order(daemon)
    assert temporary_files(daemon)
    daemon.reload(other)
    assert wait_for(lambda: not temporary_files(daemon))


@pytest.mark.slow
@pytest.mark.skipif(
    is_in_memory("/var/tmp") or not is_in_memory("/dev/shm"), reason="this needs the usual mounts"
)
def test_a_temporary_folder_in_memory_is_passed_over(serve, datasets):
    daemon = serve(datasets, memory=TOO_LITTLE, workers=1, env=os.environ | {"TMPDIR": "/dev/shm"})
    shuffled_order(daemon)
    assert [file.parent for file in temporary_files(daemon)] == [Path("/var/tmp").resolve()]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prlimit"), reason="this needs prlimit")
@pytest.mark.filterwarnings("ignore:.*poor shuffle")
def test_without_room_a_shuffle_is_an_error_whose_remedies_work(serve, datasets, tmp_path):
    small_files = {"prefix": ["prlimit", f"--fsize={X.nbytes - MIB}"], "workers": 1}
    daemon = serve(datasets, memory=TOO_LITTLE, **small_files)
    with pytest.raises(h5feed.ConfigError, match=r"a full shuffle takes.*TMPDIR.*pack") as caught:
        shuffled_order(daemon)
    with daemon.connect("a") as dataset:
        assert np.array_equal(epoch(dataset, 50)["x"], X)

    def advised(key):
        return re.search(rf'{key} (?:=|of) "(\w+)"', str(caught.value))[1]

    narrower = {key: advised(key) for key in ("shuffle_plan", "shuffle_buffer")}
    daemon.reload({"a": datasets["a"] | narrower})
    shuffled_order(daemon)
    on_disk = {"memory": TOO_LITTLE, "cache_dir": tmp_path, "cache_size": advised("cache_size")}
    for settings in {"memory": advised("memory")}, on_disk:
        daemon = serve(datasets, workers=1, **settings)
        shuffled_order(daemon)
        assert decoded_once(daemon)
        assert not temporary_files(daemon)


@pytest.mark.slow
def test_data_that_no_disk_holds_is_read_in_order_but_not_shuffled_narrowly(serve, tmp_path):
    room = max(shutil.disk_usage(folder).total for folder in (tempfile.gettempdir(), "/var/tmp"))
    path = unwritten(tmp_path / "f.h5", room // (65 * MIB) + 100, 65)
    with serve({"a": {"files": path}}, memory="512MiB", workers=1).connect("a") as dataset:
        with pytest.raises(h5feed.ConfigError, match="no temporary folder on a disk has the room"):
            next(iter(h5feed.Loader(dataset, 2, shuffle=True)))
        with h5feed.Loader(dataset, 2) as loader:
            assert (next(iter(loader))["x"] == 7).all()


@pytest.mark.parametrize("memory", ["64MiB", "512KiB"], ids=["in memory", "in a temporary file"])
@needs_a_temporary_disk
@pytest.mark.slow
def test_a_state_of_the_release_keeps_its_narrow_plan(tmp_path, memory):
    released = json.loads(recording.RECORDED.read_text())["shuffle windows: shuffled"]
    recording.write_files(tmp_path)
    with h5feed.open(tmp_path / "rows.h5", fields=["by_eight"], workers=1, memory=memory) as data:
        assert recording.plan_of(data) != released["state"]["plan"]
        assert recording.resumed(data, {"shuffle": True}, released["state"]) == released["resumed"]
