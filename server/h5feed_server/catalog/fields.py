"""Works out a field's geometry for all its items at once, or says which does not fit."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_server.casts import misfits
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.crops import cropped_axes, scales_of
from h5feed_server.catalog.locators import Locator
from h5feed_server.catalog.model import (
    Cut,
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
from h5feed_server.ints import Ints, collapse, pick, sliced, smallest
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
        stored = content.location is not None
        members = config.column if stored and isinstance(config.column, tuple) else ()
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
        upright = config.upright and config.color != "raw"
        image = ImageForm(config.color, config.resize, upright, config.bits)
        field = ResolvedField(
            name=name,
            source=number_of(self._source),
            column=config.column if stored and isinstance(config.column, str) else None,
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
            categories=content.categories,
            image=image if config.decode else None,
            crop_scales=scales,
            padded_crop=short and config.pad_value is not None and not content.indices,
        )
        if field.image:
            self._check_encoded(field)
        self._check_padding(field)
        if content.indices and runs:
            return self._sparse(field, runs, content.indices, number_of(content.indices))
        return field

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
        return [axis for axis in axes if axis != self._locator.indexed]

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
        lengths, match = np.diff(pieces.bounds), self._items.match
        first = collapse(pieces.first if match is None else pick(pieces.first, match))
        mean = float(lengths.mean()) if len(lengths) else 0.0
        return Runs(axis, pieces.bounds, first, mean, int(lengths.max(initial=0)), position)

    def _sparse(
        self, field: ResolvedField, runs: Runs, indices: Source, number: int
    ) -> ResolvedField:
        width, cut, alignment = field.extents[1], field.cuts[1], None
        if cut != Cut(0, width):
            chosen = np.arange(int(cut.count)) * cut.step + cut.start
            chosen = chosen if cut.entries is None else np.array(cut.entries) % width
            alignment = Alignment.of(1, [chosen], sparse=True)
            if len(np.unique(chosen)) < len(chosen):
                raise ConfigError(
                    f"select names a column of the sparse matrix {self._place()} twice; name each "
                    "once"
                )
        if self._config.sparse and field.axes[-1:] != (1,):
            raise ConfigError(
                f"select {quoted(self._config.select)} drops or moves the columns of the sparse "
                f"matrix {self._place()}; write its integers as slices, or remove sparse"
            )
        data = msgspec.structs.replace(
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
        columns = msgspec.structs.replace(data, source=number, dtype=dtype)
        matrix = SparseMatrix(data, columns, self._config.sparse)
        return msgspec.structs.replace(field, sparse=matrix, alignment=alignment)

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
        if (field.padded_crop or not later) and not can_pad(value, dtype):
            raise ConfigError(
                f"pad_value {value} is not a value of {dtype}, the type of {self._place()}; "
                "choose another, or give the field a dtype"
            )


def can_pad(value: float, dtype: DType) -> bool:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
    if dtype.kind in "fc":
        return not misfits(np.array([value], np.float64), dtype).any()
    return dtype.kind == "b" and value in (0, 1)


def _kept_axes(terms: Sequence[Term], by_axis: dict[int, AxisTerm]) -> list[int]:
    axes = [axis for axis, term in by_axis.items() if not isinstance(term, int)]
    if list_leads(terms):
        axes.sort(key=lambda axis: not isinstance(by_axis[axis], tuple))
    return axes
