"""Lists the tasks that put in `cache_dir` every block that a dataset's samples can touch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import ResolvedField
from h5feed_server.ints import broadcast, pick, product
from h5feed_server.plan.blocks import TASK_BYTES, BlockGrid
from h5feed_server.plan.boxes import Boxes
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.read.dataset import Portion
from h5feed_server.workers.tasks import FillTask

_BLOCKS_AT_A_TIME = 1 << 20


class SizedTask(NamedTuple):
    """A task, and the bytes of the blocks that it makes."""

    task: FillTask
    size: int


def fill_tasks(plan: DatasetPlan, dataset: int) -> Iterator[SizedTask]:
    """`dataset` is the number under which the workers know the plan."""
    for source, grid in plan.blocks.items():
        fields = [field for field in plan.catalog.fields if field.source == source]
        for first in range(0, len(grid), _BLOCKS_AT_A_TIME):
            blocks = np.arange(first, min(first + _BLOCKS_AT_A_TIME, len(grid)))
            boxes = grid.boxes(blocks, blocks)
            blocks = blocks[np.any([_selected(field, grid, boxes) for field in fields], axis=0)]
            if len(blocks):
                yield from _tasks(dataset, source, grid, blocks)


def _selected(field: ResolvedField, grid: BlockGrid, boxes: Boxes) -> NDArray[np.bool_]:
    """Whether each block's box holds anything that the field's `select` leaves."""
    selected = np.ones(len(boxes), bool)
    for axis, cut in enumerate(field.cuts[: len(grid.shape)]):
        if axis == field.row_axis:
            continue
        low = boxes.start[axis]
        high = low + boxes.count[axis]
        touched: Any = False
        if cut.entries is None:
            start, step = pick(cut.start, boxes.array), abs(cut.step)
            end = start + (pick(cut.count, boxes.array) - 1) * cut.step
            first, last = np.minimum(start, end), np.maximum(start, end)
            following = np.maximum(first, low + (first - low) % step)
            touched = (following < high) & (following <= last)
        for entry in set(cut.entries or ()):
            place = entry % pick(grid.shape[axis], boxes.array)
            touched = touched | ((low <= place) & (place < high))
        selected &= touched
    return selected


def _tasks(dataset: int, source: int, grid: BlockGrid, blocks: Indices) -> Iterator[SizedTask]:
    boxes = grid.boxes(blocks, blocks)
    sizes = broadcast(product(boxes.count) * pick(grid.itemsize, boxes.array), len(blocks))
    portions = broadcast(pick(grid.portions, boxes.array), len(blocks))
    # Small blocks are joined into tasks, and a block of several portions stands alone.
    apart = np.diff((np.cumsum(sizes) - sizes) // TASK_BYTES) > 0
    edges = (np.flatnonzero(apart | (portions[1:] * portions[:-1] > 1)) + 1).tolist()
    for some in map(slice, [0, *edges], [*edges, len(blocks)]):
        count, size = int(portions[some.start]), int(sizes[some].sum())
        for number in range(count):
            own = blocks[some]
            task = FillTask(dataset, source, own, np.zeros_like(own), Portion(number, count))
            yield SizedTask(task, (size + number) // count)
