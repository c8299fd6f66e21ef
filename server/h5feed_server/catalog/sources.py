"""Joins the workers' scans of one target into a source."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_server.catalog.files import Stamp
from h5feed_server.catalog.model import HANDLE, Encoding, Items, Route, Source
from h5feed_server.catalog.names import Names
from h5feed_server.catalog.scan import Scanned, Target
from h5feed_server.columns import Column, settled, spread


def join(
    target: Target,
    scans: Sequence[Scanned],
    items: Items,
    opened: Column,
    number: Callable[[str, Stamp], int],
) -> Source:
    """`number` enters a further file in the catalog."""
    ranks = _joined(scan.ranks for scan in scans)
    holder = spread(opened, len(ranks)).copy()
    others: dict[int, tuple[int, ...]] = {}
    encodings: dict[Encoding, int] = {}
    encoding, address, values = [], [], []
    arrays = chunks = value_bytes = texts = 0
    for scan in scans:
        local = np.array(scan.encoding, np.int64)
        numbers = [encodings.setdefault(one, len(encodings)) for one in scan.encodings]
        encoding.append(np.array(numbers, np.int64)[local])
        shifts = {Route.CHUNKS: chunks, Route.INFLATED: chunks, Route.ATTRIBUTE: value_bytes}
        shift = np.array([shifts.get(one.route, 0) for one in scan.encodings], np.int64)
        address.append(np.array(scan.address, np.int64) + shift[local])
        all_text = scan.texts and all(one.text for one in scan.encodings)
        values.append(
            (np.frombuffer(scan.values, HANDLE) + texts).data if all_text else scan.values
        )
        for array, path in scan.holders.items():
            holder[arrays + array] = number(path, scan.stamps[path])
        for array, paths in scan.others.items():
            others[arrays + array] = tuple(number(path, scan.stamps[path]) for path in paths)
        arrays += len(local)
        chunks += len(scan.chunk_offsets)
        value_bytes += len(scan.values)
        texts += len(scan.texts)
    source = Source(
        path=target.path,
        attr=target.attr,
        size=arrays,
        opened=opened,
        holder=settled(holder) if any(scan.holders for scan in scans) else opened,
        others=others,
        shape=(),
        chunk=(),
        encoding=settled(np.concatenate(encoding)),
        encodings=tuple(encodings),
        address=settled(np.concatenate(address)),
        chunk_offsets=_joined(scan.chunk_offsets for scan in scans),
        chunk_sizes=_joined(scan.chunk_sizes for scan in scans),
        values=np.frombuffer(b"".join(values), np.uint8),
        texts=Names.joined([Names.of(scan.texts) for scan in scans]),
    )
    if odd := int(np.argmax(ranks != ranks[0])):
        raise ConfigError(
            f"{items.place(source, odd)} has {ranks[odd]} axes but {items.place(source, 0)} has "
            f"{ranks[0]}; the arrays of a field may differ in length but not in their number of "
            "axes, so serve them as two datasets"
        )
    shapes = _joined(scan.shapes for scan in scans).reshape(arrays, ranks[0])
    units = np.maximum(_joined(scan.chunks for scan in scans), 1).reshape(shapes.shape)
    shape, chunk = (tuple(settled(axis.copy()) for axis in one.T) for one in (shapes, units))
    return msgspec.structs.replace(source, shape=shape, chunk=chunk)


def _joined(parts: Iterable[Any]) -> Any:
    return np.concatenate([np.asarray(part) for part in parts])
