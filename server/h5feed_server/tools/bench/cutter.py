"""Cuts samples from one h5py array, each with a single read.

h5py gets the part of a selection that it accepts, and NumPy does the rest. The common cases are
the one line that a user would write, so that h5py is not charged for the general one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from h5feed_server.catalog.model import Cut, ResolvedField
from h5feed_server.config.model import DatasetConfig
from h5feed_server.ints import pick
from h5feed_server.names import decode

Positions = range | list[int]
Cutter = Callable[[int, Sequence[int]], Any]
"""Gives the sample at a row and a crop's origin."""


def is_uncut(config: DatasetConfig, field: ResolvedField) -> bool:
    """Whether a sample is a whole array, or whole rows along the first axis."""
    selected = config.fields and config.fields[field.name].select
    return not (selected or field.crop_axes or field.column or field.variable or field.row_axis)


def cutter(config: DatasetConfig, field: ResolvedField, item: int, stored: Any) -> Cutter:
    if not is_uncut(config, field) or any(config.window_pad):
        return _GeneralCutter(config, field, item, stored).sample
    dtype, window = field.dtype, config.window
    if field.row_axis is None:
        return lambda *_: np.asarray(stored[()], dtype)
    if window:
        return lambda row, _: np.asarray(stored[row : row + window], dtype)
    return lambda row, _: np.asarray(stored[row], dtype)


class _GeneralCutter:
    """Cuts the samples that need more than one plain index: selected, cropped or padded ones."""

    def __init__(self, config: DatasetConfig, field: ResolvedField, item: int, stored: Any) -> None:
        self._field, self._stored = field, stored
        self._crop = list(zip(field.crop_axes, config.crop or (), strict=False))
        self._extents = extents = [pick(extent, item) for extent in field.extents]
        lengths = extents.copy()
        if field.row_axis is not None:
            lengths[field.row_axis] = config.window or 1
        self._positions = [
            _positions(cut, item, length) for cut, length in zip(field.cuts, lengths, strict=True)
        ]
        self._rank = stored.ndim
        self._reads = [self._split(axis, one) for axis, one in enumerate(self._positions)]
        dropped = [axis for axis in range(len(extents)) if axis not in field.axes]
        self._order, self._dropped = (*dropped, *field.axes), (*(0 for _ in dropped), ...)

    def sample(self, row: int, origin: Sequence[int]) -> Any:
        field = self._field
        moved = {
            axis: self._positions[axis][start : start + size]
            for (axis, size), start in zip(self._crop, origin, strict=False)
        }
        if (axis := field.row_axis) is not None:
            moved[axis] = _shifted(moved.get(axis, self._positions[axis]), row, self._extents[axis])
        reads = self._reads.copy()
        for axis, positions in moved.items():
            reads[axis] = self._split(axis, positions)
        # For a scalar, `...` gives an array where `()` would give the bare value.
        values = self._stored[tuple([read for read, _ in reads[: self._rank]]) or ...]
        if field.column:
            values = values[field.column]
        for axis, (_, rest) in enumerate(reads):
            if rest is not None:
                values = values.take(rest, axis)
        values = values.transpose(self._order)[self._dropped]
        if field.variable:
            return _variable(values.tolist(), field)
        return np.asarray(values, field.dtype)

    def _split(self, axis: int, positions: Positions) -> tuple[Any, Any]:
        """What to read along an axis, and then what to take from that."""
        if axis >= self._rank:  # This axis lies inside an element, which is read whole.
            return None, positions
        if not positions:
            return slice(0), None
        if isinstance(positions, range) and positions.step > 0:
            return slice(positions.start, positions.stop, positions.step), None
        if self._field.cuts[axis].entries and isinstance(self._stored, h5py.Dataset):
            return np.unique(positions, return_inverse=True)
        low = min(positions)
        return slice(low, max(positions) + 1), [position - low for position in positions]


def _positions(cut: Cut, item: int, length: int) -> Positions:
    if cut.entries:
        return [entry % length for entry in cut.entries]
    start = pick(cut.start, item)
    return range(start, start + pick(cut.count, item) * cut.step, cut.step)


def _shifted(positions: Positions, row: int, rows: int) -> Positions:
    """A window's rows, with the first and last standing in for its padding."""
    if isinstance(positions, range) and positions.step > 0:
        shifted = range(positions.start + row, positions.stop + row, positions.step)
        if not shifted or (shifted[0] >= 0 and shifted[-1] < rows):
            return shifted
    return [min(max(position + row, 0), rows - 1) for position in positions]


def _variable(value: Any, field: ResolvedField) -> Any:
    if isinstance(value, list):
        return [_variable(entry, field) for entry in value]
    if field.text:
        return decode(value) if isinstance(value, bytes) else str(value)
    return value.astype(field.dtype, copy=False)
