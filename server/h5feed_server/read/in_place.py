"""Reads bytes from where they lie in files: through a mapping when warm, and by ranges when not."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server.ints import (
    Ints,
    as_array,
    broadcast,
    groups,
    largest,
    pick,
    smallest,
    sorted_groups,
)
from h5feed_server.kernels import library
from h5feed_server.kernels.copies import CopyPlan
from h5feed_server.kernels.library import Spans
from h5feed_server.store import remote
from h5feed_server.store.overlap import overlapped
from h5feed_server.store.ranges import ByteSource, batches_of, merged
from h5feed_server.store.warmth import Warmth

_PAGE = 4096
_STREAMED_FROM = 8 << 20
"""The kernel's own read-ahead serves a run of this size better, and in larger pages."""
_WIDE_READ = 128 << 10
_SCRATCH = 8 << 20


class ReadHabits(NamedTuple):
    """How the files of one source are best read."""

    remote: bool = False
    keep_mappings: bool = True
    """False where there are too many files to keep them all mapped."""
    widen: bool = False
    """Whether the bytes around a small read will be wanted too, and will stay in the page cache."""
    on_disk: bool = False
    """Whether the files lie on block devices, where announcing ranges does the work of threads."""


class _NoMapping(Exception):
    """A file cannot be mapped."""


