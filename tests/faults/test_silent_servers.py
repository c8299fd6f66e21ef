"""A server that does not answer holds up only the datasets that lie on it."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import h5feed
from h5feed._net.connection import daemon_status
from tests.daemons import wait_for
from tests.data.files import counting, gzip, write
from tests.storage.servers import HttpServer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(180),
    pytest.mark.filterwarnings("ignore:.*(poor shuffle|takes turns)"),
]

X = counting(6000, 2048)
"""About 47 MiB."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silent")
    write(folder / "plain.h5", x=X)
    write(folder / "hostile.h5", x=gzip(X, 100, 256))
    return folder


def read(dataset, batches=None, size=50):
    with h5feed.Loader(dataset, size, shuffle=True, meta=True) as loader:
        for batch in itertools.islice(loader, batches):
            assert np.array_equal(batch["x"], X[batch["_index"]])


@contextlib.contextmanager
def outage(serve, files, fault, servers=1, remote=(), local=(), **settings):
    """Gives a daemon whose workers wait for servers. Their trainers end well once those answer."""
    with contextlib.ExitStack() as stack:
        webs = [stack.enter_context(HttpServer(files)) for _ in range(servers)]
        datasets = {web.address: {"files": web.url("plain.h5"), **dict(remote)} for web in webs}
        datasets = {f"url{n}": keys for n, keys in enumerate(datasets.values())}
        own = {"local": {"files": files / "hostile.h5", **dict(local)}}
        daemon, threads = serve(datasets | own, **settings), ThreadPoolExecutor(servers)
        for web in webs:
            web.inject(fault, times=None, seconds=3)
        trainers = [threads.submit(read, daemon.connect(name), 10) for name in datasets]
        try:
            wait_for(lambda: daemon_status(daemon.ipc)["limit"]["cause"] == "server")
            yield daemon, webs
            assert not any(trainer.done() for trainer in trainers)
        finally:
            for web in webs:
                web.heal()
        for trainer in trainers:
            trainer.result()


@pytest.mark.parametrize(("fault", "workers"), [("stall", 1), (503, 2), ("reset", 4)])
def test_a_local_dataset_goes_on_and_the_server_is_named(serve, files, fault, workers):
    with outage(serve, files, fault, workers=workers) as (daemon, [web]):
        with daemon.connect("local") as dataset:
            read(dataset)
        advice = daemon_status(daemon.ipc)["limit"]["advice"]
        assert web.address in advice and "disk" not in advice
        assert daemon.log.count(f"{web.address} is slow to answer") == 1


def test_more_silent_servers_than_workers_leave_a_worker_free(serve, files):
    with outage(serve, files, "stall", servers=3, workers=1) as (daemon, webs):
        wait_for(lambda: all(f"{web.address} is slow" in daemon.log for web in webs), 90)
        with daemon.connect("local") as local:
            read(local, 20)


def test_its_shuffle_window_makes_way_for_a_local_one(serve, files):
    window = {"shuffle_buffer": "20MiB"}
    with (
        outage(serve, files, "stall", remote=window, local=window, memory="32MiB") as (daemon, _),
        daemon.connect("local") as dataset,
    ):
        read(dataset)


def test_its_unfilled_slots_make_way_for_a_local_batch(serve, files):
    window = {"shuffle_buffer": "2MiB"}
    with (
        outage(serve, files, "stall", remote=window, local=window, memory="12MiB") as (daemon, _),
        daemon.connect("local") as dataset,
    ):
        read(dataset, size=800)
