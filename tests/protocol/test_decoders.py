"""Whatever comes in gives a value or a ProtocolError: no other error, no code run, no blow-up."""

import pickle
import random
import tracemalloc
from collections import Counter

import msgpack
import numpy as np
import pytest

from h5feed_protocol import addresses, codec, columns, dtypes, limits, messages
from h5feed_protocol.errors import ProtocolError
from tests.protocol.mutations import ROUNDS, damaged, requests
from tests.protocol.tiny_client import indices

PLAN = {"samples": 9, "groups": b"", "window": 1}
PADDED = np.dtype({"names": ["a", "b"], "formats": ["u1", ("<f4", (2,))], "offsets": [0, 8]})
COLUMNS = [
    {"type": "dense", "name": "a", "offset": 0, "dtype": "<f4", "shape": [2, 3]},
    {"type": "dense", "name": "b", "offset": 64, "dtype": dtypes.describe(PADDED), "shape": [2]},
    {"type": "ragged", "name": "c", "offset": 128, "dtype": "<i2", "shapes": [[1], [0, 2]]},
    {"type": "text", "name": "d", "offset": 256, "lengths": [1, 2, 0], "nest": [[1], [2, 1]]},
]
BUFFER = (np.arange(320) % 100).astype(np.uint8)
REPLIES = [
    {"type": "batch", "id": 1, "slot": 2, "layout": b"", "lent": True},
    {"type": "items", "files": ["f"], "paths": ["/"], "bounds": [0, 9]},
    {"type": "failure", "error": "DataError", "message": "no", "id": 1},
    {"type": "opened", "items": 1, "plan": PLAN, "warnings": ["w"]}
    | {"data": {"layout": "a", "content": "b", "names": "c", "remote": False}}
    | {"fields": [{"name": "x", "shape": [None, 2], "dtype": "<f4"}]}
    | dict.fromkeys(["name", "file", "fingerprint", "origin", "stamp", "keys"], "text"),
]


def unpack_batch(layout):
    return columns.unpack_batches(layout, BUFFER, [2], np.inf)[0]


def layout_of(*some):
    return msgpack.packb({"columns": some})


@pytest.mark.parametrize(
    ("decode", "valid"),
    [
        (messages.decode_request, requests(PLAN)),
        (messages.decode_reply, REPLIES),
        (unpack_batch, [{"columns": [column]} for column in COLUMNS]),
        (lambda data: dtypes.rebuild(codec.unpack(data)), [dtypes.describe(PADDED)]),
    ],
    ids=["requests", "replies", "layouts", "types"],
)
def test_damaged_input_gives_a_value_or_a_protocol_error(decode, valid):
    rng, outcomes = random.Random(0), Counter()
    for value in valid:
        decode(msgpack.packb(value))
    for _ in range(ROUNDS):
        try:
            result = decode(damaged(rng.choice(valid), rng))
        except ProtocolError:
            outcomes["refused"] += 1
        else:
            outcomes["taken"] += 1
            assert not getattr(result, "hasobject", False)
    assert len(outcomes) == 2


def test_any_text_is_an_address_that_reads_back_or_a_value_error():
    rng, taken = random.Random(0), 0
    pieces = [*"[]:/*@~.\0\n é\udc80", "::1", "host", "80", "65536", "٣", "x" * 100]
    for _ in range(ROUNDS):
        text = rng.choice(["tcp://", "ipc://", ""]) + "".join(
            rng.choices(pieces, k=rng.randrange(6))
        )
        try:
            address = addresses.parse(text)
        except ValueError as error:
            assert str(error).isprintable()
        else:
            taken += 1
            assert addresses.parse(str(address)) == address or str(address).strip() != str(address)
    assert taken


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("claim", ["|O", "<i8", [["a", "|O"]]])
def test_a_pickle_in_place_of_indices_is_never_loaded(tmp_path, claim):
    data = pickle.dumps(Trap(tmp_path / "sprung")).ljust(1024, b".")
    array = {b"nd": True, b"type": claim, b"kind": b"O", b"shape": [128], b"data": data}
    request = msgpack.packb({"type": "read", "id": 1, "count": 128, "indices": array})
    if claim == "<i8":
        assert messages.decode_request(request).indices.tobytes() == data
    else:
        with pytest.raises(ProtocolError):
            messages.decode_request(request)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("dtype", [object, [("a", object)], PADDED, float])
def test_only_integers_are_sent_through_msgpack_numpy(dtype):
    with pytest.raises(TypeError, match="cannot send"):
        codec.pack(messages.Read(1, 2, indices=np.zeros(2, dtype)))


def test_indices_of_any_width_order_and_stride_arrive_as_they_were():
    sent = np.arange(40_000, dtype=">i4")[::-2]
    read = messages.decode_request(codec.pack(messages.Read(1, len(sent), indices=sent)))
    assert np.array_equal(read.indices, sent)


def test_names_that_are_not_utf_8_survive():
    assert messages.decode_request(codec.pack(messages.Open("caf\udce9"))).name == "caf\udce9"


@pytest.mark.parametrize("dtype", [PADDED, np.dtype([("in", PADDED, (2,))]), np.dtype("M8[ns]")])
def test_types_keep_their_padding(dtype):
    assert dtypes.rebuild(msgpack.unpackb(msgpack.packb(dtypes.describe(dtype)))) == dtype


@pytest.mark.parametrize(
    "data",
    [
        (b"\xdc\xff\xff" + b"\x90" * 65534) * 500,
        b"\xdd\x00\xff\xff\xff" * 1000 + bytes(1 << 24),
        b"\x91" * 100_000,
        msgpack.packb({"type": "release", "free": [0] * limits.MAX_ENTRIES}),
        msgpack.packb({"type": "read", "id": 1, "count": 1, "indices": indices([1]), 7: 0}),
    ],
    ids=["lists that never end", "lists that lie", "deep", "many entries", "a number as a key"],
)
def test_a_request_cannot_cost_much_more_memory_than_it_has_bytes(data):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            messages.decode_request(data)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(data) + (1 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "some",
    [
        [COLUMNS[0] | {"offset": 300}],
        [COLUMNS[0] | {"shape": [3, 2]}],
        [COLUMNS[0] | {"shape": [2, 2**62, 2**62, 0]}],
        [COLUMNS[0] | {"dtype": "|O8"}],
        [COLUMNS[0] | {"dtype": "|S0", "shape": [2, 2**20]}],
        [COLUMNS[0] | {"dtype": ["<f4", [2**20]]}],
        [COLUMNS[0] | {"name": str(number)} for number in range(20)],
        [COLUMNS[2] | {"shapes": [[1], [2**40]]}],
        [COLUMNS[3] | {"lengths": [1, 2, 100]}],
        [COLUMNS[3] | {"nest": [[3], [2**40, 0]]}],
        [COLUMNS[3] | {"lengths": [], "nest": [[2**23, *[1] * 60, 0], [0]]}],
    ],
)
def test_a_layout_that_does_not_fit_its_buffer_builds_nothing(some):
    with pytest.raises(ProtocolError):
        unpack_batch(layout_of(*some))


def test_a_misaligned_frame_gives_aligned_arrays():
    frame = np.zeros(len(BUFFER) + 1, np.uint8)[1:]
    frame[:] = BUFFER
    batch = columns.unpack_batches(layout_of(*COLUMNS), frame, [2], 0)[0]
    assert batch["a"].flags.aligned and batch["a"].tobytes() == BUFFER[:24].tobytes()
    assert batch["c"][0].flags.aligned
