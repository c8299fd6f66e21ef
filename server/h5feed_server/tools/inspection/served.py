"""Rewrites a surveyed tree as a config sees it, by what the formats say of each object.

A sparse matrix or a categorical becomes one array, and a library's own bookkeeping is taken out, so
that no later guess can propose it.
"""

import dataclasses
import math
from collections.abc import Iterator

import h5py

from h5feed_server.formats.node import CSR_ARRAYS
from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, TreeNode

_UNKNOWN_MATRIX = "is a sparse matrix in no known format, so its rows may be columns"


def as_served(group: GroupNode) -> GroupNode:
    members = tuple(_served(member, group) for member in group.members if not _why_not(member))
    gone = {member.name for member in group.members if _why_not(member)}
    names = tuple(name for name in group.names if name not in gone)
    return dataclasses.replace(group, members=members, names=names, count=group.count - len(gone))


def omissions(node: TreeNode) -> Iterator[tuple[str, str]]:
    """The path of each object that `as_served` takes out, and the reason."""
    for member in node.members if isinstance(node, GroupNode) else ():
        if not (reason := _why_not(member)):
            yield from omissions(member)
        elif not isinstance(member, GroupNode) or member.count:
            yield member.path, reason


def _why_not(node: TreeNode) -> str:
    if node.no_data or not isinstance(node, GroupNode):
        return node.no_data
    unknown = not node.meaning.parts and {*CSR_ARRAYS.values()} <= set(node.names)
    return node.problem or (_UNKNOWN_MATRIX if unknown else "is empty" * node.meaning.empty)


def _served(node: TreeNode, parent: GroupNode) -> TreeNode:
    meaning, values = node.meaning, node
    if part := node.meaning.parts.get("values"):
        holder = node if isinstance(node, GroupNode) else parent
        values = next((m for m in holder.members if m.name == part.removeprefix("../")), node)
        meaning = meaning if holder is node else values.meaning
    if not isinstance(values, ArrayNode):
        return as_served(node) if isinstance(node, GroupNode) else node
    shape, dtype = meaning.shape or values.shape, values.dtype
    if meaning.characters:
        shape, dtype = shape[1:], h5py.string_dtype()
    elif "pointers" in meaning.parts:
        # The guesses need only the number of rows and their weight, so the width is a row's mean.
        shape = shape[0], math.prod(values.shape) // max(shape[0], 1) + 1
    return dataclasses.replace(
        values, path=node.path, shape=shape, dtype=dtype, meaning=meaning, no_data=""
    )
