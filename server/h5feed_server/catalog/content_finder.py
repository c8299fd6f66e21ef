"""Finds what each field's table refers to: arrays, a sparse matrix, a categorical or a table.

Labels get codes that mean the same in every file, and the sparse matrices of a field must agree in
themselves and with each other.
"""

import glob
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, quoted
from h5feed_server.catalog import tables
from h5feed_server.catalog.bounds import BoundsReader, Pieces
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.model import Source
from h5feed_server.catalog.samples import SAMPLE_KEYS
from h5feed_server.catalog.types import (
    element_of,
    has_opaque_values_of_several_sizes,
    opaque_as_bytes,
)
from h5feed_server.catalog.values import Values, held_source
from h5feed_server.config.model import MAX_FIELDS, FieldConfig, Label
from h5feed_server.index.model import hdf5_path, place
from h5feed_server.index.outlines import ObjectKind, Outline, PackingQuery, displaced_path
from h5feed_server.ints import broadcast, collapse, expand, pick
from h5feed_server.kernels.arithmetic import Unpacking
from h5feed_server.names import decode

_MATRICES = (ObjectKind.CSR, ObjectKind.CSC, ObjectKind.TENX)
_NO_DATA = (ObjectKind.GROUP, ObjectKind.DIMENSION, ObjectKind.ABSENT)
_ALIGN_GENES = (
    "give all files the same genes in the same order, as anndata.concat does, or serve them as "
    "separate datasets"
)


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
            return sparse_content(self._finder, config, location)
        if kind in (ObjectKind.CATEGORICAL, ObjectKind.CODES):
            codes = location if kind is ObjectKind.CODES else location.member("codes")
            source = self._finder.source(codes)
            self._refuse(config, source, kind, "sparse", "unpack", "column")
            values = stored_categorical(self._finder, location, codes)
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
            check_raw_codes(self._finder, name, location)
            check_genes(self._finder, location)
        if config.categorical:
            assert not isinstance(config.column, tuple)
            values = categories_of(self._finder.values(location, config.column))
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
            self.warnings += unlisted(name, values, labels)
        values = relabelled(values, labels)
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
        codes = self._of_codes(name, config, content.source, categories_of(content.values))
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
        return Unpacking.of(
            [packing.scale for packing in packings],
            [packing.offset for packing in packings],
            single=all(packing.single for packing in packings),
            wrap=unsigned * spans[content.source.encoding],
            missing=[packing.missing for packing in packings],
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
        shape = (*content.shape[:axis], collapse(pieces.counts), *content.shape[axis + 1 :])
        return content._replace(shape=shape, pieces=pieces)


def stored_categorical(finder: SourceFinder, location: Location, codes: Location) -> Values:
    """Stored codes, labelled by the categories that all files store alike or by their union."""
    source, values = finder.source(codes), finder.values(codes)
    lists = [tuple(map(_label, outline.categories)) for outline in finder.outlines(location)]
    # `pack` writes codes in the type that their field had, which may be a float or a bool.
    if values.labels is not None or (values.data.dtype.kind == "f" and (values.data % 1).any()):
        raise ConfigError(f"{finder.matches.place(source, 0)} must hold integers; write it again")
    if values.data.dtype.kind != "i":
        values = values._replace(data=values.data.astype(np.int64))
    counts = np.array(list(map(len, lists)))
    wrong = (values.data < -1) | (values.data >= np.repeat(counts, values.sizes))
    if wrong.any():
        array, entry = values.array_at(at := int(wrong.argmax()))
        raise DataError(
            f"entry {entry} of {finder.matches.place(source, array)} is {values.data[at]}, but "
            f"there are {counts[array]} categories; write the file again"
        )
    if len(set(lists)) == 1:
        return values._replace(labels=lists[0])
    labels = _sorted(set[Label]().union(*lists))
    numbers = {label: number for number, label in enumerate(labels)}
    # Each list is led by an entry for the missing value, which its code of -1 then reaches.
    table = np.array([n for listed in lists for n in (-1, *map(numbers.__getitem__, listed))])
    zeros = np.repeat(np.cumsum(counts + 1) - counts, values.sizes)
    return values._replace(data=table[zeros + values.data], labels=labels)


def categories_of(values: Values) -> Values:
    """Text or numbers, labelled by the distinct ones in order. Empty text and NaN are missing."""
    if values.labels is None:
        distinct, codes = np.unique(values.data, return_inverse=True)
        values = values._replace(data=codes, labels=distinct.tolist())
    return relabelled(values, _sorted({label for label in values.labels or () if _is_given(label)}))


def relabelled(values: Values, categories: Sequence[Label]) -> Values:
    """The codes of the same labels among these categories, in the smallest type that holds them."""
    numbers = {label: number for number, label in enumerate(categories)}
    codes = [*(numbers.get(label, -1) for label in values.labels or ()), -1]
    table = np.array(codes, np.min_scalar_type(-len(categories) - 1))
    return values._replace(data=table[values.data], labels=tuple(categories))


def unlisted(name: str, values: Values, categories: Sequence[Label]) -> list[str]:
    """The warning for labels that a fixed list of categories lacks."""
    labels, listed = values.labels or (), set(categories)
    used = np.flatnonzero(np.bincount(values.data.astype(np.int64) + 1)[1:]).tolist()
    if lacking := [labels[code] for code in used if labels[code] not in listed]:
        return [
            f"the categories of {quoted(name)} lack {listing(lacking)}, which therefore get the "
            "code -1; add them to categorical, or drop their samples with where"
        ]
    return []


def check_raw_codes(finder: SourceFinder, name: str, location: Location) -> None:
    """Refuses a field that reads the raw codes of categoricals that differ."""
    parent, _, last = location.array.path.rstrip("/").rpartition("/")
    source = finder.source(location)
    if last != "codes" or source.size == 1:
        return
    group = location.at(parent or ("/" if source.per_file else "."))
    [(_, first)] = finder.identify([group])
    outlines = finder.outlines(group) if first.kind is ObjectKind.CATEGORICAL else []
    for array, outline in enumerate(outlines):
        if outline.kind is ObjectKind.CATEGORICAL and outline.categories != outlines[0].categories:
            raise ConfigError(
                f"the codes of {quoted(name)} mean one thing in {finder.matches.place(source, 0)} "
                f"and another in {finder.matches.place(source, array)}, whose categories differ; "
                'leave "/codes" off the path, and they mean the same in all'
            )


def _label(stored: Any) -> Label:
    return decode(stored) if isinstance(stored, bytes) else stored


def _is_given(label: Label) -> bool:
    return label != "" and not (isinstance(label, float) and math.isnan(label))


def _sorted(labels: set[Label]) -> tuple[Label, ...]:
    return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))


