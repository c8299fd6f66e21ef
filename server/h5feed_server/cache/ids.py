"""Gives the entries of each segment a range of ids, by which the arena's table knows them.

Datasets with a segment in common share its ids. No id is ever given out again, so the table cannot
take one entry for another.
"""

import threading
import weakref

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.ints import Ints, collapse
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.segments import Segments


class EntryIds(msgspec.Struct, frozen=True):
    """Turns the numbers that a source or a dataset has for its entries into their ids."""

    first: Indices
    """As `Segments.first`."""
    shift: Ints
    """For each segment, what to add."""

    def of(self, numbers: Indices) -> Indices:
        shift = self.shift
        if not isinstance(shift, int):
            shift = shift[self.first.searchsorted(numbers, "right") - 1]
        ids: Indices = numbers + shift
        return ids


class DatasetIds(msgspec.Struct, frozen=True):
    """Those of all entries of one version of a dataset."""

    blocks: dict[int, EntryIds]
    """By source."""
    records: EntryIds | None


class IdRange:
    """A segment keeps its ids for as long as a dataset holds this."""

    def __init__(self, first: int) -> None:
        self.first = first


class IdRegistry:
    """The ids of one server. Any thread may ask for some."""

    def __init__(self) -> None:
        self._ranges = weakref.WeakValueDictionary[str, IdRange]()
        self._next, self._lock = 1, threading.Lock()

    def ids_of(self, plan: DatasetPlan, edition: str) -> tuple[DatasetIds, set[IdRange]]:
        """Also gives what the dataset must hold."""
        held = set[IdRange]()
        blocks = {source: self._ids(kept.segments, held) for source, kept in plan.kept.items()}
        records = self._ids(plan.records.in_edition(edition), held) if plan.records else None
        return DatasetIds(blocks, records), held

    def _ids(self, segments: Segments, held: set[IdRange]) -> EntryIds:
        firsts = []
        with self._lock:
            for key, count in zip(segments.keys(), np.diff(segments.first).tolist(), strict=True):
                known = self._ranges.setdefault(key, new := IdRange(self._next))
                self._next += count * (known is new)
                held.add(known)
                firsts.append(known.first)
        return EntryIds(segments.first, collapse(firsts - segments.first[:-1]))
