"""An edition: a dataset as it was when it was loaded. It never changes; a reload makes another."""

import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from h5feed_protocol import limits
from h5feed_protocol.columns import aligned
from h5feed_protocol.messages import FieldInfo, Items, Opened
from h5feed_server import memory
from h5feed_server.catalog.build import Runner, build_catalog
from h5feed_server.catalog.files import Stamp, change, find_files
from h5feed_server.catalog.identity import identify
from h5feed_server.columns import pick
from h5feed_server.config.model import Dataset
from h5feed_server.plan.dataset import Planned, plan_dataset
from h5feed_server.plan.recipe import field_infos
from h5feed_server.plan.samples import is_random
from h5feed_server.workers import tasks
from h5feed_server.workers.pool import Shared

Probed = tuple[list[FieldInfo], dict[str, Stamp]]
Key = str | bytes
"""What a client asks for: a name, or the packed arguments of `h5feed.open`."""


@dataclass(eq=False, slots=True)
class Edition:
    key: Key
    dataset: Dataset
    files: list[list[str]]
    modules: dict[str, Stamp]
    """The files that the transform's code is in."""
    planned: Planned
    shared: Shared
    opened: Opened

    def is_current(self, dataset: Dataset) -> bool:
        items = self.planned.catalog.items
        unchanged = dataset == self.dataset and _files(dataset) == self.files
        stamps = [*zip(items.files, items.stamps, strict=True), *self.modules.items()]
        return unchanged and not any(itertools.starmap(change, stamps))

    def items_from(self, start: int) -> Items:
        catalog = self.planned.catalog
        items = catalog.items
        chosen = range(len(items))[start : start + limits.MAX_ITEMS_LISTED]
        return Items(
            [items.files[pick(items.file, item)] for item in chosen],
            [items.paths[item] for item in chosen],
            catalog.bounds[chosen.start : chosen.stop + 1].tolist(),
        )


def build_edition(
    key: Key, dataset: Dataset, budget: int, run: Runner, probe: Callable[[Shared], Probed]
) -> Edition:
    """`probe` runs the transform on the first sample, and closes what is shared if that fails."""
    files = _files(dataset)
    catalog = build_catalog(dataset, run)
    identity = identify(catalog)
    planned, shared = _shared(plan_dataset(catalog, budget))
    infos, modules = probe(shared) if catalog.transform else (field_infos(catalog), {})
    opened = Opened(
        dataset.name,
        catalog.items.files[0],
        len(catalog.items),
        infos,
        planned.plan,
        *identity,
        random=is_random(catalog),
        run=planned.run,
        warnings=tuple(f"{dataset.name}: {warning}" for warning in catalog.warnings),
        mixing=planned.mixing,
    )
    return Edition(key, dataset, files, modules, planned, shared, opened)


def _files(dataset: Dataset) -> list[list[str]]:
    paired = [field.files for field in (dataset.config.fields or {}).values() if field.files]
    return [find_files(patterns, dataset.folder) for patterns in (dataset.config.files, *paired)]


def _shared(planned: Planned) -> tuple[Planned, Shared]:
    """Moves the plan's arrays to memory that the dispatcher and all workers map."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(planned, 5, buffer_callback=buffers.append)
    places, size = [], 0
    for buffer in buffers:
        places.append((size, size + buffer.raw().nbytes))
        size = aligned(places[-1][1])
    share = tasks.DatasetShare(pickled, places, max(size, 1))
    descriptor = memory.create("h5feed-catalog", share.size)
    mapping = memory.view(descriptor, share.size)
    for buffer, (start, stop) in zip(buffers, places, strict=True):
        mapping[start:stop] = np.frombuffer(buffer.raw(), np.uint8)
    return share.load(mapping), Shared(next(tasks.numbers), share, descriptor)
