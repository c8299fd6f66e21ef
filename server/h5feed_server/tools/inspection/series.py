"""Finds the members of a group that are instances of one thing, and the glob that names them."""

import fnmatch
import functools
import glob
import re
from collections.abc import Sequence
from typing import NamedTuple

from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, TreeNode, arrays_below
from h5feed_server.tools.inspection.words import (
    EPISODES,
    INPUTS,
    LABELS,
    is_numbered,
    says,
    shared_end,
    shared_start,
    split_of,
    without_numbers,
)

Outline = frozenset[tuple[str, int]]

_SERIAL_NUMBER = re.compile(r"[0-9]{3}")


class Series(NamedTuple):
    """Members of a group that are instances of one thing, such as `demo_0`, `demo_1` and so on."""

    patterns: list[str]
    """The globs that match the members, relative to their group."""
    members: list[TreeNode]


@functools.lru_cache(maxsize=1 << 14)
def outline(node: TreeNode) -> Outline:
    """The paths and ranks of the arrays below a node, with serial names left open."""
    if isinstance(node, ArrayNode):
        return frozenset([("", len(node.shape))])
    if not isinstance(node, GroupNode):
        return frozenset()
    found = set()
    for member in node.members:
        name = "*" if node.sampled or is_numbered(member.name) else member.name
        found |= {(f"/{name}{path}", rank) for path, rank in outline(member)}
    return frozenset(found)


def alike(first: Outline, other: Outline) -> bool:
    return 3 * len(first & other) >= 2 * len(first | other)


def series_in(group: GroupNode) -> list[Series]:
    clusters: list[tuple[object, Outline, list[TreeNode]]] = []
    for member in group.members:
        shape = outline(member)
        if member.problem or not shape:
            continue
        if isinstance(member, ArrayNode) and (member.scales or member.meaning.categories):
            continue
        kind = split_of(member.name), isinstance(member, ArrayNode) and _type_class(member)
        for known, first, members in clusters:
            if known == kind and alike(first, shape):
                members.append(member)
                break
        else:
            clusters.append((kind, shape, [member]))
    found = filter(None, (_instances(group, members) for _, _, members in clusters))
    return [Series(_patterns(group, members), members) for members in found]


def _type_class(array: ArrayNode) -> str:
    return "number" if array.dtype.kind in "biufc" else array.dtype.kind


def _instances(group: GroupNode, members: list[TreeNode]) -> list[TreeNode]:
    """Picks the similar members that form a series, and are not just fields of one shape."""
    numbered = [member for member in members if is_numbered(member.name)]
    counted = len({without_numbers(member.name) for member in numbered}) == 1
    mostly = len(numbered) >= 0.8 * len(members)
    arrays = [member for member in members if isinstance(member, ArrayNode)]
    if not arrays:
        name = members[0].name
        if len(members) == 1 and not (_SERIAL_NUMBER.search(name) or says(name, EPISODES)):
            return []
        if mostly or (counted and len(numbered) > 1):
            return numbered
        inside = [array for member in members for array in arrays_below(member)]
        wrapped = {array.name for array in inside} <= {"data", "values", "mask"}
        shapes = {array.shape for array in inside}
        if wrapped and len(shapes) == len(min(shapes)) == 1 and min(shapes) > (group.count,):
            return []  # Some stores have a group for each column.
        if len(members) <= 4 and any(says(member.name, LABELS | INPUTS) for member in members):
            return []  # "images" and "masks" are no two classes.
        folders = all(path.startswith("/*") for path, _ in outline(members[0]))
        return members if len(members) >= (2 if folders else 4) else []
    rank, lengths = len(arrays[0].shape), {array.shape[:1] for array in arrays}
    # An opaque value is a whole file, such as a JPEG, and a compound is a table.
    columns = rank <= 1 and len(lengths) == 1 and arrays[0].dtype.base.kind != "V"
    if columns and group.count <= 512:
        return members if len(numbered) == len(members) >= (8 if counted else 64) else []
    if len(numbered) >= 3 and (counted or mostly):
        return numbered if counted or not group.sampled else members
    if rank >= 2 and all(_SERIAL_NUMBER.search(member.name) for member in members):
        return members
    many = group.sampled or len(members) > 64 or (len(lengths) >= 8 and rank >= 2)
    return members if many and 2 * len(members) > len(group.members) else []


def _patterns(group: GroupNode, members: Sequence[TreeNode]) -> list[str]:
    names = [member.name for member in members]
    others = [member.name for member in group.members if member not in members]
    if not others:
        return ["*"]
    # Of sampled names, only what stands before the first digit and after the last is sure.
    start = glob.escape(re.split("[0-9]", shared_start(names))[0])
    end = glob.escape(re.split("[0-9]", shared_end(names))[-1])
    for middle in ("*", f"*{end}", "[0-9]*", f"[0-9]*{end}", "*[0-9]", "*[0-9]*"):
        pattern = start + middle
        if fnmatch.filter(names, pattern) == names and not fnmatch.filter(others, pattern):
            return [pattern]
    # A list of the sampled names would silently leave the others out. A glob that takes too
    # much is refused, with the name of the item that does not fit.
    return [f"{start}*"] if group.sampled else list(map(glob.escape, names))
