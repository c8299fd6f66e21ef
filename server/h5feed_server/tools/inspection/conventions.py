"""Rewrites a surveyed tree as a config sees it, by the conventions of the library that wrote it.

A sparse matrix or a categorical becomes one array, and a library's own bookkeeping is taken out, so
that no later guess can propose it. Whatever is taken out is recorded with the reason.
"""

import dataclasses
import math
import posixpath
import re

from h5feed_server.formats.netcdf import DISPLACED as NON_COORDINATE
from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, TreeNode

_PANDAS_LABELS = re.compile(r"axis[0-9].*|block[0-9]+_items.*|index(_.*)?|meta")
_ROW_NAMES = "holds the names of the rows; name it in fields to get them as text"
_ANNDATA_OTHERS = {
    "var": "describes genes, not cells",
    "varm": "describes genes, not cells",
    "varp": "describes genes, not cells",
    "obsp": "relates cells to each other",
    "uns": "is not stored by cell",
    "raw": "is an earlier state of X; name its matrix in fields to serve that",
    "layers": 'holds other forms of X; name one in fields, as "layers/NAME", to serve it',
}


def as_served(root: GroupNode) -> tuple[GroupNode, dict[str, str]]:
    """The rewritten tree, and by path why something was taken out, worded to follow its name."""
    omitted: dict[str, str] = {}
    return _rewritten(root, omitted), omitted


def _rewritten(group: GroupNode, omitted: dict[str, str]) -> GroupNode:
    members: list[TreeNode] = []
    gone = set()
    for member in group.members:
        if reason := _why_no_data(member, group):
            omitted[member.path] = reason
            gone.add(member.name)
        elif isinstance(member, GroupNode):
            members.append(_as_array(member, omitted) or _rewritten(member, omitted))
        elif member.name.startswith(NON_COORDINATE):
            path = posixpath.join(group.path, member.name.removeprefix(NON_COORDINATE))
            members.append(dataclasses.replace(member, path=path))
        elif f"{NON_COORDINATE}{member.name}" not in group.names:
            members.append(member)
    names = tuple(name for name in group.names if name not in gone)
    count = group.count - len(group.members) + len(members)
    return dataclasses.replace(group, members=tuple(members), names=names, count=count)


def _why_no_data(node: TreeNode, parent: GroupNode) -> str | None:
    if node.name.startswith("_i_") and "CLASS" in node.attributes:
        return "is an index of PyTables"
    if node.name.endswith(".__table_column_meta__"):
        return "is Astropy's description of a table"
    if node.name in ("#refs#", "#subsystem#"):
        return "is MATLAB's own"
    if "pandas_type" in parent.attributes and _PANDAS_LABELS.fullmatch(node.name):
        return "holds pandas' labels of rows, columns or categories"
    if node.marks.get("PSEUDOATOM") == "object":
        return "holds pickled objects, which h5feed never unpickles"
    members = node.names if isinstance(node, GroupNode) else ()
    has_categories = any(name.endswith("_categories") for name in members)
    if node.name == "__categories" or (node.name == "uns" and has_categories):
        return (
            "has the categories of an old AnnData file. Its codes come as stored, and may mean "
            "other things in another file, so write it again with today's anndata"
        )
    if node.name == parent.marks.get("_index"):
        return _ROW_NAMES
    if is_anndata(parent) and (reason := _ANNDATA_OTHERS.get(node.name.partition(".")[0])):
        return reason if not isinstance(node, GroupNode) or node.count else None
    if isinstance(node, GroupNode):
        if str(node.marks.get("encoding-type")).startswith("nullable"):
            return 'may have missing entries; name both its "values" and its "mask" in fields'
        if _is_sparse(node) and _sparse_format(node).startswith("csc"):
            return "is a sparse matrix stored by column; write it again with .tocsr()"
        if _is_sparse(node) and not _sparse_format(node):
            return "is a sparse matrix in neither AnnData's form nor that of 10x Genomics"
    return None


def is_anndata(group: GroupNode) -> bool:
    return group.marks.get("encoding-type") == "anndata" or {"X", "obs", "var"} <= set(group.names)


def _is_sparse(group: GroupNode) -> bool:
    return {"data", "indices", "indptr"} <= set(group.names)


def _sparse_format(group: GroupNode) -> str:
    stated = group.marks.get("encoding-type") or group.marks.get("h5sparse_format")
    return str(stated or ("10x" if {"shape", "barcodes"} <= set(group.names) else ""))


def _as_array(group: GroupNode, omitted: dict[str, str]) -> ArrayNode | None:
    """The one array that a sparse matrix or a categorical stands for."""
    arrays = {member.name: member for member in group.members if isinstance(member, ArrayNode)}
    if "codes" in arrays and "categories" in group.names:
        return dataclasses.replace(arrays["codes"], path=group.path, stands_for="categorical")
    if not (_is_sparse(group) and {"data", "indptr"} <= arrays.keys() and arrays["indptr"].shape):
        return None
    for member in group.members:
        if member.name == "barcodes":
            omitted[member.path] = _ROW_NAMES
        elif member.name not in ("data", "indices", "indptr", "shape"):
            omitted[member.path] = _ANNDATA_OTHERS["var"]
    # The guesses need only the number of rows and their weight, so the width is a row's mean.
    rows = arrays["indptr"].shape[0] - 1
    width = math.prod(arrays["data"].shape) // max(rows, 1) + 1
    return dataclasses.replace(
        arrays["data"], path=group.path, shape=(rows, width), stands_for="sparse matrix"
    )
