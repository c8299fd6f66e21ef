"""Turns absent blocks into tasks that produce them, and knows which batches wait for which.

A large block is produced by several tasks, and becomes readable only when all have answered.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.blocks.table import PRODUCING, BlockTable, Pin
from h5feed_server.ints import broadcast, pick
from h5feed_server.plan.blocks import TASK_BYTES
from h5feed_server.plan.tiers import Tier
from h5feed_server.read.dataset import Portion
from h5feed_server.schedule.actions import Action, Publish
from h5feed_server.schedule.streams import BatchPart, Stream
from h5feed_server.workers import tasks

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _BlockGroup:
    """Blocks that become readable together."""

    source: int
    blocks: Indices
    pin: Pin
    unfinished_tasks: int
    intact: bool = True
    waiters: list[BatchPart] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class ProduceWork:
    """One task that produces blocks, on behalf of the stream that first needed them."""

    stream: Stream
    group: _BlockGroup
    task: tasks.ProduceTask
    deaths: int = 0


class Production:
    """The blocks that are being produced."""

    def __init__(self, table: BlockTable, actions: list[Action]) -> None:
        self._table, self._actions = table, actions
        self._by_id: dict[int, _BlockGroup] = {}
        self._awaited: Counter[BatchPart] = Counter()
        self._tasks: Counter[Stream] = Counter()

    def has_tasks_for(self, stream: Stream) -> bool:
        return stream in self._tasks

    def start(self, stream: Stream, source: int, wanted: Indices) -> list[ProduceWork]:
        """Begins to produce as many of these absent blocks as find room."""
        kept, unused_from = stream.blocks[source], self._table.arena.top
        blocks, addresses = self._table.admit(kept, wanted)
        if not len(blocks):
            return []
        grid, ids = kept.kept.blocks, kept.ids.of(blocks)
        in_memory, memory = kept.kept.tier is Tier.MEMORY, kept.sizes(blocks)
        if in_memory:
            self._actions.append(Publish(ids, addresses))
        arrays = grid.array_of(blocks)
        sizes = broadcast(pick(grid.full_size, arrays), len(blocks))
        portions = broadcast(pick(grid.portions, arrays), len(blocks))
        # Small blocks are joined into tasks, and a block of several portions stands alone.
        apart = (np.diff((np.cumsum(sizes) - sizes) // TASK_BYTES) > 0) | (
            portions[1:] * portions[:-1] > 1
        )
        edges = (np.flatnonzero(apart) + 1).tolist()
        works = []
        for some in map(slice, [0, *edges], [*edges, len(blocks)]):
            count = int(portions[some.start])
            group = _BlockGroup(source, blocks[some], kept.pin(blocks[some]), count)
            self._by_id |= dict.fromkeys(ids[some].tolist(), group)
            # What lies above the old top of the arena was never used, and is one range.
            new = addresses[some] >= unused_from
            low, span = int(addresses[some][new.argmax()]), int(memory[some][new].sum())
            for number in range(count):
                unused = low + span * number // count, low + span * (number + 1) // count
                task = tasks.ProduceTask(
                    stream.dataset,
                    source,
                    blocks[some],
                    addresses[some],
                    Portion(number, count),
                    unused,
                )
                works.append(ProduceWork(stream, group, task))
        self._tasks[stream] += len(works)
        return works

    def wait_for(self, part: BatchPart, source: int, blocks: Indices) -> None:
        """Notes that the part needs any of these blocks that are being produced."""
        ids = part.stream.blocks[source].ids.of(blocks)
        for group in {
            self._by_id[one] for one in ids[self._table.state[ids] == PRODUCING].tolist()
        }:
            group.waiters.append(part)
            self._awaited[part] += 1

    def is_waiting(self, part: BatchPart) -> bool:
        return part in self._awaited

    def finish(self, work: ProduceWork, intact: bool) -> list[BatchPart]:
        """Returns the parts that now have nothing more to wait for."""
        _count_down(self._tasks, work.stream)
        group, kept = work.group, work.stream.blocks[work.group.source]
        group.intact &= intact
        group.unfinished_tasks -= 1
        if group.unfinished_tasks:
            return []
        for one in kept.ids.of(group.blocks).tolist():
            del self._by_id[one]
        group.pin.release()
        self._table.produced(kept, group.blocks, group.intact)
        if not self._by_id:
            self._table.pin_whole(kept)
        return [part for part in group.waiters if not _count_down(self._awaited, part)]


def _count_down(counts: Counter[T], key: T) -> int:
    """Takes one off, and forgets a key that reaches zero."""
    left = counts.pop(key) - 1
    if left:
        counts[key] = left
    return left
