"""What all stages have in common."""

import abc
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server.pipeline.normalizing import Normalizer
from h5feed_server.pipeline.results import ResultWriter
from h5feed_server.pipeline.user_function import sample_error, what_happened
from h5feed_server.pipeline.writer import ColumnWriter
from h5feed_server.plan.outputs import computed_column
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.read.dataset import WHOLE, Portion

Sample = dict[str, Any]


class SlotPart(NamedTuple):
    """What one task writes of a batch."""

    batch: Samples
    start: int
    stop: int
    slot: Bytes
    limit: int
    """The size beyond which a batch could never be served."""
    repeats: int = 0
    """The samples at the batch's end that only pad it."""
    portion: Portion = WHOLE
    rows: Indices | None = None
    """As `Read.rows`."""

    @property
    def places(self) -> slice | Indices:
        """Those of its samples in the batch."""
        own = slice(self.start, self.stop)
        return own if self.rows is None else self.rows[own]

    @property
    def samples(self) -> Samples:
        return self.batch.cut(self.start, self.stop)

    @property
    def own_repeats(self) -> int:
        if self.rows is not None:
            return int((self.rows[self.start : self.stop] >= len(self.batch) - self.repeats).sum())
        return max(self.repeats - (len(self.batch) - self.stop), 0)


class Written(NamedTuple):
    """A batch's layout and size. Where that exceeds the slot, the batch is not there."""

    layout: bytes
    size: int


class Stage(abc.ABC):
    """One step in the making of one client's batches, in one worker."""

    name: str
    """How messages name it."""

    def __init__(self, spec: BatchSpec) -> None:
        self.spec = spec

    @functools.cached_property
    def normalizers(self) -> dict[str, Normalizer]:
        return {name: Normalizer(name, entry) for name, entry in self.spec.normalized.items()}

    @abc.abstractmethod
    def obtain(self, samples: Samples) -> None:
        """Finds or makes the entries of the cache that these samples need."""

    @abc.abstractmethod
    def each(self, samples: Samples) -> Iterator[Sample]:
        """The samples one by one. Each must be used before the next is drawn."""

    def write(self, part: SlotPart) -> Written:
        spec, samples, rows = self.spec, part.samples, slice(part.start, part.stop)
        layout = spec.result_layout(len(part.batch))
        if layout.size > len(part.slot):
            return Written(b"", layout.size)
        columns = {name: layout.array(name, part.slot)[rows] for name in layout.columns}
        while True:
            had_torch = "torch" in sys.modules
            writer = ColumnWriter(layout, part.slot, len(samples), part.limit)
            results = ResultWriter(spec.catalog, spec.infos, columns, writer, self.normalizers)
            for at, sample in enumerate(self.each(samples)):
                try:
                    results.write(at, sample)
                except Exception as error:
                    what = f"{self.name} {what_happened(error)}"
                    raise sample_error(spec.catalog, samples, at, what) from None
                if writer.has_given_up(at + 1):
                    return Written(b"", writer.estimate)
            # A transform that imports torch only when it is called has drawn from it unseeded.
            if had_torch or "torch" not in sys.modules or not spec.catalog.transform:
                break
        for name in spec.meta:
            columns[name][...] = computed_column(spec.catalog, name, samples, part.own_repeats)
        results.finish()
        return Written(layout.packed(spec.column_names), layout.size)
