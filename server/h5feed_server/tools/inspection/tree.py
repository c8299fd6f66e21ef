"""What a survey found in a file. Of a very large group, a tree holds only some members."""

import fnmatch
import math
import posixpath
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import h5py
import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_server.formats.conventions import is_own_attribute
from h5feed_server.formats.model import Meaning

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeNode:
    """An object in a surveyed file. A plain node is a named type, a broken link or a loop."""

    path: str
    attributes: tuple[str, ...] = ()
    meaning: Meaning = field(default_factory=Meaning)
    no_data: str = ""
    """Why it is only a format's bookkeeping, worded to follow its name."""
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
        return [name for name in self.attributes if not is_own_attribute(name)]

    @property
    def applied(self) -> list[str]:
        return self.meaning.applied() if self.meaning.format else []

    @property
    def columns(self) -> Sequence[str]:
        """The names by which `column` picks from it."""
        named = self.meaning.columns.names if self.meaning.columns else ()
        members = self.dtype.names if isinstance(self, ArrayNode) else None
        return named or [column.name for column in self.meaning.table] or members or ()


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrayNode(TreeNode):
    """An HDF5 dataset in a surveyed file: its shape, type and storage, without its values."""

    shape: tuple[int, ...]
    dtype: DType
    storage: str
    chunks: tuple[int, ...] | None
    filters: tuple[str, ...]
    scales: tuple[str | None, ...] = ()
    """For each axis, the path of its dimension scale. A scale lists its own path."""
    unwritten: float | None = 0.0
    """The share of its elements that were never written. None where they were not counted."""

    @property
    def size(self) -> int:
        """Each reference counts as the array that it leads to, with a guess where those vary."""
        inner = self.meaning.referents.shape if self.meaning.referents else ()
        return math.prod((*self.shape, *(extent or 64 for extent in inner))) * self.dtype.itemsize

    @property
    def rows(self) -> int:
        return self.shape[self.meaning.sample_axis or 0]


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNode(TreeNode):
    """An HDF5 group in a surveyed file, with some or all of its members."""

    members: tuple[TreeNode, ...]
    """The members that the survey opened."""
    names: tuple[str, ...]
    """The names that the survey listed, which may be more than it opened."""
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


def arrays_below(node: TreeNode) -> Iterator[ArrayNode]:
    if isinstance(node, ArrayNode):
        yield node
    elif isinstance(node, GroupNode):
        for member in node.members:
            yield from arrays_below(member)


def servable(*items: TreeNode) -> dict[str, list[ArrayNode]]:
    """By path from an item, the arrays that every item has and that are not empty in all."""
    found: dict[str, list[ArrayNode]] = {}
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


def weight(node: TreeNode) -> float:
    """The decoded bytes below a node, counting those members that were not looked at."""
    if isinstance(node, GroupNode) and node.members:
        return sum(map(weight, node.members)) * node.count / len(node.members)
    return node.size if isinstance(node, ArrayNode) and not node.problem else 0


def matching(node: TreeNode, pattern: str) -> tuple[list[TreeNode], float]:
    """The nodes that a path or glob names, and about how many the whole file has."""
    part, _, rest = pattern.lstrip("/").partition("/")
    if not part:
        return [node], 1
    if not isinstance(node, GroupNode):
        return [], 0
    members = [member for member in node.members if fnmatch.fnmatchcase(member.name, part)]
    below = [matching(member, rest) for member in members]
    if not below:
        return [], 0
    count = len(fnmatch.filter(node.names, part)) * node.count / len(node.names)
    nodes = [match for found, _ in below for match in found]
    return nodes, count * statistics.fmean(inside for _, inside in below)


def some_of(things: Sequence[T], most: int) -> list[T]:
    """Picks up to `most` things at even distances, from the first to the last."""
    places = np.linspace(0, len(things) - 1, min(most, len(things))).round().astype(int)
    return [things[place] for place in places]
