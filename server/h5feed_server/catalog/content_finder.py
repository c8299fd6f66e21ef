"""Finds what each field's table refers to: arrays, a sparse matrix, codes or a table.

It asks the formats what the objects mean, and makes them mean the same in all files.
"""

import functools
import glob
import posixpath
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import listing, quoted, suggestion
from h5feed_server.casts import can_hold
from h5feed_server.catalog import categories, defaults, tables
from h5feed_server.catalog.bounds import BoundsReader
from h5feed_server.catalog.columns import ColumnChooser, picked_column, table_column
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.dimensions import NamedAxis, named_axes
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.meanings import Meanings
from h5feed_server.catalog.samples import SAMPLE_KEYS
from h5feed_server.catalog.sparse import sparse_content
from h5feed_server.catalog.types import (
    element_of,
    has_opaque_values_of_several_sizes,
    opaque_as_bytes,
)
from h5feed_server.catalog.unpacking import unpacked, with_unpacking
from h5feed_server.catalog.values import Values, held_source
from h5feed_server.config.model import MAX_FIELDS, FieldConfig
from h5feed_server.formats.model import Kind, Meaning
from h5feed_server.ints import collapse
from h5feed_server.names import decode


class ContentFinder:
    """Finds the contents of one catalog's fields, and collects the warnings about them."""

    def __init__(self, finder: SourceFinder) -> None:
        self.warnings: list[str] = []
        self._finder, self._matches = finder, finder.matches

    def inferred(self, fields: Mapping[str, FieldConfig]) -> dict[str, Content]:
        """Of the arrays that an item holds, apart from those that its format gives no values."""
        found = self._finder.identify(list(map(Location.of, fields.values())))
        pairs = zip(fields.items(), found, strict=True)
        served = {name: config for (name, config), (_, first) in pairs if not first.problem}
        return self._contents(served or fields)

    def named(self, fields: Mapping[str, FieldConfig]) -> dict[str, Content]:
        """A glob gives a field for each of its matches, and a default adds `NAME_present`."""
        return self._contents(self.without_globs(fields))

    def without_globs(self, fields: Mapping[str, FieldConfig]) -> dict[str, FieldConfig]:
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
        [(location, first)] = self._finder.identify([Location.of(config)])
        paths = [config.path]
        if first.kind is Kind.ABSENT:
            found = {decode(path): kind for path, kind in self._finder.matching(location)}
            groups = [path for path, kind in found.items() if kind is Kind.GROUP]
            paths = [
                p for p in found if p not in groups and posixpath.basename(p) not in SAMPLE_KEYS
            ]
            if not paths:
                where = self._finder.place(location, 0)
                raise ConfigError(f"no array matches {where}; `h5feed inspect` shows what it holds")
            if groups:
                self.warnings.append(
                    f"the glob {quoted(config.path)} leaves out the groups {listing(groups)}; name "
                    "the arrays in them that you want"
                )
        for path in paths:
            yield posixpath.basename(path.rstrip("/")), replace(config, path=path)

    def _contents(self, fields: Mapping[str, FieldConfig]) -> dict[str, Content]:
        finder = self._finder
        stored = {name: field for name, field in fields.items() if not (field.csv or field.name)}
        found = finder.identify(list(map(Location.of, stored.values())))
        pairs = zip(stored.items(), found, strict=True)
        located = {name: self._behind(config, *first) for (name, config), first in pairs}
        finder.interpret(at for at, first in located.values() if first.format or at.unpack)
        # One pass over the files finds all the arrays that are read as they lie.
        finder.find(at for at, _ in located.values() if _is_read_in_place(finder.known(at)))
        columns, contents = tables.TableColumns(finder, fields.values()), {}
        for name, config in fields.items():
            if name in located:
                content = self._with_runs(self._stored(name, config, located[name][0]))
                content, flags = defaults.with_default(finder, name, content)
            else:
                content, flags = self._of_table(name, config, columns)
            contents[name] = content
            if flags and (flag_name := f"{name}_present") in fields:
                raise ConfigError(
                    f"the field {quoted(flag_name)} has a name that the default of {quoted(name)} "
                    "gives; choose another"
                )
            contents |= {flag_name: flags} if flags else {}
        return contents

    def _behind(
        self, config: FieldConfig, location: Location, first: Meaning
    ) -> tuple[Location, Meaning]:
        """The array that a name stands for, as a frame's does for the one with its columns."""
        path = first.parts.get("values") if first.kind is Kind.ARRAY else None
        if first.kind is Kind.FRAME:
            path = self._block_of(config, location, first)
        return self._finder.identify([location.member(path)])[0] if path else (location, first)

    def _block_of(self, config: FieldConfig, location: Location, frame: Meaning) -> str | None:
        homes = {column.name: column.member for column in frame.table}
        wanted = config.column_names or tuple(homes)
        blocks = {homes[name]: name for name in reversed(wanted) if name in homes}
        where = self._finder.place(location, 0)
        if len(blocks) > 1:
            raise ConfigError(
                f"{where} keeps the columns {listing(sorted(blocks.values()))} in separate "
                "blocks, by their types; give each type's columns a field of their own with "
                'column, or write the frame with format="table"'
            )
        if not blocks and homes:
            advice = suggestion(wanted[0], homes)
            raise ConfigError(f"{where} has no column {quoted(wanted[0])}; {advice}")
        return next(iter(blocks), None)

    def _stored(self, name: str, config: FieldConfig, location: Location) -> Content:
        meanings = self._finder.meanings(location)
        for array, meaning in meanings.present():
            if problem := meaning.problem or meaning.unpack_problem:
                raise ConfigError(f"{self._finder.place(location, array)} {problem}")
        if meanings.has(Kind.SPARSE):
            return sparse_content(self._finder, config, location)
        if not _is_read_in_place(meanings):
            self._check_as_stored(config, location)
        if meanings.has(Kind.CATEGORICAL):
            self._refuse(config, location, Kind.CATEGORICAL, "sparse", "unpack", "column", "units")
            return self._of_categorical(name, config, location, None)
        if not _is_read_in_place(meanings):
            self._refuse(config, location, Kind.NULLABLE, "sparse", "column", "units")
            return self._of_held(name, config, location)
        self._refuse(config, location, Kind.ARRAY, "sparse")
        if isinstance(config.column, str):
            columns = (table_column(meaning, config.column) for meaning in meanings.distinct)
            if any(column and column.categories is not None for column in columns):
                return self._of_categorical(name, config, location, config.column)
        content = self._of_arrays(config, location, meanings)
        return self._as_codes(name, content, location) if config.categorical else content

    def _refuse(self, config: FieldConfig, location: Location, kind: Kind, *keys: str) -> None:
        for key in config.given.intersection(keys):
            where = self._finder.place(location, 0)
            raise ConfigError(f"{where} is read as {kind.value}; remove {key}")

    def _of_arrays(self, config: FieldConfig, location: Location, meanings: Meanings) -> Content:
        finder, source = self._finder, self._finder.source(location)
        per_match = functools.partial(self._matches.per_item, source)
        if has_opaque_values_of_several_sizes(source):
            source, extents = opaque_as_bytes(source)
            dtype, shape = np.dtype(config.dtype or np.uint8), tuple(map(per_match, extents))
            return Content(config, source, dtype, shape, location, absent=per_match(source.absent))
        is_compound = any(encoding.dtype.names for encoding in source.encodings)
        is_labelled = any(meaning.columns for meaning in meanings.distinct)
        member = None if is_labelled and not is_compound else config.column
        content = Content(config, source, source.encodings[0].dtype, (), location, member=member)
        content = with_unpacking(content, meanings, functools.partial(finder.place, location))
        # Where only codes or unpacked values are served, the arrays may differ in type.
        served = replace(config, dtype=content.dtype.name) if content.unpacking else config
        served = replace(config, dtype=None) if config.categorical else served
        alike = replace(source, encodings=source.encodings[:1]) if config.categorical else source
        dtype, inner = element_of(served, member, self._matches, alike)
        padded = [m.shape if m.shape and not m.empty else None for m in meanings.distinct]
        extents = tuple(
            collapse(np.maximum(extent, meanings.each([s[axis] if s else 0 for s in padded])))
            for axis, extent in enumerate(source.shape)
        )
        chooser, extents = ColumnChooser(finder, location, config, meanings), (*extents, *inner)
        chooser.check_legend(member)
        if isinstance(member, str):
            choice = chooser.of_block(member, extents)
        else:
            chooser.check_table()
            choice = None if is_compound else chooser.of_axis(extents)
        if choice and not choice.fault:
            extents = (*extents[: choice.axis], len(choice.names), *extents[choice.axis + 1 :])
        absent = source.absent | source.by_encoding(
            [
                isinstance(member, str) and member not in (e.dtype.names or ())
                for e in source.encodings
            ]
        )
        return content._replace(
            dtype=dtype,
            shape=tuple(map(per_match, extents)),
            columns=choice,
            axes=self._axes(location, meanings),
            absent=per_match(absent),
            empty=per_match(meanings.each([meaning.empty for meaning in meanings.distinct])),
            short=per_match(meanings.each([bool(shape) for shape in padded])),
        )

    def _axes(self, location: Location, meanings: Meanings) -> tuple[NamedAxis, ...]:
        """A field with files of its own, such as a target, runs the way that the others do."""
        known = self._finder.directions
        others = {name: way for name, (files, way) in known.items() if files != location.files}
        axes = named_axes(meanings, functools.partial(self._finder.place, location), others)
        for axis in filter(lambda axis: axis.name and axis.direction, axes):
            known.setdefault(axis.name, (location.files, axis.direction))
        return axes

    def _as_codes(self, name: str, content: Content, location: Location) -> Content:
        """Labels the values that the arrays would give without `categorical`."""
        config, choice = content.config, content.columns
        assert not isinstance(content.member, tuple)
        values = self._finder.values(location, content.member)
        whole = values.labels is not None or values.data.dtype.kind != "f"
        if content.unpacking:
            index = [None] * len(values.shape)
            values = values._replace(data=unpacked(values, content.unpacking, index))
        if choice and config.column and not content.member:
            values = picked_column(values, choice)
        else:
            self._check_as_stored(config, location, content.axes)
        coded = categories.categories_of(values)
        if content.unpacking and whole and not np.any(np.mod(coded.labels or (), 1)):
            coded = coded._replace(labels=tuple(map(int, coded.labels or ())))
        return self._of_codes(name, config, location, coded)

    def _check_as_stored(
        self, config: FieldConfig, location: Location, axes: Sequence[NamedAxis] = ()
    ) -> None:
        """What the catalog holds is not rearranged, so only its rows may differ in order."""
        in_rows = config.has_rows and self._finder.config.sample == "row"
        own = [m.columns for _, m in self._finder.meanings(location).present() if m.columns]
        moved = {n for n, axis in enumerate(axes) if np.any(axis.flipped) or axis.fault}
        moved |= {names.axis for names in own if names.digest != own[0].digest}
        if moved - ({config.axis, config.axis + len(axes)} if in_rows else set()):
            raise ConfigError(
                f"{self._finder.place(location, 0)} has its columns or coordinates in an order "
                "that differs between the files, and codes and masked values are not aligned; "
                "remove categorical, or write the files alike"
            )

    def _of_categorical(
        self, name: str, config: FieldConfig, location: Location, column: str | None
    ) -> Content:
        """Stored codes. With `column`, those of one column of a table."""
        finder, meanings = self._finder, self._finder.meanings(location)
        place, usual = functools.partial(finder.place, location), np.dtype(np.int64)
        present = [None if m.kind is Kind.ABSENT else m for m in meanings.distinct]
        owners = [table_column(m, column) if m and column else m for m in present]
        if all(owner.categories is not None for owner in owners if owner):
            codes = finder.values(location, column)
            lists = [owner.categories if owner else None for owner in owners]
            values = categories.stored_categorical(codes, lists, meanings.of_array, place)
            if any(meaning.keeps_type for meaning in meanings.distinct):
                fits = can_hold(len(values.labels or (0,)) - 1, codes.data.dtype)
                usual = codes.data.dtype if fits else usual
        elif column:
            raise ConfigError(
                f"the column {quoted(column)} of {place(0)} has categories in only some files; "
                "store it alike in all"
            )
        else:  # A writer may turn text into a categorical only where some of it repeats.
            values = categories.categories_of(finder.values(location, decoded=True))
        return self._of_codes(name, config, location, values, usual.name)

    def _of_held(self, name: str, config: FieldConfig, location: Location) -> Content:
        """Arrays with masks, and characters. The catalog holds what they come to."""
        values, where = self._finder.values(location), self._finder.place(location, 0)
        characters = any(meaning.characters for meaning in self._finder.meanings(location).distinct)
        dataset = self._finder.config
        in_rows = config.per_item or config.key or (config.has_rows and dataset.sample == "row")
        if characters and not in_rows and (values.sizes <= 1).all() and not np.any(values.absent):
            values = values._replace(shape=())  # A single string is no list.
        if config.categorical:
            return self._of_codes(name, config, location, categories.categories_of(values))
        text = values.labels is not None
        if text and config.dtype not in (None, "str"):
            raise ConfigError(
                f"{where} is text, which cannot be cast to {config.dtype}; remove dtype, or set "
                "unpack = false for what is stored"
            )
        content = self._held(config, location, values, text)
        if text:
            return content
        exact = content.dtype.kind not in "iu" or np.abs(values.data).max(initial=0) <= 2**53
        dtype = np.result_type(content.dtype, np.float32) if exact else content.dtype
        return content._replace(dtype=np.dtype(config.dtype or dtype).newbyteorder("="))

    def _held(self, config: FieldConfig, location: Location, values: Values, text: bool) -> Content:
        path, attr, opened = location.array.path, location.array.attr, self._finder.opened(location)
        source = held_source(values, path, attr, opened, text)
        *shape, absent = (self._matches.per_item(source, n) for n in (*source.shape, values.absent))
        dtype = source.encodings[0].dtype
        return Content(config, source, dtype, tuple(shape), values=values, absent=absent)

    def _of_codes(
        self, name: str, config: FieldConfig, at: Location, values: Values, usual: str = "int64"
    ) -> Content:
        values, dtype, code = self._coded(name, config, values, usual)
        content = self._held(config, at, values, text=False)
        return content._replace(dtype=dtype, categories=tuple(values.labels or ()), default=code)

    def _coded(
        self, name: str, config: FieldConfig, values: Values, usual: str
    ) -> tuple[Values, np.dtype[np.generic], int | None]:
        """The codes among the field's categories, their type, and the code of its default."""
        labels = tuple(values.labels or ())
        if isinstance(config.categorical, tuple):
            labels = config.categorical
            self.warnings += categories.unlisted(name, values, labels)
        labels, code = defaults.default_code(name, config, labels)
        values = categories.relabelled(values, labels)
        dtype = np.dtype(config.dtype if config.dtype not in (None, "str") else usual)
        extremes = np.array([values.data.min(initial=min(code or 0, 0)), max(len(labels) - 1, 0)])
        if (extremes.astype(dtype) != extremes).any():
            raise ConfigError(
                f"the codes of {quoted(name)} run from {extremes[0]} to {extremes[1]}, which "
                f'{dtype} cannot hold; remove dtype, or set it to "int64"'
            )
        return values, dtype.newbyteorder("="), code

    def _of_table(
        self, name: str, config: FieldConfig, columns: tables.TableColumns
    ) -> tuple[Content, Content | None]:
        """The field, and the one that says where it has its default."""
        content, given = columns.content(config)
        assert content.values
        if config.categorical:
            values = categories.categories_of(content.values)
            values, dtype, code = self._coded(name, config, values, "int64")
            content = tables.held_column(self._finder, config, values, content.table, text=False)
            labels = tuple(values.labels or ())
            content = content._replace(dtype=dtype, categories=labels, default=code)
        if given is None:
            return content, None
        return defaults.with_default_cells(self._finder, name, content, given)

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


def _is_read_in_place(meanings: Meanings) -> bool:
    """Whether the objects are arrays whose elements become values on their way to a batch."""
    others = meanings.has(Kind.SPARSE, Kind.CATEGORICAL, Kind.NULLABLE)
    return not (others or any(meaning.characters for meaning in meanings.distinct))
