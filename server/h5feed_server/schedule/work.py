"""The three kinds of work that a worker can be given."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from h5feed_server.schedule.fair_queue import ClientQueue, Priority
from h5feed_server.schedule.production import ProduceWork
from h5feed_server.schedule.streams import BatchPart
from h5feed_server.workers import tasks


@dataclass(eq=False, slots=True)
class CatalogWork:
    """A task for a dataset that is being loaded, or for `h5feed cache fill`. It has no client."""

    task: tasks.CatalogTask | tasks.ProbeTask | tasks.FillTask
    queue: ClientQueue[Any]
    """Each dataset that is being loaded has its own, so that a large one holds up no other."""
    future: Future[Any]
    subject: str
    deaths: int = 0


Work = BatchPart | ProduceWork | CatalogWork


def queue_of(work: Work) -> tuple[ClientQueue[Work], Priority]:
    if isinstance(work, CatalogWork):
        return work.queue, Priority.OTHER
    return work.stream.queue, Priority.BATCH if isinstance(work, BatchPart) else Priority.OTHER
