"""Checks the numbers that users give for samples."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_protocol.room import check_room

FEWER_SAMPLES = "take a smaller subset, or open fewer files at a time"
_TEXT = str, bytes
_BYTES_TO_SORT = 96
"""What splitting, balancing or bucketing takes for each sample, at its peak."""


def checked_indices(given: Any, samples: int) -> Indices:
    """A copy without negative numbers. A mask becomes the numbers of what it selects."""
    if isinstance(given, range) and given:  # A huge range is refused before it takes memory.
        _check_edges(given[0], given[-1], samples)
        check_room(f"a list of {len(given):,} samples", 16 * len(given), FEWER_SAMPLES)
    listed = isinstance(given, Iterable) and not hasattr(given, "__array__")
    try:
        if isinstance(given, range):
            array = np.arange(given.start, given.stop, given.step)
        else:
            array = np.asarray(list(given) if listed and not isinstance(given, _TEXT) else given)
    except ValueError:
        array = np.array(None)
    if array.ndim == 1 and not len(array):
        return np.empty(0, np.int64)
    if array.shape == (samples,) and array.dtype == bool:
        return np.flatnonzero(array)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise IndexError(
            f"samples are chosen by integers below {samples}, in a flat list, or by a mask of "
            f"that length, and not by {given!r:.80}"
        )
    _check_edges(int(array.min()), int(array.max()), samples)
    indices = array.astype(np.int64)
    indices[indices < 0] += samples
    return indices


def check_sortable(argument: str, samples: int) -> None:
    check_room(f"{argument} on {samples:,} samples", _BYTES_TO_SORT * samples, FEWER_SAMPLES)


def _check_edges(one: int, other: int, samples: int) -> None:
    for edge in (one, other):
        if not -samples <= edge < samples:
            raise IndexError(f"index {edge} is outside the dataset's {samples} samples")


def occurrences(indices: Indices) -> Indices | None:
    """How often each index has come before, or None where none repeats."""
    order = indices.argsort(kind="stable")
    ordered = indices[order]
    if not (ordered[1:] == ordered[:-1]).any():
        return None
    counts = np.empty_like(indices)
    counts[order] = np.arange(len(indices)) - ordered.searchsorted(ordered)
    return counts
