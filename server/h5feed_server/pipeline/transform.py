"""The stage that runs a dataset's transform on each sample."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from h5feed_server.catalog.model import Catalog
from h5feed_server.ints import broadcast, picks
from h5feed_server.pipeline.seeding import SampleSeeds
from h5feed_server.pipeline.stage import Sample, Stage
from h5feed_server.pipeline.user_function import UserFunction, sample_error, what_happened
from h5feed_server.plan.samples import Samples
from h5feed_server.usage import meter


class TransformStage(Stage):
    """Adapts a user's function of one sample to the chain."""

    name = "the transform"

    def __init__(self, source: Stage, function: UserFunction) -> None:
        super().__init__(source.spec)
        self._source, self._function = source, function

    def obtain(self, samples: Samples) -> None:
        self._source.obtain(samples)

    def each(self, samples: Samples) -> Iterator[Sample]:
        inputs = self._source.each(samples)
        if self.spec.plan.records:
            inputs = map(_private, inputs)
        return transformed(self.spec.catalog, self._function, samples, inputs)


def transformed(
    catalog: Catalog, function: UserFunction, samples: Samples, inputs: Iterable[Sample]
) -> Iterator[Sample]:
    assert samples.keys is not None
    seeds, place = SampleSeeds(samples.keys), (-1, "", "")
    columns = samples.index, samples.item, samples.row
    numbers = zip(*(broadcast(column, len(samples)).tolist() for column in columns), strict=True)
    for at, (sample, (index, item, row)) in enumerate(zip(inputs, numbers, strict=True)):
        if item != place[0]:
            place = item, catalog.items.file_name(item), catalog.items.item_path(item)
        if samples.origin:
            sample["_origin"] = np.array(picks(samples.origin, at))
        sample["_index"], sample["_row"] = index, row
        sample.setdefault("_epoch", samples.epoch)  # A user's field of that name wins.
        sample["_item"], sample["_file"], sample["_path"] = place
        function.activate()
        meter.progress[meter.SAMPLE], began = index + 1, time.perf_counter()
        try:
            result = function(sample, seeds, at)
        except (Exception, SystemExit) as error:
            what = f"the transform {what_happened(error)}"
            raise sample_error(catalog, samples, at, what) from None
        finally:
            meter.progress[meter.SAMPLE] = 0
            meter.now.transform += time.perf_counter() - began
        yield result


def _private(value: Any) -> Any:
    """The value with a copy of each array that others share, or that a crop has left with gaps."""
    if type(value) is np.ndarray:
        return value if value.flags.writeable and value.flags.c_contiguous else value.copy()
    if type(value) is dict:
        return {key: _private(inner) for key, inner in value.items()}
    return type(value)(map(_private, value)) if type(value) in (list, tuple) else value
