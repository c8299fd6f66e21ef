"""What `h5feed cache` does: it fills a cache folder ahead of training, and lists one.

Filling uses the daemon's own code, so that a daemon finds just what it would make. Nothing listens,
and no transform is imported or run. Listing changes nothing, not even a time of use.
"""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import msgspec

import h5feed
from h5feed_protocol.errors import ConfigError, Error
from h5feed_protocol.messages import Start
from h5feed_protocol.text import printable, size
from h5feed_server.cache import files
from h5feed_server.config.model import Config, DatasetDefinition, Server
from h5feed_server.config.sizes import setting
from h5feed_server.daemon.dispatcher import Dispatcher
from h5feed_server.daemon.versions import DatasetVersion
from h5feed_server.index import saved
from h5feed_server.index.saved import index_key
from h5feed_server.schedule.fair_queue import ClientQueue
from h5feed_server.schedule.streams import CatalogWork
from h5feed_server.store import remote
from h5feed_server.store.cache_folder import CacheFile, CacheFolder
from h5feed_server.tools.opening import open_privately
from h5feed_server.workers import tasks
from h5feed_server.workers.process import spawn_all

Progress = Callable[[int, int], object]
"""Called with the bytes that are done, and those in all."""

_ROOM_OVER_BLOCKS, _ROOM_FOR_A_FILE = 1.1, 64 << 10
"""These allow for indexes, for checksums and for the rounding to a disk's pages."""
_VALUES_AT_A_TIME, _RANGE_BYTES = 64, 32 << 20
_NAME_READERS = {".entries": files.name_in, ".index": saved.name_in}
_UNKNOWN = "(unfinished, damaged or outdated)"


@dataclass
class FillOutcome:
    """What came of filling the cache for one dataset."""

    name: str
    version: DatasetVersion | None
    error: Error | None
    wanted: int = 0
    """The bytes of its blocks."""
    fits: bool = True
    unfinished: set[Future[Any]] = field(default_factory=set)

    @property
    def variable_fields(self) -> list[str]:
        """The fields without blocks, whose pages are kept as h5py reads them from a URL."""
        catalog = self.version.plan.catalog if self.version else None
        if not (catalog and catalog.items.is_remote):
            return []
        return [
            field.name
            for field in catalog.fields
            if field.variable and not catalog.sources[field.source].attr
        ]


def fill(config: Config, progress: Progress) -> tuple[list[str], list[str]]:
    """Gives a line for each dataset that is now whole in the cache, and the errors."""
    server = msgspec.structs.replace(config.server, listen=())
    if not server.cache_dir:
        raise ConfigError(
            "there is no cache to fill; set cache_dir under [server], or pass --cache-dir"
        )
    cache = CacheFolder.usable(server.cache_dir, server.cache_size)
    datasets = {name: _without_transform(dataset) for name, dataset in config.datasets.items()}
    with contextlib.ExitStack() as stack:
        dispatcher = Dispatcher(stack, server, [], spawn_all(server.workers))
        outcomes = _BlockFiller(dispatcher, progress).run(datasets)
    # The versions are still held, so that no dataset evicts what another has just stored.
    for outcome in outcomes:
        if outcome.variable_fields and outcome.fits and not outcome.error:
            _read_values(outcome, datasets[outcome.name], server, progress)
            outcome.fits = _has_room(cache)
        if outcome.version and outcome.fits and _lacks_an_index(outcome.version, cache):
            outcome.fits = _has_room(cache)  # A file that only links to others has none.
    lines = [_summary(outcome) for outcome in outcomes if outcome.fits and not outcome.error]
    return lines, list(_errors(outcomes, cache))


