"""Reads unfiltered bytes from where they lie: by a mapping when warm, by `preadv` when cold."""

from collections.abc import Callable, Iterator

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server.columns import Column, expand, largest, pick, runs, smallest, spread
from h5feed_server.plan.boxes import as_array
from h5feed_server.storage.files import OpenFile
from h5feed_server.storage.moves import Moves
from h5feed_server.storage.warmth import announce, merged

Opener = Callable[[int], OpenFile]
"""Opens a file by its number in the catalog."""

_PAGE = 4096
_MOST_RANGES = 1 << 16
_STREAMED_FROM = 8 << 20
"""The kernel's own read-ahead serves such a run better, and in larger pages."""


def read_in_place(
    moves: Moves, file: Column, opened: Opener, destination: Bytes, warm: bool, map_files: bool
) -> None:
    """`map_files` is false where there are too many files to keep them all mapped."""
    streamed = not warm and not moves.cast and smallest(moves.run) >= _STREAMED_FROM
    if streamed:  # A worker's share of a huge sample may be several such runs.
        moves, box = moves.unrolled()
        file = pick(file, box)
    if type(file) is int:
        parts = [(file, 0, len(moves))]
    else:
        order, edges = runs([file])
        if len(edges) > 2:
            moves = moves.take(order)
        parts = list(zip(file[order[edges[:-1]]].tolist(), edges, edges[1:], strict=False))
    if warm and map_files:
        moves.copy_from(_mappings(parts, opened, keep=True), destination)
        return
    plain = not moves.count and not moves.cast
    origins, sizes = moves.origins, spread(moves.run, len(moves))
    reads = 0
    if not warm and not streamed:
        for number, start, stop in parts:
            starts, stops = merged(*_ranges(moves.take(slice(start, stop))))
            announce(opened(number).descriptor, starts, stops)
            reads += len(starts)
    # Many small runs from a few pages are better copied from those pages, once they are asked for.
    crowded = len(moves) > 4 * max(reads, len(parts)) and largest(moves.run) < _PAGE
    if not plain or crowded:
        moves.copy_from(_mappings(parts, opened, keep=False), destination)
        return
    boxes = list(
        zip(origins.tolist(), as_array(moves.target).tolist(), sizes.tolist(), strict=True)
    )
    into = destination.data
    for number, start, stop in parts:
        source = opened(number)
        for origin, target, size in boxes[start:stop]:
            source.read_into(into[target : target + size], origin)


def _mappings(
    parts: list[tuple[int, int, int]], opened: Opener, keep: bool
) -> Iterator[tuple[Bytes, int, int]]:
    return ((opened(number).mapping(keep), start, stop) for number, start, stop in parts)


def _ranges(moves: Moves) -> tuple[Indices, Indices]:
    """Starts and sizes in the source that cover the boxes and, within reason, little else."""
    starts, sizes = moves.origins, spread(moves.run, len(moves))
    owner = np.arange(len(moves))
    axes = sorted(
        zip(moves.source_strides, moves.count, strict=True), key=lambda axis: largest(axis[0])
    )
    for stride, count in axes:
        stride, count = spread(stride, len(moves))[owner], spread(count, len(moves))[owner]
        if (stride - sizes).max() < 2 * _PAGE or count.sum() > _MOST_RANGES:
            sizes = sizes + (count - 1) * stride
        else:
            which, number = expand(count)
            starts, sizes, owner = (
                starts[which] + number * stride[which],
                sizes[which],
                owner[which],
            )
    return starts, sizes
