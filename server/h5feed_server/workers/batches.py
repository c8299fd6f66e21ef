"""Makes one client's batches: straight into the slot where it can, and else by way of a stage."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.columns import Bytes, Dense, unpack_batch
from h5feed_protocol.messages import FieldInfo, Read
from h5feed_server.catalog.model import Field
from h5feed_server.catalog.samples import WINDOW_MASK
from h5feed_server.columns import pick, picks, spread
from h5feed_server.plan.recipe import Layout, Recipe, stored_as
from h5feed_server.plan.samples import Samples
from h5feed_server.storage.dataset import DatasetReader
from h5feed_server.storage.reader import Destination, Resident
from h5feed_server.workers.packing import Packer
from h5feed_server.workers.tasks import Gather
from h5feed_server.workers.transform import Transformer

_transformers: WeakKeyDictionary[DatasetReader, Transformer] = WeakKeyDictionary()
"""A dataset's clients share one, so that an edit of its module waits for the next reload."""


class BatchMaker:
    def __init__(self, reader: DatasetReader, recipe: Recipe) -> None:
        self.reader, self._recipe, self._catalog = reader, recipe, recipe.catalog
        transformer = Transformer(recipe.catalog, reader.times)
        self._transformer = _transformers.setdefault(reader, transformer)

    def make(
        self,
        task: Gather,
        slot: Bytes,
        residents: dict[int, Resident],
        report: Callable[[int], object] | None,
    ) -> tuple[bytes, int]:
        """The batch's layout and size. Where that exceeds the slot, nothing has been written."""
        recipe, read = self._recipe, task.read
        samples = recipe.samples(read)
        if not recipe.staged:
            layout = recipe.layout(len(samples), samples)
            part = task.start, task.stop, task.share, task.shares
            self._gather(read, samples, layout, slot, residents, *part)
            return layout.packed, layout.size
        own = samples.cut(task.start, task.stop)
        batch = self._staged(read, own, residents)
        if self._catalog.transform:
            batch = self._transformer.apply(batch, own, recipe.infos, report)
        if recipe.sized:
            layout = recipe.transformed(len(samples))
            for name, column in layout.extras.items():
                array = _array(column, slot)
                if name in batch:
                    np.stack(batch[name], out=array[task.start : task.stop])
                elif not task.start:
                    array[...] = self._computed(name, samples, read)
            return layout.packed, layout.size
        packer = Packer(self._catalog.fields)
        for info in recipe.infos:
            packer.add(info, batch.get(info.name))
        for name in recipe.meta:
            packer.dense(name, self._computed(name, samples, read))
        if packer.size <= len(slot):
            packer.write(slot)
        return packer.layout(), packer.size

    def probe(self) -> list[FieldInfo]:
        read = Read(id=0, count=1)
        samples = self._recipe.samples(read)
        return self._transformer.describe(self._staged(read, samples, {}), samples)

    def _staged(
        self, read: Read, samples: Samples, residents: dict[int, Resident]
    ) -> dict[str, Any]:
        layout = self._recipe.layout(len(samples), samples)
        stage = np.zeros(layout.size, np.uint8)
        values = self._gather(read, samples, layout, stage, residents, 0, len(samples))
        batch = unpack_batch(layout.packed, stage, len(samples), view_from=0)
        for field in self._recipe.fields:
            if field.variable:
                batch[field.name] = [
                    _resolved(field, one.tolist(), values) for one in batch[field.name]
                ]
        return batch

    def _gather(
        self,
        read: Read,
        samples: Samples,
        layout: Layout,
        buffer: Bytes,
        residents: dict[int, Resident],
        start: int,
        stop: int,
        share: int = 0,
        shares: int = 1,
    ) -> list[Any]:
        """Returns the variable-length values that the buffer's handles stand for."""
        values: list[Any] = []
        fields = []
        for field in self._recipe.fields:
            if field.name in layout.padded:
                _array(layout.padded[field.name], buffer)[start:stop] = field.pad_value
            to = Destination(buffer, stored_as(field), field.column, values)
            fields.append((field, layout.places[field.name].cut(start, stop), to))
        self.reader.gather(samples.cut(start, stop), fields, residents, share, shares)
        if not (start or share):
            for name, column in layout.extras.items():
                _array(column, buffer)[...] = self._computed(name, samples, read)
        return values

    def _computed(self, name: str, samples: Samples, read: Read) -> NDArray[Any]:
        """A column that is not read from any file."""
        count, catalog = len(samples), self._catalog
        if name == "_valid":
            return np.arange(count) < count - read.repeats
        if name == WINDOW_MASK:
            rows = spread(samples.row, count)[:, None] + np.arange(catalog.config.window or 1)
            return (rows >= 0) & (rows < spread(pick(catalog.rows, samples.item), count)[:, None])
        plain = {"_index": samples.index, "_item": samples.item, "_row": samples.row}
        if name in plain:
            return spread(plain[name], count)
        table = samples.origin
        for field in self._recipe.fields:
            if name == f"{field.name}_shape":
                array = catalog.items.array_of(catalog.sources[field.source], samples.item)
                table = picks(field.shape, array)
        return np.array([spread(column, count) for column in table], np.int64).reshape(-1, count).T


def _array(column: Dense, buffer: Bytes) -> NDArray[Any]:
    return np.ndarray(column.shape, dtypes.rebuild(column.dtype), buffer, column.offset)


def _resolved(field: Field, handles: Any, values: list[Any]) -> Any:
    if isinstance(handles, list):
        return [_resolved(field, handle, values) for handle in handles]
    return values[handles] if field.text else values[handles].astype(field.dtype)
