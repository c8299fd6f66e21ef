"""The digests by which a client recognises a dataset again, and the probes that they rest on."""

import hashlib
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_protocol.messages import DataIdentity
from h5feed_protocol.urls import shown
from h5feed_server.catalog.model import Catalog, Source
from h5feed_server.config.model import FieldConfig
from h5feed_server.index.chunks import grid_of
from h5feed_server.index.model import Route
from h5feed_server.ints import pick, picks, product
from h5feed_server.store import local
from h5feed_server.store.local import PROBE_SIZE
from h5feed_server.store.overlap import overlapped

_PROBES_OF_ARRAYS = 512
_INCIDENTAL_KEYS = {"files", "csv", "shuffle_buffer", "shuffle_plan", "expose"}
"""They say where the data lies, or how it is served, and not what a sample is."""


class Identity(NamedTuple):
    """The digests of `Opened`, whose docstrings say what each is equal for."""

    fingerprint: str
    origin: str
    stamp: str
    keys: str


def with_probes(catalog: Catalog) -> Catalog:
    """Adds checksums from within the arrays, so that small labels beside large images count too."""
    versions = catalog.items.versions
    offsets: dict[int, dict[int, None]] = defaultdict(dict)
    for source in catalog.sources:
        for file, offset in _places(source, max(2, _PROBES_OF_ARRAYS // len(catalog.sources))):
            if not versions[file].url:
                offsets[file][offset] = None

    def probe(file: int) -> dict[int, int]:
        return dict(
            zip(offsets[file], local.probe(versions[file].name, offsets[file]), strict=True)
        )

    probes = dict(zip(offsets, overlapped(probe, list(offsets)), strict=True))
    return msgspec.structs.replace(catalog, probes=probes)


def identify(catalog: Catalog, code: str = "") -> Identity:
    """The fingerprint covers the config, the code, the layout, attributes and some of the bytes."""
    items = catalog.items
    # Copies lie at other paths, and the files' contents are covered below.
    config = msgspec.structs.replace(
        catalog.config, files=(), fields=None, shuffle_buffer=0, shuffle_plan="auto", segments=None
    )
    config = msgspec.structs.replace(config, expose=())  # `expose` changes no batch.
    parts: list[object] = [config, code, items.file, items.paths.data, catalog.fields]
    parts += [items.match, catalog.kept, catalog.foreground]
    for source in catalog.sources:
        parts += [source.path, source.chunk_sizes, source.values, source.texts.data]
    parts += [ascii([(file.size, file.content) for file in items.versions]), ascii(catalog.probes)]
    fingerprint = digest(parts)
    origin = digest([socket.gethostname(), ascii([file.name for file in items.versions])])
    times = ascii([file.mtime for file in items.versions])
    return Identity(
        fingerprint, origin, digest([fingerprint, times]), digest([_given(catalog.config)])
    )


def _given(value: object) -> object:
    """A table without the keys that have their default, so that new keys leave its digest alone."""
    if isinstance(value, FieldConfig) and (value.files or value.csv):
        # Of a field's own files, the names count and the folders do not.
        names = [shown(path).rpartition("/")[2] for path in value.files or [value.csv or ""]]
        return names, _given_keys(value)
    if isinstance(value, msgspec.Struct):
        return _given_keys(value)
    if isinstance(value, dict):
        return [(key, _given(value[key])) for key in sorted(value)]
    return list(map(_given, value)) if isinstance(value, list | tuple) else value


def _given_keys(table: msgspec.Struct) -> object:
    keys = (key for key in msgspec.structs.fields(table) if key.name not in _INCIDENTAL_KEYS)
    values = ((key, getattr(table, key.name)) for key in keys)
    return _given({key.name: value for key, value in values if not _is_default(value, key.default)})


def _is_default(value: object, default: object) -> bool:
    return value == {} or (type(value) is type(default) and value == default)


def data_identity(catalog: Catalog) -> DataIdentity:
    """Saved states rely on these digests. They cover the items' files, and no field."""
    items = catalog.items
    files = [items.versions[file] for file in dict.fromkeys(np.ravel(items.file).tolist())]
    kept = catalog.kept.rows if catalog.kept else None
    return DataIdentity(
        digest([ascii([file.size for file in files]), catalog.bounds, items.paths.data, kept]),
        digest([ascii([file.content for file in files])]),
        digest([ascii([file.name.rpartition("/")[2] for file in files])]),
        any(file.url for file in files),
    )


def digest(parts: Iterable[object]) -> str:
    result = hashlib.sha256()
    for part in parts:
        if isinstance(part, msgspec.Struct):
            part = msgspec.structs.astuple(part)
        if isinstance(part, dict):
            part = list(part.items())
        if isinstance(part, list | tuple):
            part = digest(part)
        data = (
            np.ascontiguousarray(part).data
            if isinstance(part, np.ndarray)
            else ascii(part).encode()
        )
        result.update(hashlib.sha256(data).digest())
    return result.hexdigest()[:32]


def _places(source: Source, count: int) -> Iterator[tuple[int, int]]:
    """Files and offsets that are spread evenly over a source's data."""
    for spot in ((np.arange(count) + 0.5) / count * source.size).tolist():
        array, fraction = int(spot), spot % 1
        encoding = source.encodings[pick(source.encoding, array)]
        shape, address = picks(source.shape, array), pick(source.address, array)
        if encoding.route is Route.CONTIGUOUS:
            size = product(shape) * encoding.dtype.itemsize
            address += int(fraction * size) // PROBE_SIZE * PROBE_SIZE
        elif encoding.indexed and product(shape):
            cells = product(grid_of(shape, picks(source.chunk, array)))
            address = max(int(source.chunk_offsets[address + int(fraction * cells)]), 0)
        elif encoding.route is Route.ATTRIBUTE:
            continue
        yield pick(source.holder, array), address
