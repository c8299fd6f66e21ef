"""What a survey found in a file. Of a very large group, a tree holds only some members."""

import fnmatch
import math
import posixpath
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import h5py
import numpy as np

from h5feed_protocol.dtypes import DType

T = TypeVar("T")

_HOUSEKEEPING = re.compile(
    r"_.*|MATLAB_.*|DIMENSION_.*|FIELD_[0-9].*|IMAGE_.*|encoding-.*"
    r"|CLASS|NAME|REFERENCE_LIST|TITLE|VERSION|FLAVOR|NROWS|EXTDIM|PYTABLES_FORMAT_VERSION"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """By itself, something that holds no data: a named type, a broken link, a loop."""

    path: str
    attributes: tuple[str, ...] = ()
    link: str | None = None
    """Where a soft link points, or as `file:path` an external one."""
    alias: bool = False
    """Whether it is a soft link, whose target is in the tree as well."""
    problem: str | None = None
    """Why it cannot be served, worded to follow its name."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def labels(self) -> list[str]:
        """The attributes that a person wrote, and not a library for its own use."""
        return [name for name in self.attributes if not _HOUSEKEEPING.fullmatch(name)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Array(Node):
    shape: tuple[int, ...]
    dtype: DType
    storage: str
    chunks: tuple[int, ...] | None
    filters: tuple[str, ...]
    scales: tuple[str | None, ...] = ()
    """For each axis, the path of its dimension scale. A scale is its own."""
    unwritten: bool = False
    """Whether it is a scale without values, as netCDF makes for a bare dimension."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, kw_only=True)
class Group(Node):
    members: tuple[Node, ...]
    """Those that were looked at."""
    names: tuple[str, ...]
    """Those that were listed."""
    count: int

    @property
    def sampled(self) -> bool:
        return len(self.members) < self.count


def type_name(dtype: DType) -> str:
    if dtype.shape:
        return f"{type_name(dtype.base)} {dtype.shape}"
    if dtype.names:
        return "compound"
    if not dtype.hasobject:
        return str(dtype).lstrip("|") if dtype.kind in "SV" else dtype.name
    if h5py.check_string_dtype(dtype):
        return "text"
    inside = h5py.check_vlen_dtype(dtype)
    return "reference" if inside is None else f"variable-length {type_name(inside)}"


def arrays_below(node: Node) -> Iterator[Array]:
    if isinstance(node, Array):
        yield node
    elif isinstance(node, Group):
        for member in node.members:
            yield from arrays_below(member)


def servable(*items: Node) -> dict[str, list[Array]]:
    """By path from an item, the arrays that every item has and that are not empty in all."""
    found: dict[str, list[Array]] = {}
    for item in items:
        for array in arrays_below(item):
            if not array.problem:
                path = array.path[len(item.path) :].lstrip("/") or "."
                found.setdefault(path, []).append(array)
    return {
        path: arrays
        for path, arrays in found.items()
        if len(arrays) == len(items) and any(array.size for array in arrays)
    }


def weight(node: Node) -> float:
    """The decoded bytes below a node, counting those members that were not looked at."""
    if isinstance(node, Group) and node.members:
        return sum(map(weight, node.members)) * node.count / len(node.members)
    return node.size if isinstance(node, Array) and not node.problem else 0


def matching(node: Node, pattern: str) -> tuple[list[Node], float]:
    """The nodes that a path or glob names, and about how many the whole file has."""
    part, _, rest = pattern.lstrip("/").partition("/")
    if not part:
        return [node], 1
    if not isinstance(node, Group):
        return [], 0
    below = [matching(one, rest) for one in node.members if fnmatch.fnmatchcase(one.name, part)]
    if not below:
        return [], 0
    count = len(fnmatch.filter(node.names, part)) * node.count / len(node.names)
    nodes = [one for found, _ in below for one in found]
    return nodes, count * statistics.fmean(inside for _, inside in below)


def some_of(things: Sequence[T], most: int) -> list[T]:
    """Evenly spread, with the first and, from two on, the last."""
    places = np.linspace(0, len(things) - 1, min(most, len(things))).round().astype(int)
    return [things[place] for place in places]
