"""Columns come out of a buffer as they went in, whole or cut into the batches of a bundle."""

import numpy as np
import pytest

from h5feed_protocol.columns import (
    Dense,
    Ragged,
    Text,
    aligned,
    pack_layout,
    unpack_batches,
)
from h5feed_protocol.errors import ProtocolError

NEST = [(2,), (), (0,), (1, 2), (2, 0), (1,)]


def nested(values):
    """Six values as the six samples of `NEST`."""
    return [values[:2], values[2], [], [values[3:5]], [[], []], values[5:]]


def packed(strings, arrays, nest=None):
    """A layout and its buffer, with a column of each kind."""
    encoded = [one.encode("utf-8", "surrogateescape") for one in strings]
    pieces = [np.arange(6, dtype="<i8").tobytes(), b"".join(encoded), *map(bytes, arrays)]
    pieces = [piece.ljust(aligned(len(piece)), b"\xff") for piece in pieces]
    columns = [
        Dense("number", 0, "<i8", (6,)),
        Text("text", 64, list(map(len, encoded)), nest),
        Ragged("array", 64 + len(pieces[1]), "<i2", [one.shape for one in arrays], nest),
    ]
    return pack_layout(columns), np.frombuffer(bytearray(b"".join(pieces)), np.uint8)


def as_lists(value):
    return [as_lists(one) for one in value] if isinstance(value, list) else value.tolist()


@pytest.fixture
def arrays():
    return [np.arange(length, dtype="<i2") + length for length in (3, 0, 40, 1, 32, 5)]


@pytest.mark.parametrize(
    "strings",
    [
        ["a", "", "\r\n", "b\r", "\n\0", "last"],
        ["é", "", "日本", "\r\n", "🙂", "z"],
        ["\udcc3", "\udca9", "caf\udce9", "", "", ""],  # The first two would join to one letter.
        [""] * 6,
    ],
    ids=["ascii", "utf-8", "other bytes", "empty"],
)
@pytest.mark.parametrize("nest", [None, NEST])
@pytest.mark.parametrize("batches", [1, 2, 3, 6])
def test_a_bundle_is_cut_by_samples(strings, arrays, nest, batches):
    bundle = unpack_batches(*packed(strings, arrays, nest), [6 // batches] * batches, np.inf)
    samples, size = nested if nest else list, 6 // batches
    assert len(bundle) == batches
    for batch, start in zip(bundle, range(0, 6, size), strict=True):
        own = slice(start, start + size)
        assert batch["number"].tolist() == list(range(6))[own]
        assert batch["text"] == samples(strings)[own]
        assert as_lists(batch["array"]) == as_lists(samples(arrays)[own])


@pytest.mark.parametrize(("view_from", "views"), [(128, True), (129, False)])
def test_ragged_arrays_are_views_where_one_batch_of_them_is_large(arrays, view_from, views):
    layout, buffer = packed([""] * 6, arrays)  # The ragged column takes 384 bytes.
    for batch in unpack_batches(layout, buffer, [6 // 3] * 3, view_from):
        assert {one.base is buffer for one in batch["array"]} == {views}


def test_a_bundle_with_too_few_strings_is_refused(arrays):
    with pytest.raises(ProtocolError, match="6 samples"):
        unpack_batches(*packed(["a"] * 5, arrays), [6 // 2] * 2, 0)


def test_batches_with_the_same_layout_share_no_list(arrays):
    layout, buffer = packed(list("abcdef"), arrays)
    unpack_batches(layout, buffer, [6], 0)[0]["text"].clear()
    assert unpack_batches(layout, buffer, [6], 0)[0]["text"] == list("abcdef")
