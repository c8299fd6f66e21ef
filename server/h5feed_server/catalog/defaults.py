"""The field key `default`: what an item gets in place of what it lacks, and the flag for that."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_server.casts import can_hold
from h5feed_server.catalog.categories import is_given
from h5feed_server.catalog.content import Content, TableEntries
from h5feed_server.catalog.finder import SourceFinder
from h5feed_server.catalog.keys import rows_by_key
from h5feed_server.catalog.tables import held_column
from h5feed_server.catalog.values import Values
from h5feed_server.config.model import DatasetConfig, FieldConfig, Label
from h5feed_server.index.model import Route
from h5feed_server.ints import Ints, broadcast, collapse, equals
from h5feed_server.names import Names, encode

_PER_MATCH = FieldConfig(name="item")
"""Like a name, a flag is given whole with each of its item's samples."""


def with_default(
    finder: SourceFinder, name: str, content: Content
) -> tuple[Content, Content | None]:
    """A field of arrays or attributes with its default checked, and the field of its flags."""
    config, source, matches = content.config, content.source, finder.matches
    if config.default is None:
        return content._replace(absent=0), None
    content = _checked(name, content)
    if keyed := rows_by_key(finder, content):
        content = content._replace(
            absent=collapse(content.absent | (np.asarray(keyed.of_match) < 0))
        )
    if content.indices and config.sparse and config.default != 0:
        raise ConfigError(f"{quoted(name)} is delivered sparse, so its default must be 0")
    if source.encodings[0].text and source.encodings[0].route is Route.ATTRIBUTE:
        texts = Names.joined([source.texts, Names.of([str(config.default)])])
        content = content._replace(source=replace(source, texts=texts))
    entry: Ints = 0
    found: NDArray[np.bool_] = np.ones(1, bool)
    if (choice := content.columns) and config.column and not content.member:
        found, entry = np.array(choice.tables) >= 0, choice.table
        found = found[:, 0] if isinstance(config.column, str) else found
    elif isinstance(content.member, tuple):
        members = [encoding.dtype.names or () for encoding in source.encodings]
        found, entry = np.array([np.isin(content.member, own) for own in members]), source.encoding
    entries = np.where(content.absent, len(found), matches.per_item(source, entry))
    flags = np.concatenate([found, np.zeros_like(found[:1])])
    table = TableEntries(f"the flags of {quoted(name)}", collapse(entries))
    return content, _flags(finder, _PER_MATCH, flags, table)


def with_default_cells(
    finder: SourceFinder, name: str, content: Content, given: NDArray[np.bool_]
) -> tuple[Content, Content]:
    """As `with_default`, for the columns of a CSV file, of whose cells some are `given`."""
    content = _checked(name, content)
    config, values, default = content.config, content.values, content.default
    assert values and content.table
    if text := content.source.encodings[0].text:
        labels = list(dict.fromkeys([*(values.labels or ()), default]))
        values, default = values._replace(labels=labels), labels.index(default)
    data = values.data.copy()
    data[~given.ravel()] = default
    filled = held_column(finder, config, values._replace(data=data), content.table, text)
    keys = {
        key: getattr(config, key) for key in ("csv", "column", "key", "on", "order", "per_item")
    }
    flags = _flags(finder, FieldConfig(**keys), given, content.table)
    return content._replace(source=filled.source, values=filled.values), flags


def default_code(
    name: str, config: FieldConfig, labels: tuple[Label, ...]
) -> tuple[tuple[Label, ...], int | None]:
    """The categories, which a default that is a new label joins last, and the default's code."""
    default = config.default
    if default is None or (default not in labels and (default == -1 or not is_given(default))):
        return labels, None if default is None else -1
    if default not in labels:
        fixed = isinstance(config.categorical, tuple)
        if fixed or any(isinstance(label, str) != isinstance(default, str) for label in labels):
            raise ConfigError(
                f"the default of {quoted(name)} is {quoted(default)}, which is not among its "
                "categories; write one of those, or -1 for none"
            )
        labels = (*labels, default)
    return labels, labels.index(default)


