"""Puts a dataset's stages together, and makes one client's batches with them."""

import itertools
from collections.abc import Callable, Collection, Mapping

import msgspec

from h5feed_protocol import dtypes, limits
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.messages import FieldInfo, Read, Role, Start
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted
from h5feed_server.cache.disk import DiskEntries
from h5feed_server.cache.entries import Entries
from h5feed_server.cache.ids import DatasetIds
from h5feed_server.cache.worker_cache import Lack, WorkerCache
from h5feed_server.casts import can_hold
from h5feed_server.catalog.identity import digest
from h5feed_server.catalog.model import Catalog
from h5feed_server.pipeline.cropping import Crop
from h5feed_server.pipeline.importing import LoadedTransform
from h5feed_server.pipeline.ledger import Ledger
from h5feed_server.pipeline.preparing import RecordMaker
from h5feed_server.pipeline.records import Records
from h5feed_server.pipeline.results import describe_result, varying_sizes
from h5feed_server.pipeline.select import Select
from h5feed_server.pipeline.stage import Sample, SlotPart, Stage, Written
from h5feed_server.pipeline.summary import SummaryStage
from h5feed_server.pipeline.transform import TransformStage
from h5feed_server.pipeline.user_code import CodeSnapshot
from h5feed_server.pipeline.user_function import UserFunction, sample_error, what_happened
from h5feed_server.pipeline.whole_batches import BatchTransformStage
from h5feed_server.plan.outputs import field_infos, normalized_infos, packed_padding
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.plan.summaries import SummaryStart
from h5feed_server.plan.tiers import Tier
from h5feed_server.read.dataset import DatasetReader
from h5feed_server.usage import meter

_LOOKED_AT_ONCE = 4096
_PROBED = 4


class DatasetCode(msgspec.Struct, frozen=True):
    """The code that a dataset's functions were loaded with."""

    snapshots: dict[Role, CodeSnapshot] = {}
    ledger: str = ""
    """The key of the ledger of `prepare`."""
    edition: str = ""
    """The edition of its results in that ledger."""

    def is_current(self) -> bool:
        return all(code.is_current() for code in self.snapshots.values())

    def of(self, roles: Collection[str]) -> "DatasetCode":
        """That of only some of the functions."""
        snapshots = {role: code for role, code in self.snapshots.items() if role in roles}
        return DatasetCode(snapshots, *((self.ledger, self.edition) if "prepare" in roles else ()))

    def inputs(self) -> dict[str, str]:
        """As `Opened.inputs`."""
        files = (code.files.items() for code in self.snapshots.values())
        first = itertools.islice(itertools.chain(*files), limits.MAX_INPUTS_LISTED)
        return {digest([path]): digest([state.size, state.digest]) for path, state in first}


class Probed(msgspec.Struct, frozen=True):
    """What the first sample has shown of a dataset."""

    infos: list[FieldInfo]
    """As they are before `normalize`."""
    sizes: dict[str, int] = {}
    """By field, its bytes of those that vary in shape."""
    code: DatasetCode = DatasetCode()
    record_size: int = 0


class DatasetPipeline:
    """One version of a dataset in one worker, with the user's functions, for all its clients."""

    def __init__(
        self,
        reader: DatasetReader,
        code: DatasetCode,
        ledger_path: Callable[[str], str],
        loaded: type[LoadedTransform] = LoadedTransform,
    ) -> None:
        """A function of which `code` has no snapshot is loaded as it is on disk."""
        self.reader, self.code, self._ledger_path = reader, code, ledger_path
        catalog = reader.plan.catalog
        self._functions = {
            role: UserFunction(catalog.name, function, role, code.snapshots.get(role), loaded)
            for role, function in catalog.functions.items()
        }
        prepare = self._functions.get("prepare")
        ledger = (
            Ledger(ledger_path(code.ledger), code.ledger, code.edition) if code.ledger else None
        )
        self._maker = reader.plan.records and RecordMaker(reader.plan, prepare, ledger)

    def chain(self, select: Select, records: Entries | None) -> Stage:
        """Gives the last stage."""
        stage: Stage = select
        if self._maker:
            stage = Records(select, self._maker, records)
            stage = Crop(stage) if select.spec.catalog.config.crop else stage
        if transform := self._functions.get("transform"):
            stage = TransformStage(stage, transform)
        if isinstance(start := select.spec.start, SummaryStart):
            return SummaryStage(stage, start, transform)
        if select.spec.whole:
            return BatchTransformStage(stage, self._functions["batch_transform"])
        return stage

    def probe(self) -> Probed:
        """Makes the first sample, and takes the snapshots that are lacking."""
        plan, maker, code = self.reader.plan, self._maker, self.code
        start = Start(plan.plan, as_samples=True)
        select = Select(BatchSpec(plan, [], start), self.reader, {}, scratch_size=1)
        if maker and maker.prepare and not maker.ledger:
            maker.open_ledger(select, self._ledger_path)
        infos, sizes = field_infos(plan.catalog), dict[str, int]()
        if select.spec.by_sample:
            infos, sizes = _described(self.chain(select, None))
        normalized_infos(plan.catalog, infos)  # This checks the entries.
        snapshots = {
            role: code.snapshots.get(role) or function.take_snapshot()
            for role, function in self._functions.items()
        }
        named = (maker.ledger.key, maker.ledger.edition) if maker and maker.ledger else ()
        return Probed(
            infos, sizes, DatasetCode(snapshots, *named), maker.latest_size if maker else 0
        )


