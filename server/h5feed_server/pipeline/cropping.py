"""The stage that cuts the crop from samples that have been decoded or prepared, as views."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.text import quoted
from h5feed_server.casts import can_hold
from h5feed_server.catalog import crops
from h5feed_server.pipeline.stage import Sample, Stage
from h5feed_server.pipeline.user_function import sample_error
from h5feed_server.plan.samples import Samples


class _UnfitCrop(Exception):
    """Why the crop cannot be cut from a sample, and what to do."""


class _CutArray(NamedTuple):
    """One array of a sample that the crop cuts."""

    level: dict[str, Any]
    key: str
    name: str
    axes: tuple[int, ...]
    scales: tuple[int, ...]
    pad_value: float | None

    @property
    def size(self) -> list[int]:
        return [self.level[self.key].shape[axis] for axis in self.axes]

    def __str__(self) -> str:
        scaled = f" at crop_scale {list(self.scales)}" * (max(self.scales) > 1)
        return f"{quoted(self.name)} measures {self.size}{scaled}"


class Crop(Stage):
    """Cuts all of a sample's arrays at one origin, by the rules by which boxes are cropped."""

    def __init__(self, source: Stage) -> None:
        super().__init__(source.spec)
        self._source, self.name, self._catalog = source, source.name, source.spec.catalog
        self._crop = self._catalog.config.crop or ()

    def obtain(self, samples: Samples) -> None:
        self._source.obtain(samples)

    def each(self, samples: Samples) -> Iterator[Sample]:
        """Also turns the draws in `samples.origin` into the origins that they come to."""
        origins = list(map(np.asarray, samples.origin))
        draws = np.transpose(origins).tolist()
        for at, sample in enumerate(self._source.each(samples)):
            try:
                origin = self._cut(sample, draws[at])
            except _UnfitCrop as error:
                raise sample_error(self._catalog, samples, at, str(error)) from None
            for axis, start in zip(origins, origin, strict=True):
                axis[at] = start
            yield sample

    def _cut(self, sample: Sample, draws: Sequence[int]) -> list[int]:
        found = list(self._find(sample, ""))
        if not found:
            raise _UnfitCrop(
                f"crop {list(self._crop)} cuts nothing, since no array has so many axes; remove it"
            )
        first = min(found, key=lambda array: array.scales)
        grid = [extent // scale for extent, scale in zip(first.size, first.scales, strict=True)]
        rooms = [extent - crop for extent, crop in zip(grid, self._crop, strict=True)]
        for array in found:
            if array.size != [n * scale for n, scale in zip(grid, array.scales, strict=True)]:
                raise _UnfitCrop(
                    f"{array} on the cropped axes but {first}; give them one size, or on a field "
                    "of that name set crop_scale, or crop_axes, to [] if it stays whole, or cut "
                    "the crop in a transform"
                )
            if min(rooms) < 0 and array.pad_value is None:
                raise _UnfitCrop(
                    f"{array}, less than the crop {list(self._crop)}; give the field a pad_value, "
                    "take a smaller crop, or enlarge it with resize or in prepare"
                )
        origin = [
            int(crops.origin_of(draw, max(room, 0)))
            for draw, room in zip(draws, rooms, strict=True)
        ]
        # Where no function follows, the batch is padded, and so still tells the sample's shape.
        pads = min(rooms) < 0 and (self._catalog.transform or self._catalog.prepare)
        for array in found:
            values = array.level[array.key]
            box, shape = [slice(None)] * values.ndim, list(values.shape)
            for axis, scale, start, n in zip(
                array.axes, array.scales, origin, self._crop, strict=True
            ):
                box[axis], shape[axis] = slice(start * scale, (start + n) * scale), n * scale
            values = values[tuple(box)]
            array.level[array.key] = _padded(array, values, shape) if pads else values
        return origin

    def _find(self, level: dict[str, Any], prefix: str) -> Iterator[_CutArray]:
        for key, value in level.items():
            if type(value) is dict:
                yield from self._find(value, f"{prefix}{key}/")
            elif type(value) is np.ndarray and (
                axes := crops.axes_of_result(self._catalog, name := prefix + key, value.shape)
            ):
                field = (self._catalog.config.fields or {}).get(name)
                scales = crops.scales_of(self._crop, field)
                yield _CutArray(level, key, name, axes, scales, field.pad_value if field else None)


def _padded(array: _CutArray, values: NDArray[Any], shape: list[int]) -> NDArray[Any]:
    if array.pad_value is None or not can_hold(array.pad_value, values.dtype):
        raise _UnfitCrop(
            f"{quoted(array.name)} is {values.dtype}, which cannot hold pad_value "
            f"{array.pad_value}; choose another"
        )
    padded = np.full(shape, array.pad_value, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded
