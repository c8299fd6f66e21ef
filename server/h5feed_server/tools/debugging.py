"""Makes a batch in the caller's process, for `Dataset.debug`, by the stages that a worker has."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5feed_protocol import codec
from h5feed_protocol.columns import unpack_batches
from h5feed_protocol.errors import DataError
from h5feed_protocol.host import usable_memory
from h5feed_protocol.messages import Definition, Opened, Read, Start, View
from h5feed_server.catalog.build import build_with_basis
from h5feed_server.catalog.finder import files_of
from h5feed_server.catalog.identity import data_identity
from h5feed_server.catalog.view import ViewBuilder
from h5feed_server.config.load import defined
from h5feed_server.index.indexer import Indexer, IndexStorage
from h5feed_server.pipeline.batches import DatasetCode, DatasetPipeline
from h5feed_server.pipeline.importing import CallersTransform
from h5feed_server.pipeline.select import Select
from h5feed_server.pipeline.stage import SlotPart
from h5feed_server.pipeline.user_function import Misfit
from h5feed_server.plan.dataset import DatasetPlan, plan_dataset
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.read.dataset import DatasetReader
from h5feed_server.read.source import Handles
from h5feed_server.store import hdf5
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.files import OpenFiles
from h5feed_server.store.hdf5_handles import Hdf5Handles

_SCRATCH = 32 << 20
_ROOM_TO_GROW = 256 << 20
"""Pages that are never touched cost nothing, and a batch that outgrows them is made again."""


def batch_made_here(
    definition: bytes, view: View, opened: Opened, start: Start, read: Read
) -> dict[str, Any]:
    """An exception of the user's function is raised as it is, for a debugger's sake."""
    hdf5.locking = None  # The caller may well have the files open itself.
    plan = _plan_of(definition, codec.pack(view), opened.stamp)
    if data_identity(plan.catalog) != opened.data:
        raise DataError(f"the files of {opened.name} have changed; open the dataset anew")
    spec = BatchSpec(plan, opened.fields, start)
    with contextlib.closing(Handles(OpenFiles(), Hdf5Handles(_SCRATCH))) as handles:
        reader = DatasetReader(plan, handles)
        pipeline = DatasetPipeline(reader, DatasetCode(), str, CallersTransform)
        last = pipeline.chain(Select(spec, reader, {}, _SCRATCH), None)
        layout, size, slot = b"", spec.gathered_size(read.count) + _ROOM_TO_GROW, np.empty(0, "u1")
        try:
            with _generators_restored():
                while size > len(slot):
                    slot, samples = np.empty(size, np.uint8), spec.samples(read)
                    layout, size = last.write(SlotPart(samples, 0, read.count, slot, sys.maxsize))
        except DataError as error:
            if error.__context__ is None or isinstance(error.__context__, Misfit):
                raise
            raise error.__context__ from None
    return unpack_batches(layout, slot, [read.count], view_from=np.inf)[0]


@functools.lru_cache(maxsize=1)
def _plan_of(definition: bytes, view: bytes, _stamp: str) -> DatasetPlan:
    dataset, memory = defined(codec.convert(codec.unpack(definition), Definition)), usable_memory()
    indexer = Indexer(storage=IndexStorage(CacheFolder.of_user(), float("inf")))
    catalog, basis = build_with_basis(dataset, indexer, files_of(dataset))
    if (request := codec.convert(codec.unpack(view), View)).changes:
        catalog = ViewBuilder(dataset, catalog, basis, memory).build(request, trusted=True)
    return plan_dataset(catalog, memory)


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    """The stages seed the global generators, from which the trainer draws as well."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            restore.callback(generator.set_state, generator.get_state())
        yield
