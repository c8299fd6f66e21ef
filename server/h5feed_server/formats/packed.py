"""What `h5feed pack` adds to plain HDF5: the categories that an array's codes stand for."""

from h5feed_server.formats.model import Kind, Meaning
from h5feed_server.formats.node import Node, as_labels

CATEGORIES = "h5feed_categories"
"""No other program's attribute has this name."""
MARKS = frozenset({CATEGORIES})


def meaning(node: Node) -> Meaning | None:
    if not (node.is_array and node.has(CATEGORIES)):
        return None
    categories = as_labels(node.attribute(CATEGORIES))
    return Meaning(Kind.CATEGORICAL, "h5feed pack", categories=categories, keeps_type=True)


def why_no_data(node: Node) -> str:
    return ""
