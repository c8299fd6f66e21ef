"""Reads the fields of a dataset's samples, from blocks or from files, and vouches for the result.

The files behind a read are checked after it and, where it goes to them, also before.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import DataError
from h5feed_protocol.text import printable
from h5feed_server import ints
from h5feed_server.blocks.reader import BlockReader
from h5feed_server.casts import WIDEN, OutOfRange
from h5feed_server.catalog.model import ResolvedField
from h5feed_server.config import host
from h5feed_server.ints import Ints, pick
from h5feed_server.plan.boxes import Boxes, Offsets, Place, boxes_of
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.samples import Samples
from h5feed_server.read.changes import FileGuard
from h5feed_server.read.converted import convert, read_converted
from h5feed_server.read.in_place import ReadHabits
from h5feed_server.read.source import Handles, SourceReader
from h5feed_server.read.sparse import read_sparse
from h5feed_server.read.targets import Destination, bytes_of
from h5feed_server.store import hdf5
from h5feed_server.store.warmth import Warmth, storage_waits
from h5feed_server.usage import meter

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
        self.remote = any(file.url for file in items.versions)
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

    def gather(
        self,
        samples: Samples,
        targets: Sequence[FieldTarget],
        blocks: Mapping[int, BlockReader],
        portion: Portion = WHOLE,
    ) -> None:
        """`blocks` has a reader for each source whose blocks the task may use."""
        fields = [one for target in targets for one in target.field.stored]
        files = set[int]().union(*(self.guard.files_of_field(field, samples) for field in fields))
        if not all(field.source in blocks and blocks[field.source].complete for field in fields):
            self.guard.check(files, samples, fields)
        for target in targets:
            number = target.field.source
            try:
                if target.field.sparse:  # Each of its two sources is watched by itself.
                    self._read_boxes(samples, target, blocks, portion, 0, len(samples))
                    continue
                kept = blocks.get(number)
                with self._watching(number, kept):
                    if portion.of > 1 or not self._read_verbatim(samples, target, kept):
                        self._read_boxes(samples, target, blocks, portion, 0, len(samples))
            except hdf5.FAULTS as error:
                self.guard.check(files, samples, fields)
                read = functools.partial(self._read_boxes, samples, target, blocks, portion)
                at, source = _first_failure(read, len(samples)), self._catalog.sources[number]
                array = self._catalog.items.array_of(source, pick(samples.item, at))
                remedy = WIDEN if isinstance(error, OutOfRange) else "restore the file"
                raise DataError(
                    f"{self._catalog.name}: sample {samples.index[at]} cannot be read from "
                    f"{self._catalog.items.place(source, array)}: {printable(error)}; {remedy}, "
                    "or leave the sample out with the loader's indices"
                ) from None
        self.guard.check(files, samples, fields)

    def _watching(self, number: int, kept: BlockReader | None) -> AbstractContextManager[None]:
        warmth = kept.warmth if kept and kept.complete else self.sources[number].ranges.warmth
        small = not kept and self.plan.costs[number].wanted < SMALL_SAMPLE * self._catalog.samples
        return watching(warmth, small)

    def _read_verbatim(
        self, samples: Samples, target: FieldTarget, kept: BlockReader | None
    ) -> bool:
        """Returns whether the field could be read without planning boxes."""
        field, place, to = target
        if not (verbatim := self.plan.verbatim.get(field.name)):
            return False
        source = self._catalog.sources[field.source]
        array = self._catalog.items.array_of(source, samples.item)
        if not field.converted:
            return self._copy_verbatim(field, array, samples, place.targets, to.buffer, kept)
        dtype, size = source.encodings[0].dtype, verbatim.size
        stored = np.empty(len(samples) * size // dtype.itemsize, dtype)
        targets = range(0, stored.nbytes, size)
        if not self._copy_verbatim(field, array, samples, targets, bytes_of(stored), kept):
            return False
        shape = len(stored), *field.extents[len(source.shape) :]
        values = np.ndarray(shape, field.dtype, to.buffer, place.targets[0])
        convert(field, stored, values, array, np.full(len(samples), size))
        return True

    def _copy_verbatim(
        self,
        field: ResolvedField,
        array: Ints,
        samples: Samples,
        targets: Offsets,
        buffer: Bytes,
        kept: BlockReader | None,
    ) -> bool:
        verbatim = self.plan.verbatim[field.name]
        if field.source not in self.plan.blocks:
            source = self.sources[field.source]
            return source.read_verbatim(verbatim, array, samples, targets, buffer)
        if kept and kept.complete:
            kept.read_verbatim(verbatim, array, samples, targets, buffer)
            return True
        return False

    def _read_boxes(
        self,
        samples: Samples,
        target: FieldTarget,
        blocks: Mapping[int, BlockReader],
        portion: Portion,
        start: int,
        stop: int,
    ) -> None:
        field, place, to = target
        samples, place = samples.cut(start, stop), place.cut(start, stop)

        def read(number: int, boxes: Boxes, to: Destination) -> None:
            for rest in blocks[number].read(boxes, to) if number in blocks else [boxes]:
                self.sources[number].read(rest, to)

        def read_watched(number: int, boxes: Boxes, to: Destination) -> None:
            with self._watching(number, blocks.get(number)):
                read(number, boxes, to)

        if field.sparse:
            if not portion.number:  # Sparse rows are not divided, so the first portion has all.
                read_sparse(self._catalog, field, samples, place, to.buffer, read_watched)
            return
        boxes = boxes_of(self._catalog, field, samples, place)
        boxes = self.sources[field.source].portion(boxes, *portion)
        if field.converted:
            source = self._catalog.sources[field.source]
            read_converted(field, source, boxes, to, functools.partial(read, field.source))
        else:
            read(field.source, boxes, to)


@contextlib.contextmanager
def watching(warmth: Warmth | None, small_reads: bool = False) -> Iterator[None]:
    """Notes whether the reads within had to wait for storage, and for how long."""
    if warmth is None:
        yield
        return
    usage = meter.now
    clock, cpu, waits, waited = (
        time.perf_counter(),
        time.process_time(),
        storage_waits(),
        usage.waiting,
    )
    yield
    # Waits for a URL have counted themselves.
    cold = storage_waits() > waits or usage.waiting > waited
    warmth.observe(cold)
    if cold and usage.waiting == waited:
        usage.waiting += max(time.perf_counter() - clock - (time.process_time() - cpu), 0)
    if small_reads:
        usage.small_reads += usage.waiting - waited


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
