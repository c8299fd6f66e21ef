"""Takes samples through their stages: select, decode and prepare, then crop, then transform.

Samples go in short runs, so a worker holds few of them however large the batch is.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted
from h5feed_server.blocks.record_table import RecordPlaces
from h5feed_server.catalog.fields import can_pad
from h5feed_server.catalog.model import Catalog
from h5feed_server.pipeline.cropping import Cropper, UnfitCrop
from h5feed_server.pipeline.record_format import read_record
from h5feed_server.pipeline.records import ReadInputs, RecordMaker
from h5feed_server.pipeline.results import describe_result, varying_sizes
from h5feed_server.pipeline.seeding import SampleSeeds
from h5feed_server.pipeline.transform import Transformer, UseResult, stored_samples
from h5feed_server.pipeline.user_function import sample_error
from h5feed_server.plan.outputs import field_infos, packed_padding
from h5feed_server.plan.samples import Samples


class SampleStages:
    """One dataset's stages in one worker, for all of that dataset's clients."""

    def __init__(
        self, catalog: Catalog, records: RecordMaker | None, transformer: Transformer
    ) -> None:
        self.records, self.transformer, self._catalog = records, transformer, catalog
        self._cropper = Cropper(catalog) if records and catalog.config.crop else None

    def run(
        self,
        samples: Samples,
        read: ReadInputs,
        length: int,
        places: RecordPlaces,
        origins: Indices | None,
        use: UseResult,
    ) -> None:
        """Works in runs of that length. `origins` gets those of the crops from records."""
        seeds = None
        if self._catalog.transform and samples.keys is not None:
            seeds = SampleSeeds(samples.keys)
        if self.records:
            self.records.begin(places)
        for first in range(0, len(samples), length):
            some = samples.cut(first, min(first + length, len(samples)))
            if self.records:
                whole = _from_records(self.records, some, first, read)
                inputs = self._cropped(whole, some, None if origins is None else origins[first:])
            else:
                inputs = stored_samples(read(some, True), some)
            self.transformer.each(inputs, some, first, seeds, use)

    def describe(self, sample: Samples, read: ReadInputs) -> tuple[list[FieldInfo], dict[str, int]]:
        """The fields that one sample turns into, and its bytes of those that vary in shape."""
        catalog, infos, sizes = self._catalog, list[FieldInfo](), dict[str, int]()
        runs_code = catalog.transform or catalog.prepare

        def describe(_: int, result: Mapping[str, Any]) -> None:
            infos.extend(
                describe_result(catalog, result) if runs_code else _decoded(catalog, result)
            )
            sizes.update(varying_sizes(infos, result))

        try:
            self.run(sample, read, 1, RecordPlaces(), None, describe)
        except DataError:
            if runs_code or any(one.image and one.image.color == "raw" for one in catalog.fields):
                raise
            return field_infos(catalog), {}  # Only the batches with that sample need fail.
        return infos, sizes

    def _cropped(
        self, whole: Iterable[dict[str, Any]], samples: Samples, origins: Indices | None
    ) -> Iterator[dict[str, Any]]:
        transformed = bool(self._catalog.transform)
        draws = np.transpose(samples.origin).tolist()
        for at, sample in enumerate(whole):
            origin = None
            if self._cropper:
                try:
                    origin = self._cropper.cut(sample, draws[at])
                except UnfitCrop as error:
                    raise sample_error(self._catalog, samples, at, str(error)) from None
                if origins is not None:
                    origins[at] = origin
            if transformed:
                sample = _private(sample)
                if origin:
                    sample["_origin"] = np.array(origin)
            yield sample


def _from_records(
    maker: RecordMaker, samples: Samples, first: int, read: ReadInputs
) -> Iterator[dict[str, Any]]:
    """The samples before their crop. All of their records have been made when this returns."""
    records, each = maker.records(samples, first, read), maker.frames
    if not each:
        return map(read_record, records)
    others = read(samples, False)
    return (
        maker.stacked(records[at * each : (at + 1) * each], samples, at)
        | {name: values[at] for name, values in others.items()}
        for at in range(len(samples))
    )


def _private(value: Any) -> Any:
    """The value with a copy of each array that others share, or that a crop has left with gaps."""
    if type(value) is np.ndarray:
        return value if value.flags.writeable and value.flags.c_contiguous else value.copy()
    if type(value) is dict:
        return {key: _private(one) for key, one in value.items()}
    return type(value)(map(_private, value)) if type(value) in (list, tuple) else value


def _decoded(catalog: Catalog, sample: Mapping[str, Any]) -> Iterator[FieldInfo]:
    """The stored fields, with the type and the channels that this sample's raw images have."""
    raw = {one.name: one for one in catalog.fields if one.image and one.image.color == "raw"}
    for info in field_infos(catalog):
        if field := raw.get(info.name):
            pixels = sample[info.name]
            if field.pad_value is not None and not can_pad(field.pad_value, pixels.dtype):
                raise ConfigError(
                    f"pad_value {field.pad_value} is not a value of {pixels.dtype}, the type of "
                    f"the image {quoted(info.name)}; choose another"
                )
            shape, dtype = (*info.shape[:-1], pixels.shape[-1]), dtypes.describe(pixels.dtype)
            padding = packed_padding(field.pad_value, dtype)
            info = msgspec.structs.replace(info, shape=shape, dtype=dtype, padding=padding)
        yield info
