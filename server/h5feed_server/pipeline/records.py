"""Finds each sample's record in the arena or in `cache_dir`, or else decodes and prepares it.

A sample that was just made is read back from its record like any other. So a batch cannot depend
on what was kept.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable, quoted
from h5feed_server.blocks.record_files import RecordFiles, RecordSegment
from h5feed_server.blocks.record_table import RecordPlaces, RecordsMade
from h5feed_server.catalog.identity import digest
from h5feed_server.pipeline.file_reads import FileState, are_unchanged, noting_reads
from h5feed_server.pipeline.images import BadImage, ImageDecoder, check_aligned, stacked_frames
from h5feed_server.pipeline.ledger import Ledger, checksum_of
from h5feed_server.pipeline.record_format import RecordDraft, Unstorable, read_record
from h5feed_server.pipeline.seeding import SampleSeeds
from h5feed_server.pipeline.user_code import CodeSnapshot
from h5feed_server.pipeline.user_function import (
    Misfit,
    UserFunction,
    as_result,
    sample_error,
    what_happened,
)
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.samples import Samples
from h5feed_server.usage import meter
from h5feed_server.workers.tasks import SharedCode

ReadInputs = Callable[[Samples, bool], dict[str, Any]]
"""Gives each field's values for some samples, from blocks or files: with or without the images."""

_ASSUMED_SIZE = 1 << 20
_MADE_AGAIN = 4