class RangeReader:
    """Reads from numbered files for one source of one worker, and learns whether they are warm."""

    def __init__(self, opener: Callable[[int], ByteSource], habits: ReadHabits) -> None:
        self.warmth = Warmth()
        self.habits = habits
        self._open = opener
        self._mappable = not habits.remote

    def copy(self, plan: CopyPlan, file: Ints, destination: Bytes) -> None:
        """Carries out a plan whose origins are offsets in these files."""
        try:
            self._copy(plan, file, destination)
        except _NoMapping:
            self._mappable = False
            self._copy(plan, file, destination)

    def announce(self, file: Ints, starts: Indices, sizes: Indices) -> None:
        """Lets storage work on all these ranges at once, unless they are warm."""
        if self.warmth.warm and not self.habits.remote:
            return
        if self.habits.widen and self._mappable and sizes.max() < _WIDE_READ // 4:
            stops = -(-(starts + sizes) // _WIDE_READ) * _WIDE_READ
            starts = starts // _WIDE_READ * _WIDE_READ
            sizes = stops - starts
        files = broadcast(file, len(starts))

        def announce_one(which: Indices) -> None:
            self._open(int(files[which[0]])).announce(*merged(starts[which], sizes[which]))

        overlapped(announce_one, list(groups([files])))

    def read_groups(
        self, file: Ints, starts: Indices, sizes: Indices, groups: list[slice]
    ) -> Iterator[Spans]:
        """The bytes of each group of ranges, with only a bounded amount in memory at a time."""
        mapping = self._open(file).mapping(True) if self._maps and type(file) is int else None
        if mapping is not None:
            yield from (Spans(mapping, starts[group], sizes[group]) for group in groups)
            return
        ranges = self._read_each(broadcast(file, len(starts)), starts, sizes)
        for group in groups:
            found = list(itertools.islice(ranges, group.stop - group.start))
            joined = np.frombuffer(b"".join(found) if found[1:] else found[0], np.uint8)
            yield Spans.packed(joined, sizes[group])

    @property
    def _maps(self) -> bool:
        return self.warmth.warm and self._mappable and self.habits.keep_mappings

    def _read_each(self, files: Indices, starts: Indices, sizes: Indices) -> Iterator[memoryview]:
        def read(job: list[int]) -> memoryview:
            return memoryview(self._open(job[0]).read(job[1], job[2]))

        for part in self._announced(files, starts, sizes):
            jobs = np.stack([files[part], starts[part], sizes[part]], axis=1).tolist()
            direct = self.warmth.warm or self.habits.remote or self.habits.on_disk
            yield from map(read, jobs) if direct else overlapped(read, jobs)

    def _announced(self, files: Indices, starts: Indices, sizes: Indices) -> Iterator[slice]:
        """Slices of the ranges. By the time that one is given, the next has been announced too."""
        slices = batches_of(sizes, remote.AHEAD // 2)
        self.announce(files[slices[0]], starts[slices[0]], sizes[slices[0]])
        for part, following in zip(slices, [*slices[1:], None], strict=True):
            if following:
                self.announce(files[following], starts[following], sizes[following])
            yield part

    def _copy(self, plan: CopyPlan, file: Ints, destination: Bytes) -> None:
        if self._maps:
            self._copy_mapped(plan, file, destination, keep=True)
            return
        plan, file = plan.joined(file)
        if not plan.conversion and smallest(plan.run) >= _STREAMED_FROM:
            # A worker's portion of a huge sample may be several such runs.
            plan, box = plan.unrolled(len(plan.count))
            self._read_runs(plan, broadcast(pick(file, box), len(plan)), destination)
            return
        compact, box = plan.without_large_gaps()
        files, sizes = broadcast(pick(file, box), len(compact)), compact.reach()
        if not self.habits.remote:
            self.announce(files, compact.origin, sizes)
        if plan.is_plain and not _is_crowded(plan, files):
            self._read_runs(plan, files, destination)
        elif self._mappable:
            # The pages are on their way, so the faults of a mapping wait for nothing more.
            self._copy_mapped(plan, file, destination, keep=False)
        else:
            self._copy_through_scratch(compact, files, sizes, destination)

    def _read_runs(self, plan: CopyPlan, files: Indices, destination: Bytes) -> None:
        """Reads each box straight into its place."""
        into, origins, sizes = destination.data, plan.origin, broadcast(plan.run, len(plan))
        jobs = np.stack([files, origins, as_array(plan.target), sizes], axis=1).tolist()

        def read(job: list[int]) -> None:
            file, origin, target, size = job
            self._open(file).read_into(into[target : target + size], origin)

        if self.habits.on_disk:
            for job in jobs:
                read(job)
            return
        if not self.habits.remote:
            overlapped(read, jobs)
            return
        for part in self._announced(files, origins, np.minimum(sizes, remote.AHEAD // 2)):
            for job in jobs[part]:
                read(job)

    def _copy_through_scratch(
        self, plan: CopyPlan, files: Indices, sizes: Indices, destination: Bytes
    ) -> None:
        """Reads the ranges that cover the boxes, with neighbours as one, and copies from those."""
        origins = plan.origin
        order = np.lexsort((origins, files))
        # As offsets in one imagined file, far apart, the ranges of all files merge in one step.
        span = int((origins + sizes).max()) + _SCRATCH
        _, rank = np.unique(files, return_inverse=True)
        places = (rank * span + origins)[order]
        footprint = np.maximum(
            sizes[order], np.minimum(np.diff(places, append=places[-1]), 2 * _PAGE)
        )
        for part in batches_of(footprint, _SCRATCH):
            which = order[part]
            starts, stops = merged(places[part], sizes[which])
            lengths, covering = stops - starts, starts.searchsorted(places[part], "right") - 1
            offsets = np.cumsum(lengths) - lengths
            scratch = np.empty(int(lengths.sum()), np.uint8)
            reads = CopyPlan(starts % span, offsets, lengths)
            self._read_runs(reads, files[which][places[part].searchsorted(starts)], scratch)
            boxes = plan.take(which)
            boxes.origin = places[part] - starts[covering] + offsets[covering]
            library.copy(boxes, scratch, destination)

    def _copy_mapped(self, plan: CopyPlan, file: Ints, destination: Bytes, keep: bool) -> None:
        if isinstance(file, int):
            files, edges = [file], [0, len(plan)]
        else:
            order, edges = sorted_groups([file])
            plan, files = plan.take(order), file[order[edges[:-1]]].tolist()

        def mappings() -> Iterator[tuple[Bytes, int, int]]:
            for file, start, stop in zip(files, edges, edges[1:], strict=False):
                if (mapping := self._open(file).mapping(keep)) is None:
                    raise _NoMapping
                yield mapping, start, stop

        library.copy_from(plan, mappings(), destination)


def _is_crowded(plan: CopyPlan, files: Indices) -> bool:
    """Whether many small runs lie in a few pages, so that a read for each would be wasteful."""
    if largest(plan.run) >= _PAGE:
        return False
    pages = np.unique(plan.origin // (2 * _PAGE) + (files << 40))
    return len(plan) > 4 * len(pages)
