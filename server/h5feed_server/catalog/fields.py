"""Works out a field's type and geometry for all its arrays at once, or says which does not fit."""

from collections.abc import Sequence

import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted, suggestion
from h5feed_server.catalog.model import Cut, ItemTable, ResolvedField, Source
from h5feed_server.columns import Column, collapse, pick
from h5feed_server.config.model import DatasetConfig, FieldConfig
from h5feed_server.config.selection import Term, parse_selection
from h5feed_server.index.model import Encoding


class FieldResolver:
    """Checks one field of the config against its source, and makes the `ResolvedField`."""

    def __init__(
        self, dataset: DatasetConfig, config: FieldConfig, items: ItemTable, source: Source
    ):
        self._dataset, self._config, self._items, self._source = dataset, config, items, source

    def field(self, name: str, source_number: int) -> ResolvedField:
        config, dataset = self._config, self._dataset
        dtype, inner = self._element()
        extents = (*self._source.shape, *inner)
        row_axis = self._row_axis(len(extents))
        axes = [axis for axis in range(len(extents)) if axis != row_axis]
        lengths = list(extents)
        if row_axis is not None:
            lengths[row_axis] = dataset.window or 1
            axes = [row_axis, *axes] if dataset.window else axes
        cuts = [Cut(0, length) for length in lengths]
        if config.select is not None:
            terms = parse_selection(config.select)
            by_axis = dict(zip(axes, self._one_term_an_axis(terms, len(axes)), strict=True))
            for axis, term in by_axis.items():
                cuts[axis] = self._cut(term, lengths[axis])
            axes = _kept_axes(terms, by_axis)
        crop_axes = self._crop_axes(axes)
        cropped = dict(zip(crop_axes, dataset.crop or (), strict=False))
        encoding = self._source.encodings[0]
        self._check_padding(dtype, encoding, axes)
        return ResolvedField(
            name=name,
            source=source_number,
            column=config.column,
            row_axis=row_axis,
            extents=extents,
            cuts=tuple(cuts),
            axes=tuple(axes),
            crop_axes=crop_axes,
            shape=tuple(cropped.get(axis, cuts[axis].count) for axis in axes),
            dtype=dtype,
            variable=encoding.variable,
            text=encoding.text,
            pad_value=config.pad_value,
        )

    def _place(self, array: int = 0) -> str:
        return self._items.place(self._source, array)

    def _place_of(self, encoding: int) -> str:
        return self._place(int(np.argmax(self._source.encoding == encoding)))

    def _element(self) -> tuple[DType, tuple[int, ...]]:
        """The one type that all arrays are served in, and the axes inside an element."""
        encodings, cast = self._source.encodings, self._config.dtype
        cast = None if cast == "str" else cast
        types = [self._stored_type(number) for number in range(len(encodings))]
        forms = [(e.text, e.variable, t.shape) for e, t in zip(encodings, types, strict=True)]
        bases = [dtype.base.newbyteorder("=") for dtype in types]
        if all(base.kind == "S" for base in bases):
            bases = [max(bases, key=lambda base: base.itemsize)] * len(bases)
        for number, base in enumerate(bases):
            if forms[number] != forms[0] or (base != bases[0] and not cast):
                raise ConfigError(
                    f"{self._place_of(number)} is {_name(encodings[number], types[number])} but "
                    f"{self._place_of(0)} is {_name(encodings[0], types[0])}; "
                    + self._how_to_unify(types)
                )
            castable = "biufc" if cast and np.dtype(cast).kind == "c" else "biuf"
            if cast and (base.kind not in castable or encodings[number].text):
                raise ConfigError(
                    f"{self._place_of(number)} is {_name(encodings[number], base)}, which cannot "
                    f"be cast to {cast}; "
                    + (
                        "remove dtype, and convert it in a transform if need be"
                        if len(set(zip(forms, bases, strict=True))) == 1
                        else self._how_to_unify(types)
                    )
                )
        return np.dtype(cast).newbyteorder("=") if cast else bases[0], types[0].shape

    def _how_to_unify(self, types: list[DType]) -> str:
        """The advice for arrays that differ in type. A `dtype` is advised only where it helps."""
        encodings, attribute = self._source.encodings, bool(self._config.attr)
        kinds = {"T" if e.text else t.base.kind for e, t in zip(encodings, types, strict=True)}
        if attribute and kinds & {"S", "T"} and "V" not in kinds:
            return 'give the field dtype = "str" for text, or a number type if all hold numbers'
        forms = {(e.variable, t.shape) for e, t in zip(encodings, types, strict=True)}
        if kinds <= set("biufc") and len(forms) == 1:
            return f'give the field dtype = "{"complex128" if "c" in kinds else "float32"}"'
        return "no dtype holds both, so serve them as separate datasets, or store them alike"

    def _stored_type(self, number: int) -> DType:
        encoding, column = self._source.encodings[number], self._config.column
        members = encoding.dtype.names
        if column is not None and column not in (members or ()):
            advice = suggestion(column, members) if members else "it is not a compound"
            raise ConfigError(f"{self._place_of(number)} has no column {quoted(column)}; {advice}")
        if encoding.vlen is not None:
            return np.dtype((encoding.vlen, encoding.dtype.shape))
        return encoding.member(column)[0]

    def _row_axis(self, rank: int) -> int | None:
        if self._dataset.sample == "item" or not self._config.has_rows:
            return None
        if not rank:
            raise ConfigError(
                f"{self._place()} is a single value and has no rows; give the field static = true"
            )
        if not -rank <= self._config.axis < rank:
            raise ConfigError(
                f"{self._place()} has {rank} axes, so axis cannot be {self._config.axis}"
            )
        return self._config.axis % rank

    def _one_term_an_axis(self, terms: Sequence[Term], rank: int) -> list[Term]:
        named: list[Term] = [term for term in terms if term is not ...]
        if len(named) > rank:
            raise ConfigError(
                f"select {quoted(self._config.select)} indexes {len(named)} axes, but a sample "
                f"of {self._place()} has {rank}; leave out the axis of the samples"
            )
        gap = terms.index(...) if ... in terms else len(named)
        return named[:gap] + [slice(None)] * (rank - len(named)) + named[gap:]

    def _cut(self, term: Term, length: Column) -> Cut:
        if isinstance(term, slice):
            lengths, which = np.unique(length, return_inverse=True)
            ranges = [range(*term.indices(one)) for one in lengths.tolist()]
            start, count = np.array([(one.start, len(one)) for one in ranges]).T[:, which]
            return Cut(collapse(start), collapse(count), term.step or 1)
        assert term is not ...
        entries = term if isinstance(term, tuple) else (term,)
        short = np.asarray(length <= max(max(entries), -min(entries) - 1))
        if short.any():
            array = int(short.argmax())
            raise ConfigError(
                f"select {quoted(self._config.select)} reaches past an axis of length "
                f"{pick(length, array)} in {self._place(array)}; indices count from 0"
            )
        if isinstance(term, tuple):
            return Cut(0, len(term), entries=term)
        return Cut(term % length if term < 0 else term, 1)

    def _crop_axes(self, axes: list[int]) -> tuple[int, ...]:
        crop, chosen = self._dataset.crop, self._config.crop_axes
        if not crop or self._config.attr or chosen == () or len(axes) < len(crop):
            return ()
        if chosen is None:
            return tuple(axes[-len(crop) :])
        result = tuple(axes[axis] for axis in chosen if -len(axes) <= axis < len(axes))
        if len(set(result)) != len(chosen):
            raise ConfigError(
                f"crop_axes {list(chosen)} must name different axes among the {len(axes)} of a "
                f"sample of {self._place()}"
            )
        return result

    def _check_padding(self, dtype: DType, encoding: Encoding, axes: list[int]) -> None:
        value = self._config.pad_value
        if value is None:
            return
        if encoding.text or (encoding.variable and axes):
            raise ConfigError(
                f"{self._place()} holds strings or several variable-length arrays a sample, "
                "which cannot be padded; remove pad_value"
            )
        # A transform may change the type, so its padding is checked on its result.
        if not self._dataset.transform and not can_pad(value, dtype):
            raise ConfigError(
                f"pad_value {value} is not a value of {dtype}, the type of {self._place()}; "
                "choose another, or give the field a dtype"
            )


def can_pad(value: float, dtype: DType) -> bool:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
    return dtype.kind in "fc" or (dtype.kind == "b" and value in (0, 1))


def _kept_axes(terms: Sequence[Term], by_axis: dict[int, Term]) -> list[int]:
    axes = [axis for axis, term in by_axis.items() if not isinstance(term, int)]
    advanced = [place for place, term in enumerate(terms) if isinstance(term, int | tuple)]
    # NumPy's rule: where a slice stands between a list and an integer, the list's axis leads.
    if advanced and advanced[-1] - advanced[0] >= len(advanced):
        axes.sort(key=lambda axis: not isinstance(by_axis[axis], tuple))
    return axes


def _name(encoding: Encoding, dtype: DType) -> str:
    if encoding.text:
        return "text"
    return f"variable-length {dtype}" if encoding.variable else str(dtype)