class RecordMaker:
    """One dataset's records in one worker, for all of that dataset's clients."""

    def __init__(
        self,
        plan: DatasetPlan,
        code: SharedCode,
        progress: Indices,
        arena: Bytes,
        files: RecordFiles | None,
        ledger_of: Callable[[str], str],
    ) -> None:
        """While a record is being made, `progress[0]` is its sample's number plus one.

        `ledger_of` gives the path of the ledger with a key.
        """
        assert plan.records
        self.frames = len(plan.records.frames)
        """The records of one sample where they are frames, and else 0."""
        self.typical_size = _ASSUMED_SIZE
        """That of one sample's records."""
        self._catalog = catalog = plan.catalog
        self._keys, self._progress, self._files = plan.records, progress, files
        self._arena, self._readable = arena, arena.view()
        self._readable.flags.writeable = False
        self._decoders = {
            field.name: ImageDecoder(field) for field in catalog.fields if field.image
        }
        self._prepare = catalog.prepare and UserFunction(
            catalog.name, catalog.prepare, "prepare", code.prepare
        )
        self._ledger_of = ledger_of
        self.ledger = (
            Ledger(ledger_of(code.ledger), code.ledger, code.edition) if code.ledger else None
        )
        self._files_noted = False
        self._segments: dict[int, RecordSegment] = {}
        self._places, self._made = RecordPlaces(), RecordsMade()
        self._in_extent: dict[int, Bytes] = {}
        """By number, the records that the present task has put in the arena."""

    def take_snapshot(self) -> CodeSnapshot | None:
        return self._prepare.take_snapshot() if self._prepare else None

    def open_ledger(self, read: ReadInputs) -> Ledger:
        """Goes on with the results that are kept, unless any may differ if it were made now."""
        snapshot, prepare = self.take_snapshot(), self._catalog.prepare
        assert snapshot and prepare
        given = prepare.target, prepare.arguments, prepare.pickled
        key = digest([snapshot.digest, snapshot.libraries, given])
        ledger = Ledger(self._ledger_of(key), key)
        if not (ledger.edition and are_unchanged(ledger.files) and self._agrees_with(ledger, read)):
            ledger.begin_edition()
        self.ledger = ledger
        return ledger

    def _agrees_with(self, ledger: Ledger, read: ReadInputs) -> bool:
        """Makes a few of the results again, which notices what no list of files can."""
        keys = self._keys
        known = [
            (int(keys.first_of_segment[segment]) + number, checksum)
            for segment, inputs in enumerate(keys.inputs)
            for number, checksum in ledger.checksums.get(inputs, {}).items()
        ]
        for number, checksum in known[:: len(known) // _MADE_AGAIN + 1]:
            try:
                [draft] = self._drafts(keys.sample_of(self._catalog, number), [0], [number], read)
            except DataError:
                return False
            draft.write(record := np.zeros(draft.size, np.uint8))
            if checksum_of(record) != checksum:
                return False
        return True

    def begin(self, places: RecordPlaces) -> None:
        self._places = places

    def take_made(self) -> RecordsMade | None:
        """Ends a task."""
        made, self._made, self._in_extent = self._made, RecordsMade(), {}
        if not made.count:
            return None
        self.typical_size = made.total // made.count * (self.frames or 1)
        return made

    def records(self, samples: Samples, first: int, read: ReadInputs) -> list[Bytes]:
        """Of the task's samples from its `first` on. A record that others share is read-only."""
        each, known = self.frames or 1, self._places.addresses
        count = each * len(samples)
        addresses = [-1] * count if known is None else known[each * first :][:count].tolist()
        if min(addresses) >= 0:
            return [self._readable[address:] for address in addresses]
        numbers = self._keys.numbers(self._catalog, samples).tolist()
        found: dict[int, Bytes | None] = {}
        missing = []
        for at, (number, address) in enumerate(zip(numbers, addresses, strict=True)):
            if number not in found:
                found[number] = self._readable[address:] if address >= 0 else self._find(number)
                if found[number] is None:
                    missing.append(at)
        if missing:
            for at, draft in zip(
                missing, self._drafts(samples, missing, numbers, read), strict=True
            ):
                found[numbers[at]] = self._keep(numbers[at], draft)
        records = [record for number in numbers if (record := found[number]) is not None]
        if len(found) < len(records):
            for record in records:
                record.flags.writeable = False
        return records

    def stacked(self, records: list[Bytes], samples: Samples, at: int) -> dict[str, Any]:
        """One sample's images, from the records of its frames."""
        frames, images = list(map(read_record, records)), {}
        for name in self._decoders:
            with self._naming(name, samples, at):
                images[name] = stacked_frames([frame[name] for frame in frames])
        return images

    def _find(self, number: int) -> Bytes | None:
        if number in self._in_extent or not self._files:
            return self._in_extent.get(number)
        data = self._files.load(*self._on_disk(number))
        if data is None:
            meter.now.disk_misses += 1
            return None
        meter.now.disk_hits += 1
        if (room := self._room_for(len(data))) is not None:
            room[...] = data
            self._enter(number, room)
        return data

    def _keep(self, number: int, draft: RecordDraft) -> Bytes:
        room = self._room_for(draft.size)
        record = np.empty(draft.size, np.uint8) if room is None else room
        draft.write(record)
        if self.ledger:
            segment = self._keys.segment_of(number)
            within = number - int(self._keys.first_of_segment[segment])
            self.ledger.note_result(self._keys.inputs[segment], within, record)
        if room is not None:
            self._enter(number, room)
        if self._files:
            self._files.save(*self._on_disk(number), record)
        return record

    def _room_for(self, size: int) -> Bytes | None:
        """Counts a record, and gives its place in the task's extent if it fits there."""
        made, start = self._made, self._places.start + self._made.used
        made.count, made.total = made.count + 1, made.total + size
        made.largest = max(made.largest, size)
        return self._arena[start : start + size] if made.used + size <= self._places.size else None

    def _enter(self, number: int, room: Bytes) -> None:
        """Notes a record that has been written to the extent."""
        made, room.flags.writeable = self._made, False
        made.numbers.append(number)
        made.addresses.append(self._places.start + made.used)
        made.used += len(room)
        self._in_extent[number] = room

    def _on_disk(self, number: int) -> tuple[RecordSegment, int]:
        keys = self._keys
        segment = keys.segment_of(number)
        start, stop = keys.first_of_segment[segment : segment + 2].tolist()
        if segment not in self._segments:
            key = keys.key(segment, self.ledger.edition if self.ledger else "")
            self._segments[segment] = RecordSegment(key, stop - start, keys.names[segment])
        return self._segments[segment], number - start

    def _drafts(
        self, samples: Samples, missing: list[int], numbers: list[int], read: ReadInputs
    ) -> Iterator[RecordDraft]:
        """Each must be written before the next is drawn, since prepare may reuse its arrays."""
        owners, frames = np.divmod(missing, self.frames or 1)
        wanted, places = np.unique(owners, return_inverse=True)
        samples = samples.take(wanted)
        batch, prepare = read(samples, True), self._prepare
        if prepare:
            prepare.activate()
            seeds = SampleSeeds(self._keys.seeds(np.array(numbers)[missing]))
        for at, frame in zip(places.tolist(), frames.tolist(), strict=True):
            if self.frames:
                sample = {name: batch[name][at][frame] for name in self._decoders}
            else:
                sample = {name: values[at] for name, values in batch.items()}
            self._progress[0] = samples.index[at] + 1
            try:
                self._decode(sample, samples, at)
                draft = self._prepared(prepare, sample, seeds, samples, at) if prepare else None
            finally:
                self._progress[0] = 0
            yield draft or RecordDraft(sample)

    def _decode(self, sample: dict[str, Any], samples: Samples, at: int) -> None:
        began = time.perf_counter()
        for name, decoder in self._decoders.items():
            with self._naming(name, samples, at):
                pixels = decoder.pixels(sample[name])
            # Pillow's array cannot be written to, and prepare may change its sample.
            sample[name] = np.require(pixels, requirements="W") if self._prepare else pixels
        if len(self._decoders) > 1:
            with self._naming(name, samples, at):
                check_aligned(self._decoders.values())
        meter.now.decoding += time.perf_counter() - began

    @contextlib.contextmanager
    def _naming(self, field: str, samples: Samples, at: int) -> Iterator[None]:
        try:
            yield
        except BadImage as error:
            what = f"the image {quoted(field)} {error}"
            raise sample_error(self._catalog, samples, at, what) from None

    def _prepared(
        self,
        prepare: UserFunction,
        sample: dict[str, Any],
        seeds: SampleSeeds,
        samples: Samples,
        at: int,
    ) -> RecordDraft:
        began = time.perf_counter()
        try:
            read: dict[str, FileState] = {}
            with noting_reads(read):
                result = as_result(prepare(sample, seeds, at))
            self._note_files(prepare, read)
            try:
                return RecordDraft(result)
            except Unstorable as error:
                raise Misfit(
                    f"returned {quoted(str(error) or 'its result')} in a form that cannot be kept; "
                    "return arrays, numbers and strings, in lists and in dicts with strings as keys"
                ) from None
        except (Exception, SystemExit) as error:
            what = f"prepare {what_happened(error)}"
            raise sample_error(self._catalog, samples, at, what) from None
        finally:
            meter.now.transform += time.perf_counter() - began

    def _note_files(self, prepare: UserFunction, read: dict[str, FileState]) -> None:
        """Modules may hold what they read earlier, so all of that counts the first time."""
        for path, state in read.items():
            prepare.files.setdefault(path, state)
        if not self.ledger:
            return
        for path, state in (*(() if self._files_noted else prepare.files.items()), *read.items()):
            if not self.ledger.note_file(path, state):
                raise Misfit(
                    f"has read {printable(path)}, which was changed while its results were served; "
                    "restore it, or load the dataset anew by sending the daemon SIGHUP or by "
                    "calling h5feed.open again"
                )
        self._files_noted = True
