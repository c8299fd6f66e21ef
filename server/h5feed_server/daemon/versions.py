"""A dataset as it was when it was loaded. A version never changes; a reload makes another."""

import contextlib
import pickle
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import numpy as np

from h5feed_protocol import limits
from h5feed_protocol.columns import Bytes, aligned
from h5feed_protocol.errors import ConfigError, Error
from h5feed_protocol.messages import FieldInfo, Items, Opened
from h5feed_protocol.text import size
from h5feed_server import memory
from h5feed_server.cache.disk import TemporaryEntries, pages_key
from h5feed_server.cache.ids import IdRange, IdRegistry
from h5feed_server.catalog.build import CatalogBasis
from h5feed_server.catalog.finder import FileLists
from h5feed_server.catalog.identity import data_identity, digest, identify
from h5feed_server.catalog.mixing import meanings_of
from h5feed_server.catalog.model import Catalog
from h5feed_server.catalog.unfilled import filled_fields
from h5feed_server.config.model import DatasetDefinition
from h5feed_server.config.sizes import setting
from h5feed_server.index.indexer import Indexer
from h5feed_server.index.saved import index_key
from h5feed_server.ints import broadcast, product
from h5feed_server.pipeline.batches import Probed
from h5feed_server.plan.dataset import DatasetPlan, plan_dataset
from h5feed_server.plan.outputs import field_infos, normalized_infos
from h5feed_server.plan.overlap import rows_repeat, samples_overlap
from h5feed_server.plan.samples import is_random
from h5feed_server.plan.tiers import DiskTier
from h5feed_server.schedule.admission import Budget
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.finding import versions_of
from h5feed_server.workers import tasks
from h5feed_server.workers.tasks import SharedObject

Key = str | bytes
"""What a client asks for: a name, or the packed arguments of `h5feed.open`."""

_Moved = dict[tuple[int, int], tuple[pickle.PickleBuffer, Bytes]]
"""By its address and size, each buffer and its copy. While it is held, no other has its address."""

_HUGE_CHUNK = 16 << 20


class Resources(NamedTuple):
    """What the host offers a dataset."""

    budget: Budget
    workers: int
    cache: CacheFolder | None
    ids: IdRegistry


@dataclass(eq=False, slots=True)
class DatasetVersion:
    """One loading of a dataset. `DatasetRegistry` owns it."""

    key: Key
    definition: DatasetDefinition
    files: FileLists
    plan: DatasetPlan
    opened: Opened
    shared: SharedObject
    """Its plan."""
    loaded: SharedObject
    """Its code, and the ids of its entries."""
    ids: set[IdRange]
    probed: Probed
    protection: IO[bytes] | None
    """While this is open, no server evicts the version's entries from `cache_dir`."""
    basis: CatalogBasis | None = None
    """What its views are built from. A view has none."""
    temporary: set[TemporaryEntries] = field(default_factory=set)

    @property
    def catalog_size(self) -> int:
        """The bytes that its catalog and its plan take."""
        description = self.shared.description
        assert isinstance(description, tasks.SharedDataset)
        return description.size + len(description.pickled)

    def is_current(self, definition: DatasetDefinition, files: FileLists) -> bool:
        """Whether loading the dataset again would give the same."""
        if definition != self.definition or files != self.files:
            return False
        named = {file for listed in files.values() for file in listed}
        linked = [file for file in self.plan.catalog.items.versions if file not in named]
        with contextlib.suppress(Error):
            same_code = self.probed.code.is_current()
            return same_code and versions_of([file.name for file in linked]) == linked
        return False

    def check_exposed(self, names: Collection[str] | None) -> None:
        """For a client that asks for these fields, or for all, without the `batch_transform`."""
        shown = {info.name for info in self.opened.fields}
        if len(shown) < len(self.probed.infos) and not shown.issuperset(names or [""]):
            raise ConfigError(
                f"{self.opened.name} has a batch_transform, which may redact its inputs; read "
                "whole batches, as with ds[[0]], or have the daemon's config expose all its fields"
            )

    def items_from(self, start: int) -> Items:
        catalog = self.plan.catalog
        chosen = range(len(catalog.items))[start : start + limits.MAX_ITEMS_LISTED]
        return Items(
            list(map(catalog.items.file_name, chosen)),
            list(map(catalog.items.item_path, chosen)),
            catalog.bounds[chosen.start : chosen.stop + 1].tolist(),
        )


