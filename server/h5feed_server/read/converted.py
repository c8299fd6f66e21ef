"""Reads the fields that are computed from whole elements: `unpack`, and lists of columns."""

from collections.abc import Callable

import msgspec
import numpy as np

from h5feed_server import ints
from h5feed_server.casts import cast
from h5feed_server.catalog.model import ResolvedField, Source
from h5feed_server.catalog.unpacking import unpacked
from h5feed_server.index.model import Encoding
from h5feed_server.ints import as_array, equals, pick
from h5feed_server.kernels import library
from h5feed_server.plan.boxes import Boxes
from h5feed_server.read.targets import Destination, bytes_of, copies_for


def read_converted(
    field: ResolvedField,
    source: Source,
    boxes: Boxes,
    to: Destination,
    read: Callable[[Boxes, Destination], None],
) -> None:
    """Where samples have only a part of each element, whole ones pass through a scratch buffer."""
    rank = len(source.shape)
    inner = field.extents[rank:]
    whole = all(
        equals(boxes.count[axis], int(extent)) and equals(boxes.strides[axis], int(stride))
        for axis, (extent, stride) in enumerate(
            zip(inner, ints.strides(inner, field.dtype.itemsize), strict=True), rank
        )
    )
    if field.members and whole:
        read(_of_elements(boxes, rank), to._replace(column=field.members))
        return
    for number, alike in boxes.by(pick(source.encoding, boxes.array)):
        stored, elements = source.encodings[number], _of_elements(alike, rank)
        served = Encoding(stored.route, np.dtype((field.dtype, inner)))
        packed, sizes = elements.packed(served.dtype.itemsize)
        counts = sizes // served.dtype.itemsize
        if field.unpacking:
            raw = np.empty(counts.sum(), stored.dtype)
            read(elements.packed(stored.dtype.itemsize)[0], Destination(bytes_of(raw)))
            values = cast(
                unpacked(raw.reshape(-1), field.unpacking, alike.array, counts), field.dtype
            )
        else:
            values = np.empty(counts.sum(), served.dtype)
            read(packed, Destination(bytes_of(values), field.dtype, field.members))
        alike = msgspec.structs.replace(alike, step=[1] * rank + alike.step[rank:])
        plan = copies_for(alike, as_array(packed.target), [0] * rank, packed.strides, served, to)
        library.copy(plan, bytes_of(values), to.buffer)


def _of_elements(boxes: Boxes, rank: int) -> Boxes:
    geometry = boxes.start[:rank], boxes.count[:rank], boxes.step[:rank]
    return Boxes(boxes.array, *geometry, boxes.target, boxes.strides[:rank])