def sparse_content(finder: SourceFinder, config: FieldConfig, location: Location) -> Content:
    matches, outlines = finder.matches, finder.outlines(location)
    _check_alike(finder, location, outlines)
    for key in config.given & {"ragged", "unpack", "column", "categorical", "axis"}:
        raise ConfigError(f"{_place(finder, location, 0)} is a sparse matrix; remove {key}")
    members = [location.member(name) for name in ("data", "indices", "indptr")]
    finder.find(members)
    data, indices, pointers = map(finder.source, members)
    for source, kinds in ((data, "biufc"), (indices, "iu"), (pointers, "iu")):
        if not source.holds_only(kinds) or len(source.shape) != 1:
            raise ConfigError(
                f"{matches.place(source, 0)} is not the flat array of numbers that a sparse "
                "matrix has there; write the matrix again"
            )
    rows = np.array([outline.shape[0] for outline in outlines])
    _check_length(finder, indices, broadcast(data.shape[0], data.size), "one for each value")
    _check_length(finder, pointers, rows + 1, "one more than the matrix has rows")
    bounds = _bounds(finder, members[2], broadcast(data.shape[0], data.size))
    first = matches.per_item(data, collapse(rows.cumsum() - rows))
    count = matches.per_item(data, collapse(rows))
    dtype, shape = element_of(config, matches, data).dtype, (count, outlines[0].shape[1])
    return Content(config, data, dtype, shape, pieces=Pieces(bounds, first, count), indices=indices)


