"""Reads the fields that are put together from columns: a compound's, or those along an axis."""

from collections.abc import Callable

import numpy as np

from h5feed_server import ints
from h5feed_server.catalog.model import ResolvedField, Source
from h5feed_server.index.model import Encoding, Route
from h5feed_server.ints import as_array, equals
from h5feed_server.kernels import library
from h5feed_server.plan.boxes import Boxes
from h5feed_server.read.targets import Destination, copies_for
from h5feed_server.store.ranges import batches_of

_SCRATCH = 4 << 20

Reader = Callable[[Boxes, Destination], None]


def read_members(
    field: ResolvedField, source: Source, boxes: Boxes, to: Destination, read: Reader
) -> None:
    """Where samples have only a part of each element, whole ones pass through a scratch buffer."""
    rank = len(source.shape)
    inner = field.extents[rank:]
    whole = all(
        equals(boxes.count[axis], int(extent)) and equals(boxes.strides[axis], int(stride))
        for axis, (extent, stride) in enumerate(
            zip(inner, ints.strides(inner, to.itemsize), strict=True), rank
        )
    )
    if whole:
        read(_of_elements(boxes, rank), to._replace(column=field.members))
        return
    served = Encoding(Route.CONTIGUOUS, np.dtype((field.dtype, inner)))
    packed, sizes = _of_elements(boxes, rank).packed(served.dtype.itemsize)
    values = np.empty(sizes.sum(), np.uint8)
    read(packed, Destination(values, field.dtype, field.members))
    plan = copies_for(boxes, as_array(packed.target), None, packed.strides, served, to)
    library.copy(plan, values, to.buffer)


def read_then_align(boxes: Boxes, to: Destination, read: Reader) -> None:
    """For arrays whose stored columns arrive in pieces, and so meet in a scratch buffer."""
    assert to.dtype is not None
    served, last = Encoding(Route.CONTIGUOUS, to.dtype), to._replace(column=None, unpacking=None)
    sizes = boxes.packed(to.itemsize)[1]
    # A sample may have few of very many stored columns, so the batch bounds the buffer's size.
    for part in batches_of(sizes, max(_SCRATCH, len(to.buffer))):
        some = boxes.take(part)
        packed, scratch = some.packed(to.itemsize)[0], np.empty(sizes[part].sum(), np.uint8)
        read(packed, Destination(scratch, to.dtype, to.column, unpacking=to.unpacking))
        plan = copies_for(some, as_array(packed.target), None, packed.strides, served, last)
        library.copy(plan, scratch, to.buffer)


def _of_elements(boxes: Boxes, rank: int) -> Boxes:
    geometry = boxes.start[:rank], boxes.count[:rank], boxes.step[:rank]
    return Boxes(boxes.array, *geometry, boxes.target, boxes.strides[:rank])
