"""Finds the arrays that cut longer ones into episodes or sequences, by their names and values."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_server.tools.inspection import words
from h5feed_server.tools.inspection.tree import ArrayNode
from h5feed_server.tools.inspection.values import ValueReader

_MOST_CANDIDATES = 16


class FoundBounds(NamedTuple):
    """An array whose values divide the rows of the arrays of some length."""

    array: ArrayNode
    form: str
    """The key for it in `segments` or `ragged`."""
    segments: int
    rows: int
    named: bool
    """Whether its name says so too. Counts of classes also add up to the number of rows."""


def bounds_among(arrays: Sequence[ArrayNode], reader: ValueReader) -> list[FoundBounds]:
    """At most one reading of each array. Those that divide the most bytes come first."""
    weights: dict[int, int] = {}
    for array in arrays:
        weights[array.shape[0]] = weights.get(array.shape[0], 0) + array.size
    lengths = sorted(weights, key=lambda length: -weights[length])
    candidates = [
        array
        for array in arrays
        if len(array.shape) == 1 and array.dtype.kind in "iu" and not array.stands_for
        if 1 < array.shape[0] < max(lengths)
    ]
    candidates.sort(key=lambda array: not _forms_named(array))
    found = []
    for array in candidates[:_MOST_CANDIDATES]:
        values, named = reader.whole(array), _forms_named(array)
        readings = [
            FoundBounds(array, form, segments, rows, form in named)
            for rows in lengths
            if values is not None and rows > len(values)
            for form, segments in _readings(values.astype(np.int64), rows, "starts" in named)
        ]
        found += sorted(readings, key=lambda reading: not reading.named)[:1]
    return sorted(found, key=lambda one: (-weights[one.rows], not one.named))


def _forms_named(array: ArrayNode) -> list[str]:
    return [form for form, names in words.BOUNDS.items() if words.says(array.name, names)]


def _readings(values: NDArray[Any], rows: int, may_be_open: bool) -> Iterator[tuple[str, int]]:
    """Each form in which these values divide so many rows, with the number of segments."""
    rising = bool((np.diff(values) >= 0).all())
    if rising and values[-1] == rows:
        if values[0] == 0:
            yield "starts", len(values) - 1
        yield "ends", len(values)
    # An index 0, 1, 2 and so on of the entries themselves says nothing about other arrays.
    elif rising and may_be_open and values[0] == 0 and len(values) <= values[-1] < rows:
        yield "starts", len(values)
    if values.min() >= 0 and values.sum() == rows:
        yield "lengths", len(values)


def end_flags(arrays: Sequence[ArrayNode]) -> list[ArrayNode]:
    """Those that mark the last steps of episodes, among equally long arrays of steps."""
    if not any(words.says(array.path, words.EPISODES) for array in arrays):
        return []
    return [
        array
        for array in arrays
        if len(array.shape) == 1 and array.dtype.kind in "biuf"
        if "_".join(words.words(array.name)) in words.LAST_STEPS
    ]
