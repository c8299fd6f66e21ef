"""Finds the arrays of a field's sparse matrices, which must agree in themselves."""

import functools

import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.bounds import Pieces
from h5feed_server.catalog.columns import ColumnChooser
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.model import Source
from h5feed_server.catalog.types import element_of
from h5feed_server.config.model import FieldConfig
from h5feed_server.formats.model import Kind
from h5feed_server.ints import Ints, broadcast, collapse, expand, pick


def sparse_content(finder: SourceFinder, config: FieldConfig, location: Location) -> Content:
    matches, meanings = finder.matches, finder.meanings(location)
    place, first = functools.partial(finder.place, location), meanings.distinct[0]
    for array, meaning in zip(meanings.first_arrays, meanings.distinct, strict=True):
        if meaning.kind is not Kind.SPARSE or meaning.parts != first.parts:
            other = next(a for a, m in meanings.present() if m.kind is Kind.SPARSE)
            advice = "store them alike"
            if meaning.kind is Kind.ABSENT:
                advice = 'no default stands for one, so remove any, and set missing = "skip"'
            raise ConfigError(
                f"{place(array)} is {meaning.kind.value} but {place(other)} is "
                f"{Kind.SPARSE.value}{' of another form' * (meaning.kind is Kind.SPARSE)}; "
                + advice
            )
    for key in config.given & {"ragged", "unpack", "categorical", "axis", "units"}:
        raise ConfigError(f"{place(0)} is a sparse matrix; remove {key}")
    # A matrix without values may lack the arrays for them.
    optional = any(meaning.empty for meaning in meanings.distinct)
    whole = location._replace(array=location.array._replace(optional=optional), by_name=False)
    members = [whole.member(first.parts[role]) for role in ("values", "indices", "pointers")]
    finder.interpret(members[:1] if any(meaning.dtype for meaning in meanings.distinct) else ())
    finder.find(members)
    data, indices, pointers = map(finder.source, members)
    for source, kinds in ((data, "biufc"), (indices, "iu"), (pointers, "iu")):
        if not source.holds_only(kinds) or len(source.shape) != 1:
            raise ConfigError(
                f"{matches.place(source, 0)} is not the flat array of numbers that a sparse "
                "matrix has there; write the matrix again"
            )
    shape = [meanings.each([(m.shape or ())[axis] for m in meanings.distinct]) for axis in (0, 1)]
    rows, columns = (
        broadcast(shape[0], data.size),
        ColumnChooser(finder, location, config, meanings),
    )
    choice, width = columns.of_axis(shape), shape[1]
    if choice and choice.fault:
        raise ConfigError(choice.fault)
    if choice:
        width = len(choice.names)
    else:
        _check_unnamed(finder, location, config, width)
    _check_length(finder, indices, broadcast(data.shape[0], data.size), "one for each value")
    _check_length(finder, pointers, rows + 1, "one more than the matrix has rows")
    bounds = _bounds(finder, members[2], broadcast(data.shape[0], data.size))
    start = matches.per_item(data, collapse(rows.cumsum() - rows))
    count = matches.per_item(data, collapse(rows))
    dtype, pieces = element_of(config, None, matches, data).dtype, Pieces(bounds, start, count)
    return Content(
        config, data, dtype, (count, width), pieces=pieces, indices=indices, columns=choice
    )


def _check_unnamed(
    finder: SourceFinder, location: Location, config: FieldConfig, widths: Ints
) -> None:
    first = finder.place(location, 0)
    if config.column:
        raise ConfigError(f"{first} has no names for its columns; pick them with select")
    if array := int(np.argmax(widths != pick(widths, 0))):
        raise ConfigError(
            f"{finder.place(location, array)} has {pick(widths, array)} columns but {first} has "
            f"{pick(widths, 0)}, and there are no names to align them by; give all files the same "
            "columns, or serve them as separate datasets"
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
