"""One integer for each of many things, or a single int where they all agree.

Most datasets are regular, so most of these are ints. They then take no memory in the catalog, and
arithmetic on them costs no NumPy call in a batch. The same expressions serve both cases.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from h5feed_protocol.permutation import Indices

Ints = int | Indices
Offsets = range | Indices
"""A `range` says that the offsets are evenly spaced, and takes no memory."""


def as_array(offsets: Offsets) -> Indices:
    if isinstance(offsets, range):
        return np.arange(offsets.start, offsets.stop, offsets.step)
    return offsets


def collapse(values: Ints) -> Ints:
    """The one int if all values agree, and else the array."""
    if not isinstance(values, np.ndarray) or not values.ndim:
        return int(values)
    if len(values) and (values == values[0]).all():
        return int(values[0])
    return values


@overload
def pick(values: Ints, which: int) -> int: ...
@overload
def pick(values: Ints, which: Indices | slice) -> Ints: ...
def pick(values: Ints, which: Ints | slice) -> Ints:
    if isinstance(values, int):
        return values
    return int(values[which]) if isinstance(which, int) else values[which]


@overload
def picks(several: Sequence[Ints], which: int) -> list[int]: ...
@overload
def picks(several: Sequence[Ints], which: Ints | slice) -> list[Ints]: ...
def picks(several: Sequence[Ints], which: Ints | slice) -> list[Any]:
    return [values if isinstance(values, int) else pick(values, which) for values in several]


def broadcast(values: Ints, size: int) -> Indices:
    return values if isinstance(values, np.ndarray) else np.full(size, values, np.int64)


def largest(values: Ints) -> int:
    return values if isinstance(values, int) else int(values.max())


def smallest(values: Ints) -> int:
    return values if isinstance(values, int) else int(values.min())


def equals(values: Ints, value: int) -> bool:
    """Whether they are known to be this int, without looking at any array."""
    return type(values) is int and values == value


@overload
def product(several: Sequence[int]) -> int: ...
@overload
def product(several: Sequence[Ints]) -> Ints: ...
def product(several: Sequence[Ints]) -> Ints:
    result: Ints = 1
    for values in several:
        result = result * values
    return result


def volume(extents: Sequence[Ints]) -> Any:
    """Their product as floats, which cannot overflow."""
    return math.prod(1.0 * extent for extent in extents)


def strides(shape: Sequence[Ints], itemsize: Ints) -> list[Ints]:
    """The bytes between neighbours along each axis of a C-ordered array."""
    result = []
    for extent in reversed(shape):
        result.append(itemsize)
        itemsize = itemsize * extent
    return result[::-1]


def sliced(term: slice, length: Ints) -> tuple[Ints, Ints]:
    """The first index and the number of indices that a slice takes of axes of these lengths."""
    lengths, which = np.unique(length, return_inverse=True)
    ranges = [range(*term.indices(n)) for n in lengths.tolist()]
    start, count = np.array([(taken.start, len(taken)) for taken in ranges]).T[:, which]
    return collapse(start), collapse(count)


def distinct(values: Indices) -> Indices:
    """The distinct values, sorted. `np.unique` takes several times as long over a batch's worth."""
    ordered = np.sort(values)
    first = np.ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    result: Indices = ordered[first]
    return result


def expand(counts: Indices) -> tuple[Indices, Indices]:
    """For counts [2, 0, 3]: whose each entry is, [0 0 2 2 2], and its number, [0 1 0 1 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def sorted_groups(keys: Sequence[Indices]) -> tuple[Indices, list[int]]:
    """An order that brings equal keys together, and the edges between the groups in that order."""
    order = np.lexsort(keys[::-1]) if len(keys) > 1 else keys[0].argsort(kind="stable")
    changes = np.zeros(len(order) - 1, bool)
    for key in keys:
        ordered = key[order]
        changes |= ordered[1:] != ordered[:-1]
    return order, [0, *(np.flatnonzero(changes) + 1).tolist(), len(order)]


def groups(keys: Sequence[Indices]) -> Iterator[Indices]:
    """For each combination of keys, the positions that have it."""
    order, edges = sorted_groups(keys)
    for start, stop in itertools.pairwise(edges):
        yield order[start:stop]
