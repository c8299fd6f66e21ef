"""The stages that take a whole batch at once, and the one of them that runs `batch_transform`."""

import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import nested, unpack_batches
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.permutation import Purpose, hashed, key_of
from h5feed_protocol.text import quoted, size, suggestion
from h5feed_server.pipeline.results import leaves_in_dicts, plain_value
from h5feed_server.pipeline.seeding import SampleSeeds
from h5feed_server.pipeline.stage import Sample, SlotPart, Stage, Written
from h5feed_server.pipeline.user_function import Misfit, UserFunction, what_happened
from h5feed_server.pipeline.writer import ColumnWriter, flattened
from h5feed_server.plan.layout import BatchLayout
from h5feed_server.plan.samples import Samples
from h5feed_server.usage import meter


class WholeBatches(Stage):
    """Has the stages before it write a batch to the worker's own memory."""

    def __init__(self, source: Stage) -> None:
        super().__init__(source.spec)
        self._source, self._buffer = source, np.empty(0, np.uint8)

    def obtain(self, samples: Samples) -> None:
        self._source.obtain(samples)

    def each(self, samples: Samples) -> Iterator[Sample]:
        return self._source.each(samples)

    def batch_of(self, part: SlotPart) -> dict[str, Any]:
        """Its arrays stay right for as long as anything refers to them."""
        needed = self.spec.gathered_size(len(part.batch))
        while needed <= part.limit:
            # Fresh pages cost more than filling them, so a buffer is used until a view keeps it.
            if needed > len(self._buffer) or sys.getrefcount(self._buffer) > 2:
                self._buffer = np.empty(max(2 * needed, len(self._buffer)), np.uint8)
            layout, needed = self._source.write(part._replace(slot=self._buffer))
            if needed <= len(self._buffer):
                return unpack_batches(layout, self._buffer, [len(part.batch)], view_from=0)[0]
        raise ConfigError(
            f"{self.spec.catalog.name}: {len(part.batch)} samples take {size(needed)} before "
            f"{self.name}, and memory allows {size(part.limit)}; raise it, or lower the batch size"
        )


class BatchTransformStage(WholeBatches):
    """Adapts a user's function of a batch to the chain. Its results may have any shapes."""

    name = "the batch_transform"

    def __init__(self, source: Stage, function: UserFunction) -> None:
        super().__init__(source)
        self._function = function
        self._paths = {info.name: info.path for info in self.spec.infos if info.path}

    def write(self, part: SlotPart) -> Written:
        samples, batch = part.batch, self.batch_of(part)
        assert samples.keys is not None
        meta = {name: batch[name].copy() for name in self.spec.meta if self.spec.start.meta}
        added = {*self.spec.meta, "_epoch"}.difference(info.name for info in self.spec.infos)
        batch = {"_epoch": samples.epoch} | nested(batch, self._paths)
        # The key follows from the samples and their order, which a saved state has decided.
        mixed = np.bitwise_xor.reduce(hashed(np.arange(len(samples)), samples.keys))
        seeds = SampleSeeds(np.array([key_of(Purpose.BATCH, int(mixed))], np.uint64))
        self._function.activate()
        began = time.perf_counter()
        try:
            result = self._function(batch, seeds, 0)
            kept = self._chosen({key: result[key] for key in result if key not in added})
            return _written(kept | (meta and _meta_of(result, meta)), part)
        except (Exception, SystemExit) as error:
            catalog = self.spec.catalog
            raise DataError(
                f"{catalog.name}: on the batch of {len(samples)} that begins with sample "
                f"{samples.index[0]}, {self.name} {what_happened(error)}"
            ) from None
        finally:
            meter.now.transform += time.perf_counter() - began

    def _chosen(self, result: dict[str, Any]) -> dict[str, Any]:
        if not result:
            raise Misfit("must return a dict of at least one field, with strings as keys")
        # A name such as "obs/image" keeps the whole dict around it.
        wanted = [n if n in result else n.partition("/")[0] for n in self.spec.start.fields or ()]
        for name in set(wanted).difference(result):
            advice = suggestion(name, map(str, result))
            raise Misfit(f"returned no {quoted(name)}; in the loader's fields, {advice}")
        return {name: result[name] for name in wanted or result}


def _meta_of(result: Mapping[str, Any], given: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """A function may sort or drop samples, so only its own `_index` tells which rows it gives."""
    if "_index" not in result:
        raise Misfit(
            'returned no "_index", which meta=True needs; return the batch\'s, and sort or cut it '
            "as you do the samples"
        )
    if np.array_equal(result["_index"], given["_index"]):
        return given
    for name in given:
        if name not in result or np.shape(result[name])[:1] != np.shape(result["_index"]):
            raise Misfit(f'changed "_index"; return {quoted(name)} too, with the same change')
    return {name: np.asarray(result[name], values.dtype) for name, values in given.items()}


def leaves_of(value: Any) -> list[Any]:
    """The strings or arrays in nested lists."""
    return (
        [leaf for entry in value for leaf in leaves_of(entry)] if type(value) is list else [value]
    )


def _written(result: Mapping[str, Any], part: SlotPart) -> Written:
    layout, keys = BatchLayout(), []
    writer = ColumnWriter(layout, part.slot, len(part.batch), part.limit)
    for number, (path, value) in enumerate(leaves_in_dicts(result, ())):
        keys.append(path)
        _write(writer, str(number), "/".join(path), value)
    return Written(layout.packed(keys=keys), layout.size)


def _write(writer: ColumnWriter, column: str, name: str, value: Any) -> None:
    """A list of strings or of arrays stays a list, and anything else becomes one array."""
    leaves = leaves_of(value)
    is_list = type(value) is list and all(isinstance(x, str) or np.ndim(x) for x in leaves)
    if not is_list:
        value = plain_value(name, value, None, copy=False)
        if isinstance(value, np.ndarray):
            writer.dense(column, value)
            return
        if isinstance(value, str):
            raise Misfit(f"returned {quoted(name)} as one string; return a list of strings")
        leaves = leaves_of(value)
    flat, nest = flattened(value)
    even = len(flat) == len(leaves) and (not nest or sum(map(np.prod, nest)) == len(flat))
    if even and all(isinstance(leaf, str) for leaf in flat):
        writer.strings(column, flat, nest)
        return
    arrays: list[NDArray[Any]] = [
        plain_value(name, leaf, None, copy=False) for leaf in flat if even
    ]
    if len(types := {getattr(array, "dtype", None) for array in arrays}) != 1 or not all(
        map(np.ndim, arrays)
    ):
        raise Misfit(
            f"returned {quoted(name)} as a list of unlike things; return strings, or arrays of one "
            "type, in lists that are equally long below the outermost two"
        )
    writer.ragged(column, arrays, np.dtype(types.pop()), nest)
