"""Loads a config's datasets with the daemon's own code, so that the verdict is the daemon's.

Nothing listens. Workers are started only for users' functions and decoders, which must not run in
this process, and for datasets of many items.
"""

import contextlib
import glob
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from h5feed_protocol.messages import FieldInfo
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.catalog.model import Catalog
from h5feed_server.config.model import DatasetDefinition, Server
from h5feed_server.store.finding import find_files

_FEW_FILES, _MOST_WORKERS = 64, 16


class CheckedDataset(NamedTuple):
    """A dataset that has loaded, with the fields that its transform or `prepare` gives, if any."""

    catalog: Catalog
    transformed: list[FieldInfo] | None


def rehearse(dataset: DatasetDefinition, server: Server) -> CheckedDataset:
    """Loads a dataset, or raises what `h5feed serve` would report."""
    many = any(map(glob.has_magic, dataset.config.items))
    many |= len(find_files(dataset.config.files, dataset.folder)) > _FEW_FILES
    if not (many or dataset.transform or dataset.config.has_records):
        # Listing the chunks of a large array takes seconds, and changes no figure.
        return CheckedDataset(describe_dataset(dataset), None)
    return _in_workers(dataset, server, min(server.workers, _MOST_WORKERS) if many else 1)


def _in_workers(dataset: DatasetDefinition, server: Server, count: int) -> CheckedDataset:
    from h5feed_server.daemon.dispatcher import Dispatcher
    from h5feed_server.workers.process import spawn_all

    with contextlib.ExitStack() as stack:
        stack.enter_context(_output_to_stderr())
        workers = spawn_all(count)
        dispatcher = Dispatcher(stack, msgspec.structs.replace(server, listen=()), [], workers)
        dispatcher.registry.load({dataset.name: dataset}, lambda *_: None, dispatcher.stop)
        dispatcher.run_job()
    named = dispatcher.registry.named[dataset.name]
    if named.error:
        raise named.error
    assert named.version
    results = named.version.opened.fields if dataset.transform or dataset.prepare else None
    return CheckedDataset(named.version.plan.catalog, results)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Redirects standard output, so that what a transform prints stays out of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
