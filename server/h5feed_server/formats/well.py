"""The Well, which marks the arrays whose first two axes count trajectories and their steps."""

import numpy as np

from h5feed_server.formats.model import Meaning
from h5feed_server.formats.node import Node

MARKS = frozenset[str]()
"""None, since its arrays mean just what they store."""


def meaning(node: Node) -> Meaning | None:
    flags = (node.attribute(name) for name in ("sample_varying", "time_varying"))
    marked = node.is_array and all(np.array_equal(flag, True) for flag in flags)
    return Meaning(format="The Well", item_axis=0) if marked else None


def why_no_data(node: Node) -> str:
    return ""
