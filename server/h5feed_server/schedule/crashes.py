"""Bounds the workers that one piece of bad data, or one deadly sample, can cost.

Deaths in a transform are counted by sample and not by task, since prefetching asks for the same
sample in several epochs, and several trainers may ask for it too.
"""

from dataclasses import dataclass, field

import numpy as np

from h5feed_protocol.errors import DataError, bad_sample
from h5feed_server.schedule.streams import BatchPart, CatalogWork
from h5feed_server.workers.tasks import Death

FATAL_DEATHS = 3
_BARRED_FOR = 600.0
"""Seconds for which a deadly sample fails at once. A reload of changed code ends that sooner."""


@dataclass(eq=False, slots=True)
class _Suspect:
    """A sample that was being decoded, prepared or transformed when a worker died."""

    deaths: int = 0
    last: Death | None = None
    at: float = 0.0
    trial: BatchPart | None = None
    """The one part with this sample that a worker may have."""
    held: list[BatchPart] = field(default_factory=list)


class CrashLog:
    """The samples that have ended workers, by dataset."""

    def __init__(self) -> None:
        self._suspects: dict[tuple[int, int], _Suspect] = {}

    def __bool__(self) -> bool:
        return bool(self._suspects)

    def blame(self, work: BatchPart | CatalogWork, death: Death, now: float) -> DataError | None:
        """Notes a death, and returns the error if the work must not be tried again."""
        work.deaths += 1
        if isinstance(work, BatchPart) and death.sample is not None:
            suspect = self._suspects.setdefault((work.stream.dataset, death.sample), _Suspect())
            suspect.deaths, suspect.last, suspect.at = suspect.deaths + 1, death, now
            return None  # `screen` fails the part once the count is reached.
        # Where a bundle fails, single batches are tried next, and those get three tries.
        has_second_chance = isinstance(work, BatchPart) and work.pending.read.batches > 1
        if work.deaths >= FATAL_DEATHS or (has_second_chance and death.crashed):
            return _fatal(work, work.deaths, death)
        return None

    def screen(self, part: BatchPart) -> DataError | bool:
        """Whether a part may go to a worker now, or else its error. If not, it is held here."""
        suspects = self._suspects_in(part)
        for suspect in suspects.values():
            if suspect.deaths >= FATAL_DEATHS and suspect.last:
                return _fatal(part, suspect.deaths, suspect.last)
        for suspect in suspects.values():
            if suspect.trial:
                suspect.held.append(part)
                return False
        for suspect in suspects.values():
            suspect.trial = part
        return True

    def end_trial(self, part: BatchPart, survived: bool) -> list[BatchPart]:
        """For a part that has left its worker. Returns the parts that were held behind it."""
        released = []
        for key, suspect in self._suspects_in(part).items():
            if suspect.trial is part:
                released += suspect.held
                suspect.trial, suspect.held = None, []
                if survived:
                    del self._suspects[key]
        return released

    def tick(self, now: float) -> None:
        for key, suspect in list(self._suspects.items()):
            if not suspect.trial and now - suspect.at > _BARRED_FOR:
                del self._suspects[key]

    def _suspects_in(self, part: BatchPart) -> dict[tuple[int, int], _Suspect]:
        keys = [key for key in self._suspects if key[0] == part.stream.dataset]
        return {key: self._suspects[key] for key in keys if key[1] in part.samples.index}


def _fatal(work: BatchPart | CatalogWork, deaths: int, death: Death) -> DataError:
    if isinstance(work, BatchPart):
        catalog = work.stream.spec.catalog
        index = work.samples.index if death.sample is None else np.array([death.sample])
        items = np.unique(catalog.bounds.searchsorted(index, "right") - 1).tolist()
        places = ", ".join(map(catalog.items.item_place, items[:4]))
        which = f"sample {index[0]}" if len(index) == 1 else f"a batch with sample {index[0]}"
        subject = f"{catalog.name}: {which}, from {places}{' and others' * len(items[4:5])},"
    else:
        subject = work.subject
    return bad_sample(
        f"{subject} has ended {deaths} workers, the last of which {death.how}; look for a "
        "crash or an endless wait in the transform or prepare, a damaged file, or too little RAM",
        death.sample,
    )