class BatchMaker:
    """Belongs to one worker and one client."""

    def __init__(
        self,
        pipeline: DatasetPipeline,
        spec: BatchSpec,
        cache: WorkerCache,
        ids: DatasetIds,
        on_disk: Mapping[int, str],
    ) -> None:
        """`on_disk` overrules the tier of sources, with the path of a temporary file or else ""."""
        self.spec, self._cache, plan, files = spec, cache, spec.plan, cache.files
        self._blocks = {}
        for number in spec.kept:
            kept, temporary = plan.kept[number], on_disk.get(number, "")
            has_disk = files.folder or temporary
            disk = DiskEntries(files, kept.segments, kept.blocks, temporary) if has_disk else None
            in_memory = kept.tier is Tier.MEMORY and number not in on_disk
            entries = Entries(cache, ids.blocks[number], disk, in_memory, kept.essential)
            self._blocks[number] = pipeline.reader.block_reader(number, entries)
        records = None
        if plan.records and ids.records:
            segments = plan.records.in_edition(pipeline.code.edition)
            records = Entries(
                cache, ids.records, DiskEntries(files, segments) if files.folder else None
            )
        select = Select(spec, pipeline.reader, self._blocks, cache.scratch_size)
        self._last = pipeline.chain(select, records)

    def obtain(self, samples: Samples) -> None:
        """Has all entries that these samples need made, or else pauses the task."""
        self._last.obtain(samples)
        self._cache.task.pause_if_lacking()

    def make(self, part: SlotPart, again: bool) -> Written:
        """`again` says that an earlier task for this part has paused."""
        task, samples = self._cache.task, part.stop - part.start
        try:
            # Otherwise the entries are obtained on the way, since a pause would waste only copies.
            if again or self.spec.by_sample:
                self.obtain(part.samples)
                task.deadline = None
            if not self.spec.by_sample:
                return self._last.write(part)
        finally:
            if task.looked_for and not again:
                meter.now.hits += samples * task.hits / task.looked_for
                meter.now.misses += samples * (1 - task.hits / task.looked_for)
        return self._last.write(part)

    def blocks_within(
        self, starts: Indices, stops: Indices, all: bool
    ) -> list[tuple[int, Indices]]:
        """Blocks with their sources, for `read_ahead`: of all sources, or of the essential."""
        sources = self.spec.kept if all else self.spec.essential
        found = ((source, self.spec.blocks_within(starts, stops, source)) for source in sources)
        return [
            (source, blocks[start : start + _LOOKED_AT_ONCE])
            for source, blocks in found
            for start in range(0, len(blocks), _LOOKED_AT_ONCE)
        ][::-1]

    def read_ahead(self, remaining: list[tuple[int, Indices]]) -> None:
        """Makes blocks from the end of this list, which it shortens, until the task pauses."""
        task = self._cache.task
        while remaining:
            reader = self._blocks[remaining[-1][0]]
            reader.entries.obtain(remaining[-1][1], reader)
            if task.lack and task.lack[0] is not Lack.CLAIM:
                task.pause_if_lacking()
            task.lack = None
            remaining.pop()

    def check_readable(self) -> None:
        for reader in self._blocks.values():
            if failure := reader.entries.failure:
                raise DataError(f"{self.spec.catalog.name}: {failure}; restore the file")


def _described(stage: Stage) -> tuple[list[FieldInfo], dict[str, int]]:
    """The fields that the first sample turns into, and its bytes of those that vary in shape."""
    catalog = stage.spec.catalog
    runs_code = catalog.transform or catalog.prepare
    try:
        first, sample = _first_good(stage)
    except DataError:
        if runs_code or any(field.image and field.image.color == "raw" for field in catalog.fields):
            raise
        return field_infos(catalog), {}  # Only the batches with that sample need fail.
    if not runs_code:
        infos = [_as_decoded(catalog, info, sample) for info in field_infos(catalog)]
        return infos, varying_sizes(infos, sample)
    try:
        infos = describe_result(catalog, sample)
        return infos, varying_sizes(infos, sample)
    except Exception as error:
        raise sample_error(catalog, first, 0, f"{stage.name} {what_happened(error)}") from None


def _first_good(stage: Stage) -> tuple[Samples, Sample]:
    """Where the first sample fails, a few others are tried, since a loader may replace it."""
    errors, count = [], stage.spec.catalog.samples
    for index in sorted({count * attempt // _PROBED for attempt in range(_PROBED)}):
        samples = stage.spec.samples(Read(id=0, count=1, start=index))
        try:
            [sample] = stage.each(samples)
            return samples, sample
        except DataError as error:
            errors.append(error)
            if error._sample is None:
                break
    raise errors[0]


def _as_decoded(catalog: Catalog, info: FieldInfo, sample: Sample) -> FieldInfo:
    """A raw image has the type and the channels that it has in this sample."""
    field = next((field for field in catalog.fields if field.name == info.name), None)
    if not (field and field.image and field.image.color == "raw"):
        return info
    pixels = sample[info.name]
    if field.pad_value is not None and not can_hold(field.pad_value, pixels.dtype):
        raise ConfigError(
            f"pad_value {field.pad_value} is not a value of {pixels.dtype}, the type of the image "
            f"{quoted(info.name)}; choose another"
        )
    shape, dtype = (*info.shape[:-1], pixels.shape[-1]), dtypes.describe(pixels.dtype)
    padding = packed_padding(field.pad_value, dtype)
    return msgspec.structs.replace(info, shape=shape, dtype=dtype, padding=padding)
