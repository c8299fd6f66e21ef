"""Draws an epoch's samples with replacement: by their weights, or evenly among classes."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.permutation import Indices, Purpose, hashed, key_of, unhashed, uniform

_PAGE = 1 << 15
"""Arrays of this length stay in the processor's cache."""


class Weights(NamedTuple):
    """The running sum of the chosen samples' weights."""

    cumulative: NDArray[np.float64]

    def draw(self, length: int, seed: int, epoch: int) -> Indices:
        """Places among the chosen samples."""
        cumulative = self.cumulative
        # Sorted points make the search go through memory in order. The samples are shuffled later.
        points = np.sort(uniform(length, key_of(Purpose.WEIGHTS, seed, epoch))) * cumulative[-1]
        last_with_weight = cumulative.searchsorted(cumulative[-1])
        drawn: Indices = np.minimum(cumulative.searchsorted(points, "right"), last_with_weight)
        return drawn


class Classes(NamedTuple):
    """The chosen samples, by their value of the field that `balance` names."""

    values: NDArray[Any]
    members: Indices
    """Places among the chosen samples: class after class, each in the order of their hashes."""
    counts: Indices

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Self:
        values, codes, counts = coded(labels)
        members, key = codes.argsort(kind="stable"), key_of(Purpose.BALANCE)
        # Sorting hashes and turning them back takes a fraction of the time of sorting by them.
        hashes, pages = members.view(np.uint64), range(0, len(members), _PAGE)
        for start in pages:
            hashes[start : start + _PAGE] = hashed(hashes[start : start + _PAGE], key)
        for stop, count in zip(np.cumsum(counts).tolist(), counts.tolist(), strict=True):
            hashes[stop - count : stop].sort()
        for start in pages:
            hashes[start : start + _PAGE] = unhashed(hashes[start : start + _PAGE], key)
        return cls(values, members, counts)

    def draw(self, length: int, seed: int, epoch: int) -> Indices:
        """The classes take turns. Each goes round its members, on from the epoch before."""
        first, counts, drawn = epoch * length % 2**62, self.counts, np.empty(length, np.int64)
        offsets = hashed(np.arange(len(counts)), key_of(Purpose.BALANCE, seed)) >> np.uint64(2)
        offsets, starts = offsets.view(np.int64), np.cumsum(counts) - counts
        for start in range(0, length, _PAGE):
            turns = np.arange(start, min(start + _PAGE, length)) + first
            rounds, codes = np.divmod(turns, len(counts))
            places = starts[codes] + (rounds + offsets[codes]) % counts[codes]
            drawn[start : start + _PAGE] = self.members[places]
        return drawn


def coded(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], Indices]:
    """The distinct labels in order, each label's number among them, and how often each comes."""
    if labels.dtype.kind == "O":  # Sorting all strings would compare them in Python.
        values = np.array(sorted(set(labels)), object)
        number = {value: at for at, value in enumerate(values)}
        codes = np.fromiter(map(number.__getitem__, labels), np.int64, len(labels))
        return values, codes, np.bincount(codes)
    pages = [labels[start : start + _PAGE] for start in range(0, len(labels), _PAGE)]
    values = np.unique(np.concatenate([np.unique(page, return_counts=True)[0] for page in pages]))
    if len(values) > _PAGE:
        return np.unique(labels, return_inverse=True, return_counts=True)
    # NumPy sorts integers of 16 bits in linear time.
    short = [values.searchsorted(page).astype(np.uint16) for page in pages]
    counts = np.sum([np.bincount(page, minlength=len(values)) for page in short], axis=0)
    return values, np.concatenate(short), counts
