"""Gives a part of a batch its records, and has it wait for those that a worker is making.

A part claims absent records only as it goes to a worker. So whatever a part waits for is already
being made, and a part that is cancelled in the queue has nothing to give up.
"""

from collections import defaultdict

from h5feed_protocol.permutation import Indices
from h5feed_server.blocks.record_table import RecordsMade, RecordTable
from h5feed_server.schedule.streams import BatchPart, Stream


class RecordPinner:
    """Holds the parts that wait for records."""

    def __init__(self, table: RecordTable) -> None:
        self._table = table
        self._held: defaultdict[int, list[BatchPart]] = defaultdict(list)
        """By the extent that they wait for."""

    def pin_if_complete(self, part: BatchPart) -> bool:
        """Whether all of the part's records are there, so that it needs no block."""
        records, keys = part.stream.records, part.stream.spec.plan.records
        if keys and keys.frames:  # The fields beside its images are read each time.
            return False
        return bool(records and self._table.has_all(records, _numbers(part)) and self.claim(part))

    def claim(self, part: BatchPart) -> bool:
        """Whether the part may go to a worker now. If not, it is held here."""
        stream = part.stream
        if part.records or not stream.records:
            return True
        numbers = _numbers(part)
        if extent := self._table.awaited_extent(stream.records, numbers):
            self._held[extent].append(part)
            return False
        inputs = stream.blocks.values()
        part.records = self._table.claim(stream.records, numbers, inputs, _leased_bytes(stream))
        return True

    def release(self, part: BatchPart, made: RecordsMade | None) -> list[BatchPart]:
        """Returns the parts that were held behind this one."""
        claim, part.records = part.records, None
        if not claim:
            return []
        self._table.release(claim, made)
        return self._held.pop(claim.extent, [])


def _numbers(part: BatchPart) -> Indices:
    plan = part.stream.spec.plan
    assert plan.records
    return plan.records.numbers(plan.catalog, part.samples)


def _leased_bytes(stream: Stream) -> int:
    """What its shuffle window and the next one take. They would evict records that lay there."""
    plan = stream.spec.start.plan
    if not stream.window_bytes:
        return 0
    return stream.window_bytes * (1 if len(plan.sizes()) <= plan.window else 2)
