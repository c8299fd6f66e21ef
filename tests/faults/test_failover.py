import shutil
import signal
import socket
import socketserver
import threading
import time

import h5py
import numpy as np
import psutil
import pytest

import h5feed
from tests.daemons import TRANSPORTS, free_port, has_ended, wait_for
from tests.faults.streams import Streams, digest, endless, loader_of


@pytest.fixture(scope="module")
def spare(serve_module, datasets, folder, tmp_path_factory):
    """It serves copies of the files, as another host would, and other data as "other"."""
    copies = shutil.copytree(folder, tmp_path_factory.mktemp("spare") / "copies")
    shutil.copy(copies / "plain.h5", copies / "other.h5")
    with h5py.File(copies / "other.h5", "r+") as file:
        file["x"][...] = file["x"][()] + 1
    copied = {
        name: keys | {"files": copies / keys["files"].name} for name, keys in datasets.items()
    }
    return serve_module(copied | {"other": {"files": copies / "other.h5"}}, workers=1)


@pytest.mark.slow
def test_streams_are_unchanged_by_a_restart(serve, datasets, undisturbed):
    daemon = serve(datasets)
    streams = Streams(undisturbed, [daemon.ipc, daemon.tcp])
    streams.take(10)
    workers = daemon.workers()
    workers[0].suspend()  # Even one that cannot notice anything must go.
    daemon.kill()
    wait_for(lambda: all(map(has_ended, workers)))
    daemon.start(wait=False)  # The trainers meet it absent, and then loading.
    streams.take(40)
    assert daemon.stop() == 0
    daemon.start(wait=False)
    streams.finish()
    assert all(loader.stats["reconnects"] >= 2 for _, loader in streams.loaders)


@pytest.mark.slow
def test_a_private_server_is_started_again_by_its_client(datasets, undisturbed):
    before = set(psutil.Process().children())
    with h5feed.open(**datasets["noisy"], workers=1, memory="77MiB") as dataset:
        (server,) = set(psutil.Process().children()) - before
        stream = endless(loader_of(dataset))
        batches = [next(stream) for _ in range(6)]
        server.kill()
        batches += [next(stream) for _ in range(40)]
    assert list(map(digest, batches)) == undisturbed["noisy"][:46]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_streams_are_unchanged_by_failover(serve, spare, datasets, undisturbed, number):
    first = serve(datasets, workers=1)
    absent = f"tcp://127.0.0.1:{free_port()}"
    lists = [[absent, first.ipc, spare.tcp], [first.tcp, absent, spare.ipc]]
    streams = Streams(undisturbed, lists, timeout=60 if number == signal.SIGKILL else 1.8)
    streams.take(10)
    first.process.send_signal(number)
    streams.finish()
    assert all(loader.stats["reconnects"] for _, loader in streams.loaders)


@pytest.mark.slow
def test_other_data_is_refused_at_the_next_address_and_after_a_restart(
    serve, spare, folder, tmp_path
):
    path = shutil.copy(folder / "plain.h5", tmp_path)
    first = serve({"other": {"files": path}}, workers=1)
    moving = [h5feed.connect("other", [first.address(t), spare.address(t)]) for t in TRANSPORTS]
    staying = first.connect("other")
    first.kill()
    for dataset in moving:
        with pytest.raises(h5feed.DataError, match=r"not the data .*other\.h5"):
            dataset[0]
    with h5py.File(path, "r+") as file:
        file["x"][301, 7, 7] += 1  # The fingerprint alone would hardly see so little.
    first.start(wait=False)
    with pytest.raises(h5feed.DataError, match=r"not the data .*plain\.h5"):
        staying[0]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_absent_daemon_is_named_with_the_way_to_start_one(serve, datasets, transport):
    address = serve(datasets, start=False).address(transport)
    began = time.monotonic()
    with pytest.raises(h5feed.ServerUnavailable, match="h5feed serve") as caught:
        h5feed.connect("plain", address, timeout=0.3)
    assert address in str(caught.value)
    assert 0.3 <= time.monotonic() - began < 10


def test_a_frozen_daemon_is_a_timeout_and_serves_again_once_thawed(spare, values):
    datasets = [spare.connect("plain", transport, timeout=0.4) for transport in TRANSPORTS]
    spare.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: psutil.Process(spare.process.pid).status() == "stopped")
        for dataset in datasets:
            with pytest.raises(h5feed.ServerUnavailable, match="does not answer"):
                dataset[1]
    finally:
        spare.process.send_signal(signal.SIGCONT)
    for dataset in datasets:
        assert np.array_equal(dataset[2]["x"], values[2])


def test_a_proxy_with_no_daemon_behind_it_is_no_refusal():
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        address = f"tcp://127.0.0.1:{proxy.server_address[1]}"
        try:
            with pytest.raises(h5feed.ServerUnavailable):
                h5feed.connect("plain", address, token="t" * 16, timeout=0.3)
        finally:
            proxy.shutdown()


@pytest.mark.slow
def test_an_idle_dataset_does_not_call_its_dead_daemon(serve, datasets):
    """Each call would be an event that nobody reads, and 2000 of them block all of ZeroMQ."""
    daemon = serve({"plain": datasets["plain"]}, workers=1)
    with daemon.connect("plain", "tcp"):
        daemon.kill()
        with socket.create_server(("127.0.0.1", int(daemon.tcp.rpartition(":")[2]))) as listener:
            listener.settimeout(0.5)
            with pytest.raises(TimeoutError):
                listener.accept()
