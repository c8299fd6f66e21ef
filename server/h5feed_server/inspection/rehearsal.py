"""Loads a config's datasets with the daemon's own code, so that the verdict is the daemon's.

Nothing listens. Workers are started only for a transform, which must not run in this process, and
for datasets of many items.
"""

import contextlib
import glob
import os
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from h5feed_protocol.errors import Error
from h5feed_protocol.messages import FieldInfo
from h5feed_server.catalog.build import build_catalog
from h5feed_server.catalog.files import find_files
from h5feed_server.config.model import Dataset, Server
from h5feed_server.plan.dataset import Planned, plan_dataset

_FEW_FILES, _MOST_WORKERS = 64, 16


class CheckedDataset(NamedTuple):
    """A dataset that has loaded, with the fields that its transform gives, if it has one."""

    planned: Planned
    transformed: list[FieldInfo] | None


def rehearse(dataset: Dataset, server: Server) -> CheckedDataset:
    """Loads and plans a dataset, or raises what `h5feed serve` would report."""
    many = any(map(glob.has_magic, dataset.config.items))
    many |= len(find_files(dataset.config.files, dataset.folder)) > _FEW_FILES
    if not (many or dataset.transform):
        # Listing the chunks of a large array takes seconds, and changes no figure.
        return CheckedDataset(
            plan_dataset(build_catalog(dataset, index_chunks=False), server.memory), None
        )
    return _in_workers(dataset, server, min(server.workers, _MOST_WORKERS) if many else 1)


def _in_workers(dataset: Dataset, server: Server, count: int) -> CheckedDataset:
    from h5feed_server.daemon.dispatcher import Dispatcher
    from h5feed_server.daemon.editions import Edition
    from h5feed_server.workers.process import spawn_all

    with contextlib.ExitStack() as stack:
        stack.enter_context(_output_to_stderr())
        workers = spawn_all(count)
        dispatcher = Dispatcher(stack, msgspec.structs.replace(server, listen=()), [], workers)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))

        def finish(error: Error | None) -> None:
            if error:
                raise error
            dispatcher.stop()

        dispatcher.shelf.load(lambda: {dataset.name: dataset}, finish)
        dispatcher.run()
    edition = dispatcher.shelf.named.get(dataset.name)
    if not isinstance(edition, Edition):
        raise KeyboardInterrupt  # Nothing but a signal ends the run early.
    return CheckedDataset(edition.planned, edition.opened.fields if dataset.transform else None)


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
