"""The stage that cuts the crop from samples that have been decoded or prepared, as views."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from h5feed_protocol.text import quoted
from h5feed_server.catalog import crops
from h5feed_server.pipeline.stage import Sample, Stage
from h5feed_server.pipeline.user_function import sample_error
from h5feed_server.plan.samples import Samples


class _UnfitCrop(Exception):
    """Why the crop cannot be cut from a sample, and what to do."""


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
        found: list[tuple[dict[str, Any], str, str, tuple[int, ...]]] = []
        self._find(sample, "", found)
        if not found:
            raise _UnfitCrop(
                f"crop {list(self._crop)} cuts nothing, since no array has so many axes; remove it"
            )
        sizes = [[level[key].shape[axis] for axis in axes] for level, key, _, axes in found]
        first, size = found[0][2], sizes[0]
        for (_, _, name, _), other in zip(found, sizes, strict=True):
            if other != size:
                raise _UnfitCrop(
                    f"{quoted(name)} measures {other} on the cropped axes but {quoted(first)} "
                    f"measures {size}; give them one size, or set crop_axes on a field of that "
                    "name, to [] if it stays whole, or cut the crop in a transform"
                )
        rooms = [extent - crop for extent, crop in zip(size, self._crop, strict=True)]
        if min(rooms) < 0:
            raise _UnfitCrop(
                f"{quoted(first)} measures {size}, less than the crop {list(self._crop)}; take a "
                "smaller crop, or enlarge it with resize or in prepare"
            )
        origin = list(map(int, map(crops.origin_of, draws, rooms)))
        for level, key, _, axes in found:
            box = [slice(None)] * level[key].ndim
            for axis, start, extent in zip(axes, origin, self._crop, strict=True):
                box[axis] = slice(start, start + extent)
            level[key] = level[key][tuple(box)]
        return origin

    def _find(
        self,
        level: dict[str, Any],
        prefix: str,
        found: list[tuple[dict[str, Any], str, str, tuple[int, ...]]],
    ) -> None:
        """Adds each array that is cut: its dict, its key there, its name and its cropped axes."""
        for key, value in level.items():
            if type(value) is dict:
                self._find(value, f"{prefix}{key}/", found)
            elif type(value) is np.ndarray and (
                axes := crops.axes_of_result(self._catalog, prefix + key, value.shape)
            ):
                found.append((level, key, prefix + key, axes))
