"""Keyed hashes, and a permutation that is computed from positions.

Saved states depend on every bit of these functions, so they never change. That is also why they
owe nothing to NumPy's random streams, which may differ between its releases.
"""

import functools
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_ROUNDS = 6
SORTED_UP_TO = 4096
_TABULATED_UP_TO = 1 << 28
_SCRAMBLE, _FOLD, _SPREAD, _ONE = map(np.uint32, (0x7FEB352D, 15, 0x846CA68B, 1))


class Purpose(IntEnum):
    """What a key is for. Mixed into the key, it keeps the uses of one seed and epoch apart."""

    GROUPS = 1
    SHUFFLE_WINDOW = 2
    WEIGHTS = 3
    SAMPLE = 4
    ORIGIN = 5
    FOCUS = 6
    BALANCE = 8
    BUCKETS = 9
    MIX_SEED = 10
    INTERLEAVING = 11
    PARTITIONS = 12
    ZIP_SEED = 13
    BATCH = 14
    SUBSTITUTES = 15
    SPLIT = 16
    STABLE_SPLIT = 17
    ESTIMATE = 18
    QUANTILES = 19


def key_of(*values: int) -> int:
    """One 64-bit key from several numbers, by SplitMix64's finaliser. Their order matters."""
    key = 0
    for value in values:
        key = ((key ^ value) + _GOLDEN) & _MASK
        key = ((key ^ key >> 30) * _FIRST) & _MASK
        key = ((key ^ key >> 27) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def hashed(values: Indices | Hashes, key: int | Hashes) -> Hashes:
    """The step of `key_of`, on arrays. Distinct values under one key give distinct hashes."""
    result: Hashes = (values.astype(np.uint64) ^ np.asarray(key, np.uint64)) + np.uint64(_GOLDEN)
    result = (result ^ result >> np.uint64(30)) * np.uint64(_FIRST)
    result = (result ^ result >> np.uint64(27)) * np.uint64(_SECOND)
    return result ^ result >> np.uint64(31)


def unhashed(hashes: Hashes, key: int) -> Hashes:
    """The values that `hashed` has turned into these."""
    for shift, factor in ((31, _SECOND), (27, _FIRST), (30, 1)):
        hashes = hashes ^ hashes >> np.uint64(shift) ^ hashes >> np.uint64(2 * shift)
        hashes *= np.uint64(pow(factor, -1, 2**64))
    return (hashes - np.uint64(_GOLDEN)) ^ np.uint64(key)


def uniform(count: int, key: int) -> NDArray[np.float64]:
    """Numbers in [0, 1)."""
    return (hashed(np.arange(count), key) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Where a keyed permutation of `range(size)` sends the positions. `size` is below 2**60."""
    if size <= SORTED_UP_TO:
        # A Feistel network on a few bits is visibly uneven, and sorting so few hashes is cheap.
        return np.argsort(hashed(np.arange(size), key))[positions]
    result = _feistel(positions, size, key)
    # The network permutes a slightly larger range. A result outside `range(size)` is put through
    # the network again until it lies inside, which is known as cycle walking.
    while len(outside := (result >= size).nonzero()[0]):
        if size <= _TABULATED_UP_TO:
            result[outside] = _overshoots(size, key)[result[outside] - size]
        else:
            result[outside] = _feistel(result[outside], size, key)
    return result


def _feistel(values: Indices, size: int, key: int) -> Indices:
    """A permutation of the cells of a nearly square table that holds `size` cells or a few more."""
    bits, rows, round_keys = network(size, key)
    row = (values >> bits).astype(np.uint32)
    column = values.astype(np.uint32) & np.uint32((1 << bits) - 1)
    for turn, round_key in enumerate(round_keys):
        noise = (column if turn % 2 else row) + round_key
        noise *= _SCRAMBLE
        noise ^= noise >> _FOLD
        noise *= _SPREAD
        if turn % 2:
            row += noise >> _ONE
            row -= row // rows * rows  # NumPy vectorises division by a scalar, but not `%`.
        else:
            column ^= noise >> np.uint32(32 - bits)
    return row.astype(np.int64) << bits | column


@functools.lru_cache(maxsize=256)
def network(size: int, key: int) -> tuple[int, np.uint32, list[np.uint32]]:
    """The bits of a column, the number of rows, and each round's key."""
    bits = (size - 1).bit_length() // 2
    round_keys = [np.uint32(key_of(key, turn) >> 32) for turn in range(_ROUNDS)]
    return bits, np.uint32(-(-size >> bits)), round_keys


@functools.lru_cache(maxsize=64)
def _overshoots(size: int, key: int) -> Indices:
    """The network's results for all cells from `size` on, which cost little more than a few."""
    bits, rows, _ = network(size, key)
    return _feistel(np.arange(size, int(rows) << bits), size, key)
