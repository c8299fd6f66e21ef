"""A report as JSON. The keys are documented in docs/inspect.md, and only ever added to."""

import json
from typing import Any

import msgspec

from h5feed_server.tools.inspection.report import InspectionReport
from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, TreeNode, type_name


def as_json(report: InspectionReport) -> str:
    files = [
        {"path": one.path, "bytes": one.size, "alike": one.alike, "tree": _node(one.tree)}
        for one in report.files
    ]
    datasets = [
        {"name": one.name, "layout": one.layout}
        | msgspec.to_builtins(one.figures)
        | {"transformed": msgspec.to_builtins(one.transformed), "advice": one.advice}
        for one in report.datasets
    ]
    rest = {"config": report.config, "remarks": report.remarks, "errors": report.errors}
    return json.dumps({"files": files, "datasets": datasets, **rest}, indent=2)


def _node(node: TreeNode) -> dict[str, Any]:
    keys = {"path": node.path, "link": node.link, "problem": node.problem}
    every = {"kind": "other", **keys, "attributes": node.attributes}
    if isinstance(node, GroupNode):
        members = list(map(_node, node.members))
        return every | {"kind": "group", "count": node.count, "members": members}
    if isinstance(node, ArrayNode):
        form = {"kind": "array", "shape": node.shape, "dtype": type_name(node.dtype)}
        stored = {"storage": node.storage, "chunks": node.chunks, "filters": node.filters}
        return every | form | stored | {"unwritten": node.unwritten}
    return every
