"""Cuts the crop from a sample that has been decoded or prepared, as views of its arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from h5feed_protocol.text import quoted
from h5feed_server.catalog.model import Catalog
from h5feed_server.plan import results


class UnfitCrop(Exception):
    """Why the crop cannot be cut from a sample, and what to do."""


class Cropper:
    """Cuts all of a sample's arrays at one origin. It belongs to one dataset in one worker."""

    def __init__(self, catalog: Catalog) -> None:
        assert catalog.config.crop
        self._catalog, self._crop = catalog, catalog.config.crop

    def cut(self, sample: dict[str, Any], draws: Sequence[int]) -> list[int]:
        """Changes the sample's dicts, and returns the origin that the draws come to."""
        found: list[tuple[dict[str, Any], str, str, tuple[int, ...]]] = []
        self._find(sample, "", found)
        if not found:
            raise UnfitCrop(
                f"crop {list(self._crop)} cuts nothing, since no array has so many axes; remove it"
            )
        sizes = [[level[key].shape[axis] for axis in axes] for level, key, _, axes in found]
        first, size = found[0][2], sizes[0]
        for (_, _, name, _), other in zip(found, sizes, strict=True):
            if other != size:
                raise UnfitCrop(
                    f"{quoted(name)} measures {other} on the cropped axes but {quoted(first)} "
                    f"measures {size}; give them one size, or set crop_axes on a field of that "
                    "name, to [] if it stays whole, or cut the crop in a transform"
                )
        rooms = [extent - crop for extent, crop in zip(size, self._crop, strict=True)]
        if min(rooms) < 0:
            raise UnfitCrop(
                f"{quoted(first)} measures {size}, less than the crop {list(self._crop)}; take a "
                "smaller crop, or enlarge it with resize or in prepare"
            )
        origin = [draw % (room + 1) for draw, room in zip(draws, rooms, strict=True)]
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
                axes := results.crop_axes(self._catalog, prefix + key, value.shape)
            ):
                found.append((level, key, prefix + key, axes))
