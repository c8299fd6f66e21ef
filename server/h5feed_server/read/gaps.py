"""Writes the values that no file holds: defaults, and what lies past the end of a short array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_server.catalog.model import ResolvedField, Source
from h5feed_server.config.model import Label
from h5feed_server.index.model import HANDLE, Encoding, Route
from h5feed_server.ints import collapse, pick
from h5feed_server.kernels import library
from h5feed_server.names import encode
from h5feed_server.plan.boxes import Boxes
from h5feed_server.read.targets import Destination, bytes_of, copies_for


def fill_gaps(field: ResolvedField, source: Source, boxes: Boxes, to: Destination) -> None:
    """Takes boxes of items. What is stored of a short array must be read over this afterwards."""
    assert field.gaps
    if field.alignment:
        boxes.count[field.alignment.axis] = field.alignment.columns.shape[1]
    absent, short = (pick(column, boxes.array) for column in (field.gaps.absent, field.gaps.short))
    for flags, default in ((short, None), (absent, field.gaps.default)):
        if len(some := boxes.where(flags).filled()):
            _fill(some, _element(field, source, default, to), to)


def fill_lacking_members(
    field: ResolvedField, source: Source, boxes: Boxes, to: Destination
) -> None:
    """Takes boxes of arrays whose members have just been stacked, with zeros for any lacking."""
    assert field.gaps
    for number, alike in boxes.by(pick(source.encoding, boxes.array)):
        stored = source.encodings[number].dtype.names or ()
        for place in (at for at, name in enumerate(field.members) if name not in stored):
            entry, off = np.divmod(place - alike.start[-1], alike.step[-1])
            within = (off == 0) & (entry >= 0) & (entry < alike.count[-1])
            if len(some := alike.narrowed(-1, collapse(entry), collapse(entry + within))):
                _fill(some, _element(field, source, field.gaps.default, to), to)


def _element(
    field: ResolvedField, source: Source, default: Label | None, to: Destination
) -> NDArray[Any]:
    """The default, or without one what stands for a missing value."""
    text = encode(default) if isinstance(default, str) else b""
    if not field.variable:
        if field.dtype.kind not in "biufc":
            return np.array([text], field.dtype) if text else np.zeros(1, field.dtype)
        return np.full(1, np.nan) if default is None else np.full(1, default, field.dtype)
    if source.encodings[0].route is Route.ATTRIBUTE:  # The catalog has put the default last.
        return np.full(1, len(source.texts) - 1, HANDLE)
    assert to.values is not None
    to.values.append(text if field.text else np.empty([n or 0 for n in field.inner], field.dtype))
    return np.full(1, len(to.values) - 1, HANDLE)


def _fill(boxes: Boxes, element: NDArray[Any], to: Destination) -> None:
    plain = to._replace(column=None, unpacking=None, alignment=None)
    strides, encoding = [0] * len(boxes.count), Encoding(Route.CONTIGUOUS, element.dtype)
    library.copy(copies_for(boxes, 0, None, strides, encoding, plain), bytes_of(element), to.buffer)
