"""The stage that gives each sample's record: from the cache, or else by decoding and preparing it.

A sample that was just made is read back from its record like any other. So a batch cannot depend
on what was kept.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server.cache.entries import Entries, Keep
from h5feed_server.pipeline.preparing import RecordMaker
from h5feed_server.pipeline.record_format import read_record
from h5feed_server.pipeline.select import Select
from h5feed_server.pipeline.stage import Sample, Stage
from h5feed_server.plan.samples import Samples

_KEPT_TOGETHER = 1 << 20
"""Records are handed to the cache so many bytes at a time."""


class _RecordProducer(NamedTuple):
    """Makes records for one task. It knows the samples, which an error has to name."""

    stage: "Records"
    samples: Samples
    numbers: Indices
    """The samples' records."""
    at_once: int = 1 << 30

    def produce(self, numbers: Indices, keep: Keep) -> None:
        self.stage.produce(self.samples, self.numbers, numbers, keep)


class Records(Stage):
    """Without `entries` nothing is kept."""

    def __init__(self, source: Select, maker: RecordMaker, entries: Entries | None) -> None:
        super().__init__(source.spec)
        assert self.spec.plan.records
        self.name = "prepare" if self.spec.catalog.prepare else "decode"
        self._source, self._maker, self._entries = source, maker, entries
        self._keys = self.spec.plan.records
        self._unkept: dict[int, Bytes] = {}
        """The latest records that have found no room, so that none is made twice for one batch."""

    def obtain(self, samples: Samples) -> None:
        if self._entries:
            numbers = self._keys.numbers(self.spec.catalog, samples)
            self._entries.obtain(numbers, _RecordProducer(self, samples, numbers))
        if self._keys.frames:
            self._source.obtain(samples, images=False)

    def each(self, samples: Samples) -> Iterator[Sample]:
        frames, reader = len(self._keys.frames), self._source.reader
        length = math.ceil(self._source.scratch_size / self._maker.typical_size / (frames or 1))
        for start in range(0, len(samples), length):
            run = samples.cut(start, min(start + length, len(samples)))
            records = map(read_record, self._records(run))
            if not frames:
                yield from records
                continue
            for at, others in enumerate(self._source.each(run, images=False)):
                yield self._maker.stacked(list(itertools.islice(records, frames)), run, at) | others
        # Records that were there have not been near their files.
        fields = [stored for field in self.spec.fields for stored in field.stored]
        reader.guard.check(reader.guard.files_of(fields, samples), samples, fields)

    def produce(self, samples: Samples, numbers: Indices, wanted: Indices, keep: Keep) -> None:
        made = self._maker.records(self._source, samples, numbers, wanted)
        group, size = dict[int, Bytes](), 0
        try:
            for number, record in made:
                group[number], size = record, size + len(record)
                if size >= _KEPT_TOGETHER:
                    full, group, size = group, {}, 0
                    if not self._keep(full, keep):
                        return
        finally:  # Those before a sample that fails are good.
            if group:
                self._keep(group, keep)

    def _keep(self, group: dict[int, Bytes], keep: Keep) -> bool:
        records = list(group.values())

        def fill(part: slice, buffer: Bytes, offsets: Indices) -> None:
            into = buffer.data
            for offset, record in zip(offsets.tolist(), records[part], strict=True):
                into[offset : offset + len(record)] = record.data

        kept = keep(np.array(list(group)), np.array(list(map(len, records))), fill)
        self._unkept = {} if kept else group
        return kept

    def _records(self, samples: Samples) -> list[Bytes]:
        """A record that others share is read-only."""
        numbers, found = self._keys.numbers(self.spec.catalog, samples), dict[int, Bytes]()
        if entries := self._entries:
            addresses, on_disk = entries.obtain(numbers, _RecordProducer(self, samples, numbers))
            arena = _read_only(entries.cache.arena)
            if on_disk is None:
                return [arena[address:] for address in addresses.tolist()]
            there = zip(numbers.tolist(), addresses.tolist(), strict=True)
            found = {number: arena[address:] for number, address in there if address >= 0}
            found |= entries.disk.read(numbers, on_disk) if entries.disk else {}
        listed = numbers.tolist()
        found |= {n: self._unkept.pop(n) for n in listed if n not in found and n in self._unkept}
        if wanted := sorted(set(listed) - found.keys()):
            found |= self._maker.records(self._source, samples, numbers, np.array(wanted))
        shared = len(found) < len(listed)
        return [_read_only(found[number]) if shared else found[number] for number in listed]


def _read_only(buffer: Bytes) -> Bytes:
    view = buffer.view()
    view.flags.writeable = False
    return view