def new_version(
    key: Key,
    definition: DatasetDefinition,
    files: FileLists,
    catalog: Catalog,
    resources: Resources,
    probe: Callable[[SharedObject], Probed],
    basis: CatalogBasis | None = None,
) -> DatasetVersion:
    """`probe` makes the first sample, and closes what is shared if that fails."""
    cache, disk = resources.cache, None
    with contextlib.suppress(OSError):  # The server has warned of a folder that it cannot use.
        if cache:
            cache.prepare()
            disk = DiskTier(cache.size, cache.path.stat().st_dev)
    if not (catalog.transform or catalog.config.has_records):  # Nothing is shared yet.
        normalized_infos(catalog, field_infos(catalog))
    plan, shared, moved = _in_shared_memory(plan_dataset(catalog, resources.budget.shared, disk))
    basis = _with_moved_arrays(basis, moved) if basis else None
    is_probed = catalog.functions or plan.records
    probed = probe(shared) if is_probed else Probed(field_infos(catalog))
    code, infos = probed.code, normalized_infos(catalog, probed.infos)
    code_digest = "".join(snapshot.digest for snapshot in code.snapshots.values())
    ids, held = resources.ids.ids_of(plan, code.edition)
    loaded = SharedObject(next(tasks.numbers), tasks.SharedVersion(shared.number, code, ids))
    warnings = (*catalog.warnings, *_huge_chunks(catalog, resources))
    opened = Opened(
        definition.name,
        catalog.items.versions[0].name,
        len(catalog.items),
        infos,
        plan.plan,
        *identify(catalog, code_digest),
        data=data_identity(catalog),
        random=is_random(catalog),
        run=plan.lease_length,
        warnings=tuple(f"{definition.name}: {warning}" for warning in warnings),
        mixing=plan.mixing,
        fine_plan=plan.fine_plan,
        costly=plan.costly,
        runs_code=catalog.config.runs_code,
        meanings=meanings_of(catalog),
        filled=filled_fields(catalog),
        inputs=code.inputs(),
        overlapping=samples_overlap(catalog),
        shared_rows=rows_repeat(catalog),
        tangled=bool(catalog.items.spans),
        whole_batches=bool(catalog.batch_transform),
        form=_slot_form(plan, infos),
    )
    protection = None
    with contextlib.suppress(OSError):
        protection = (
            cache.protect([*_cache_keys(plan, code.edition), code.ledger]) if cache else None
        )
    return DatasetVersion(
        key, definition, files, plan, opened, shared, loaded, held, probed, protection, basis
    )


def _slot_form(plan: DatasetPlan, infos: list[FieldInfo]) -> str:
    """Datasets can share a slot if their columns are dense, and none waits for room or a URL."""
    catalog = plan.catalog
    waits = plan.server or any(kept.essential for kept in plan.kept.values())
    dense = not any(field.ragged or field.as_csr or field.is_unsized for field in catalog.fields)
    if waits or not dense or catalog.functions or plan.records:
        return ""
    order = [field.name for field in catalog.fields]
    return digest(
        [ascii(infos), order, len(catalog.config.crop or ()), any(catalog.config.window_pad)]
    )


def _cache_keys(plan: DatasetPlan, edition: str) -> Iterator[str]:
    """The keys of all that a dataset may have in `cache_dir`."""
    for file in plan.catalog.items.versions:
        yield index_key(file)
        yield from [pages_key(file)] if file.url else ()
    for kept in plan.kept.values():
        yield from kept.segments.keys()
    yield from plan.records.in_edition(edition).keys() if plan.records else ()


def _huge_chunks(catalog: Catalog, resources: Resources) -> Iterator[str]:
    """A worker decodes a chunk whole, in memory of its own that the budget cannot bound."""
    for source in catalog.sources:
        compressed = source.by_encoding([encoding.compressed for encoding in source.encodings])
        sizes = broadcast(product(source.chunk) * source.itemsize * compressed, source.size)
        chunk, copies = (
            int(sizes.max()),
            1 + max(len(encoding.filters) for encoding in source.encodings),
        )
        needed = copies * chunk * resources.workers
        if chunk >= _HUGE_CHUNK and 2 * needed > resources.budget.total:
            yield (
                f"a chunk of {catalog.items.place(source, int(sizes.argmax()))} decodes to "
                f"{size(chunk)}, so the workers may take {size(needed)} beyond memory, which is "
                f"{size(resources.budget.total)}; set memory = {setting(2 * needed)}, or rewrite "
                "the data with `h5feed pack`"
            )


def _in_shared_memory(plan: DatasetPlan) -> tuple[DatasetPlan, SharedObject, _Moved]:
    """Moves the plan's arrays to memory that the dispatcher and all workers map."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(plan, 5, buffer_callback=buffers.append)
    places, end = [], 0
    for buffer in buffers:
        places.append((end, end + buffer.raw().nbytes))
        end = aligned(places[-1][1])
    description = tasks.SharedDataset(pickled, places, max(end, 1))
    descriptor = memory.create("h5feed-catalog", description.size)
    mapping = memory.view(descriptor, description.size)
    moved = {}
    for buffer, (start, stop) in zip(buffers, places, strict=True):
        mapping[start:stop] = np.frombuffer(buffer.raw(), np.uint8)
        moved[_extent(buffer)] = buffer, mapping[start:stop]
    shared = SharedObject(next(tasks.numbers), description, descriptor)
    return description.load(mapping), shared, moved


def _with_moved_arrays(basis: CatalogBasis, moved: _Moved) -> CatalogBasis:
    """A basis that has the plan's arrays in place of its own copies, and no scanned layouts."""
    shared: list[Bytes] = []

    def stays(buffer: pickle.PickleBuffer) -> bool:
        if found := moved.get(_extent(buffer)):
            shared.append(found[1])
        return not found

    plain = basis._replace(finder=basis.finder.using(Indexer()))
    pickled = pickle.dumps(plain, 5, buffer_callback=stays)
    finder, contents = pickle.loads(pickled, buffers=[array.data for array in shared])
    return CatalogBasis(finder.using(basis.finder.indexer.without_layouts()), contents)


def _extent(buffer: pickle.PickleBuffer) -> tuple[int, int]:
    array = np.frombuffer(buffer.raw(), np.uint8)
    return array.ctypes.data, array.nbytes
