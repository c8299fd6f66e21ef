"""Finds what each field's table refers to: arrays, a sparse matrix, a categorical or a table."""

import glob
import posixpath
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import listing, quoted
from h5feed_server.catalog import categories, matrices, tables
from h5feed_server.catalog.bounds import BoundsReader
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.model import Source, Unpacking
from h5feed_server.catalog.samples import SAMPLE_KEYS
from h5feed_server.catalog.types import (
    element_of,
    has_opaque_values_of_several_sizes,
    opaque_as_bytes,
)
from h5feed_server.catalog.values import Values, held_source
from h5feed_server.config.model import MAX_FIELDS, FieldConfig
from h5feed_server.index.model import hdf5_path, place
from h5feed_server.index.outlines import ObjectKind, PackingQuery, displaced_path
from h5feed_server.ints import collapse
from h5feed_server.names import decode

_MATRICES = (ObjectKind.CSR, ObjectKind.CSC, ObjectKind.TENX)
_NO_DATA = (ObjectKind.GROUP, ObjectKind.DIMENSION, ObjectKind.ABSENT)


class ContentFinder:
    """Finds the contents of one catalog's fields, and collects the warnings about them."""

    def __init__(self, finder: SourceFinder) -> None:
        self.warnings: list[str] = []
        self._finder, self._matches = finder, finder.matches

    def inferred(self, fields: Mapping[str, FieldConfig]) -> dict[str, Content]:
        """Of fields that are known to be arrays. Only codes are not served as they lie."""
        locations = {name: Location.of(config) for name, config in fields.items()}
        self._finder.find(locations.values())
        outlines = self._finder.identify(list(locations.values()))
        return {
            name: self._stored(name, config, locations[name], outline.kind)
            if outline.kind is ObjectKind.CODES
            else self._of_arrays(config, locations[name])
            for (name, config), (_, outline) in zip(fields.items(), outlines, strict=True)
        }

    def named(self, fields: Mapping[str, FieldConfig]) -> dict[str, Content]:
        """A glob gives a field for each of its matches."""
        fields = self._without_globs(fields)
        stored = {name: field for name, field in fields.items() if not (field.csv or field.name)}
        found = self._finder.identify(list(map(Location.of, stored.values())))
        objects = {}
        for name, (location, outline) in zip(stored, found, strict=True):
            kind = ObjectKind.ARRAY if location.array.attr else outline.kind
            if kind is ObjectKind.DISPLACED:
                location = location.at(displaced_path(location.array.path))
            objects[name] = location, kind
        groups = (*_MATRICES, ObjectKind.CATEGORICAL)
        self._finder.find(location for location, kind in objects.values() if kind not in groups)
        columns = tables.TableColumns(self._finder, fields.values())
        return {
            name: self._stored(name, config, *objects[name])
            if name in objects
            else self._of_table(name, config, columns)
            for name, config in fields.items()
        }

    def _without_globs(self, fields: Mapping[str, FieldConfig]) -> dict[str, FieldConfig]:
        result: dict[str, FieldConfig] = {}
        for name, config in fields.items():
            listed = name == config.path and glob.has_magic(name)
            for field_name, table in self._matching(config) if listed else [(name, config)]:
                if result.setdefault(field_name, table) != table:
                    raise ConfigError(
                        f"the fields {quoted(result[field_name].path)} and {quoted(table.path)} "
                        'end alike; name them, as in { x = "a/v", y = "b/v" }'
                    )
        if len(result) > MAX_FIELDS:
            raise ConfigError(f"the globs match more than {MAX_FIELDS} fields; narrow them")
        return result

    def _matching(self, config: FieldConfig) -> Iterator[tuple[str, FieldConfig]]:
        [(_, outline)] = self._finder.identify([Location.of(config)])
        found = {decode(path): kind for path, kind in outline.matches}
        paths = [
            path
            for path, kind in found.items()
            if kind not in _NO_DATA and posixpath.basename(path) not in SAMPLE_KEYS
        ]
        if outline.kind is not ObjectKind.ABSENT:
            paths = [config.path]
        elif not paths:
            where = place(
                self._finder.files[0].name, hdf5_path(self._matches.paths[0], config.path)
            )
            raise ConfigError(f"no array matches {where}; `h5feed inspect` shows what it holds")
        elif groups := [path for path, kind in found.items() if kind is ObjectKind.GROUP]:
            self.warnings.append(
                f"the glob {quoted(config.path)} leaves out the groups {listing(groups)}; name "
                "the arrays in them that you want"
            )
        for path in paths:
            yield posixpath.basename(path.rstrip("/")), msgspec.structs.replace(config, path=path)

    def _stored(
        self, name: str, config: FieldConfig, location: Location, kind: ObjectKind
    ) -> Content:
        if kind in _MATRICES:
            return matrices.sparse_content(self._finder, config, location)
        if kind in (ObjectKind.CATEGORICAL, ObjectKind.CODES):
            codes = location if kind is ObjectKind.CODES else location.member("codes")
            source = self._finder.source(codes)
            self._refuse(config, source, kind, "sparse", "unpack", "column")
            values = categories.stored_categorical(self._finder, location, codes)
            default = source.encodings[0].dtype.name if kind is ObjectKind.CODES else "int64"
            return self._with_runs(self._of_codes(name, config, source, values, default))
        content = self._of_arrays(config, location)
        self._refuse(config, content.source, ObjectKind.ARRAY, "sparse")
        if kind is ObjectKind.DIMENSION:
            raise ConfigError(
                f"{self._matches.place(content.source, 0)} is {kind.value}, so {quoted(name)} "
                "would hold only fill values; name a variable instead"
            )
        if not config.attr:
            categories.check_raw_codes(self._finder, name, location)
            matrices.check_genes(self._finder, location)
        if config.categorical:
            assert not isinstance(config.column, tuple)
            values = categories.categories_of(self._finder.values(location, config.column))
            content = self._of_codes(name, config, content.source, values)
        if config.unpack:
            content = content._replace(unpacking=self._unpacking(content, location))
        return self._with_runs(content)

    def _refuse(self, config: FieldConfig, source: Source, kind: ObjectKind, *keys: str) -> None:
        for key in config.given.intersection(keys):
            raise ConfigError(
                f"{self._matches.place(source, 0)} is read as {kind.value}; remove {key}"
            )

    def _of_arrays(self, config: FieldConfig, location: Location) -> Content:
        source, served = self._finder.source(location), config
        if config.unpack and not source.holds_only("iuf"):
            where = self._matches.place(source, 0)
            raise ConfigError(f"{where} is not an array of plain numbers; remove unpack")
        if has_opaque_values_of_several_sizes(source):
            source, extents = opaque_as_bytes(source)
            shape = [self._matches.per_item(source, extent) for extent in extents]
            return Content(config, source, np.dtype(config.dtype or np.uint8), (*shape,), location)
        if config.categorical:
            served = msgspec.structs.replace(config, dtype=None)
        elif config.unpack:
            served = msgspec.structs.replace(config, dtype=config.dtype or "float32")
        # The arrays of a categorical field may differ in type, since only their codes are served.
        alike = msgspec.structs.replace(source, encodings=source.encodings[:1])
        dtype, inner = element_of(served, self._matches, alike if config.categorical else source)
        shape = [self._matches.per_item(source, extent) for extent in source.shape]
        return Content(config, source, dtype, (*shape, *inner), location)

    def _of_codes(
        self, name: str, config: FieldConfig, like: Source, values: Values, default: str = "int64"
    ) -> Content:
        labels = values.labels or ()
        if isinstance(config.categorical, tuple):
            labels = config.categorical
            self.warnings += categories.unlisted(name, values, labels)
        values = categories.relabelled(values, labels)
        dtype = np.dtype(config.dtype if config.dtype not in (None, "str") else default)
        extremes = np.array([values.data.min(initial=0), max(len(labels) - 1, 0)])
        if (extremes.astype(dtype) != extremes).any():
            raise ConfigError(
                f"the codes of {quoted(name)} run from {extremes[0]} to {extremes[1]}, which "
                f'{dtype} cannot hold; remove dtype, or set it to "int64"'
            )
        source = held_source(values, like.path, like.attr, like.opened, text=False)
        shape = tuple(self._matches.per_item(source, extent) for extent in source.shape)
        native = dtype.newbyteorder("=")
        return Content(config, source, native, shape, values=values, categories=tuple(labels))

    def _of_table(self, name: str, config: FieldConfig, columns: tables.TableColumns) -> Content:
        content = columns.content(config)
        if not config.categorical:
            return content
        assert content.values
        codes = self._of_codes(
            name, config, content.source, categories.categories_of(content.values)
        )
        return codes._replace(table=content.table)

    def _unpacking(self, content: Content, location: Location) -> Unpacking:
        runs = self._finder.ask(location, PackingQuery(location.array.path))
        packings = [packing for run in runs for packing in run]
        most = max(len(packing.missing) for packing in packings)
        where = self._matches.place(content.source, 0)
        if most and content.dtype.kind not in "fc":
            raise ConfigError(
                f"{where} has a fill value, which unpack gives as NaN, and {content.dtype} has "
                "none; remove dtype"
            )
        dtypes = [encoding.dtype for encoding in content.source.encodings]
        spans = np.array([256.0**dtype.itemsize * (dtype.kind == "i") for dtype in dtypes])
        unsigned = np.array([packing.unsigned for packing in packings])
        return Unpacking(
            single=all(packing.single for packing in packings),
            wrap=unsigned * spans[content.source.encoding],
            scale=np.array([packing.scale for packing in packings]),
            offset=np.array([packing.offset for packing in packings]),
            missing=np.array([(*packing.missing, *[np.nan] * most)[:most] for packing in packings]),
        )

    def _with_runs(self, content: Content) -> Content:
        config, source = content.config, content.source
        if not config.ragged:
            return content
        rank, where = len(source.shape), self._matches.place(source, 0)
        if source.encodings[0].variable:
            raise ConfigError(f"{where} holds values that vary in length already; remove ragged")
        if not -rank <= config.axis < rank or (rank < len(content.shape) and config.axis < 0):
            raise ConfigError(f"{where} has {rank} axes to cut, so axis cannot be {config.axis}")
        axis = config.axis % rank
        pieces = BoundsReader(self._finder, source, content.shape[axis]).pieces(config.ragged)
        shape = (*content.shape[:axis], collapse(pieces.count), *content.shape[axis + 1 :])
        return content._replace(shape=shape, pieces=pieces)
