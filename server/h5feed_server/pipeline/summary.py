"""The stage that takes the place of `normalize` under `statistics`, and answers with a summary.

A summary goes no further than the dispatcher's process, so it is pickled like any task's result.
"""

import math
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import CSR_PARTS
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Purpose, key_of, uniform
from h5feed_protocol.text import quoted
from h5feed_server.catalog.samples import WINDOW_MASK
from h5feed_server.kernels import library
from h5feed_server.pipeline.file_reads import FileState
from h5feed_server.pipeline.stage import SlotPart, Stage, Written
from h5feed_server.pipeline.user_function import UserFunction
from h5feed_server.pipeline.whole_batches import WholeBatches, leaves_of
from h5feed_server.plan.outputs import computed_column
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.plan.summaries import Moments, Summary, SummaryStart, check_cells, rows_to_draw

_RUN_BYTES = 8 << 20
"""So many bytes of samples are still in the processor's caches when they are summed."""
_RUNS_OF_A_READ = 8
_MOST_SINGLE_SAMPLES = 64
"""In a run whose samples pass through Python one by one, or whose sizes are not known ahead."""
_VALUES_OF_A_CELL = 64
"""A read has at least so many, so that its summary is small beside it."""
_LANES, _MOST_LANES = 64, 1 << 16
"""The sums that run side by side: enough for vector instructions, and few enough for the caches."""


