"""Runs a dataset's transform on each sample. Without a transform, samples pass as they are."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog
from h5feed_server.ints import broadcast
from h5feed_server.pipeline.results import ResultWriter, describe_result
from h5feed_server.pipeline.seeding import SampleSeeds
from h5feed_server.pipeline.user_code import CodeSnapshot
from h5feed_server.pipeline.user_function import (
    Misfit,
    UserFunction,
    as_result,
    sample_error,
    what_happened,
)
from h5feed_server.plan.samples import Samples
from h5feed_server.usage import meter

UseResult = Callable[[int, Mapping[str, Any]], None]
"""Takes a sample's place in its task, and its result. It may raise `Misfit`."""


class Transformer:
    """One dataset's transform in one process, for all of that dataset's clients."""

    def __init__(
        self,
        catalog: Catalog,
        snapshot: CodeSnapshot | None = None,
        progress: Indices | None = None,
    ) -> None:
        """While a sample is in the transform, `progress[0]` is its number plus one, and else 0."""
        self._catalog = catalog
        self._function = catalog.transform and UserFunction(
            catalog.name, catalog.transform, "transform", snapshot
        )
        self._progress = np.zeros(1, np.int64) if progress is None else progress
        self._place: tuple[int, str, str] = -1, "", ""
        """The latest item, with its file and its path."""

    def take_snapshot(self) -> CodeSnapshot | None:
        return self._function.take_snapshot() if self._function else None

    def describe(self, batch: dict[str, Any], samples: Samples) -> list[FieldInfo]:
        """The fields that the one sample of a batch of stored values turns into."""
        infos: list[FieldInfo] = []
        self._each_of(
            batch, samples, lambda _, one: infos.extend(describe_result(self._catalog, one))
        )
        return infos

    def apply(
        self, batch: dict[str, Any], samples: Samples, infos: list[FieldInfo]
    ) -> dict[str, Any]:
        """For a batch of stored values: a list of the samples' results under each name."""
        writer = ResultWriter(self._catalog, infos)
        with writer.filling({}) as results:
            self._each_of(batch, samples, writer.write)
        return results

    def each(
        self,
        inputs: Iterable[dict[str, Any]],
        samples: Samples,
        first: int,
        seeds: SampleSeeds | None,
        use: UseResult,
    ) -> None:
        """For the samples of a task from its `first` on."""
        if not (self._function and seeds):
            self._pass_on(inputs, samples, first, use)
            return
        self._function.activate()
        function, began = self._function, time.perf_counter()
        columns = samples.index, samples.item, samples.row
        numbers = zip(*(broadcast(one, len(samples)).tolist() for one in columns), strict=True)
        for at, (sample, (index, item, row)) in enumerate(zip(inputs, numbers, strict=True)):
            if item != self._place[0]:
                items = self._catalog.items
                self._place = item, items.file_name(item), items.item_path(item)
            sample["_index"], sample["_row"] = index, row
            sample.setdefault("_epoch", samples.epoch)  # A user's field of that name wins.
            sample["_item"], sample["_file"], sample["_path"] = self._place
            self._progress[0] = index + 1
            try:
                use(first + at, as_result(function(sample, seeds, first + at)))
            except (Exception, SystemExit) as error:
                what = f"the transform {what_happened(error)}"
                raise sample_error(self._catalog, samples, at, what) from None
            finally:
                self._progress[0] = 0
        meter.now.transform += time.perf_counter() - began

    def _pass_on(
        self, inputs: Iterable[dict[str, Any]], samples: Samples, first: int, use: UseResult
    ) -> None:
        for at, sample in enumerate(inputs):
            try:
                use(first + at, sample)
            except Misfit as error:
                what = f"{'prepare' if self._catalog.prepare else 'decode'} {error}"
                raise sample_error(self._catalog, samples, at, what) from None

    def _each_of(self, batch: dict[str, Any], samples: Samples, use: UseResult) -> None:
        assert samples.keys is not None
        self.each(stored_samples(batch, samples), samples, 0, SampleSeeds(samples.keys), use)


def stored_samples(batch: dict[str, Any], samples: Samples) -> Iterator[dict[str, Any]]:
    """Each sample of a batch that was cropped as it was read."""
    for at in range(len(samples)):
        sample = {name: values[at] for name, values in batch.items()}
        if samples.origin:
            sample["_origin"] = np.array([axis[at] for axis in samples.origin])
        yield sample
