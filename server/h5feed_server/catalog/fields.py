"""Works out a field's geometry for all its items at once, or says which does not fit."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted
from h5feed_server.casts import can_hold
from h5feed_server.catalog.columns import ColumnChoice
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.crops import cropped_axes, scales_of
from h5feed_server.catalog.dimensions import NamedAxis
from h5feed_server.catalog.locators import Locator
from h5feed_server.catalog.model import (
    Cut,
    Gaps,
    ImageForm,
    ItemTable,
    ResolvedField,
    Runs,
    Source,
    SparseMatrix,
)
from h5feed_server.config.model import DatasetConfig
from h5feed_server.config.selection import (
    AxisTerm,
    Term,
    list_leads,
    parse_selection,
    terms_by_axis,
)
from h5feed_server.ints import Ints, collapse, equals, largest, pick, sliced, smallest
from h5feed_server.kernels.arithmetic import Alignment

_RUN = -1
"""Stands for the axis along which the rows of a ragged field differ in length."""
_AS_SEGMENTS = 'to cut that axis, make each run an item with segments and sample = "item"'


class FieldResolver:
    """Checks one field of the config against its content, and makes the `ResolvedField`."""

    def __init__(
        self, dataset: DatasetConfig, items: ItemTable, content: Content, locator: Locator
    ) -> None:
        self._dataset, self._items, self._content, self._locator = dataset, items, content, locator
        self._config, self._source = content.config, content.source

    def field(self, name: str, number_of: Callable[[Source], int]) -> ResolvedField:
        config, dataset, content = self._config, self._dataset, self._content
        members = content.member if isinstance(content.member, tuple) else ()
        extents = (*self._locator.extents, *[len(members)] * bool(members))
        row_axis = self._locator.axis if dataset.sample == "row" else None
        lengths = list(extents)
        if row_axis is not None:
            lengths[row_axis] = dataset.window or 1
        cuts = [Cut(0, length) for length in lengths]
        axes = self._axes(len(extents), row_axis)
        by_axis: dict[int, AxisTerm] = {}
        if config.select is not None:
            by_axis = dict(zip(axes, self._terms_by_axis(config.select, len(axes)), strict=True))
            for axis, term in by_axis.items():
                if axis != _RUN:
                    cuts[axis] = self._cut(term, lengths[axis])
                elif term != slice(None):
                    raise ConfigError(
                        f"select {quoted(config.select)} cuts the axis along which the rows of "
                        f'{self._place()} vary; write ":" there, or, {_AS_SEGMENTS}'
                    )
            axes = _kept_axes(parse_selection(config.select), by_axis)
        crop_axes = self._crop_axes(axes)
        scales = scales_of(dataset.crop or (), config) if crop_axes else ()
        box = zip(crop_axes, dataset.crop or (), scales, strict=False)
        cropped = {axis: extent * scale for axis, extent, scale in box}
        short = any(smallest(cuts[axis].count) < extent for axis, extent in cropped.items())
        encoding, runs = self._source.encodings[0], self._runs(axes, crop_axes)
        axes = [axis for axis in axes if axis != _RUN]
        named = self._named_axes()
        upright = config.upright and config.color != "raw"
        image = ImageForm(config.color, config.resize, upright, config.bits)
        field = ResolvedField(
            name=name,
            source=number_of(self._source),
            column=content.member if isinstance(content.member, str) else None,
            row_axis=row_axis,
            extents=extents,
            cuts=tuple(cuts),
            axes=tuple(axes),
            crop_axes=crop_axes,
            shape=tuple(cropped.get(axis, cuts[axis].count) for axis in axes),
            dtype=content.dtype,
            variable=encoding.variable,
            text=encoding.text,
            pad_value=config.pad_value,
            terms=tuple(by_axis.get(axis, slice(None)) for axis in range(len(extents))),
            corner=self._locator.corner,
            runs=None if content.indices else runs,
            members=members,
            unpacking=content.unpacking,
            flips={
                axis: self._items.per_item(self._source, found.flipped)
                for axis, found in named.items()
                if not equals(found.flipped, 0)
            },
            gaps=self._gaps(0),
            categories=content.categories,
            units=content.units,
            dimensions=tuple(
                (named[axis].name, named[axis].direction * _direction(cuts[axis]))
                for axis in axes
                if axis in named and named[axis].name
            ),
            inner=(None,) if encoding.referred is None else encoding.referred,
            image=image if config.decode else None,
            crop_scales=scales,
            padded_crop=short and config.pad_value is not None and not content.indices,
        )
        if field.image:
            self._check_encoded(field)
        self._check_padding(field)
        if content.indices and runs:
            field = self._sparse(field, runs, content.indices, number_of(content.indices))
        return self._with_columns(field)

    def _is_of_samples(self, axis: int) -> bool:
        """Whether samples or items follow each other along it, so that its order is each file's."""
        locator, ragged = self._locator, self._config.ragged and axis == self._run_axis()
        return bool(ragged or axis in locator.corner or axis == locator.axis)

    def _named_axes(self) -> dict[int, NamedAxis]:
        named = {n: axis for n, axis in enumerate(self._content.axes) if not self._is_of_samples(n)}
        for fault in filter(None, (axis.fault for axis in named.values())):
            raise ConfigError(fault)
        return named

    def _gaps(self, lacks_column: Ints) -> Gaps | None:
        content = self._content
        absent, short = self._items.spread(content.absent), self._items.spread(content.short)
        lacks_members = isinstance(content.member, tuple) and content.default is not None
        if not (lacks_members or np.any(absent | short | lacks_column)):
            return None
        return Gaps(collapse(absent | lacks_column), short, content.default)

    def _with_columns(self, field: ResolvedField) -> ResolvedField:
        """Turns what `select` takes of the columns into the places where they are stored."""
        content, listed = self._content, self._config.column
        choice = content.columns
        if choice and self._is_of_samples(choice.axis):
            if listed and not content.member:
                raise ConfigError(
                    f"column picks along axis {choice.axis} of {self._place()}, which counts its "
                    f"samples here; give the field axis = {int(not choice.axis)}"
                )
            choice = None
        if choice and choice.fault:
            raise ConfigError(choice.fault)
        if not choice and field.sparse:
            width = int(field.extents[1])
            choice = ColumnChoice(1, (), [np.arange(width)], 0, width)
        if not choice:
            last = len(field.cuts) - 1
            if isinstance(listed, tuple) and last in field.axes and last not in field.crop_axes:
                names = [listed[at] for at in _indices(field.cuts[last], len(listed))]
                return replace(field, columns=tuple(names))
            return field
        axis, width = choice.axis, len(choice.tables[0])
        chosen = _indices(field.cuts[axis], width)
        if choice.names and axis in field.axes and axis not in field.crop_axes:
            field = replace(field, columns=tuple(choice.names[at] for at in chosen))
        as_stored = all(np.array_equal(table, np.arange(width)) for table in choice.tables)
        as_stored &= equals(choice.widths, width)
        if as_stored and (not field.sparse or field.cuts[axis] == Cut(0, width)):
            return field
        return self._aligned(field, choice._replace(tables=[t[chosen] for t in choice.tables]))

    def _aligned(self, field: ResolvedField, choice: ColumnChoice) -> ResolvedField:
        """The choice's tables have just the columns of a sample."""
        axis, tables, default = choice.axis, choice.tables, self._content.default or 0
        assert not isinstance(default, str)
        # An array that is absent has no columns, and its boxes must not be empty.
        widths = self._items.per_item(self._source, collapse(np.maximum(choice.widths, 1)))
        extents, cuts = list(field.extents), list(field.cuts)
        extents[axis] = widths
        if field.sparse:
            if any(len(np.unique(table[table >= 0])) < (table >= 0).sum() for table in tables):
                raise ConfigError(
                    f"a column of the sparse matrix {self._place()} is asked for twice; name each "
                    "once"
                )
        elif not len(tables[0]):
            return field
        elif len(tables[0]) == 1:
            places = collapse(np.concatenate(tables)[choice.table])
            start = self._items.per_item(self._source, places)
            gaps, start = self._gaps((start < 0) * 1), collapse(np.maximum(start, 0))
            # Unlike a cut, a corner follows a window from one item into the next.
            corner = field.corner if isinstance(start, int) else field.corner | {axis: start}
            cuts[axis] = Cut(start if isinstance(start, int) else 0, 1)
            return replace(field, cuts=tuple(cuts), corner=corner, gaps=gaps)
        elif field.variable:
            raise ConfigError(
                f"{self._place()} follows the order of its file's columns, which differs between "
                "the files; take their names from ds.fields[name].columns"
            )
        elif axis in field.crop_axes or field.runs:
            raise ConfigError(
                f"the columns of {self._place()} are picked or aligned by name, so crop cannot "
                "cut them, nor ragged its rows; give the field other crop_axes, or use segments"
            )
        else:
            cuts[axis] = Cut(0, widths)
        alignment = Alignment.of(axis, tables, default, sparse=bool(field.sparse))
        alignment = replace(alignment, table=collapse(pick(alignment.table, choice.table)))
        return replace(field, extents=tuple(extents), cuts=tuple(cuts), alignment=alignment)

    def _place(self, item: int = 0) -> str:
        table = self._content.table
        return table.name if table else self._items.place_in(self._source, item)

    def _run_axis(self) -> int:
        return self._config.axis % len(self._source.shape)

    def _axes(self, rank: int, row_axis: int | None) -> list[int]:
        """Those of a sample before `select`. Rows come first, where a sample has several."""
        axes, first = list(range(rank)), row_axis
        if self._config.ragged:
            first = self._run_axis()
            axes.insert(first, _RUN)
        if first is not None:
            axes.remove(first)
            axes = [first, *axes] if self._dataset.window or row_axis is None else axes
        choice, single = self._content.columns, isinstance(self._config.column, str)
        picked = choice.axis if choice and single and not self._content.member else None
        return [axis for axis in axes if axis not in (self._locator.indexed, picked)]

    def _runs(self, axes: list[int], crop_axes: tuple[int, ...]) -> Runs | None:
        if not (pieces := self._content.pieces):
            return None
        axis, position = self._run_axis(), 0
        if _RUN in crop_axes:
            raise ConfigError(
                f"crop would cut the axis along which the rows of {self._place()} vary; give the "
                f"field other crop_axes, or [] to keep it whole, or, {_AS_SEGMENTS}"
            )
        if _RUN in axes:
            if axis in axes[1:]:
                raise ConfigError(
                    f"select {quoted(self._config.select)} moves its list before the rows of "
                    f"{self._place()}, which are ragged; write its integers as slices"
                )
            position = axes.index(_RUN) - (axis in axes)
        lengths, first = np.diff(pieces.bounds), collapse(self._items.spread(pieces.first))
        mean = float(lengths.mean()) if len(lengths) else 0.0
        return Runs(axis, pieces.bounds, first, mean, int(lengths.max(initial=0)), position)

    def _sparse(
        self, field: ResolvedField, runs: Runs, indices: Source, number: int
    ) -> ResolvedField:
        choice = self._content.columns
        width = largest(choice.widths if choice else field.extents[1])
        if self._config.sparse and field.axes[-1:] != (1,):
            raise ConfigError(
                f"select or column drops or moves the columns of the sparse matrix {self._place()}"
                "; write integers as slices and a name as a list, or remove sparse"
            )
        data = replace(
            field,
            extents=field.extents[:1],
            cuts=field.cuts[:1],
            axes=tuple(axis for axis in field.axes if not axis),
            shape=tuple(n for axis, n in zip(field.axes, field.shape, strict=True) if not axis),
            runs=runs,
        )
        # A narrower type than the stored one could turn a wrong index into a valid one.
        narrow = all(np.can_cast(encoding.dtype, np.int32) for encoding in indices.encodings)
        dtype = np.dtype(np.int32 if narrow and width < 2**31 else np.int64)
        columns = replace(data, source=number, dtype=dtype)
        matrix = SparseMatrix(data, columns, self._config.sparse)
        return replace(field, sparse=matrix)

    def _terms_by_axis(self, select: str, rank: int) -> list[AxisTerm]:
        try:
            return terms_by_axis(select, rank, f"a sample of {self._place()}")
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def _cut(self, term: AxisTerm, length: Ints) -> Cut:
        if isinstance(term, slice):
            return Cut(*sliced(term, length), term.step or 1)
        entries = term if isinstance(term, tuple) else (term,)
        short = np.asarray(length <= max(max(entries), -min(entries) - 1))
        if short.any():
            item = int(short.argmax())
            raise ConfigError(
                f"select {quoted(self._config.select)} reaches past an axis of length "
                f"{pick(length, item)} in {self._place(item)}; indices count from 0"
            )
        if isinstance(term, tuple):
            return Cut(0, len(term), entries=term)
        return Cut(term % length if term < 0 else term, 1)

    def _crop_axes(self, axes: list[int]) -> tuple[int, ...]:
        crop = self._dataset.crop or ()
        if self._config.crop_axes and self._config.is_served_whole:
            raise ConfigError(f"{self._place()} is served whole here; remove crop_axes")
        if self._dataset.has_records or len(axes) < len(crop):  # Records are cropped later.
            return ()
        places = cropped_axes(crop, self._config, len(axes), f"a sample of {self._place()}")
        return tuple(axes[place] for place in places)

    def _check_encoded(self, field: ResolvedField) -> None:
        dtype = field.dtype
        if dtype.kind in "SV":
            usable = not (dtype.names or field.variable)
        else:
            has_axis = field.variable or field.runs or field.axes
            usable = dtype.kind in "iu" and dtype.itemsize == 1 and bool(has_axis)
        if field.text or not usable:
            raise ConfigError(
                f"a sample of {self._place()} is {'text' if field.text else dtype}, but decode "
                "takes a row of uint8, a fixed string or an opaque value; remove decode, or, if "
                'each array is one image, set sample = "item"'
            )

    def _check_padding(self, field: ResolvedField) -> None:
        value, dtype = field.pad_value, np.dtype(np.uint8) if field.image else field.dtype
        if value is None:
            return
        if field.text or (field.nested and not field.image):
            raise ConfigError(
                f"{self._place()} holds strings or several variable-length arrays a sample, "
                "which cannot be padded; remove pad_value"
            )
        # A function or a raw image may have another type, so that is checked on the first sample.
        later = self._dataset.transform or self._dataset.prepare or self._config.color == "raw"
        if (field.padded_crop or not later) and not can_hold(value, dtype):
            raise ConfigError(
                f"pad_value {value} is not a value of {dtype}, the type of {self._place()}; "
                "choose another, or give the field a dtype"
            )


def _indices(cut: Cut, length: int) -> Indices:
    """What a cut takes of an axis that is equally long in all items."""
    if cut.entries is not None:
        return np.array(cut.entries, np.int64) % length
    return np.arange(int(cut.count)) * cut.step + int(cut.start)


def _direction(cut: Cut) -> int:
    """What a cut does to the direction of its axis."""
    return 0 if cut.entries is not None or equals(cut.count, 1) else 1 if cut.step > 0 else -1


def _kept_axes(terms: Sequence[Term], by_axis: dict[int, AxisTerm]) -> list[int]:
    axes = [axis for axis, term in by_axis.items() if not isinstance(term, int)]
    if list_leads(terms):
        axes.sort(key=lambda axis: not isinstance(by_axis[axis], tuple))
    return axes
