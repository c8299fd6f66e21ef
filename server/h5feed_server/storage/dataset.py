"""Reads fields and blocks of one dataset, and vouches for the result.

A file that is cut short reads as zeros, and one that is rewritten reads as anything. So the files
behind a read are checked before it and again after it. A read from the cache is checked after it.
"""

import functools
import time
from collections.abc import Callable, Iterable, Sequence

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable
from h5feed_server.catalog import hdf5
from h5feed_server.catalog.files import change
from h5feed_server.catalog.model import Field
from h5feed_server.columns import Column, pick, spread
from h5feed_server.plan.boxes import Place, boxes_of
from h5feed_server.plan.dataset import Planned
from h5feed_server.plan.samples import Samples
from h5feed_server.storage.reader import Destination, Handles, Resident, SourceReader
from h5feed_server.storage.warmth import Times, Warmth, blocks_read


class DatasetReader:
    def __init__(self, planned: Planned, handles: Handles) -> None:
        self.planned = planned
        self.times = Times()
        self._catalog = planned.catalog
        self._library = handles.library
        self._warmth = Warmth()
        self._sources = [
            SourceReader(planned, number, handles, self._warmth, self.times)
            for number in range(len(self._catalog.sources))
        ]

    def gather(
        self,
        samples: Samples,
        fields: Sequence[tuple[Field, Place, Destination]],
        residents: dict[int, Resident],
        share: int = 0,
        shares: int = 1,
    ) -> None:
        def read(field: Field, place: Place, to: Destination, start: int, stop: int) -> None:
            boxes = boxes_of(self._catalog, field, samples.cut(start, stop), place.cut(start, stop))
            if shares > 1:
                boxes = self._sources[field.source].share(boxes, share, shares)
            self._sources[field.source].read(boxes, to, residents.get(field.source))

        items, sources = self._catalog.items, self._catalog.sources
        arrays = {f.source: items.array_of(sources[f.source], samples.item) for f, _, _ in fields}
        files = self._files(arrays)
        if not all(number in residents and residents[number].absent is None for number in arrays):
            self._check(files, arrays, samples)
        before = self._begin()
        for field, place, to in fields:
            try:
                runs, source = self.planned.runs.get(field.name), self._sources[field.source]
                whole = arrays[field.source], samples, place.targets, to.buffer
                if shares > 1 or not (
                    runs and source.read_runs(runs, *whole, residents.get(field.source))
                ):
                    read(field, place, to, 0, len(samples))
            except hdf5.FAULTS as error:
                self._check(files, arrays, samples)
                at = _first_failure(functools.partial(read, field, place, to), len(samples))
                where = items.place(sources[field.source], pick(arrays[field.source], at))
                raise DataError(
                    f"{self._catalog.name}: sample {samples.index[at]} cannot be read from "
                    f"{where}: {printable(error)}; restore the file, or leave the sample out with "
                    "the loader's indices"
                ) from None
        self._end(*before)
        self._check(files, arrays, samples)

    def fill(
        self,
        source: int,
        blocks: Indices,
        addresses: Indices,
        share: int,
        shares: int,
        arena: Bytes,
    ) -> None:
        """Where this fails, nothing is cached, and each batch meets the cause by itself."""
        boxes = self.planned.blocks[source].boxes(blocks, addresses)
        files = self._files({source: boxes.array})
        self._check(files, {}, None)
        before = self._begin()
        reader = self._sources[source]
        reader.read(reader.share(boxes, share, shares), Destination(arena))
        self._end(*before)
        self._check(files, {}, None)

    def _files(self, arrays: dict[int, Column]) -> set[int]:
        files: set[int] = set()
        for number, array in arrays.items():
            source = self._catalog.sources[number]
            files.update(_distinct(pick(source.opened, array)))
            if source.holder is not source.opened:
                files.update(_distinct(pick(source.holder, array)))
            if source.others:
                files.update(*(source.others.get(one, ()) for one in _distinct(array)))
        return files

    def _check(self, files: set[int], arrays: dict[int, Column], samples: Samples | None) -> None:
        items = self._catalog.items
        for file in files:
            if what := change(items.files[file], items.stamps[file]):
                # What HDF5 opened meanwhile must not serve the file once it is restored.
                self._library.close()
                raise DataError(
                    f"{self._catalog.name}: {printable(items.files[file])} {what} while it was "
                    f"served{self._affected(file, arrays, samples)}; restore it, or load it anew "
                    "by sending the daemon SIGHUP or by calling h5feed.open again"
                )

    def _affected(self, file: int, arrays: dict[int, Column], samples: Samples | None) -> str:
        if samples is None:
            return ""
        for number, column in arrays.items():
            source = self._catalog.sources[number]
            for at, array in enumerate(spread(column, len(samples)).tolist()):
                if file in source.files_of(array):
                    where = self._catalog.items.place(source, array)
                    return f", so sample {samples.index[at]} of {where} cannot be read"
        return ""

    def _begin(self) -> tuple[float, float, int]:
        return time.perf_counter(), time.process_time(), blocks_read()

    def _end(self, clock: float, cpu: float, blocks: int) -> None:
        went_to_disk = blocks_read() > blocks
        self._warmth.observe(went_to_disk)
        if went_to_disk:
            self.times.disk += max(time.perf_counter() - clock - (time.process_time() - cpu), 0)


def _distinct(column: Column) -> Iterable[int]:
    return (column,) if type(column) is int else set(column.tolist())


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
