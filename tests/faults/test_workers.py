import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from tests.daemons import has_ended, importing_from, wait_for
from tests.faults.streams import Streams

BROKEN_INSTALLATION = """
import os, sys
if "h5feed_server.workers.process" in sys.orig_argv and os.path.exists(os.environ["BROKEN"]):
    sys.modules["h5py"] = None
"""


@pytest.fixture(scope="module")
def large(folder):
    """Three blocks, each of which keeps a worker busy for a while."""
    values = np.tile(np.random.default_rng(1).integers(16, size=(3, 1, 1 << 16), dtype="u1"), 128)
    values = values.reshape(24, -1) + np.arange(24, dtype="u1")[:, None]
    with h5py.File(folder / "large.h5", "w") as file:
        file["slot"] = values
        file.create_dataset("block", data=values, chunks=(8, 1 << 16), compression=1)
    return values


@pytest.fixture(scope="module")
def daemon(serve_module, datasets, folder, large):
    more = {name: {"files": folder / "large.h5", "items": name} for name in ("slot", "block")}
    for name in ("crash", "run_out_of_memory"):
        more[name] = datasets["plain"] | {"transform": f"faulty:{name}"}
    return serve_module(datasets | more)


def shared_bytes(worker):
    status = Path(f"/proc/{worker.pid}/status").read_text()
    return int(status.partition("RssShmem:")[2].split()[0]) << 10


def settled(daemon, count=2):
    """The workers, once all have started and have nothing to do."""

    def idle():
        before = [(worker, worker.cpu_times()) for worker in daemon.workers()]
        time.sleep(0.05)
        still = all(one.status() == "sleeping" and one.cpu_times() == was for one, was in before)
        return len(before) == count and still and [worker for worker, _ in before]

    return wait_for(idle)


def test_streams_are_unchanged_by_killed_workers(daemon, undisturbed):
    streams, rng = Streams(undisturbed, [daemon.ipc, daemon.tcp]), random.Random(0)
    for _ in range(5):
        streams.take(rng.randint(3, 15))
        victim = rng.choice(wait_for(daemon.workers))
        victim.kill()
        wait_for(lambda victim=victim: f"worker {victim.pid} died of signal 9" in daemon.log)
    streams.finish()
    assert not any(loader.stats["reconnects"] for _, loader in streams.loaders)
    assert len(daemon.workers()) == 2


@pytest.mark.slow
def test_streams_are_unchanged_by_frozen_workers(daemon, undisturbed):
    streams = Streams(undisturbed, [daemon.ipc, daemon.tcp], timeout=1.5)
    streams.take(5)
    frozen = daemon.workers()
    for worker in frozen:
        worker.suspend()
    streams.finish()  # It waits for longer than `timeout`, but the daemon answers meanwhile.
    wait_for(lambda: all(map(has_ended, frozen)))
    assert f"worker {frozen[0].pid} was frozen" in daemon.log


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("filled", "rows", "transport", "number"),
    [
        ("block", slice(0, 8), "ipc", signal.SIGKILL),
        ("block", slice(8, 16), "tcp", signal.SIGKILL),
        ("block", slice(16, 24), "tcp", signal.SIGSTOP),
        ("slot", slice(0, 24), "tcp", signal.SIGKILL),
        ("slot", slice(0, 24), "ipc", signal.SIGKILL),
    ],
)
def test_what_a_worker_leaves_half_filled_is_never_served(
    daemon, large, filled, rows, transport, number
):
    with daemon.connect(filled, transport) as dataset, ThreadPoolExecutor() as threads:
        before = {worker: shared_bytes(worker) for worker in settled(daemon)}
        reading = threads.submit(lambda: dataset[rows])
        victim = None
        while not (victim or reading.done()):
            writing = (one for one, was in before.items() if shared_bytes(one) > was + (1 << 18))
            victim = next(writing, None)
        (victim or next(iter(before))).send_signal(number)
        assert np.array_equal(reading.result()["data"], large[rows])
        wait_for(lambda: any(map(has_ended, before)))
        assert np.array_equal(dataset[rows]["data"], large[rows])


@pytest.mark.slow
def test_workers_that_are_killed_together_cost_no_batch(serve, datasets, values):
    daemon = serve({"plain": datasets["plain"]}, workers=4)
    with daemon.connect("plain") as dataset, ThreadPoolExecutor() as threads:
        workers = settled(daemon, 4)
        for worker in workers:
            worker.suspend()
        reading = threads.submit(lambda: dataset[3])
        wait_for(lambda: has_made_a_slot(daemon))
        for worker in sorted(workers, key=lambda one: one.pid):
            worker.kill()
            wait_for(lambda worker=worker: f"worker {worker.pid} " in daemon.log)
        assert np.array_equal(reading.result()["x"], values[3])


def has_made_a_slot(daemon):
    descriptors = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    return any("h5feed-slot" in os.path.realpath(one) for one in descriptors)


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced_after_task_timeout(serve, datasets, values, tmp_path):
    transform = {"transform": "faulty:hang_once", "transform_args": {"mark": tmp_path / "mark"}}
    daemon = serve({"hangs": datasets["plain"] | transform}, task_timeout=4)
    with daemon.connect("hangs") as dataset:
        assert np.array_equal(dataset[:8]["x"], values[:8])
    assert "gave no answer for 4 s" in daemon.log


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "transport", "how"),
    [("crash", "ipc", "Segmentation fault"), ("run_out_of_memory", "tcp", "Killed")],
)
def test_a_transform_that_always_ends_its_worker_costs_one_batch(
    daemon, undisturbed, values, name, transport, how
):
    others = Streams(undisturbed, [daemon.address(transport)])
    others.take(3)
    with daemon.connect(name, transport) as dataset, h5feed.Loader(dataset, 4) as loader:
        batches = iter(loader)
        assert np.array_equal(next(batches)["x"], values[:4])
        others.take(10)
        with pytest.raises(h5feed.DataError, match=rf"sample 5, from .*plain\.h5.*{how}"):
            next(batches)
        assert np.array_equal(next(batches)["x"], values[8:12])
    others.finish()


@pytest.mark.slow
@pytest.mark.parametrize("when", ["at the start", "as a replacement"])
def test_a_worker_that_cannot_boot_stops_the_daemon_with_the_reason(
    serve, datasets, tmp_path, when
):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_INSTALLATION)
    env = importing_from(tmp_path) | {"BROKEN": str(tmp_path / "broken")}
    daemon = serve({"plain": datasets["plain"]}, start=False, env=env, workers=1)
    if when == "at the start":
        (tmp_path / "broken").touch()
        daemon.start(wait=False)
    else:
        daemon.start()
        (tmp_path / "broken").touch()
        daemon.workers()[0].kill()
    assert daemon.process.wait(60) == 1
    assert "a worker cannot start" in daemon.log and "h5py" in daemon.log
    assert "Traceback" not in daemon.log
    assert not list(daemon.folder.glob("feed.sock*"))
