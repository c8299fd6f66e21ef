"""Reads the fields of a dataset's samples, from blocks or from files, and vouches for the result.

The files behind a read are checked after it and, where it goes to them, also before.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from h5feed_protocol import host
from h5feed_protocol.errors import DataError, bad_sample
from h5feed_protocol.text import printable
from h5feed_server import ints
from h5feed_server.cache.entries import Entries
from h5feed_server.casts import WIDEN, OutOfRange
from h5feed_server.catalog.model import ResolvedField
from h5feed_server.ints import pick
from h5feed_server.plan.boxes import Boxes, Place, boxes_of, boxes_of_items
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.samples import Samples
from h5feed_server.read.blocks import BlockReader
from h5feed_server.read.changes import FileGuard
from h5feed_server.read.converted import read_members, read_then_align
from h5feed_server.read.gaps import fill_gaps, fill_lacking_members
from h5feed_server.read.in_place import ReadHabits
from h5feed_server.read.source import Handles, SourceReader
from h5feed_server.read.sparse import SourcesReader, read_sparse
from h5feed_server.read.targets import Destination
from h5feed_server.store import hdf5

SMALL_SAMPLE = 32 << 10
"""Below so many bytes a sample, cold storage is limited by its reads a second."""


class FieldTarget(NamedTuple):
    """A field, and where its samples go."""

    field: ResolvedField
    place: Place
    to: Destination


class Portion(NamedTuple):
    """Which of several tasks that divide each sample or block among them this one is."""

    number: int = 0
    of: int = 1


WHOLE = Portion()


class DatasetReader:
    """A worker's way to one version of a dataset."""

    def __init__(self, plan: DatasetPlan, handles: Handles) -> None:
        self.plan, self._catalog = plan, plan.catalog
        self.guard = FileGuard(plan.catalog, handles)
        items = self._catalog.items
        self.remote = items.is_remote
        fits = sum(file.size for file in items.versions) <= host.usable_memory() // 2
        keep_mappings = len(items.versions) <= handles.files.allowance
        on_disk = all(os.major(file.device) for file in items.versions)
        self.sources = []
        for source, cost in zip(self._catalog.sources, plan.costs, strict=True):
            each = ints.product(source.shape) * source.itemsize
            mostly_read = 2 * cost.wanted >= ints.broadcast(each, source.size).sum()
            widen = fits and mostly_read and not self.remote
            habits = ReadHabits(self.remote, keep_mappings, widen, on_disk)
            self.sources.append(SourceReader.of(items, source, handles, habits))

    def block_reader(self, source: int, entries: Entries) -> BlockReader:
        grid, files = self.plan.kept[source].blocks, self.sources[source]
        return BlockReader(self._catalog, source, grid, entries, files, self.guard)

    def gather(
        self,
        samples: Samples,
        targets: Sequence[FieldTarget],
        blocks: Mapping[int, BlockReader],
        portion: Portion = WHOLE,
    ) -> None:
        """`blocks` has a reader for each source whose blocks are kept."""
        fields = [stored for target in targets for stored in target.field.stored]
        files, checked = self.guard.files_of(fields, samples), False

        def read(number: int, boxes: Boxes, to: Destination) -> None:
            nonlocal checked
            source = self.sources[number]
            for rest in blocks[number].read(boxes, to) if number in blocks else [boxes]:
                if not checked:
                    self.guard.check(files)
                    checked = True
                small = self.plan.costs[number].wanted < SMALL_SAMPLE * self._catalog.samples
                with source.ranges.warmth.watching(small and number not in blocks):
                    source.read(rest, to)

        try:
            for target in targets:
                self._read(samples, target, read, portion, 0, len(samples))
        except hdf5.FAULTS as error:
            self.guard.check(files, samples, fields)
            attempt = functools.partial(self._read, samples, target, read, portion)
            at = _first_failure(attempt, len(samples))
            source = self._catalog.sources[target.field.source]
            remedy = WIDEN if isinstance(error, OutOfRange) else "restore the file"
            raise bad_sample(
                f"{self._catalog.name}: sample {samples.index[at]} cannot be read from "
                f"{self._catalog.items.place_in(source, pick(samples.item, at))}: "
                f"{printable(error)}; {remedy}, or leave the sample out with the loader's indices",
                samples.index[at],
            ) from None
        except DataError:
            self.guard.check(files, samples, fields)  # This names a sample too.
            raise
        self.guard.check(files, samples, fields)

    def _read(
        self,
        samples: Samples,
        target: FieldTarget,
        read: SourcesReader,
        portion: Portion,
        start: int,
        stop: int,
    ) -> None:
        field, place, to = target
        samples, place = samples.cut(start, stop), place.cut(start, stop)
        if portion.number and (field.sparse or field.alignment or field.gaps):
            return  # Such rows are not divided, so the first portion has all.
        if field.sparse:
            read_sparse(self._catalog, field, samples, place, to, read)
            return
        boxes, number = boxes_of(self._catalog, field, samples, place), field.source
        if not (len(boxes) or field.gaps):
            return
        source = self._catalog.sources[number]
        if field.unpacking or field.alignment or to.normalization:
            start = int(place.targets[0])
            to = to._replace(unpacking=field.unpacking, alignment=field.alignment, start=start)
        if field.gaps:
            fill_gaps(field, source, boxes_of_items(self._catalog, field, samples, place), to)
            if not len(boxes):
                return
        if portion.of > 1 and not (field.alignment or field.gaps):
            boxes = self.sources[number].portion(boxes, *portion)
        if field.members:
            read_members(field, source, boxes, to, functools.partial(read, number))
            if field.gaps:
                fill_lacking_members(field, source, boxes, to)
        elif field.alignment and not self._has_whole_rows(field, field.alignment.axis):
            read_then_align(boxes, to, functools.partial(read, number))
        else:
            read(number, boxes, to)

    def _has_whole_rows(self, field: ResolvedField, axis: int) -> bool:
        """Whether an axis is the innermost, and arrives in one piece from files and from blocks."""
        kept, rank = (
            self.plan.kept.get(field.source),
            len(self._catalog.sources[field.source].shape),
        )
        if field.column or not axis + 1 == rank == len(field.cuts):
            return False
        if kept and (kept.blocks.lead == axis or not ints.equals(kept.blocks.grid.cells[axis], 1)):
            return False
        return self.sources[field.source].keeps_whole(axis)


def _first_failure(read: Callable[[int, int], None], count: int) -> int:
    """The first sample that cannot be read, by bisection."""
    start, stop = 0, count
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            read(start, middle)
            start = middle
        except hdf5.FAULTS:
            stop = middle
    return start