def run_length(spec: BatchSpec, start: SummaryStart) -> int:
    widest = max(spec.sample_weight, 4 * math.prod(n or 1 for n in start.shape), 16)
    length = max(_RUN_BYTES // widest, 1)
    return min(length, _MOST_SINGLE_SAMPLES) if spec.by_sample or spec.unsized else length


def read_length(spec: BatchSpec, start: SummaryStart) -> int:
    others = math.prod(n or 1 for axis, n in enumerate(start.shape) if axis not in start.axes)
    usual = run_length(spec, start) * (1 if spec.by_sample else _RUNS_OF_A_READ)
    return min(max(usual, _VALUES_OF_A_CELL // others), 1 << 18)


def differing_cells(
    start: SummaryStart, first: tuple[int, ...], other: tuple[int, ...]
) -> ConfigError:
    sizes = " and ".join(str([shape[axis] for axis in start.axes]) for shape in (first, other))
    return ConfigError(
        f"samples of {quoted(start.field)} measure {sizes} on the axes {list(start.axes)}; in "
        "per_axis, name only axes that do not vary"
    )


class _Tally:
    """The sums of one read."""

    def __init__(self, shape: tuple[int, ...], inner: int) -> None:
        """Each cell has `inner` values in a row."""
        self.shape, self.cells, self._inner = shape, math.prod(shape), inner
        turn = self.cells * inner
        self._by_turns = inner == 1 or (inner < _LANES and turn <= _MOST_LANES)
        """Whether the lanes span whole turns through the cells. Otherwise each cell has its own."""
        if self._by_turns:
            self._tables = library.moment_tables(1, turn * -(-_LANES // turn))
        else:
            lanes = min(inner, _LANES, max(_MOST_LANES // self.cells, 1))
            self._tables = library.moment_tables(self.cells, lanes)
        self.real = np.zeros(self.cells)
        self.drawn: list[tuple[NDArray[Any], float]] = []

    def add(self, values: NDArray[Any], share: float, key: int) -> None:
        """`values` has the axes (outer, cells, inner), and is this share of all samples."""
        rows = len(values) * self._inner
        self.real += rows
        library.add_moments(values, values.size if self._by_turns else self._inner, self._tables)
        wanted = min(rows_to_draw(self.cells) * share, rows)
        # One row is drawn from each of as many equal stretches. A last part of one has less chance.
        count = math.ceil(wanted)
        places = np.arange(count) + (uniform(count, key) if wanted < rows else 0.5)
        chosen = (places[places < wanted] * (rows / wanted)).astype(np.int64)
        outer, inner = np.divmod(np.minimum(chosen, rows - 1), self._inner)
        self.drawn.append((values[outer, :, inner], rows / wanted))

    def summary(self) -> Summary:
        shift, size, total, squares, least, most = self._tables.transpose(1, 0, 2)
        with np.errstate(all="ignore"):
            offset = total / np.maximum(size, 1)
            mean, squares = np.where(size > 0, shift + offset, 0), squares - total * offset
        lanes = np.array([size, mean, np.maximum(squares, 0), least, most])
        if self._by_turns:
            lanes = lanes.reshape(5, -1, self.cells, self._inner).transpose(0, 2, 1, 3)
        moments = Moments(*lanes.reshape(5, self.cells, -1)).merged(1)
        return Summary(self.shape, moments, self.real, self.drawn)


class SummaryStage(WholeBatches):
    """In place of a layout it gives a summary or None, and the files that the transform read."""

    name = "statistics"

    def __init__(self, source: Stage, start: SummaryStart, transform: UserFunction | None) -> None:
        super().__init__(source)
        self._start, self._transform, catalog = start, transform, self.spec.catalog
        self._padded = any(info.padding for info in self.spec.infos)
        self._is_matrix = any(info.width is not None for info in self.spec.infos)
        # What a function has made of a window's rows cannot be told.
        unchanged = () if catalog.transform or catalog.prepare else catalog.fields
        self._field = next((field for field in unchanged if field.name == start.field), None)

    def write(self, part: SlotPart) -> Written:
        files: dict[str, FileState] = {}
        if self._transform:
            self._transform.reads = files
        try:
            tally = self._tally(part)
        finally:
            if self._transform:
                self._transform.reads = None
        return Written(pickle.dumps((tally and tally.summary(), files)), 0)

    def _tally(self, part: SlotPart) -> _Tally | None:
        tally, length = None, run_length(self.spec, self._start)
        for first in range(0, part.stop, length):
            run = part.batch.cut(first, min(first + length, part.stop))
            tally = self._added(tally, SlotPart(run, 0, len(run), part.slot, part.limit))
        return tally

    def _added(self, tally: _Tally | None, part: SlotPart) -> _Tally | None:
        start, run, batch = self._start, part.batch, self.batch_of(part)
        padding: Any = 0
        column = self._dense(batch) if self._is_matrix else batch[start.field]
        if isinstance(column, np.ndarray) and not (self._padded and None in start.shape):
            values, padding = self._without_padding(column, batch, run)
            shape, values = self._cells_of(values.shape), self._by_cell(values)
        elif arrays := list(self._arrays(column, batch, run)):
            shapes = {self._cells_of(array.shape) for array in arrays}
            if len(shapes) > 1:
                raise differing_cells(start, min(shapes), max(shapes))
            rows = (self._by_cell(array).transpose(0, 2, 1) for array in arrays)
            cells = math.prod(shape := shapes.pop())
            values = np.concatenate([own.reshape(-1, cells, 1) for own in rows])
        else:
            return tally
        if not values.size:
            return tally
        if not tally:
            check_cells(quoted(start.field), shape)
            tally = _Tally(shape, values.shape[2])
        if shape != tally.shape:
            raise differing_cells(start, tally.shape, shape)
        wide = not np.can_cast(values.dtype, np.float32)
        values = np.ascontiguousarray(values, np.float64 if wide else np.float32)
        tally.add(values, len(run) / start.samples, key_of(Purpose.QUANTILES, int(run.index[0])))
        tally.real -= padding
        return tally

    def _cells_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """From the shape of some samples, which may stand behind any number of axes."""
        own = shape[len(shape) - len(self._start.shape) :]
        return tuple(n if axis in self._start.axes else 1 for axis, n in enumerate(own))

    def _by_cell(self, values: NDArray[Any]) -> NDArray[Any]:
        """The same values under the axes (outer, cells, inner), without a copy where they can."""
        axes = [axis + values.ndim - len(self._start.shape) for axis in self._start.axes]
        stop = axes[-1] + 1 if axes else values.ndim
        values = np.moveaxis(values, axes, range(first := stop - len(axes), stop))
        parts = values.shape[:first], values.shape[first:stop], values.shape[stop:]
        return values.reshape(tuple(map(math.prod, parts)))

    def _dense(self, batch: dict[str, Any]) -> NDArray[Any]:
        data, indices, pointers = (batch[f"{self._start.field}_{part}"] for part in CSR_PARTS)
        rows, width = len(pointers) - 1, self._start.shape[-1] or 0
        dense = np.zeros((rows, width), data.dtype)
        np.add.at(dense, (np.repeat(np.arange(rows), np.diff(pointers)), indices), data)
        return dense.reshape(len(batch["_index"]), -1, width) if self._start.shape[1:] else dense

    def _real_rows(self, samples: Samples) -> tuple[int, NDArray[np.bool_]] | None:
        """Under `window_pad`, the window's axis in a sample, and its rows that are no repeats."""
        catalog, field = self.spec.catalog, self._field
        if not (any(catalog.config.window_pad) and field and field.row_axis is not None):
            return None
        term = field.terms[field.row_axis]
        mask = computed_column(catalog, WINDOW_MASK, samples, 0)
        mask = mask[:, list(term) if isinstance(term, tuple) else term]
        if field.row_axis not in field.axes:
            return 0, mask[:, None]
        if field.row_axis in field.crop_axes:
            which = field.crop_axes.index(field.row_axis)
            rows = np.arange(int(field.shape[field.axes.index(field.row_axis)]))
            rows = rows + np.reshape(samples.origin[which] * field.crop_scales[which], (-1, 1))
            mask = np.take_along_axis(mask, np.minimum(rows, mask.shape[1] - 1), axis=1)
        return field.axes.index(field.row_axis), mask

    def _without_padding(
        self, column: NDArray[Any], batch: dict[str, Any], samples: Samples
    ) -> tuple[NDArray[Any], Any]:
        """With NaN for padding, and how much of that each cell has."""
        masks = list(filter(None, [self._real_rows(samples)]))
        if self._padded:
            shapes = batch[f"{self._start.field}_shape"].T
            masks += enumerate(
                np.arange(n) < own[:, None] for n, own in zip(column.shape[1:], shapes, strict=True)
            )
        if all(mask.all() for _, mask in masks):
            return column, 0
        is_real = np.ones(column.shape, bool)
        for axis, mask in masks:
            shape = [len(mask), *(-1 if other == axis else 1 for other in range(column.ndim - 1))]
            is_real &= mask.reshape(shape)
        values = np.where(is_real, column, np.result_type(column, np.float32).type(np.nan))
        return values, self._by_cell(~is_real).sum(axis=(0, 2))

    def _arrays(
        self, column: Any, batch: dict[str, Any], samples: Samples
    ) -> Iterator[NDArray[Any]]:
        """Those of samples that differ in shape, unpadded and with all of a sample's axes."""
        rank, window = len(self._start.shape), self._real_rows(samples)
        for at, sample in enumerate(column):
            if self._padded:
                sample = sample[tuple(map(slice, batch[f"{self._start.field}_shape"][at]))]
            if window and not (real := window[1][at]).all():
                if not real.any():
                    continue
                if isinstance(sample, list):
                    sample = [row for row, is_real in zip(sample, real, strict=True) if is_real]
                else:
                    sample = sample.compress(real, window[0])
            for array in leaves_of(sample):
                if self._start.axes and self._start.axes[0] < rank - array.ndim:
                    raise ConfigError(
                        f"a sample of {quoted(self._start.field)} is a list of arrays; in "
                        "per_axis, name only axes of those"
                    )
                if array.size:
                    yield array.reshape(*[1] * (rank - array.ndim), *array.shape)
