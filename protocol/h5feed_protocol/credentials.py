"""What a token becomes on the wire. The token itself is never sent."""

import hmac
from typing import NamedTuple

import zmq
from zmq.utils import z85

USER = b"h5feed"


class KeyPair(NamedTuple):
    """One side's CURVE keys, in Z85. Both sides derive both pairs from the token."""

    public: bytes
    secret: bytes


def password(token: str) -> bytes:
    """For PLAIN. Whoever overhears it learns nothing of the CURVE keys."""
    return _derive(token, b"password").hex().encode()


def server_keys(token: str) -> KeyPair:
    return _keys(token, b"server")


def client_keys(token: str) -> KeyPair:
    return _keys(token, b"client")


def _keys(token: str, side: bytes) -> KeyPair:
    secret = z85.encode(_derive(token, side))
    return KeyPair(zmq.curve_public(secret), secret)


def _derive(token: str, use: bytes) -> bytes:
    return hmac.digest(token.strip().encode("utf-8", "surrogateescape"), b"h5feed " + use, "sha256")
