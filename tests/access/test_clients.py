"""Whatever an admitted client sends, it gets only its own batches, and the daemon goes on."""

import contextlib
import random
import re
import socket
import zlib

import h5py
import msgpack
import numpy as np
import psutil
import pytest
import zmq

import h5feed
from h5feed_protocol import limits
from tests.access.setting import VALUES, reads_right
from tests.daemons import TRANSPORTS, importing_from, wait_for
from tests.protocol.mutations import ROUNDS, damaged, requests
from tests.protocol.tiny_client import Client, Failure, columns_of, indices

MAX_CLIENTS = 6
MEMORY_CAP = 1 << 30

pytestmark = pytest.mark.timeout(60 + ROUNDS // 100)


@pytest.fixture(scope="module")
def shared_daemon(serve_module, datasets, tmp_path_factory):
    path = tmp_path_factory.mktemp("huge") / "huge.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (1 << 20, 1 << 16), "u1", chunks=(1, 1 << 16))
    more = {"huge": {"files": path}, "mapped": {"files": path, "transform": "identity:same"}}
    path.with_name("identity.py").write_text("def same(sample, rng):\n    return sample\n")
    env = importing_from(path.parent)
    daemon = serve_module(
        datasets | more, env=env, workers=1, memory="64MiB", max_clients=MAX_CLIENTS
    )
    for process in (psutil.Process(daemon.process.pid), *daemon.workers()):
        process.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    return daemon


@pytest.fixture
def daemon(shared_daemon):
    """After each test it must be the same processes, and serve as before."""
    workers, logged = shared_daemon.workers(), len(shared_daemon.log)
    yield shared_daemon
    with patiently(shared_daemon) as dataset:
        assert reads_right(dataset)
    assert shared_daemon.workers() == workers
    assert not re.search("Traceback|MemoryError", shared_daemon.log[logged:])


def patiently(daemon, transport="ipc"):
    """It can take a moment until the daemon finds that earlier clients have left."""

    def attempt():
        with contextlib.suppress(h5feed.ConfigError):
            return daemon.connect("data", transport)

    return wait_for(attempt)


@pytest.fixture
def client(daemon):
    with Client(daemon.ipc) as client:
        yield client


@pytest.mark.parametrize(("version", "side"), [(1, "trainer's"), (3, "daemon's")])
def test_another_version_is_told_which_side_to_upgrade(client, version, side):
    with pytest.raises(Failure) as caught:
        client.ask("hello", version=version, novelty=[1])
    assert f"upgrade h5feed on the {side} side" in caught.value.args[1]


def test_a_client_can_name_no_path(daemon, datasets):
    for name in (str(datasets["data"]["files"]), "data/../data"):
        with pytest.raises(h5feed.ConfigError, match="there is no dataset"):
            daemon.connect(name)


def test_a_client_can_name_no_code(client, datasets, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    keys = {"files": str(datasets["data"]["files"]), "transform": "trap:spring"}
    definition = {"keys": keys, "folder": str(tmp_path), "search_path": [str(tmp_path)]}
    client.ask("hello", version=2)
    with pytest.raises(Failure, match="ask for one by name"):
        client.ask("open", name="data", definition=msgpack.packb(definition))
    assert not (tmp_path / "sprung").exists()


def test_a_client_cannot_reach_anothers_memory(daemon, client):
    client.begin("data")
    held = client.ask("read", id=1, count=8)
    for address in (daemon.ipc, daemon.tcp):
        with Client(address) as other:
            assert other.ask("hello", version=2, nonce=client.nonce) == {"type": "unknown"}
    with Client(daemon.ipc) as other:
        other.begin("data")
        other.send("release", free=[held["slot"]])
        other.send("release", retired=[held["slot"]])
        for start in range(8, 40, 8):
            assert np.array_equal(other.read(8, start=start)["x"], VALUES[start : start + 8])
        assert held["slot"] not in other.mappings
        for mapping in other.mappings.values():
            mapping[:] = bytes(len(mapping))
    assert np.array_equal(client.read(8, start=8)["x"], VALUES[8:16])
    assert np.array_equal(columns_of(held)["x"], VALUES[:8])


def test_a_client_cannot_shrink_its_slot_under_a_worker(client):
    client.begin("data")
    with pytest.raises(PermissionError):
        client.ask("read", id=1, count=8)["buffer"].resize(1)


def test_requests_past_the_limits_are_refused(client):
    client.begin("huge")
    for keys in (
        {"count": limits.MAX_BATCH + 1},
        {"count": 1, "indices": indices([0, 1])},
        {"count": 3, "batches": 2},
        {"count": limits.MAX_BUNDLE + 1, "batches": limits.MAX_BUNDLE + 1},
        {"count": 1, "free": [0] * limits.MAX_ENTRIES},
    ):
        with pytest.raises(Failure, match="ProtocolError"):
            client.ask("read", id=1, **keys)
    with pytest.raises(Failure, match="IndexError"):
        client.ask("read", id=1, count=2, batches=2, gap=2**62)
    with pytest.raises(Failure, match=r"ConfigError.*memory"):
        client.read(limits.MAX_BATCH)


@pytest.mark.parametrize("name", ["huge", "mapped"])
def test_a_batch_beyond_the_budget_is_refused_before_it_is_made(daemon, name):
    with daemon.connect(name) as dataset:
        with pytest.raises(h5feed.ConfigError, match="memory"):
            h5feed.Loader(dataset, 100_000)
        with pytest.raises(h5feed.ConfigError, match="memory"):
            dataset[:100_000]


def test_prefetch_is_limited_whatever_the_client_was_told(client):
    client.begin("data", prefetch=1)
    for number in range(1, 2 * limits.MAX_PREFETCH):
        client.send("read", id=number, count=1)
    with pytest.raises(Failure, match=f"{limits.MAX_PREFETCH} requests open"):
        while True:
            client.receive()


def test_leases_are_limited(client):
    client.begin("data")
    for number in range(limits.MAX_LEASES + 1):
        client.send("lease", number=number, epoch=0, starts=indices([0]), stops=indices([9]))
    with pytest.raises(Failure, match=f"{limits.MAX_LEASES} windows"):
        client.receive()


def test_a_plan_that_inflates_without_end_is_refused(client):
    groups = zlib.compress(np.ones(4 * limits.MAX_GROUPS, "<i8"), 1)
    with pytest.raises(Failure, match="ValueError"):
        client.begin("data", plan={"samples": len(VALUES), "groups": groups, "window": 1})


def test_a_message_past_the_limit_ends_its_connection_unread(daemon):
    with Client(daemon.tcp) as client:
        client.begin("data")
        client.send("ping", padding=bytes(limits.MAX_MESSAGE))
        client.send("ping")
        while not client.socket.poll(50):
            client.send("ping")
        assert client.receive() == {"type": "unknown"}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_clients_are_limited_and_a_place_comes_free(daemon, transport):
    with contextlib.ExitStack() as stack:
        admitted = [stack.enter_context(patiently(daemon, transport)) for _ in range(MAX_CLIENTS)]
        with pytest.raises(h5feed.ConfigError, match="max_clients"):
            daemon.connect("data", transport)
        assert all(map(reads_right, admitted))
        admitted[0].close()
        assert reads_right(stack.enter_context(patiently(daemon, transport)))


def test_a_client_that_never_reads_is_dropped_and_stalls_nobody(daemon):
    with zmq.Context() as context, context.socket(zmq.DEALER) as deaf:
        deaf.linger, deaf.rcvhwm, deaf.rcvtimeo = 0, 1, 30_000
        deaf.connect(daemon.ipc)
        deaf.send(msgpack.packb({"type": "hello", "version": 2}))
        deaf.send(msgpack.packb({"type": "open", "name": "data"}))
        plan = [msgpack.unpackb(deaf.recv()) for _ in range(2)][1]["plan"]
        deaf.send(msgpack.packb({"type": "start", "plan": plan, "trainer": "deaf"}))
        deaf.recv()
        with Client(daemon.ipc) as other:
            other.begin("data")

            def has_been_dropped():
                for _ in range(500):
                    deaf.send(msgpack.packb({"type": "listitems", "start": 0}))
                assert np.array_equal(other.read(8)["x"], VALUES[:8])
                return "deaf" not in [
                    one["name"] for one in other.ask("status")["status"]["trainers"]
                ]

            wait_for(has_been_dropped)


def test_bytes_that_are_not_zeromq_harm_nothing(daemon):
    rng, path = random.Random(0), daemon.ipc.removeprefix("ipc://")
    port = int(daemon.tcp.rpartition(":")[2])
    places = [(socket.AF_UNIX, path), (socket.AF_UNIX, f"{path}.fd")]
    for family, place in [*places, (socket.AF_INET, ("127.0.0.1", port))] * 20:
        with socket.socket(family) as caller, contextlib.suppress(ConnectionError):
            caller.connect(place)
            start = rng.choice([b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" + bytes(8) + b"\x7f\x03"])
            caller.sendall(start + rng.randbytes(rng.randrange(300)))
    assert reads_right(patiently(daemon, "tcp"))


def test_malformed_messages_neither_stop_the_daemon_nor_flood_its_log(daemon):
    rng, lines = random.Random(0), daemon.log.count("\n")
    with Client(daemon.ipc) as client:
        valid = requests(client.begin("data")["plan"])
    for _ in range(ROUNDS // 100):
        with Client(daemon.ipc) as client:
            client.socket.send_multipart([b"", b"several", b"frames"])
            for message in valid[: rng.randint(1, 3)]:
                client.send(**message)
            for _ in range(50):
                client.socket.send(damaged(rng.choice(valid), rng))
            client.send("hello", version=-7)
            while True:
                reply = client.socket.recv_multipart()[0]
                assert b"the daemon failed" not in reply and b"unexpectedly" not in reply
                if b"protocol -7" in reply:
                    break
    assert daemon.log.count("\n") - lines <= 20 + ROUNDS // 1000
    assert "\x1b" not in daemon.log
