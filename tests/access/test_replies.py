"""The client believes nothing that it has not checked. The daemon here is a mock."""

import contextlib
import threading

import msgpack
import pytest
import zmq

import h5feed
from h5feed_protocol.errors import ProtocolError

COLUMN = {"type": "dense", "name": "x", "offset": 0, "dtype": "<u2", "shape": [2]}
PAYLOAD = b"\1\0\2\0"
OPENED = {
    "type": "opened",
    "items": 1,
    "data": {"layout": "a", "content": "b", "names": "c", "remote": False},
    "fields": [{"name": "x", "shape": [], "dtype": "<u2"}],
    "plan": {"samples": 2},
} | dict.fromkeys(["name", "file", "fingerprint", "origin", "stamp", "keys"], "mock")
REPLIES = {
    "hello": [{"type": "welcome", "version": 2}],
    "open": [OPENED],
    "start": [{"type": "started", "prefetch": 1}],
}


def batch(**column):
    layout = msgpack.packb({"columns": [COLUMN | column]})
    return {"type": "batch", "id": 1, "slot": 1, "layout": layout}


@contextlib.contextmanager
def mock(**replies):
    """Its address. For each type of request there are the frames of the reply."""
    replies, done = REPLIES | {"read": [batch(), PAYLOAD]} | replies, threading.Event()

    def answer():
        while not done.is_set():
            if router.poll(5):
                peer, request = router.recv_multipart()
                frames = replies.get(msgpack.unpackb(request)["type"], [{"type": "pong"}])
                packed = [one if isinstance(one, bytes) else msgpack.packb(one) for one in frames]
                router.send_multipart([peer, *packed])

    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        port = router.bind_to_random_port("tcp://127.0.0.1")
        (thread := threading.Thread(target=answer)).start()
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            done.set()
            thread.join()


def read(address):
    with h5feed.connect("mock", address) as dataset:
        assert dataset.fields["x"].dtype == "<u2"
        return dataset[:2]["x"].tolist()


def test_the_mock_is_believed_while_it_is_right():
    with mock() as address:
        assert read(address) == [1, 2]


@pytest.mark.parametrize(
    "replies",
    [
        {"read": [batch(), PAYLOAD[:3]]},
        {"read": [batch()]},
        {"read": [batch(), PAYLOAD, PAYLOAD]},
        {"read": [batch(shape=[1]), PAYLOAD]},
        {"read": [batch(shape=[2, 2**40]), PAYLOAD]},
        {"read": [batch(offset=-2), PAYLOAD]},
        {"read": [batch(dtype="|O"), bytes(16)]},
        {"read": [batch() | {"layout": b"\xc1"}, PAYLOAD]},
        {"read": [b"\xdd\xff\xff\xff\xff"]},
        {"open": [OPENED | {"plan": {"samples": -1}}]},
        {"open": [OPENED | {"fields": [{"name": "x", "shape": [], "dtype": "|O"}]}]},
        {"start": [{"type": "started", "prefetch": 2**40}]},
        {"hello": [{"type": "novelty"}]},
    ],
)
def test_a_reply_that_does_not_add_up_is_an_error_and_no_array(replies):
    with mock(**replies) as address, pytest.raises(ProtocolError):
        read(address)


def test_a_daemon_chooses_only_among_h5feeds_errors():
    failure = {"type": "failure", "error": "SystemExit", "message": "no", "id": 1}
    with mock(read=[failure]) as address, pytest.raises(h5feed.Error):
        read(address)


@pytest.mark.parametrize(("version", "side"), [(1, "daemon's"), (3, "trainer's")])
def test_a_daemon_of_another_version_is_named_with_the_side_to_upgrade(version, side):
    with (
        mock(hello=[{"type": "welcome", "version": version}]) as address,
        pytest.raises(h5feed.Error, match=f"upgrade h5feed on the {side} side"),
    ):
        read(address)
