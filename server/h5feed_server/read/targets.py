"""Where a read writes, and how boxes become a plan of copies to there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_server import ints
from h5feed_server.index.model import Encoding
from h5feed_server.ints import Ints
from h5feed_server.plan.boxes import Boxes
from h5feed_server.read.copies import CopyPlan, plan_copies


class Destination(NamedTuple):
    """A buffer, and the form in which elements go into it."""

    buffer: Bytes
    dtype: DType | None = None
    """None for whole elements, as they are stored."""
    column: str | None = None
    values: list[Any] | None = None
    """Collects the variable-length values, for which the buffer gets handles. Text is `bytes`."""
    inner: DType | None = None
    """The type in which variable-length arrays are served."""


def copies_for(
    boxes: Boxes,
    address: Ints,
    corner: Sequence[Ints],
    strides: Sequence[Ints],
    encoding: Encoding,
    to: Destination,
) -> CopyPlan:
    """For boxes whose stored axes lie at `corner` and `strides` from `address` in some buffer."""
    rank = len(strides)
    if to.dtype is None:
        old = new = np.dtype((np.void, encoding.dtype.itemsize))
        offset = 0
    else:
        member, offset = encoding.member(to.column)
        old, new = member.base, to.dtype
        if member.shape:
            strides = [*strides, *ints.strides(member.shape, old.itemsize)]
    corner = [*corner[:rank], *boxes.start[rank:]]
    terms = [(address, 1), (offset, 1), *zip(corner, strides, strict=True)]
    stepped = [
        stride if step == 1 else stride * step
        for stride, step in zip(strides, boxes.step, strict=True)
    ]
    return plan_copies(terms, boxes.target, boxes.count, stepped, boxes.strides, old, new)


def bytes_of(values: np.ndarray[Any, Any]) -> Bytes:
    return values.reshape(-1).view(np.uint8)