def check_genes(finder: SourceFinder, location: Location) -> None:
    """Refuses dense AnnData matrices whose columns have different names."""
    parent, name = posixpath.split(location.array.path.rstrip("/"))
    if posixpath.basename(parent) == "layers":
        parent, name = posixpath.dirname(parent), "X"
    if name != "X" or finder.source(location).size == 1:
        return
    [(_, var)] = finder.identify([location.at(posixpath.join(parent, "var"))])
    if var.kind is ObjectKind.GROUP:
        _check_same_genes(finder, location, finder.outlines(location))


def _check_alike(finder: SourceFinder, location: Location, outlines: list[Outline]) -> None:
    first = outlines[0]
    for array, outline in enumerate(outlines):
        if outline.kind is ObjectKind.CSC:
            raise ConfigError(
                f"{_place(finder, location, array)} is a CSC matrix, in which each row is spread "
                "over the whole file; write it as CSR, as after `adata.X = adata.X.tocsr()`"
            )
        if not outline.shape:
            raise ConfigError(
                f"{_place(finder, location, array)} is {outline.kind.value} but "
                f"{_place(finder, location, 0)} is {first.kind.value}; store them alike"
            )
        if outline.shape[1] != first.shape[1]:
            raise ConfigError(
                f"{_place(finder, location, array)} has {outline.shape[1]} genes or columns but "
                f"{_place(finder, location, 0)} has {first.shape[1]}; {_ALIGN_GENES}"
            )
    _check_same_genes(finder, location, outlines)


def _check_same_genes(finder: SourceFinder, location: Location, outlines: list[Outline]) -> None:
    named = [(array, outline.genes) for array, outline in enumerate(outlines) if outline.genes]
    for array, genes in named:
        if genes != named[0][1]:
            raise ConfigError(
                f"the genes of {_place(finder, location, array)} differ from those of "
                f"{_place(finder, location, named[0][0])}, so a column would mean different "
                f"things; {_ALIGN_GENES}"
            )


def _check_length(finder: SourceFinder, source: Source, wanted: Indices, reason: str) -> None:
    if (unequal := wanted != source.shape[0]).any():
        array = int(unequal.argmax())
        raise DataError(
            f"{finder.matches.place(source, array)} has {pick(source.shape[0], array)} entries "
            f"and needs {wanted[array]}, {reason}; write the matrix again"
        )


def _bounds(finder: SourceFinder, location: Location, stored: Indices) -> Indices:
    """The row pointers of all matrices as one, given how many values each matrix stores."""
    values = finder.values(location)
    pointers, (owner, number) = values.data.astype(np.int64), expand(values.sizes)
    closing, total = number == values.sizes[owner] - 1, stored[owner]
    faults = {
        "must be 0": (number == 0) & (pointers != 0),
        "reaches past the last value": pointers > total,
        "is less than the one before it": (number > 0) & (pointers < np.roll(pointers, 1)),
        "leaves the last values out": closing & (pointers < total),
    }
    for fault, wrong in faults.items():
        if wrong.any():
            array, entry = values.array_at(at := int(wrong.argmax()))
            raise DataError(
                f"entry {entry} of {finder.matches.place(finder.source(location), array)} is "
                f"{pointers[at]}, which {fault}, in a matrix of {stored[array]} values; write "
                "the matrix again"
            )
    return np.append((pointers + (stored.cumsum() - stored)[owner])[~closing], stored.sum())


def _place(finder: SourceFinder, location: Location, array: int) -> str:
    matches, path = finder.matches, location.array
    file = array if path.per_file else pick(matches.file, array)
    item = "/" if path.per_file else matches.paths[array]
    return place(finder.paired(location)[file].name, hdf5_path(item, path.path))
