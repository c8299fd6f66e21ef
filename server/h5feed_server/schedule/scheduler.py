"""Takes each read through its stages: a slot, a turn, its blocks, a worker, an answer.

A client's reads pass the first three in order, so its earliest is never starved by its later ones.
Whatever cannot go on is tried again whenever memory comes free.
"""

import math
from collections.abc import Callable

from h5feed_protocol.columns import ALIGNMENT
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.messages import Batch, Failure, Lease, Read
from h5feed_server.blocks.record_table import RecordsMade, RecordTable
from h5feed_server.blocks.table import BlockTable
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.plan.tiers import Tier
from h5feed_server.schedule import admission
from h5feed_server.schedule.actions import Action, Discard, Send
from h5feed_server.schedule.admission import Budget
from h5feed_server.schedule.crashes import CrashLog
from h5feed_server.schedule.fair_queue import FairQueue
from h5feed_server.schedule.leases import Leases
from h5feed_server.schedule.part_blocks import BlockPinner, PartBlocks
from h5feed_server.schedule.part_records import RecordPinner
from h5feed_server.schedule.prefetch import prefetch_for
from h5feed_server.schedule.production import ProduceWork, Production
from h5feed_server.schedule.slots import SlotPool, slot_size
from h5feed_server.schedule.splitting import parts_of
from h5feed_server.schedule.streams import BatchPart, PendingRead, Stream
from h5feed_server.schedule.work import CatalogWork, Work, queue_of
from h5feed_server.workers import tasks

_STARVED_FOR = 1.0
_UNUSED_FOR = 10.0
_HEADROOM = 1.125
_SIZING_SAMPLES = 1024


