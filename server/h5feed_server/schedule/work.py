"""The three kinds of work that a worker can be given."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5feed_protocol.errors import DataError
from h5feed_server.schedule.fills import FillWork
from h5feed_server.schedule.streams import Part
from h5feed_server.workers import tasks

FATAL_KILLS = 3


@dataclass(eq=False, slots=True)
class Chore:
    """Work for a catalog, whose result another thread waits for."""

    task: tasks.Call | tasks.Probe
    future: Future[Any]
    subject: str
    kills: int = 0


Work = Part | FillWork | Chore


def fatal(work: Work, death: tasks.Death) -> DataError:
    """The error for work that kills whoever takes it."""
    if isinstance(work, Part):
        recipe = work.stream.recipe
        index = work.job.samples(recipe).index[work.start : work.stop]
        index = index if death.sample is None else np.array([death.sample])
        items = np.unique(recipe.catalog.bounds.searchsorted(index, "right") - 1).tolist()
        places = ", ".join(map(recipe.catalog.items.item_place, items[:4]))
        which = f"sample {index[0]}" if len(index) == 1 else f"a batch with sample {index[0]}"
        subject = f"{recipe.catalog.name}: {which}, from {places}{' and more' * len(items[4:5])},"
    else:
        subject = work.subject if isinstance(work, Chore) else "a block"
    return DataError(
        f"{subject} has ended {FATAL_KILLS} workers, the last of which {death.how}; look for a "
        "crash or an endless wait in the transform, a damaged file, or too little RAM"
    )
