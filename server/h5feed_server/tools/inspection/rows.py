"""Finds the arrays whose rows belong together, and the axis along which each keeps them."""

import collections
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from h5feed_protocol.text import listing, quoted
from h5feed_server.tools.inspection.bounds import FoundBounds, bounds_among
from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, TreeNode, arrays_below
from h5feed_server.tools.inspection.values import ValueReader
from h5feed_server.tools.inspection.words import split_of, words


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
    if any("MATLAB_class" in array.attributes for array in arrays):
        arrays = list(filter(_is_matlab_data, arrays))
    by_split = collections.defaultdict(list)
    # Names count as splits only beside a training split, so that a column "p_val" is not one.
    has_splits = any(split_of(array.path).startswith("train") for array in arrays)
    for array in arrays:
        by_split[split_of(array.path) if has_splits else ""].append(array)
    for split, own in by_split.items():
        if any(array.scales for array in own):
            found = [_along_a_scale(own)]
        elif any("MATLAB_class" in array.attributes for array in own):
            found = [_matlab(own)]
        else:
            found = _equally_long(own)
            _cut(found, own, bounds_among(own, reader))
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
        by_length.setdefault(array.shape[0], RowArrays("rows", {})).axes[array] = 0
    largest, *others = sorted(by_length.values(), key=lambda rows: -rows.weight)
    found = [largest]
    for rows in others:
        apart = not any(rows.groups & one.groups for one in found)
        if apart and rows.weight >= largest.weight / 4:
            found.append(rows)
    return found


def _cut(found: list[RowArrays], arrays: Sequence[ArrayNode], bounds: list[FoundBounds]) -> None:
    """Gives the largest set its bounds, with the arrays that these tie to it."""
    largest = found[0]
    rows = next(iter(largest.axes)).shape[0]
    own = [one for one in bounds if one.rows == rows]
    if not own:
        return
    first = own[0]
    if not first.named:
        largest.notes.append(
            f"{quoted(first.array.path)} would divide the rows. If it marks episodes, add "
            f"segments = {{ {first.form} = {quoted(first.array.path)} }}; if each part is one "
            "sample, give the fields that table as ragged."
        )
        return
    # A graph's edges have bounds of their own, beside those of its nodes.
    cuts = {
        one.rows: one for one in reversed(bounds) if one.named and one.segments == first.segments
    }
    largest.cuts = [first, *(one for one in cuts.values() if one.rows != rows)]
    tied, used = {first.segments, *cuts}, {one.array for one in largest.cuts}
    largest.axes = {array: 0 for array in arrays if array.shape[0] in tied and array not in used}
    found[1:] = [other for other in found[1:] if largest.axes.keys().isdisjoint(other.axes)]


def _along_a_scale(arrays: Sequence[ArrayNode]) -> RowArrays:
    main = max(arrays, key=lambda array: (bool(array.scales), array.size))
    scales = list(filter(None, main.scales))
    if not scales:
        return _equally_long(arrays)[0]
    scale = next((one for one in scales if {"time", "sample"} & set(words(one))), scales[0])
    axes = {
        array: array.scales.index(scale)
        for array in arrays
        if scale in array.scales and not array.is_bare_dimension
    }
    notes = [f"A sample is one step along {quoted(posixpath.basename(scale))}."]
    if fixed := [one.name for one in arrays if one not in axes and not one.is_bare_dimension]:
        notes.append(f"To give each sample {listing(fixed, 4)}, add fields with static = true.")
    return RowArrays("rows along a dimension scale", axes or {main: 0}, notes=notes)


def _is_matlab_data(array: ArrayNode) -> bool:
    text = array.dtype == "u2" and "MATLAB_int_decode" in array.attributes
    return not (text or array.path.startswith("/#") or "MATLAB_empty" in array.attributes)


def _matlab(arrays: Sequence[ArrayNode]) -> RowArrays:
    """HDF5 shows MATLAB's axes reversed, so a matrix has its rows last, and a stack first."""
    main = max(arrays, key=lambda array: array.size)
    first, last = main.shape[0], main.shape[-1]
    ends = (last, first) if len(main.shape) == 2 else (first, last)

    def with_length(length: int) -> dict[ArrayNode, int]:
        axes = {array: len(array.shape) - 1 for array in arrays if array.shape[-1] == length}
        return axes | {array: 0 for array in arrays if array.shape[0] == length}

    axes = max((with_length(length) for length in ends if length > 1), key=len, default={main: 0})
    note = "A sample's axes are in the reverse of MATLAB's order; .T turns them back."
    return RowArrays("MATLAB arrays", axes, notes=[note])
