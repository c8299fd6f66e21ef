"""Finds the one type that a field's arrays are served in, or says which array does not fit."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted, suggestion
from h5feed_server.catalog.model import ItemTable, Source
from h5feed_server.config.model import FieldConfig
from h5feed_server.index.model import Encoding, Route
from h5feed_server.ints import Ints


class Element(NamedTuple):
    """What one stored element is served as."""

    dtype: DType
    shape: tuple[int, ...]
    """The axes inside it."""


def element_of(
    config: FieldConfig, member: str | tuple[str, ...] | None, items: ItemTable, source: Source
) -> Element:
    """That of a compound's member, if one is named. Under a list of them, that of each."""
    if not isinstance(member, tuple):
        return _TypeResolver(config, member, items, source).element()
    elements = [_TypeResolver(config, column, items, source).element() for column in member]
    for column, element in zip(member, elements, strict=True):
        where = f"the column {quoted(column)} of {items.place(source, 0)}"
        if element.dtype.kind not in "biufc":
            raise ConfigError(f"{where} holds no numbers to stack; give it a field of its own")
        if element.shape != elements[0].shape:
            raise ConfigError(
                f"{where} has the shape {element.shape} but {quoted(member[0])} has "
                f"{elements[0].shape}, so they cannot be stacked; give it a field of its own"
            )
    return Element(np.result_type(*{element.dtype for element in elements}), elements[0].shape)


def has_opaque_values_of_several_sizes(source: Source) -> bool:
    """No one type holds such values, as encoded images are."""
    types = {encoding.dtype for encoding in source.encodings}
    opaque = all(dtype.kind == "V" and not (dtype.names or dtype.shape) for dtype in types)
    return opaque and len(types) > 1


def opaque_as_bytes(source: Source) -> tuple[Source, tuple[Ints, ...]]:
    """The same arrays with each element as an axis of bytes, and their shapes with that axis."""
    shape, byte = (*source.shape, source.itemsize), np.dtype(np.uint8)
    if all(encoding.route is Route.CONTIGUOUS for encoding in source.encodings):
        # With one encoding for all sizes, a batch is read in one step.
        common = (Encoding(Route.CONTIGUOUS, byte),)
        chunk = (*source.chunk, source.itemsize)
        return replace(
            source, shape=shape, chunk=chunk, encoding=0, encodings=common, opaque=True
        ), shape
    encodings = (
        replace(encoding, dtype=np.dtype((byte, (encoding.dtype.itemsize,))))
        for encoding in source.encodings
    )
    return replace(source, encodings=tuple(encodings), opaque=True), shape


class _TypeResolver:
    """Compares the types of one source's arrays, or of one column of them."""

    def __init__(self, config: FieldConfig, column: str | None, items: ItemTable, source: Source):
        self._config, self._column, self._items, self._source = config, column, items, source

    def _place_of(self, encoding: int) -> str:
        return self._items.place(self._source, int(np.argmax(self._source.encoding == encoding)))

    def element(self) -> Element:
        encodings, cast = self._source.encodings, self._config.dtype
        if cast == "str" and not (self._config.attr or encodings[0].text):
            raise ConfigError(
                f'{self._place_of(0)} is no variable-length text; remove dtype = "str"'
            )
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
        return Element(np.dtype(cast).newbyteorder("=") if cast else bases[0], types[0].shape)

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
        encoding, column = self._source.encodings[number], self._column
        members = encoding.dtype.names
        if (
            column is not None
            and column not in (members or ())
            and self._config.default is not None
        ):
            # The array gets the default, in the type that another has for the column.
            having = (
                other for other in self._source.encodings if column in (other.dtype.names or ())
            )
            encoding = next(having, encoding)
            members = encoding.dtype.names
        if column is not None and column not in (members or ()):
            advice = (
                suggestion(column, members) if members else "it has no named columns, so use select"
            )
            raise ConfigError(f"{self._place_of(number)} has no column {quoted(column)}; {advice}")
        if encoding.vlen is not None:
            return np.dtype((encoding.vlen, encoding.dtype.shape))
        return encoding.member(column)[0]


def _name(encoding: Encoding, dtype: DType) -> str:
    if encoding.text:
        return "text"
    return f"variable-length {dtype}" if encoding.variable else str(dtype)
