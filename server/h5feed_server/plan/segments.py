"""Names the cache's entries, so that every dataset and every server knows them again.

The entries of one source, or the records, that come from one file form a *segment*. An entry is
known by its segment's key and its number in that. The key of blocks covers the versions of the
files that their arrays read, the arrays' paths and the blocks' shape, and nothing else.
"""

import hashlib
import itertools

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.identity import digest
from h5feed_server.catalog.model import Catalog, Source
from h5feed_server.ints import Ints, broadcast, collapse, pick
from h5feed_server.names import Names
from h5feed_server.plan.blocks import BlockGrid

FORMAT = 4
"""Raise it whenever an entry's bytes, or their place in a cache file, change."""


class Segments(msgspec.Struct, frozen=True):
    """The segments of one source or of a dataset's records, in the order of the files."""

    digests: Names
    """For each segment, a digest of all that decides its entries, apart from `edition`."""
    first: Indices
    """Each segment's first entry, and then the number of entries."""
    names: Names
    """Each segment's file, as it may be shown. It is no part of the key."""
    edition: str = ""
    """Stands for all that decides what `prepare` makes of its inputs."""

    def __len__(self) -> int:
        return len(self.first) - 1

    def key(self, segment: int) -> str:
        inputs = self.digests[segment]
        return digest([inputs, self.edition]) if self.edition else inputs

    def keys(self) -> list[str]:
        return list(map(self.key, range(len(self))))

    def of(self, entries: Indices) -> Ints:
        return 0 if len(self) == 1 else self.first.searchsorted(entries, "right") - 1


def segments_of(catalog: Catalog, source: Source, blocks: BlockGrid) -> Segments:
    items = catalog.items
    if source.per_file:
        edges = np.arange(source.size + 1)
    else:
        changes = np.flatnonzero(np.diff(broadcast(items.file, source.size))) + 1
        edges = np.concatenate([[0], changes, [source.size]])
    geometry = (*blocks.grid.unit, blocks.cost.cached, blocks.pitch)
    common = FORMAT, source.path, blocks.lead
    keys = []
    for start, stop in itertools.pairwise(edges.tolist()):
        arrays = slice(start, stop)
        files = [pick(source.opened, start)]
        if source.holder is not source.opened:
            files += broadcast(pick(source.holder, arrays), stop - start).tolist()
        if source.others:
            files += (file for at in range(start, stop) for file in source.others.get(at, ()))
        versions = [items.versions[file].key for file in dict.fromkeys(files)]
        key = hashlib.sha256(ascii((common, versions)).encode())
        if not source.per_file:
            paths = items.paths.cut(start, stop)
            key.update(paths.edges.tobytes() + paths.data.tobytes())
        for column in geometry:
            key.update(np.asarray(collapse(pick(column, arrays)), np.int64).tobytes() + b";")
        keys.append(key.hexdigest()[:32])
    names = Names.of(items.versions[pick(source.opened, at)].name for at in edges[:-1].tolist())
    return Segments(Names.of(keys), blocks.first[edges], names)