class _BlockFiller:
    """Loads the datasets, and has the workers make their blocks. It runs in the dispatcher."""

    def __init__(self, dispatcher: Dispatcher, progress: Progress) -> None:
        self._dispatcher, self._progress = dispatcher, progress
        self._outcomes: list[FillOutcome] = []
        self._done = self._total = 0

    def run(self, datasets: dict[str, DatasetDefinition]) -> list[FillOutcome]:
        self._dispatcher.registry.load(datasets, lambda *_: None, self._start)
        self._dispatcher.run_job()
        return self._outcomes

    @property
    def _finished(self) -> bool:
        return bool(self._outcomes) and not any(outcome.unfinished for outcome in self._outcomes)

    def _start(self) -> None:
        queue = ClientQueue[Any]()  # With one queue, the config's first datasets get the room.
        for name, named in self._dispatcher.registry.named.items():
            self._outcomes.append(outcome := FillOutcome(name, named.version, named.error))
            if not named.version:
                continue
            if unversioned := [
                file for file in named.version.plan.catalog.items.versions if file.nonce
            ]:
                outcome.error = ConfigError(
                    f"{name}: the server of {printable(unversioned[0].name)} gives it no version, "
                    "so a later run could use nothing of it; have it send an ETag, or download it"
                )
                continue
            for work, count in self._works(named.version, queue):
                outcome.wanted += count
                outcome.unfinished.add(work.future)
                work.future.add_done_callback(functools.partial(self._ended, outcome, count))
                self._dispatcher.engine.scheduler.add_catalog_work(work)
            self._total += outcome.wanted
        if self._finished:
            self._dispatcher.stop()

    def _works(
        self, version: DatasetVersion, queue: ClientQueue[Any]
    ) -> Iterator[tuple[CatalogWork, int]]:
        """Equal ranges of samples, each with its share of the blocks' bytes."""
        plan, number = version.plan, next(tasks.numbers)
        on_disk, samples = dict.fromkeys(plan.kept, ""), plan.catalog.samples
        needs = self._dispatcher.engine.share_spec(number, version, Start(plan.plan), on_disk)
        total = round(sum(blocks.cost.total for blocks in plan.blocks.values()))
        count = min(-(-total // _RANGE_BYTES), samples)
        for at in range(count):
            task = tasks.FillTask(number, samples * at // count, samples * (at + 1) // count)
            subject = f"{plan.catalog.name}: filling the cache"
            yield CatalogWork(task, queue, Future(), subject, needs), (total + at) // count

    def _ended(self, outcome: FillOutcome, count: int, future: Future[Any]) -> None:
        outcome.unfinished.discard(future)
        self._done += count
        if not future.cancelled():
            self._progress(self._done, self._total)
            if isinstance(error := future.exception(), Error):
                outcome.error = outcome.error or error
            elif not future.result():
                outcome.fits = False
            # The tasks that are left would fetch blocks that find no room, or fail alike.
            if outcome.error or not outcome.fits:
                for other in list(outcome.unfinished):
                    other.cancel()
        if self._finished:
            self._dispatcher.stop()


def _without_transform(dataset: DatasetDefinition) -> DatasetDefinition:
    config = msgspec.structs.replace(dataset.config, transform=None, transform_args={})
    return msgspec.structs.replace(dataset, config=config, transform=None)


def _read_values(
    outcome: FillOutcome, dataset: DatasetDefinition, server: Server, progress: Progress
) -> None:
    """Reads the variable-length fields once, as a trainer would."""
    fields, samples, read = outcome.variable_fields, 0, 0
    try:
        with open_privately(dataset, server) as opened:
            loader = h5feed.Loader(opened, _VALUES_AT_A_TIME, fields=fields, rank=0, world_size=1)
            for batch in loader:
                samples += len(batch[fields[0]])
                read += sum(_size_of(value) for name in fields for value in batch[name])
                progress(read, read * len(opened) // samples)
    except Error as error:
        outcome.error = error


def _size_of(value: Any) -> int:
    return len(value) if isinstance(value, str) else int(getattr(value, "nbytes", 0))


def _lacks_an_index(version: DatasetVersion, cache: CacheFolder) -> bool:
    files = (file for listed in version.files.values() for file in listed)
    return not all(cache.entry(index_key(file), "index").exists() for file in files)


def _has_room(cache: CacheFolder) -> bool:
    try:
        with cache.reserving(remote.PAGE):
            return True
    except OSError:
        return False


def _summary(outcome: FillOutcome) -> str:
    kept = ["its indexes"]
    kept += ["its variable-length values"] if outcome.variable_fields else []
    kept += [f"{size(outcome.wanted)} of blocks"] if outcome.wanted else []
    *others, last = kept
    said = f"{', '.join(others)} and {last}" if others else f"{last}; its data is read in place"
    catalog = outcome.version.plan.catalog if outcome.version else None
    if catalog and catalog.config.has_records:
        said += ". The results of decode and prepare are added in the first epoch"
    return f"{printable(outcome.name)}: the cache has {said}."


def _errors(outcomes: list[FillOutcome], cache: CacheFolder) -> Iterator[str]:
    yield from (str(outcome.error) for outcome in outcomes if outcome.error)
    if short := [outcome for outcome in outcomes if not outcome.fits and not outcome.error]:
        wanted = sum(map(_upper_bound, outcomes))
        yield (
            f"only a part of {', '.join(outcome.name for outcome in short)} found room in the "
            f"cache, which may hold {size(cache.size)}, so each epoch will read the rest from the "
            f"files; set cache_size = {setting(int(wanted * _ROOM_OVER_BLOCKS))} on a disk that "
            "has the room"
        )


def _upper_bound(outcome: FillOutcome) -> int:
    """The room that a dataset needs. Its variable-length values take at most what its files do."""
    if not outcome.version:
        return 0
    plan = outcome.version.plan
    values = sum(file.size for file in plan.catalog.items.versions if outcome.variable_fields)
    return outcome.wanted + values + _ROOM_FOR_A_FILE * len(plan.catalog.items.versions)


def contents(folder: CacheFolder) -> Iterator[str]:
    """A line for the folder, and one for each data file, with the one used last on top."""
    by_file: dict[str, list[CacheFile]] = defaultdict(list)
    for entry in sorted(folder.entries(), key=lambda entry: -entry.used):
        if entry.path.suffix != ".users":
            read_name = _NAME_READERS.get(entry.path.suffix)
            by_file[(read_name and read_name(entry.path)) or _UNKNOWN].append(entry)
    total = sum(entry.size for entries in by_file.values() for entry in entries)
    yield f"{printable(folder.path)}: {size(total) if by_file else 'empty'}"
    if by_file:
        yield _line("blocks", "index", "last used", "file")
    for name, entries in by_file.items():
        indexes = [entry for entry in entries if entry.path.suffix == ".index"]
        blocks = [entry for entry in entries if entry.path.suffix != ".index"]
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entries[0].used))
        yield _line(_total(blocks), _total(indexes), used, printable(name))


def _total(entries: Sequence[CacheFile]) -> str:
    return size(sum(entry.size for entry in entries)) if entries else "-"


def _line(blocks: str, index: str, used: str, name: str) -> str:
    return f"  {blocks:>10}  {index:>10}  {used:16}  {name}"
