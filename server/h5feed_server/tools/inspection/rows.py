"""Finds the arrays whose rows belong together, and the axis along which each keeps them.

Among them may be bounds, which cut the rows into episodes or sequences. Their names and their
values tell them.
"""

import collections
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.text import quoted
from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, TreeNode, arrays_below
from h5feed_server.tools.inspection.values import ValueReader
from h5feed_server.tools.inspection.words import (
    BOUNDS,
    EPISODES,
    LABELS,
    LAST_STEPS,
    is_training,
    says,
    split_of,
    words,
)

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
        if len(array.shape) == 1 and array.dtype.kind in "iu" and not array.applied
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
    return sorted(found, key=lambda reading: (-weights[reading.rows], not reading.named))


def _forms_named(array: ArrayNode) -> list[str]:
    listed = len(array.shape) == 1 and array.dtype.kind in "iu"
    return [form for form, names in BOUNDS.items() if listed and says(array.name, names)]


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
    if not any(says(array.path, EPISODES) for array in arrays):
        return []
    return [
        array
        for array in arrays
        if len(array.shape) == 1 and array.dtype.kind in "biuf"
        if "_".join(words(array.name)) in LAST_STEPS
    ]


@dataclass
class RowArrays:
    """Arrays whose rows belong together, each with the axis that counts its rows."""

    kind: str
    axes: dict[ArrayNode, int]
    split: str = ""
    notes: list[str] = field(default_factory=list)
    cuts: list[FoundBounds] = field(default_factory=list)
    """What divides the rows into segments. `axes` then also has arrays with a row for each."""

    @property
    def weight(self) -> int:
        return sum(array.size for array in self.axes)

    @property
    def groups(self) -> set[str]:
        return {posixpath.dirname(array.path) for array in self.axes}


def rows_of(
    root: GroupNode, arrays: Sequence[ArrayNode], reader: ValueReader
) -> Iterator[RowArrays]:
    aliased = set(_behind_soft_links(root))
    arrays = [array for array in arrays if array.shape and array not in aliased]
    by_split = collections.defaultdict(list)
    # Names count as splits only beside a training split, so that a column "p_val" is not one.
    has_splits = any(is_training(array.path) for array in arrays)
    for array in arrays:
        by_split[split_of(array.path) if has_splits else ""].append(array)
    for split, members in by_split.items():
        if any(array.scales for array in members):
            found = [_along_a_scale(members)]
        elif by_column := _by_column(members):
            found = [by_column]
        else:
            found = _equally_long(members)
            _cut(found, members, bounds_among(members, reader))
        for rows in found[:1] if split else found:
            rows.split = split
            yield rows


def _behind_soft_links(node: TreeNode) -> Iterator[ArrayNode]:
    if node.alias:
        yield from arrays_below(node)
    elif isinstance(node, GroupNode):
        for member in node.members:
            yield from _behind_soft_links(member)


def _equally_long(arrays: Sequence[ArrayNode]) -> list[RowArrays]:
    """The largest set of equally long arrays, and further large ones in groups of their own."""
    by_length: dict[int, RowArrays] = {}
    for array in arrays:
        rows = by_length.setdefault(array.rows, RowArrays("rows", {}))
        rows.axes[array] = array.meaning.sample_axis or 0
    largest, *others = sorted(
        by_length.values(), key=lambda rows: (all(map(_forms_named, rows.axes)), -rows.weight)
    )
    found = [largest]
    for rows in others:
        apart = not any(rows.groups & taken.groups for taken in found)
        if apart and rows.weight >= largest.weight / 4:
            found.append(rows)
    return found


def _cut(found: list[RowArrays], arrays: Sequence[ArrayNode], bounds: list[FoundBounds]) -> None:
    """Gives the largest set its bounds, with the arrays that these tie to it."""
    largest = found[0]
    rows = next(iter(largest.axes)).rows
    fitting = [cut for cut in bounds if cut.rows == rows]
    if not fitting:
        return
    first = fitting[0]
    if not first.named:
        largest.notes.append(
            f"{quoted(first.array.path)} would divide the rows. If it marks episodes, add "
            f"segments = {{ {first.form} = {quoted(first.array.path)} }}; if each part is one "
            "sample, give the fields that table as ragged."
        )
        return
    # A graph's edges have bounds of their own, beside those of its nodes.
    cuts = {
        cut.rows: cut for cut in reversed(bounds) if cut.named and cut.segments == first.segments
    }
    largest.cuts = [first, *(cut for cut in cuts.values() if cut.rows != rows)]
    tied, used = {first.segments, *cuts}, {cut.array for cut in largest.cuts}
    largest.axes = {array: 0 for array in arrays if array.shape[0] in tied and array not in used}
    found[1:] = [other for other in found[1:] if largest.axes.keys().isdisjoint(other.axes)]


def _along_a_scale(arrays: Sequence[ArrayNode]) -> RowArrays:
    main = max(arrays, key=lambda array: (bool(array.scales), array.size))
    scales = list(filter(None, main.scales))
    if not scales:
        return _equally_long(arrays)[0]
    scale = next((path for path in scales if {"time", "sample"} & set(words(path))), scales[0])
    axes = {array: array.scales.index(scale) for array in arrays if scale in array.scales}
    notes = [f"A sample is one step along {quoted(posixpath.basename(scale))}."]
    return RowArrays("rows along a dimension scale", axes or {main: 0}, notes=notes)


def _by_column(arrays: Sequence[ArrayNode]) -> RowArrays | None:
    """HDF5 shows column-major arrays reversed, so a matrix has its rows last, and a stack first."""
    main = max(arrays, key=lambda array: array.size)
    first, last = main.shape[0], main.shape[-1]

    def with_length(length: int) -> dict[ArrayNode, int]:
        axes = {array: len(array.shape) - 1 for array in arrays if array.shape[-1] == length}
        return axes | {array: 0 for array in arrays if array.shape[0] == length}

    if not main.meaning.reversed_axes:
        labelled = any(says(a.name, LABELS) and a.shape == (last,) for a in arrays)
        alone = not main.meaning.format and sum(array.rows == first for array in arrays) == 1
        return RowArrays("rows", with_length(last)) if labelled and alone else None
    ends = (last, first) if len(main.shape) == 2 else (first, last)
    ends = ends if main.meaning.sample_axis is None else (main.rows, 0)
    axes = max((with_length(length) for length in ends if length > 1), key=len, default={main: 0})
    note = (
        f"A sample's axes are in the reverse of {main.meaning.format}'s order; .T turns them back."
    )
    return RowArrays(f"{main.meaning.format} arrays", axes, notes=[note])
