"""Seeded damage to valid messages. FUZZ_ROUNDS=1000000 makes the tests that use it long."""

import os

import msgpack
import numpy as np

from tests.protocol.tiny_client import indices

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 3000))

_NUMBERS = [0, 1, 2, 3, 64, -1, 2**20, 2**31, 2**40, 2**62, 2**63, 2**64 - 1, -(2**63), 0.5, np.nan]
_TYPES = ["O", "|O8", "|S0", "|V0", "<U0", "<U3", "<i3", "<f16", "|S999999999", "<M8[0s]", "<m8[x]"]
_OTHERS = [None, True, "", "x" * 2000, "\x1b[2J", b"", b"\xff" * 8, [], {}, [[]], [0, 2**40]]
_ODD = [*_NUMBERS, *_TYPES, *_OTHERS, indices([]), indices([-1, 2**62]), msgpack.ExtType(1, b"")]


def mutated(value, rng):
    """A copy with one part replaced, removed, repeated or wrapped."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if (chance := rng.random()) < 0.1:
            del value[key]
        elif chance < 0.2 and isinstance(value, list):
            value.append(value[key])
        else:
            value[key] = mutated(value[key], rng)
        return value
    if type(value) is int and rng.random() < 0.7:
        return rng.choice(_NUMBERS)
    return rng.choice([*_ODD, [value], [value, [2]], [value, [0]]])


def damaged(value, rng):
    """The msgpack of a mutation, now and then with damage to the bytes themselves."""
    for _ in range(rng.randint(1, 3)):
        value = mutated(value, rng)
    data = bytearray(msgpack.packb(value))
    if rng.random() < 0.2:
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
    return bytes(data)


def requests(plan):
    """One of each, with every key."""
    some = indices([1, 0])
    start = {"plan": plan, "batch_size": 2, "shuffle": True, "seed": 1, "fields": ["x"]}
    read = {"type": "read", "id": 1, "count": 2, "epoch": 1, "start": 1, "repeats": 1, "rank": 1}
    return [
        {"type": "hello", "version": 2, "nonce": b""},
        {"type": "open", "name": "data", "definition": b"", "stamp": ""},
        {"type": "start", **start, "meta": True, "prefetch": 2, "trainer": "fuzz"},
        {"type": "lease", "number": 0, "epoch": 0, "starts": indices([0]), "stops": indices([9])},
        read | {"leases": [[0, 2]], "free": [1], "waited": 1},
        read | {"indices": some, "draws": some},
        {"type": "release", "free": [1], "retired": [2]},
        {"type": "listitems", "start": 0},
        {"type": "ping", "waited": 1},
        {"type": "cancel"},
        {"type": "status"},
    ]
