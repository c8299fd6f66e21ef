"""Makes records: decodes a sample's images, and runs `prepare` on it."""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable, quoted
from h5feed_server.catalog.identity import digest
from h5feed_server.ints import broadcast
from h5feed_server.pipeline.file_reads import FileState, are_unchanged
from h5feed_server.pipeline.images import BadImage, ImageDecoder, check_aligned, stacked_frames
from h5feed_server.pipeline.ledger import Ledger, checksum_of
from h5feed_server.pipeline.record_format import Unstorable, record_of
from h5feed_server.pipeline.seeding import SampleSeeds
from h5feed_server.pipeline.select import Select
from h5feed_server.pipeline.stage import Sample
from h5feed_server.pipeline.user_function import Misfit, UserFunction, sample_error, what_happened
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.samples import Samples
from h5feed_server.usage import meter

_ASSUMED_SIZE = 1 << 20
_MADE_AGAIN = 4


class RecordMaker:
    """Makes one dataset's records in one worker, for all of that dataset's clients."""

    def __init__(
        self, plan: DatasetPlan, prepare: UserFunction | None, ledger: Ledger | None
    ) -> None:
        assert plan.records
        self.prepare, self.ledger = prepare, ledger
        self.typical_size, self.latest_size = _ASSUMED_SIZE, 0
        self._catalog, self._keys = plan.catalog, plan.records
        self._decoders = {f.name: ImageDecoder(f) for f in plan.catalog.fields if f.image}
        self._files_noted = False

    def open_ledger(self, source: Select, path_of: Callable[[str], str]) -> None:
        """Goes on with the results that are kept, unless any may differ if it were made now."""
        prepare = self._catalog.prepare
        assert self.prepare and prepare
        snapshot, given = self.prepare.take_snapshot(), (prepare.arguments, prepare.pickled)
        key = digest([snapshot.digest, snapshot.libraries, prepare.target, given])
        ledger = Ledger(path_of(key), key)
        if not (ledger.edition and are_unchanged(ledger.files) and self._agrees(ledger, source)):
            ledger.begin_edition()
        self.ledger = ledger

    def records(
        self, source: Select, samples: Samples, numbers: Indices, wanted: Indices
    ) -> Iterator[tuple[int, Bytes]]:
        """Those that are `wanted` among the samples' `numbers`, each with its number."""
        known, first = np.unique(numbers, return_index=True)
        positions = np.sort(first[known.searchsorted(wanted)])
        owners, frames = np.divmod(positions, len(self._keys.frames) or 1)
        owners, places = np.unique(owners, return_inverse=True)
        samples, wanted, latest = samples.take(owners), numbers[positions], -1
        inputs, seeds = source.each(samples), SampleSeeds(self._keys.seeds(wanted))
        segments = broadcast(self._keys.segments.of(wanted), len(wanted))
        within = wanted - self._keys.segments.first[segments]
        table = np.stack([wanted, places, frames, segments, within], axis=1).tolist()
        for position, (number, at, frame, segment, within) in enumerate(table):
            if at != latest:
                stored, latest = next(inputs), at
            sample = (
                {key: stored[key][frame] for key in self._decoders} if self._keys.frames else stored
            )
            if self.prepare:
                self.prepare.activate()
            meter.progress[meter.SAMPLE] = samples.index[at] + 1
            try:
                self._decode(sample, samples, at)
                record = self._prepared(sample, seeds, position, samples, at)
            finally:
                meter.progress[meter.SAMPLE] = 0
            if self.ledger:
                self.ledger.note_result(self._keys.segments.digests[segment], within, record)
            self.typical_size += (len(record) - self.typical_size) // 4
            self.latest_size = len(record)
            yield number, record

    def stacked(self, frames: list[Sample], samples: Samples, at: int) -> Sample:
        """One sample's images, from the records of its frames."""
        images = {}
        for name in self._decoders:
            with self._naming(name, samples, at):
                images[name] = stacked_frames([frame[name] for frame in frames])
        return images

    def _agrees(self, ledger: Ledger, source: Select) -> bool:
        """Makes a few of the results again, which notices what no list of files can."""
        segments = self._keys.segments
        known = [
            (int(segments.first[segment]) + number, checksum)
            for segment, inputs in enumerate(segments.digests)
            for number, checksum in ledger.checksums.get(inputs, {}).items()
        ]
        saved = dict(known[:: len(known) // _MADE_AGAIN + 1])
        numbers = np.array(list(saved), np.int64)
        made = self.records(source, self._keys.samples_of(self._catalog, numbers), numbers, numbers)
        try:
            return not saved or all(checksum_of(record) == saved[number] for number, record in made)
        except DataError:
            return False

    def _decode(self, sample: Sample, samples: Samples, at: int) -> None:
        began = time.perf_counter()
        for name, decoder in self._decoders.items():
            with self._naming(name, samples, at):
                pixels = decoder.pixels(sample[name])
            # Pillow's array cannot be written to, and prepare may change its sample.
            sample[name] = np.require(pixels, requirements="W") if self.prepare else pixels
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
            raise sample_error(self._catalog, samples, at, what, lasting=True) from None

    def _prepared(
        self, sample: Sample, seeds: SampleSeeds, position: int, samples: Samples, at: int
    ) -> Bytes:
        if not self.prepare:
            return record_of(sample)
        began, read = time.perf_counter(), dict[str, FileState]()
        try:
            self.prepare.reads = read if self.ledger else None
            result = self.prepare(sample, seeds, position)
            try:
                record = record_of(result)
            except Unstorable as error:
                raise Misfit(
                    f"returned {quoted(str(error) or 'its result')} in a form that cannot be kept; "
                    "return arrays, numbers and strings, in lists and in dicts with strings as keys"
                ) from None
        except (Exception, SystemExit) as error:
            what = f"prepare {what_happened(error)}"
            raise sample_error(self._catalog, samples, at, what, lasting=True) from None
        finally:
            meter.now.transform += time.perf_counter() - began
        if changed := self._note_files(self.prepare, read):
            raise DataError(
                f"{self._catalog.name}: prepare has read {printable(changed)}, which was changed "
                "while its results were served; restore it, or load the dataset anew by sending "
                "the daemon SIGHUP or by calling h5feed.open again"
            )
        return record

    def _note_files(self, prepare: UserFunction, read: dict[str, FileState]) -> str | None:
        """Gives one that has changed. The first time, all that its modules have read counts."""
        for path, state in read.items():
            prepare.files.setdefault(path, state)
        if not self.ledger:
            return None
        for path, state in (*(() if self._files_noted else prepare.files.items()), *read.items()):
            if not self.ledger.note_file(path, state):
                return path
        self._files_noted = True
        return None
