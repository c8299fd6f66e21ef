"""Finds the places on which `crop_focus` may centre a crop."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_server import ints
from h5feed_server.catalog.content import Content, check_is_field
from h5feed_server.catalog.finder import SourceFinder
from h5feed_server.catalog.locators import Locator
from h5feed_server.catalog.model import Catalog, Foreground, ResolvedField
from h5feed_server.index.nonzero import NonzeroQuery
from h5feed_server.ints import broadcast, collapse, pick, picks, product


def with_foreground(
    catalog: Catalog,
    finder: SourceFinder,
    contents: Mapping[str, Content],
    locators: Mapping[str, Locator],
) -> Catalog:
    field = _field(catalog, contents)
    content, locator, items = contents[field.name], locators[field.name], catalog.items
    source, location = content.source, content.location
    assert location
    row_axes = tuple(axis for axis in (locator.indexed, locator.axis) if axis is not None)
    if any(field.terms[axis] != slice(None) for axis in row_axes):
        raise ConfigError(
            f"crop_focus looks at all rows of a sample, and the select of {quoted(field.name)} "
            "cuts them; add a field of the same path without that, and name it"
        )
    others = [axis for axis in range(len(source.shape)) if axis not in row_axes]
    query = NonzeroQuery(source.path, row_axes, tuple(field.terms[axis] for axis in others))
    tables = finder.ask(location, query)
    counts, rows, places = (
        np.frombuffer(b"".join(getattr(table, part) for table in tables), np.int64)
        for part in ("counts", "rows", "places")
    )
    array = np.repeat(np.arange(source.size), counts)

    # The elements get their places on the cropped axes, and keys that count all arrays' rows.
    centres: dict[int, NDArray[Any]] = {}
    for axis in reversed(others):
        term = field.terms[axis]
        if isinstance(term, slice):
            count = pick(ints.sliced(term, source.shape[axis])[1], array)
        else:
            count = len(term) if isinstance(term, tuple) else 1
        places, centre = np.divmod(places, count)
        centre //= dict(zip(field.crop_axes, field.crop_scales, strict=True)).get(axis, 1)
        centres[axis] = centre.astype(np.min_scalar_type(centre.max(initial=0)))
    extents = [source.shape[axis] for axis in row_axes]
    each = broadcast(product(extents), source.size)
    bases, arrays = np.cumsum(each) - each, items.array_of(source, np.arange(len(items)))
    strides = zip(row_axes, ints.strides(picks(extents, arrays), 1), strict=True)
    first = pick(bases, arrays) + sum(
        field.corner.get(axis, 0) * stride for axis, stride in strides
    )
    foreground = Foreground(
        keys=bases[array] + rows,
        first=collapse(first),
        rows=1 if locator.axis is None else field.cuts[locator.axis].count,
        by_row=field.row_axis is not None,
        centres=tuple(map(centres.get, field.crop_axes)),
    )
    warnings = catalog.warnings
    if not len(rows):
        warnings += (
            f"{quoted(field.name)} is zero everywhere, so crop_focus moves no crop; name the "
            "field that holds the labels",
        )
    return msgspec.structs.replace(catalog, foreground=foreground, warnings=warnings)


def _field(catalog: Catalog, contents: Mapping[str, Content]) -> ResolvedField:
    assert catalog.config.crop_focus
    name = catalog.config.crop_focus.field
    check_is_field("crop_focus", name, contents)
    field = next(field for field in catalog.fields if field.name == name)
    if not field.crop_axes:
        raise ConfigError(f"crop_focus names {quoted(name)}, which crop does not cut; name another")
    content = contents[name]
    numbers = content.source.holds_only("biufc")
    # The stored numbers are looked at, so each must be zero just where its value is.
    shifted = field.unpacking is not None and field.unpacking.offset.any()
    picked = field.members or field.alignment or (content.columns and content.config.column)
    if field.flips:
        raise ConfigError(
            f"crop_focus cannot follow {quoted(name)}, whose coordinates run the other way in some "
            "files; sort them alike in all, or remove crop_focus"
        )
    moved = picked or field.gaps or (content.columns and np.any(content.columns.table))
    if not (numbers and content.location) or content.pieces or shifted or moved:
        raise ConfigError(
            f"crop_focus needs a dense array of plain numbers, and {quoted(name)} is stored "
            "otherwise; name another field"
        )
    return field
