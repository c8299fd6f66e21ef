"""Says how the kernels make one element of a batch from one stored element."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5feed_protocol.dtypes import DType

NUMBER_TYPES = tuple(
    map(np.dtype, ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8", "g", "f2", "?"])
)
"""In the order of `Type` in kernels.h."""
_RAW = len(NUMBER_TYPES)


class Member(NamedTuple):
    """Consecutive values of an element that are converted alike. Raw values are bytes."""

    source_offset: int
    target_offset: int
    values: int
    old: int = _RAW
    new: int = _RAW
    swapped: bool = False


class Conversion:
    """Casts, swaps and rearranges an element's values. What no member covers becomes zero."""

    def __init__(self, old: DType, new: DType, members: Iterable[Member]) -> None:
        self.old, self.new = old, new
        self.members: list[Member] = []
        for member in members:
            if self.members and _continues(last := self.members[-1], member):
                self.members[-1] = last._replace(values=last.values + member.values)
            else:
                self.members.append(member)
        self.table = np.array(self.members, np.int64)


@functools.lru_cache(maxsize=1024)
def conversion(old: DType, new: DType) -> Conversion | None:
    """None where the bytes stay as they are."""
    return None if old == new else Conversion(old, new, _members(old, new, 0, 0))


@functools.cache
def as_number(dtype: DType) -> Conversion:
    """Changes nothing, but tells the kernels the type that they are to compute with."""
    kind = number_type(dtype)[0]
    return Conversion(dtype, dtype, [Member(0, 0, 1, kind, kind)])


@functools.lru_cache(maxsize=256)
def stacking(compound: DType, names: tuple[str, ...], new: DType) -> Conversion:
    """Puts members of a compound side by side, on an axis that follows any of their own.

    A member that it lacks is zero.
    """
    assert compound.fields
    fields = {at: compound.fields[n][:2] for at, n in enumerate(names) if n in compound.fields}
    length = max((math.prod(old.shape) for old, _ in fields.values()), default=1)
    size = new.itemsize
    members = (
        _members(old.base, new, offset + at * old.base.itemsize, (at * len(names) + column) * size)
        for at in range(length)
        for column, (old, offset) in fields.items()
    )
    flat = (member for group in members for member in group)
    return Conversion(compound, np.dtype((new, (length * len(names),))), flat)


def number_type(dtype: DType) -> tuple[int, int]:
    """The kernels' type for a value, and how many of that it consists of."""
    if dtype.kind == "c":
        return NUMBER_TYPES.index(np.dtype(f"f{dtype.itemsize // 2}")), 2
    kind = "i" if dtype.kind in "mM" else dtype.kind
    return NUMBER_TYPES.index(np.dtype(f"{kind}{dtype.itemsize}")), 1


def _members(old: DType, new: DType, source: int, target: int) -> Iterator[Member]:
    if old.shape:
        for at in range(math.prod(old.shape)):
            offsets = source + at * old.base.itemsize, target + at * new.base.itemsize
            yield from _members(old.base, new.base, *offsets)
    elif old.fields and new.fields:
        for name, (dtype, offset, *_) in old.fields.items():
            served, place = new.fields[name][:2]
            yield from _members(dtype, served, source + offset, target + place)
    elif old == new or old.kind in "SV":
        yield Member(source, target, min(old.itemsize, new.itemsize))
    else:
        kind, parts = number_type(old)
        yield Member(source, target, parts, kind, number_type(new)[0], not old.isnative)


def _continues(first: Member, second: Member) -> bool:
    old, new = (1 if kind == _RAW else NUMBER_TYPES[kind].itemsize for kind in first[3:5])
    ends = first.source_offset + first.values * old, first.target_offset + first.values * new
    return first[3:] == second[3:] and ends == second[:2]
