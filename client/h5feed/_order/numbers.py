"""Sequences of sample numbers, which take no memory for each sample where they are ranges."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from h5feed_protocol.host import check_room
from h5feed_protocol.permutation import Indices

FEWER_SAMPLES = "take a smaller subset, or open fewer files at a time"
_BYTES_TO_SORT = 96
"""What splitting, balancing or bucketing takes for each sample, at its peak."""
_PAGE = 1 << 16
_WORTH_RANGES = 8
"""Numbers are kept as ranges if those are at least so long on average."""


class Numbers:
    """Sample numbers in some order: an array of them, or ascending ranges. It never changes."""

    def __init__(self, starts: Indices, edges: Indices | None = None, whole: bool = False) -> None:
        """`edges` has the place at which each range begins, and then the length."""
        self._starts, self._edges = starts, edges
        self.whole = whole
        """Whether it stands for all samples, of which nobody has made a choice."""

    @classmethod
    def all(cls, count: int) -> "Numbers":
        return cls(np.zeros(1, np.int64), np.array([0, count]), whole=True)

    @classmethod
    def of_range(cls, start: int, stop: int) -> "Numbers":
        return cls(np.array([start]), np.array([0, stop - start]))

    @classmethod
    def of_ranges(cls, starts: Indices, stops: Indices) -> "Numbers":
        filled = stops > starts
        return cls(starts[filled], np.append(0, np.cumsum((stops - starts)[filled])))

    @classmethod
    def of(cls, numbers: Indices) -> "Numbers":
        steps = np.diff(numbers)
        if not len(steps) or steps.min() < 1:
            return cls(numbers)
        edges = np.concatenate([[0], np.flatnonzero(steps > 1) + 1, [len(numbers)]])
        is_short = len(edges) * _WORTH_RANGES > len(numbers)
        return cls(numbers) if is_short else cls(numbers[edges[:-1]], edges)

    def __len__(self) -> int:
        return len(self._starts) if self._edges is None else int(self._edges[-1])

    @functools.cached_property
    def ascending(self) -> bool:
        """They may repeat."""
        return bool((self._starts[1:] >= self._starts[:-1]).all())

    def at(self, places: Indices) -> Indices:
        if self._edges is None or self.whole:
            return places if self.whole else self._starts[places]
        ranges = self._edges.searchsorted(places, "right") - 1
        numbers: Indices = self._starts[ranges] + (places - self._edges[ranges])
        return numbers

    def array(self) -> Indices:
        """The result must not be written to."""
        if self._edges is None:
            return self._starts
        return counted_up(self._starts, np.diff(self._edges))

    def pages(self, size: int = _PAGE) -> Iterator[Indices]:
        for start in range(0, len(self), size):
            yield self.at(np.arange(start, min(start + size, len(self))))

    def ranges(self) -> tuple[Indices, Indices]:
        """Their starts and stops."""
        return self._starts, self._starts + (1 if self._edges is None else np.diff(self._edges))

    def count_below(self, numbers: Indices) -> Indices:
        """For each of these, how many are smaller. They must be `ascending`."""
        if self._edges is None:
            return self._starts.searchsorted(numbers)
        ranges = np.maximum(self._starts.searchsorted(numbers, "right") - 1, 0)
        first, stop = self._edges[ranges], self._edges[ranges + 1]
        counts: Indices = np.clip(first + numbers - self._starts[ranges], first, stop)
        return counts

    def subset(self, places: "Numbers") -> "Numbers":
        """The numbers at these places."""
        if self.whole or places.whole:
            return self if places.whole else places
        if self._edges is None or places._edges is None:
            return Numbers(self.at(places.array()))
        edges = np.union1d(places._edges, places.count_below(self._edges))
        return Numbers(self.at(places.at(edges[:-1])), edges)

    def occurrences(self) -> Indices | None:
        """How often each number has come before, or None where none repeats."""
        if self._edges is not None:
            return None
        order = self._starts.argsort(kind="stable")
        ordered = self._starts[order]
        if not (ordered[1:] == ordered[:-1]).any():
            return None
        counts = np.empty_like(ordered)
        counts[order] = np.arange(len(order)) - ordered.searchsorted(ordered)
        return counts


def counted_up(starts: Indices | int, counts: Indices) -> Indices:
    """So many numbers from each start on: [7, 2] and [2, 3] give [7, 8, 2, 3, 4]."""
    numbers: Indices = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers


def checked_numbers(given: Any, samples: int) -> Numbers:
    """A user's choice among so many samples, as `checked_indices` takes it, or as a slice."""
    given = range(samples)[given] if isinstance(given, slice) else given
    if isinstance(given, range) and given.step == 1 and 0 <= given.start < given.stop <= samples:
        return Numbers.of_range(given.start, given.stop)
    return Numbers.of(checked_indices(given, samples))


def checked_indices(given: Any, samples: int) -> Indices:
    """A copy without negative numbers. A mask becomes the numbers of what it selects."""
    if isinstance(given, range) and given:  # A huge range is refused before it takes memory.
        _check_edges(given[0], given[-1], samples)
        check_room(f"a list of {len(given):,} samples", 16 * len(given), FEWER_SAMPLES)
    listed = isinstance(given, Iterable) and not hasattr(given, "__array__")
    try:
        if isinstance(given, range):
            array = np.arange(given.start, given.stop, given.step)
        else:
            listed &= not isinstance(given, str | bytes)
            array = np.asarray(list(given) if listed else given)
    except ValueError:
        array = np.array(None)
    if array.ndim == 1 and not len(array):
        return np.empty(0, np.int64)
    if array.shape == (samples,) and array.dtype == bool:
        return np.flatnonzero(array)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise IndexError(
            f"samples are chosen by integers below {samples}, in a flat list, or by a mask of "
            f"that length, and not by {given!r:.80}"
        )
    _check_edges(int(array.min()), int(array.max()), samples)
    indices = array.astype(np.int64)
    indices[indices < 0] += samples
    return indices


def check_sortable(argument: str, samples: int) -> None:
    check_room(f"{argument} on {samples:,} samples", _BYTES_TO_SORT * samples, FEWER_SAMPLES)


def _check_edges(first: int, last: int, samples: int) -> None:
    for edge in (first, last):
        if not -samples <= edge < samples:
            raise IndexError(f"index {edge} is outside the dataset's {samples} samples")
