"""A client that follows docs/protocol.md, and imports nothing of h5feed."""

import hmac
import itertools
import mmap
import os
import socket

import msgpack
import numpy as np
import zmq
from zmq.utils import z85


class Failure(Exception):
    """Its arguments are the error's name and message."""


def indices(values):
    data = np.array(values, "<i8").tobytes()
    return {b"nd": True, b"type": "<i8", b"shape": [len(values)], b"data": data}


class Client:
    def __init__(self, address, token=None, encrypt=False):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvhwm, self.socket.rcvtimeo = 0, 0, 30_000
        self.slot_socket, self.nonce, self.mappings = None, b"", {}
        self._ids = itertools.count(1)
        if address.startswith("ipc://"):
            self.slot_socket = socket.socket(socket.AF_UNIX)
            self.slot_socket.connect(address.removeprefix("ipc://") + ".fd")
            self.nonce = self.slot_socket.recv(16, socket.MSG_WAITALL)
        elif token:
            self._show(token, encrypt)
        self.socket.connect(address)

    def _show(self, token, encrypt):
        def derive(use):
            return hmac.digest(token.strip().encode(), b"h5feed " + use, "sha256")

        if encrypt:
            self.socket.curve_secretkey = secret = z85.encode(derive(b"client"))
            self.socket.curve_publickey = zmq.curve_public(secret)
            self.socket.curve_serverkey = zmq.curve_public(z85.encode(derive(b"server")))
        else:
            self.socket.plain_username = b"h5feed"
            self.socket.plain_password = derive(b"password").hex().encode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        if self.slot_socket:
            self.slot_socket.close()

    def send(self, type, **keys):
        self.socket.send(msgpack.packb({"type": type, **keys}))

    def receive(self, skip=("pong", "notice", "dropped")):
        """The next reply. A batch gets its buffer."""
        while True:
            header, *frames = self.socket.recv_multipart()
            reply = msgpack.unpackb(header, unicode_errors="surrogateescape")
            if reply["type"] == "failure":
                raise Failure(reply["error"], reply["message"])
            if reply["type"] == "batch":
                reply["buffer"] = frames[0] if frames else self._mapping(reply["slot"])
            if reply["type"] not in skip:
                return reply

    def ask(self, type, **keys):
        self.send(type, **keys)
        return self.receive()

    def begin(self, name, **start):
        """Returns `opened`."""
        assert self.ask("hello", version=2, nonce=self.nonce) == {"type": "welcome", "version": 2}
        opened = self.ask("open", name=name)
        assert self.ask("start", **{"plan": opened["plan"], **start})["type"] == "started"
        return opened

    def read(self, count, **keys):
        reply = self.ask("read", id=next(self._ids), count=count, **keys)
        batch = columns_of(reply)
        self.send("release", free=[reply["slot"]])
        return batch

    def _mapping(self, slot):
        while slot not in self.mappings:
            number, (descriptor,), _, _ = socket.recv_fds(self.slot_socket, 8, 1)
            self.mappings[int.from_bytes(number, "little")] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        return self.mappings[slot]


def columns_of(batch):
    columns = msgpack.unpackb(batch["layout"])["columns"]
    return {column["name"]: _column(column, bytes(batch["buffer"])) for column in columns}


def _column(column, buffer):
    if column["type"] == "dense":
        return np.ndarray(column["shape"], _dtype(column["dtype"]), buffer, column["offset"])
    values = _values(column, buffer)
    if column["nest"] is None:
        return list(values)
    return [_nested(values, shape) for shape in column["nest"]]


def _values(column, buffer):
    offset = column["offset"]
    for length in column.get("lengths", ()):
        yield buffer[offset : offset + length].decode()
        offset += length
    for shape in column.get("shapes", ()):
        yield (array := np.ndarray(shape, _dtype(column["dtype"]), buffer, offset))
        offset += -(-array.nbytes // 64) * 64


def _nested(values, shape):
    return [_nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)


def _dtype(described):
    if isinstance(described, dict):
        return np.dtype(described | {"formats": list(map(_dtype, described["formats"]))})
    if isinstance(described, list):
        return np.dtype((_dtype(described[0]), tuple(described[1])))
    return np.dtype(described)
