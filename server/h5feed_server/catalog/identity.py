"""Digests by which a client recognises a dataset again, and the cache recognises its blocks."""

import hashlib
import os
import socket
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_server.catalog.model import Catalog, Route, Source
from h5feed_server.columns import pick, picks, product

_PROBE = 4096
_PROBES_OF_FILES, _PROBES_OF_SOURCES = 1024, 256


class Identity(NamedTuple):
    fingerprint: str
    origin: str
    stamp: str


def identify(catalog: Catalog) -> Identity:
    """The fingerprint covers the config, the layout, the attributes and a sample of the bytes."""
    items = catalog.items
    # Copies lie at other paths, and the files' contents are covered below.
    config = msgspec.structs.replace(catalog.config, files=(), fields=None, shuffle_buffer=0)
    parts: list[object] = [config, items.file, items.paths.data, catalog.fields]
    each = max(2, min(64, _PROBES_OF_FILES // len(items.files)))
    probes = [
        (number, int(offset))
        for number, (_, size, _) in enumerate(items.stamps)
        for offset in np.linspace(0, max(size - _PROBE, 0), each)
    ]
    for source in catalog.sources:
        parts += [source.path, source.chunk_sizes, source.values, source.texts.data]
        probes += _probes(source, max(2, _PROBES_OF_SOURCES // len(catalog.sources)))
    parts.append(np.array([size for _, size, _ in items.stamps]))
    parts += [_read(items.files[number], offset) for number, offset in probes]
    fingerprint, origin = digest(parts), digest([socket.gethostname(), ascii(items.files)])
    return Identity(fingerprint, origin, digest([fingerprint, ascii(items.stamps)]))


def digest(parts: Iterable[object]) -> str:
    result = hashlib.sha256()
    for part in parts:
        if isinstance(part, msgspec.Struct):
            part = msgspec.structs.astuple(part)
        if isinstance(part, list | tuple):
            part = digest(part)
        data = (
            np.ascontiguousarray(part).data
            if isinstance(part, np.ndarray)
            else ascii(part).encode()
        )
        result.update(hashlib.sha256(data).digest())
    return result.hexdigest()[:32]


def _probes(source: Source, count: int) -> list[tuple[int, int]]:
    """Places within the arrays themselves, so that small labels beside large images count too."""
    probes = []
    for spot in ((np.arange(count) + 0.5) / count * source.size).tolist():
        array, fraction = int(spot), spot % 1
        encoding = source.encodings[pick(source.encoding, array)]
        shape, address = picks(source.shape, array), pick(source.address, array)
        if encoding.route is Route.CONTIGUOUS:
            size = product(shape) * encoding.dtype.itemsize
            address += int(fraction * size) // _PROBE * _PROBE
        elif encoding.route in (Route.CHUNKS, Route.INFLATED) and product(shape):
            grid = zip(shape, picks(source.chunk, array), strict=True)
            cells = product([-(-extent // unit) for extent, unit in grid])
            address = max(int(source.chunk_offsets[address + int(fraction * cells)]), 0)
        probes.append((pick(source.holder, array), address))
    return list(dict.fromkeys(probes))


def _read(path: str, offset: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(os.pread(file.fileno(), _PROBE, offset)).digest()
