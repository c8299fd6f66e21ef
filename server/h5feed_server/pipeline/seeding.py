"""Gives each sample its `rng`, and seeds the generators that users' code draws from by habit.

The `rng` is `default_rng(key)`, on which saved states rely. Most of the cost of that is NumPy's
hashing of the key, so the same hash is worked out here for all of a task's samples at once.
"""

import functools
import random
import sys
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

from h5feed_protocol.permutation import Hashes
from h5feed_server.pipeline.generators import ReachedGenerators

_WORTH_HASHING = 6
_POOL = 4
_LEFT, _RIGHT, _SHIFT = np.uint32(0xCA01F9DD), np.uint32(0x4973F715), np.uint32(16)
_Words = NDArray[np.uint32]


def _series(first: int, factor: int, length: int) -> _Words:
    return np.array([[first * factor**power % 2**32] for power in range(length)], np.uint32)


_INTO_POOL = _series(0x43B0D7E5, 0x931E8875, _POOL * _POOL + 1)
_OUT_OF_POOL = _series(0x8B51F9DD, 0x58F38DED, 2 * _POOL + 1)
_OTHERS = [np.delete(np.arange(_POOL), word) for word in range(_POOL)]


class _HashedSeed(ISpawnableSeedSequence):
    """Stands for `SeedSequence(key)`, and makes that only if more than the state is asked for."""

    def __init__(self, key: int, state: Hashes) -> None:
        self._key, self._state = key, state

    @functools.cached_property
    def _sequence(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._key)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == _POOL and dtype is np.uint64:
            return self._state
        return self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence, name)

    def __reduce__(self) -> Any:
        return self._sequence.__reduce__()


class SampleSeeds:
    """The seeds of one task's samples."""

    def __init__(self, keys: Hashes) -> None:
        self._keys: list[int] = keys.tolist()
        self._states = _states_of(keys) if len(keys) >= _WORTH_HASHING else None

    def begin(self, at: int, reached: ReachedGenerators) -> np.random.Generator:
        """Seeds those, `random`, `numpy.random` and torch for one sample, and returns its `rng`."""
        key = self._keys[at]
        reached.seed(key)
        random.seed(key)
        # NumPy and torch run one algorithm from 32 bits, so each gets its own half of the key.
        np.random.seed(key >> 32)
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            generator.manual_seed(key)  # `torch.manual_seed` takes a hundred times as long.
        seed: Any = key if self._states is None else _HashedSeed(key, self._states[at])
        return np.random.Generator(np.random.PCG64(seed))


def _states_of(keys: Hashes) -> Hashes:
    """A row for each key, equal to `SeedSequence(key).generate_state(4, np.uint64)`."""
    pool = np.zeros((_POOL, len(keys)), np.uint32)
    pool[0], pool[1] = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
    pool = _hashed(pool, _INTO_POOL[: _POOL + 1])
    for word, others in enumerate(_OTHERS):
        first = _POOL + word * len(others)
        mixed = _LEFT * pool[others] - _RIGHT * _hashed(pool[word], _INTO_POOL[first:][:_POOL])
        pool[others] = mixed ^ (mixed >> _SHIFT)
    words = _hashed(np.concatenate([pool, pool]), _OUT_OF_POOL)
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64, copy=False)


def _hashed(words: _Words, constants: _Words) -> _Words:
    product: _Words = (words ^ constants[:-1]) * constants[1:]
    return product ^ (product >> _SHIFT)
