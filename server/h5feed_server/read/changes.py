"""Checks that the files behind a read are still the versions that the catalog describes.

A file that is cut short reads as zeros, and one that is rewritten reads as anything.
"""

from collections.abc import Iterable

import numpy as np

from h5feed_protocol.errors import DataError
from h5feed_protocol.text import printable
from h5feed_server.catalog.model import Catalog, ResolvedField, Source, Stack
from h5feed_server.ints import Ints, broadcast, expand, pick
from h5feed_server.plan.samples import Samples, within_items
from h5feed_server.read.source import Handles
from h5feed_server.store.local import ChangeDetector
from h5feed_server.store.overlap import overlapped


class FileGuard:
    """Watches the files of one dataset, for one worker."""

    def __init__(self, catalog: Catalog, handles: Handles) -> None:
        self._catalog, self._handles = catalog, handles
        self._detector = ChangeDetector()

    def files_of(self, fields: Iterable[ResolvedField], samples: Samples) -> set[int]:
        if len(self._catalog.items.versions) == 1:
            return {0}
        return set[int]().union(*(self._files_of_field(field, samples) for field in fields))

    def _files_of_field(self, field: ResolvedField, samples: Samples) -> set[int]:
        source = self._catalog.sources[field.source]
        item, row, window = samples.item, samples.row, self._catalog.config.window or 1
        if self._catalog.config.window_across and field.row_axis is not None:
            sample, number = expand(np.full(len(samples), window))
            item, row = within_items(self._catalog, pick(item, sample), pick(row, sample) + number)
            window = 1
        array = self._catalog.items.array_of(source, item)
        if field.row_axis != 0 or field.runs or not source.stacks:
            return self.files_of_arrays(source, array)
        rows = broadcast(row + pick(field.corner.get(0, 0), item), len(samples))
        return self.files_of_arrays(source, array, rows, window)

    def files_of_arrays(
        self, source: Source, array: Ints, rows: Ints | None = None, count: Ints = 1
    ) -> set[int]:
        """`rows` and `count` say which rows are read of each array, where that is known."""
        files = set(_distinct(pick(source.opened, array)))
        if source.holder is not source.opened:
            files.update(_distinct(pick(source.holder, array)))
        for number in _distinct(array) if source.others else ():
            if number in source.stacks and isinstance(rows, np.ndarray):
                which = broadcast(array, len(rows)) == number
                files.update(_stacked_files(source.stacks[number], rows[which], pick(count, which)))
            else:
                files.update(source.others.get(number, ()))
        return files

    def check(
        self, files: set[int], samples: Samples | None = None, fields: Iterable[ResolvedField] = ()
    ) -> None:
        """Raises DataError where one has changed, and names a sample that it affects."""
        versions, probes, numbers = self._catalog.items.versions, self._catalog.probes, list(files)

        def change(file: int) -> str | None:
            return self._detector.change(versions[file], probes.get(file))

        changes = overlapped(change, numbers) if len(numbers) > 1 else map(change, numbers)
        for file, what in zip(numbers, changes, strict=True):
            if what:
                # What was opened meanwhile must not serve the file once it is restored.
                self._handles.close()
                affected = "" if samples is None else self._affected(file, samples, fields)
                raise DataError(
                    f"{self._catalog.name}: {printable(versions[file].name)} {what} while it was "
                    f"served{affected}; restore it, or load it anew by sending the daemon SIGHUP "
                    "or by calling h5feed.open again"
                )

    def _affected(self, file: int, samples: Samples, fields: Iterable[ResolvedField]) -> str:
        items = self._catalog.items
        for field in fields:
            source = self._catalog.sources[field.source]
            for at in range(len(samples)):
                if file in self._files_of_field(field, samples.cut(at, at + 1)):
                    where = items.place_in(source, pick(samples.item, at))
                    return f", so sample {samples.index[at]} of {where} cannot be read"
        return ""


def _stacked_files(stack: Stack, rows: Ints, count: Ints) -> Iterable[int]:
    first, last = (
        np.maximum(stack.starts.searchsorted(row, "right") - 1, 0)
        for row in (rows, rows + count - 1)
    )
    owner, number = expand(last - first + 1)
    return _distinct(pick(stack.source.opened, stack.arrays[first[owner] + number]))


def _distinct(column: Ints) -> Iterable[int]:
    return (column,) if isinstance(column, int) else set(column.tolist())