def completed(config: DatasetConfig, contents: Mapping[str, Content]) -> dict[str, Content]:
    """Gives the arrays that are absent, or empty, the extents that fit the rest of their item.

    An axis that is equally long in all other arrays has that length. One that varies follows an
    axis of another field that it equals wherever both exist, and is otherwise empty.
    """
    result = dict(contents)
    for name, content in contents.items():
        row_axis = _row_axis(config, content)
        unknown = content.absent | (content.empty * (row_axis is not None))
        if equals(unknown, 0) or np.all(unknown):
            continue
        known, shape = np.equal(unknown, 0), list(content.shape)
        others = [other for key, other in contents.items() if key != name and not other.table]
        for axis, extent in enumerate(content.shape):
            extents = broadcast(extent, len(known)).copy()
            common, wanted = collapse(extents[known]), ~known
            if axis == row_axis:
                wanted &= np.asarray(content.absent) > 0
            per_item = config.item_axis is not None and axis == config.item_axis % len(shape)
            cropped = config.crop and not (content.columns and content.columns.axis == axis)
            if axis == row_axis or per_item or cropped or not isinstance(common, int):
                for partner, there in _partners(config, content, axis, others):
                    if np.equal(partner, extents)[known & there].all():
                        extents, wanted = (
                            np.where(wanted & there, partner, extents),
                            wanted & ~there,
                        )
            if isinstance(common, int) and axis != row_axis:
                extents[wanted] = common
            shape[axis] = collapse(extents)
        result[name] = content._replace(shape=tuple(shape))
    return result


def _partners(
    config: DatasetConfig, content: Content, axis: int, others: Sequence[Content]
) -> list[tuple[Ints, NDArray[np.bool_]]]:
    """The axes that this one may follow, the likeliest first, and the matches that have each."""
    ranked = []
    for other in others:
        there = np.asarray((other.absent | other.empty) == 0)
        for at, extent in enumerate(other.shape):
            if axis == _row_axis(config, content):
                if at == _row_axis(config, other):
                    ranked.append((other.config.rows != content.config.rows, extent, there))
                continue
            from_the_end = len(other.shape) - at == len(content.shape) - axis
            if at != _row_axis(config, other) and (at == axis or from_the_end):
                ranked.append((from_the_end != bool(config.crop), extent, there))
    return [(extent, there) for _, extent, there in sorted(ranked, key=lambda entry: entry[0])]


def _row_axis(config: DatasetConfig, content: Content) -> int | None:
    rank = len(content.shape)
    axes = [axis for axis in range(rank) if config.item_axis not in (axis, axis - rank)]
    counted = content.config.has_rows and (config.sample == "row" or config.segments)
    return (
        axes[content.config.axis]
        if counted and -len(axes) <= content.config.axis < len(axes)
        else None
    )


def _flags(
    finder: SourceFinder, config: FieldConfig, flags: NDArray[np.bool_], table: TableEntries
) -> Content:
    values = Values(flags.ravel(), flags.shape, np.zeros(len(finder.files), np.int64))
    return held_column(finder, config, values, table, text=False)._replace(is_presence=True)


def _checked(name: str, content: Content) -> Content:
    """With the default as it is served. A fixed string widens to hold it."""
    if content.categories is not None:
        return content
    default: Any = content.config.default
    dtype: DType = content.dtype
    if content.source.encodings[0].text or dtype.kind == "S":
        if not isinstance(default, str):
            # One stray cell turns a column of numbers into text, so the likeliest is named.
            labels = (content.values and content.values.labels) or ()
            odd = [label for label in labels if not label.lstrip("-").replace(".", "").isdigit()]
            raise ConfigError(
                f"{quoted(name)} is text{f', such as {quoted(odd[0])}' if odd else ''}, and its "
                'default is not; correct the values, or write default = ""'
            )
        dtype = max(dtype, np.dtype(f"S{len(encode(default))}")) if dtype.kind == "S" else dtype
    elif isinstance(default, str) or not can_hold(default, dtype):
        raise ConfigError(
            f"the default {quoted(default)} is not a value of {dtype}, the type of {quoted(name)}; "
            "choose another, or give the field a dtype"
        )
    return content._replace(default=default, dtype=dtype)