class Scheduler:
    """The dispatcher's decisions. Its owner carries out and clears its `actions`."""

    def __init__(
        self, budget: Budget, workers: int, most_slots: int, clock: Callable[[], float]
    ) -> None:
        self.actions: list[Action] = []
        self.streams: dict[int, Stream] = {}
        self.table = BlockTable(budget.shared, clock, lambda *at: self.actions.append(Discard(*at)))
        self.slots = SlotPool(budget.shared, most_slots, self.table, self.actions)
        self.leases = Leases(budget.shared, budget.total, self.table, self.slots, self.actions)
        self._production = Production(self.table, self.actions)
        self.pinner = BlockPinner(self.table, self._production)
        self.records = RecordTable(budget.shared, self.table, clock)
        self._record_pinner = RecordPinner(self.records)
        self._budget, self._workers, self._clock = budget, workers, clock
        self._queue: FairQueue[Work] = FairQueue()
        self._crashes = CrashLog()
        self._blocked: dict[Stream, None] = {}
        """The streams that wait for memory which others hold."""

    # Events from clients.

    def open(self, dataset: int, spec: BatchSpec, maps_slots: bool) -> Stream:
        """Raises ConfigError where the client's batches or shuffle windows can never fit."""
        start, count = spec.start, spec.start.batch_size or 1
        batch = spec.typical_size(count)
        window = 0
        if start.shuffle:
            window = spec.plan.window_bytes(start.plan, spec.kept, partitions=start.partitions)
        if start.batch_size:
            admission.check_fit(spec, count, batch, window, self._budget)
        kept = self.table.add_dataset(dataset, spec.plan.kept)
        stream = Stream(
            number=next(tasks.numbers),
            dataset=dataset,
            spec=spec,
            blocks={source: kept[source] for source in spec.kept},
            maps_slots=maps_slots,
            prefetch=prefetch_for(spec, batch, self._workers, remote=not maps_slots),
            window_bytes=window,
            records=self.records.add_reader(dataset),
            sample_weight=spec.sample_weight(),
            sample_bytes=batch / count
            if start.batch_size
            else spec.typical_size(_SIZING_SAMPLES) / _SIZING_SAMPLES,
        )
        self.streams[stream.number] = stream
        self.slots.add(stream)
        self.leases.add(stream)
        for blocks in stream.blocks.values():
            self.table.add_reader(blocks)
        return stream

    def announce(self, stream: Stream, lease: Lease) -> None:
        if stream.blocks:
            admission.check_lease(stream, self.leases.announced(stream), lease)
            self.leases.announce(stream, lease)

    def read(self, stream: Stream, read: Read) -> None:
        admission.check_read(stream, read)
        if read.batches > 1 and not self.slots.has_room_for(stream, read.batches):
            raise ConfigError("there is no room for such a bundle; ask for its batches one by one")
        stream.reads[read.id] = pending = PendingRead(read)
        stream.pending_samples += read.count
        stream.active_at = self._clock()
        stream.without_slot.append(pending)
        self._advance(stream)

    def release(self, stream: Stream, free: tuple[int, ...], retired: tuple[int, ...] = ()) -> None:
        self.slots.release(stream, free, retired, self._clock())
        self._retry_blocked(stream)

    def cancel(self, stream: Stream) -> None:
        for pending in stream.reads.values():
            pending.cancelled = True
        stream.reads, stream.pending_samples = {}, 0
        stream.without_slot.clear()
        self.slots.stop_waiting(stream)
        while stream.without_blocks:
            self._end_part(stream.without_blocks.pop())
        self.leases.withdraw(stream)
        self._retry_blocked(stream)

    def close(self, stream: Stream) -> None:
        """The stream stays in `streams` until its last task has ended."""
        stream.closed = True
        self.slots.close_client(stream)
        self.records.remove_reader(stream.records)
        for blocks in stream.blocks.values():
            self.table.remove_reader(blocks)
        self.cancel(stream)

    def add_catalog_work(self, work: CatalogWork) -> None:
        self._enqueue(work)

    # Events from workers and from the clock.

    def next_work(self) -> Work | None:
        """Producing blocks ahead gets only the time that nothing else wants."""
        while self._queue or self._produce_ahead():
            work = self._queue.pop()
            if isinstance(work, BatchPart):
                if self._may_run(work) and self._has_records(work):
                    return work
            elif not (isinstance(work, CatalogWork) and work.future.cancelled()):
                return work
        return None

    def task_for(self, work: Work) -> tuple[tasks.Task, float]:
        """What to send, and how many seconds it may take."""
        queue, priority = queue_of(work)
        if not isinstance(work, BatchPart):
            return work.task, queue.seconds[priority]
        slot = work.pending.slot
        assert slot
        task = tasks.GatherTask(
            spec=work.stream.number,
            slot=slot.number,
            read=work.pending.read,
            start=work.start,
            stop=work.stop,
            portion=work.portion,
            absent=work.blocks.absent if work.blocks else {},
            leased=work.blocks.leased if work.blocks else {},
            records=work.records.places if work.records else None,
            new_slot=slot.new,
            suspect=work.deaths > 0,
        )
        return task, queue.seconds[priority]

    def done(self, work: Work, done: tasks.Done) -> None:
        self._queue.learn(*queue_of(work), done.usage.busy)
        if isinstance(work, BatchPart):
            self._part_done(work, done)
        elif isinstance(work, ProduceWork):
            for part in self._production.finish(work, intact=bool(done.result)):
                self._enqueue_part(part)
            self._retry_blocked(work.stream)
        elif work.future.cancelled():
            pass
        elif done.error:
            work.future.set_exception(done.error)
        else:
            work.future.set_result(done.result)

    def lost(self, work: Work, death: tasks.Death | None) -> None:
        """For work whose worker has died. `death` is None where this work was not the cause."""
        if isinstance(work, BatchPart):
            self._end_trial(work, survived=False)
            if not (work.records and work.records.complete):
                self._release_records(work)
        if death and (error := self._crashes.blame(work, death, self._clock())):
            self.done(work, tasks.Done(error=error))
        else:
            self._enqueue(work, first=True)

    def tick(self) -> list[Stream]:
        """Returns the closed streams that have now ended."""
        now = self._clock()
        self._crashes.tick(now)
        if self._blocked:
            self.table.release_whole_pins()
        self.table.tick()
        self.slots.close_free(before=now - (0 if self._blocked else _UNUSED_FOR))
        for stream, since in list(self.slots.starved.items())[:1]:
            if now - since > _STARVED_FOR:
                self._make_room(slot_size(stream.without_slot[0].size), now)
        self._retry_blocked()
        ended = []
        for stream in list(self.streams.values()):
            if stream.closed and not (stream.under_way or self._production.has_tasks_for(stream)):
                ended.append(self.streams.pop(stream.number))
                self.slots.remove(stream)
                self.leases.remove(stream)
            elif not self.slots.starved:
                self.leases.look_ahead(stream)
        return ended

    # The stages.

    def _advance(self, stream: Stream) -> None:
        while stream.without_slot and self._give_slot(stream, stream.without_slot[0]):
            stream.without_slot.popleft()
        while stream.without_blocks and self._give_blocks(stream.without_blocks[0]):
            stream.without_blocks.popleft()
        if stream in self.slots.starved or stream in self.leases.waiting:
            self._blocked[stream] = None

    def _retry_blocked(self, then: Stream | None = None) -> None:
        """Retries the streams that wait for memory, oldest first, and then the given one."""
        if self._blocked:
            blocked, self._blocked = self._blocked, {}
            for other in {**dict.fromkeys([*self.slots.starved, *self.leases.waiting]), **blocked}:
                self._advance(other)
        if then and (then.without_slot or then.without_blocks):
            self._advance(then)

    def _give_slot(self, stream: Stream, pending: PendingRead) -> bool:
        """Returns False if the read must wait."""
        now = self._clock()
        if not (pending.size and (stream.spec.sized or pending.outgrew_slot)):
            pending.size = self._expected_size(stream, pending)
        if slot_size(pending.size) > self._budget.shared:
            try:
                admission.check_fit(stream.spec, pending.read.count, pending.size, 0, self._budget)
            except ConfigError as error:
                pending.error = error
                self._answer(stream, pending)
                return True
        pending.slot = self.slots.take(stream, pending.size, pending.outgrew_slot, now)
        if not pending.slot and stream in self.slots.starved:
            self.leases.revoke_spare(stream, now)
            pending.slot = self.slots.take(stream, pending.size, pending.outgrew_slot, now)
        if not pending.slot:
            return False
        stream.last_with_slot = max(stream.last_with_slot, pending.read.id)
        parts = parts_of(stream, pending)
        pending.unfinished_parts = len(parts)
        if pending.outgrew_slot:
            stream.without_blocks.extendleft(parts)
        else:
            stream.without_blocks.extend(parts)
        return True

    def _expected_size(self, stream: Stream, pending: PendingRead) -> int:
        """Exact where the spec is `sized`, and else a guess from earlier batches."""
        spec, count = stream.spec, pending.read.count
        if spec.transformed:
            least = spec.result_layout(count).size if spec.sized else spec.typical_size(count)
        else:
            least = spec.gather_layout(
                count, pending.samples(spec) if spec.ragged else None
            ).layout.size
        if spec.sized:
            return least
        roomy = math.ceil(stream.sample_bytes * count) + ALIGNMENT * (len(spec.keys) + 8)
        return max(least, min(roomy, self._budget.shared // 2))

    def _give_blocks(self, part: BatchPart) -> bool:
        """Returns False if the part must wait."""
        stream = part.stream
        again = part.pending.outgrew_slot or part.losses
        if stream.blocks and not part.blocks and self._record_pinner.pin_if_complete(part):
            if part.lease is not None and not again:
                self.leases.pass_over(stream, part.lease)
        elif stream.blocks:
            now = self._clock()
            if not (part.lease is None or again or self.leases.acquire(stream, part.lease, now)):
                return False
            part.blocks = part.blocks or PartBlocks()
            works = self.pinner.pin(part, part.blocks, self.leases.pinned(stream, part.lease), now)
            if works is None:
                return False
            for work in works:
                self._enqueue(work)
        stream.under_way += 1
        if not self._production.is_waiting(part):
            self._enqueue_part(part)
        return True

    def _enqueue_part(self, part: BatchPart) -> None:
        if part.blocks:
            self.pinner.note_failures(part, part.blocks)
        self._enqueue(part)

    def _enqueue(self, work: Work, first: bool = False) -> None:
        self._queue.push(*queue_of(work), work, first)

    def _may_run(self, part: BatchPart) -> bool:
        """A part that may not is ended here, or else held until its suspect sample is cleared."""
        pending = part.pending
        if self._crashes and not (pending.cancelled or pending.error):
            verdict = self._crashes.screen(part)
            if isinstance(verdict, bool):
                return verdict
            pending.error = verdict
        if pending.cancelled or pending.error:
            self._release_part(part)
            self._end_part(part)
            self._retry_blocked(part.stream)
            return False
        return True

    def _has_records(self, part: BatchPart) -> bool:
        """A part that needs a record which a worker is making is held until that task ends."""
        if self._record_pinner.claim(part):
            return True
        self._end_trial(part, survived=False)
        return False

    def _release_records(self, part: BatchPart, made: RecordsMade | None = None) -> None:
        for held in reversed(self._record_pinner.release(part, made)):
            self._enqueue(held, first=True)

    def _end_trial(self, part: BatchPart, survived: bool) -> None:
        for held in self._crashes.end_trial(part, survived) if self._crashes else ():
            self._enqueue(held, first=True)

    def _part_done(self, part: BatchPart, done: tasks.Done) -> None:
        stream, pending = part.stream, part.pending
        self._end_trial(part, survived=True)
        self._release_part(part, done.records)
        if done.lost_blocks and not pending.cancelled:
            for blocks in stream.blocks.values():
                if blocks.kept.tier is Tier.DISK:
                    self.table.forget_on_disk(blocks)
            part.losses += 1
            stream.without_blocks.appendleft(part)
        else:
            stream.sample_seconds = max(done.usage.busy / (part.stop - part.start), 1e-9)
            pending.result = done.result or pending.result
            pending.error = pending.error or done.error
            self._end_part(part)
        self._retry_blocked(stream)

    def _release_part(self, part: BatchPart, made: RecordsMade | None = None) -> None:
        if part.records:
            self._release_records(part, made)
        if part.blocks:
            self.pinner.release(part.blocks)
        part.blocks = None
        part.stream.under_way -= 1

    def _end_part(self, part: BatchPart) -> None:
        """Answers the read once its last part has ended."""
        stream, pending = part.stream, part.pending
        pending.unfinished_parts -= 1
        if pending.unfinished_parts:
            return
        slot, now = pending.slot, self._clock()
        assert slot
        if not (pending.cancelled or pending.error) and pending.result[1] <= slot.size:
            layout, size = pending.result
            if not stream.spec.sized:
                stream.sample_bytes = max(stream.sample_bytes, size / pending.read.count)
            lent = self.slots.deliver(stream, slot, now)
            # A pause within a bundle would cost the client its turn, where others wait for one.
            bundle = 1 if self.leases.waiting else self.slots.bundle_for(stream)
            batch = Batch(pending.read.id, slot.number, layout, lent, stream.last_with_slot, bundle)
            self._answer(stream, pending, batch, size)
            return
        self.slots.give_back(stream, slot, now)
        if pending.cancelled:
            return
        if pending.error:
            self._answer(stream, pending)
            return
        # A batch is a pure function, so one that outgrew its slot is simply made again.
        needed = pending.result[1]
        stream.sample_bytes = max(stream.sample_bytes, _HEADROOM * needed / pending.read.count)
        pending.size, pending.outgrew_slot = max(needed, self._expected_size(stream, pending)), True
        stream.without_slot.appendleft(pending)

    def _answer(
        self, stream: Stream, pending: PendingRead, batch: Batch | None = None, size: int = 0
    ) -> None:
        read = pending.read
        del stream.reads[read.id]
        stream.pending_samples -= read.count
        stream.active_at = self._clock()
        answer = batch or Failure.of(pending.error or DataError(), read.id)
        self.actions.append(Send(stream.number, answer, size, read.count, read.batches))

    def _produce_ahead(self) -> bool:
        """Returns whether it has queued any work."""
        while not self._queue and (wanted := self.leases.next_unproduced()):
            for work in self._production.start(*wanted):
                self._enqueue(work)
        return bool(self._queue)

    def _make_room(self, size: int, now: float) -> None:
        """For a client without any slot: takes back what trainers sit on, and then the leases."""
        self.slots.reclaim_delivered(size, before=now - _STARVED_FOR)
        for stream in self.streams.values():
            if size > self.table.room:
                self.leases.revoke_all(stream)
                self._blocked[stream] = None
