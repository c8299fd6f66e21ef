"""Names a source's blocks, so that every dataset and every server knows them again.

The blocks of one file's arrays form a *segment*. Its key covers the versions of the files that
those arrays read, the arrays' paths and the shape of their blocks, and nothing else. The producer
follows from those: it is whichever gives the arrays' own values.
"""

import hashlib
import itertools

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, Source
from h5feed_server.ints import Ints, broadcast, collapse, pick
from h5feed_server.names import Names
from h5feed_server.plan.blocks import BlockGrid

FORMAT = 1
"""Raise it whenever a block's bytes, or their place in a cache file, change."""

_KEY_SIZE = 16


class Segments(msgspec.Struct, frozen=True):
    """The segments of one source, in the order of its files."""

    keys: Bytes
    first_array: Indices
    """Each segment's first array, and then the number of arrays."""
    first_block: Indices
    """Each segment's first block, and then the number of blocks."""
    names: Names
    """Each segment's file, as it may be shown. It is no part of the key."""

    def __len__(self) -> int:
        return len(self.first_array) - 1

    def key(self, segment: int) -> str:
        return self.keys[segment * _KEY_SIZE : (segment + 1) * _KEY_SIZE].tobytes().hex()

    def of_blocks(self, blocks: Indices) -> Ints:
        return 0 if len(self) == 1 else self.first_block.searchsorted(blocks, "right") - 1


def segments_of(catalog: Catalog, source: Source, blocks: BlockGrid) -> Segments:
    items = catalog.items
    if source.per_file:
        edges = np.arange(source.size + 1)
    else:
        changes = np.flatnonzero(np.diff(broadcast(items.file, source.size))) + 1
        edges = np.concatenate([[0], changes, [source.size]])
    geometry = (*blocks.grid.unit, blocks.cost.cached, blocks.portions)
    keys = []
    for start, stop in itertools.pairwise(edges.tolist()):
        own = slice(start, stop)
        files = [pick(source.opened, start)]
        if source.holder is not source.opened:
            files += broadcast(pick(source.holder, own), stop - start).tolist()
        if source.others:
            files += (file for one in range(start, stop) for file in source.others.get(one, ()))
        versions = [items.versions[file].key for file in dict.fromkeys(files)]
        key = hashlib.sha256(ascii((FORMAT, versions, source.path, blocks.lead)).encode())
        if not source.per_file:
            paths = items.paths.cut(start, stop)
            key.update(paths.edges.tobytes() + paths.data.tobytes())
        for column in geometry:
            key.update(np.asarray(collapse(pick(column, own)), np.int64).tobytes() + b";")
        keys.append(key.digest()[:_KEY_SIZE])
    names = Names.of(items.versions[pick(source.opened, at)].name for at in edges[:-1].tolist())
    return Segments(np.frombuffer(b"".join(keys), np.uint8), edges, blocks.first[edges], names)


class BlockIds(msgspec.Struct, frozen=True):
    """Turns a source's own numbers for its blocks into their ids in the server's block table."""

    first_block: Indices
    shift: Ints
    """For each segment, what to add."""

    def of(self, blocks: Indices) -> Indices:
        if type(self.shift) is int:
            return blocks + self.shift if self.shift else blocks
        ids: Indices = blocks + self.shift[self.first_block.searchsorted(blocks, "right") - 1]
        return ids
