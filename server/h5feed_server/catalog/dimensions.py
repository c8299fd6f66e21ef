"""Compares the named axes of a field's arrays, so that no file is served turned or upside down."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import listing, quoted
from h5feed_server.catalog.meanings import Meanings
from h5feed_server.formats.model import Dimension, Meaning
from h5feed_server.ints import Ints


class NamedAxis(NamedTuple):
    """One axis of all the arrays, as the first of them has it."""

    name: str
    direction: int
    flipped: Ints = 0
    """For each array, whether its coordinates run the other way."""
    fault: str = ""
    """Why the arrays cannot be aligned. It is no error where the samples lie along this axis."""


def named_axes(
    meanings: Meanings, place: Callable[[int], str], directions: Mapping[str, int]
) -> tuple[NamedAxis, ...]:
    """Empty where no array names its axes. `directions` has those that other files have set."""
    named = {
        array: meaning.dimensions for array, meaning in meanings.present() if meaning.dimensions
    }
    if not named:
        return ()
    leader, first = next(iter(named.items()))
    for array, dimensions in named.items():
        if _shared(dimensions, first) != _shared(first, dimensions):
            own, others = (listing(axis.name for axis in axes) for axes in (dimensions, first))
            raise ConfigError(
                f"{place(array)} has the dimensions {own} but {place(leader)} has {others}; "
                "transpose one of them, or serve them as separate datasets"
            )
    return tuple(
        _axis(
            meanings, axis, {array: axes[axis] for array, axes in named.items()}, place, directions
        )
        for axis in range(len(first))
    )


def _shared(own: tuple[Dimension, ...], others: tuple[Dimension, ...]) -> list[str]:
    return [axis.name for axis in own if axis.name and axis.name in [o.name for o in others]]


def _axis(
    meanings: Meanings,
    axis: int,
    found: dict[int, Dimension],
    place: Callable[[int], str],
    directions: Mapping[str, int],
) -> NamedAxis:
    name = next(iter(found.values())).name
    direction = next(filter(None, (dimension.direction for dimension in found.values())), 0)
    direction = direction and directions.get(name, direction)
    first: dict[str, int] = {}
    for array, dimension in found.items():
        leader = first.setdefault(dimension.members, array)
        if dimension.order != found[leader].order and not (
            dimension.direction and found[leader].direction
        ):
            fault = (
                f"{place(array)} has the coordinates of {quoted(name)} in another order than "
                f"{place(leader)}; sort both alike, or serve them as separate datasets"
            )
            return NamedAxis(name, 0, fault=fault)

    def is_flipped(meaning: Meaning) -> bool:
        return bool(meaning.dimensions) and meaning.dimensions[axis].direction * direction < 0

    return NamedAxis(name, direction, meanings.each(list(map(is_flipped, meanings.distinct))))
