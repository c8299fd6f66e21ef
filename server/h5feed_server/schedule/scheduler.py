"""Takes each read through its stages: a slot, a turn, a worker, an answer.

A client's reads pass the first two in order, so its earliest is never starved by its later ones.
Whatever cannot go on is tried again whenever memory comes free. The work for a task does not grow
with its samples, chunks or fields: the dispatcher knows none of them.
"""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Callable

from h5feed_protocol.columns import ALIGNMENT
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Batch, Failure, Lease, Read
from h5feed_server.cache.extents import Extents, Grant, RoomWanted
from h5feed_server.cache.worker_cache import Lack, Pause
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.schedule import admission
from h5feed_server.schedule.actions import Action, EndWaits, Send
from h5feed_server.schedule.admission import Budget, MemoryNeeds
from h5feed_server.schedule.crashes import CrashLog
from h5feed_server.schedule.fair_queue import ClientQueue, FairQueue
from h5feed_server.schedule.leases import Leases
from h5feed_server.schedule.prefetch import prefetch_for
from h5feed_server.schedule.slots import SlotPool, slot_size
from h5feed_server.schedule.splitting import parts_of
from h5feed_server.schedule.stalls import Stalls
from h5feed_server.schedule.streams import (
    BatchPart,
    CatalogWork,
    PendingRead,
    ReadAhead,
    ReadState,
    Stream,
    Work,
)
from h5feed_server.workers import tasks

_STARVED_FOR = 1.0
_UNUSED_FOR = 10.0
_HEADROOM, _DECAY = 1.125, 0.99
"""A slot for a batch of unknown size is so much larger than the largest of late."""
_SIZING_SAMPLES = 1024
_SETBACKS = {Lack.CLAIM: 1, Lack.TIME: 2, Lack.ROOM: 4}
_MOST_SETBACKS = 16
"""From here on a part no longer pauses, and reads from the files what it lacks."""
_QUEUED = 2
_REST = 0.02
_ROOM, _SERVER = -1, -2
"""In place of a worker's seat: work waits for room in the cache, or for its server's share."""


class Scheduler:
    """The dispatcher's decisions. Its owner carries out and clears its `actions`."""

    def __init__(
        self, budget: Budget, workers: int, seats: int, most_slots: int, clock: Callable[[], float]
    ) -> None:
        self.actions: list[Action] = []
        self.streams: dict[int, Stream] = {}
        self.extents = Extents(budget.shared, workers, seats, clock)
        self.slots = SlotPool(budget.shared, most_slots, self.extents, self.actions)
        self._ahead: dict[ReadAhead, None] = {}
        self.leases = Leases(budget, self.extents, self.slots, self.actions, self._ahead)
        self.stalls = Stalls(workers)
        self._budget, self._workers, self._clock = budget, workers, clock
        self._queue: FairQueue[Work] = FairQueue()
        self._crashes = CrashLog()
        self._blocked: dict[Stream, None] = {}
        """The streams that wait for memory which others hold."""
        self._held: defaultdict[int, list[Work]] = defaultdict(list)
        """By what it waits for: a worker's seat, `_ROOM` or `_SERVER`."""

    # Events from clients.

    def open(self, dataset: int, spec: BatchSpec, needs: MemoryNeeds, maps_slots: bool) -> Stream:
        count = spec.start.batch_size or _SIZING_SAMPLES
        batch = spec.typical_size(spec.start.batch_size or 1)
        stream = Stream(
            number=next(tasks.numbers),
            dataset=dataset,
            spec=spec,
            needs=needs,
            maps_slots=maps_slots,
            prefetch=prefetch_for(spec, batch, self._workers, remote=not maps_slots),
            queue=ClientQueue(spec.plan.server),
            sample_bytes=spec.typical_size(count) / count,
            needs_leases=not spec.plan.records,
        )
        self.streams[stream.number] = stream
        self.slots.add(stream)
        self.leases.add(stream)
        cached = self.extents.datasets[dataset]
        cached.readers, cached.active_at = cached.readers + 1, self._clock()
        return stream

    def announce(self, stream: Stream, lease: Lease) -> None:
        if stream.spec.essential:
            admission.check_lease(stream, self.leases.announced(stream), lease)
            self.leases.announce(stream, lease)

    def read(self, stream: Stream, read: Read) -> None:
        admission.check_read(stream, read)
        if read.batches > 1 and not self.slots.has_room_for(stream, read.batches):
            raise ConfigError("there is no room for such a bundle; ask for its batches one by one")
        stream.arrivals += 1
        stream.reads[read.id] = pending = PendingRead(read, stream.arrivals)
        stream.pending_samples += read.count
        stream.active_at = self.extents.datasets[stream.dataset].active_at = self._clock()
        stream.without_slot.append(pending)
        self._advance(stream)

    def release(self, stream: Stream, free: tuple[int, ...], retired: tuple[int, ...] = ()) -> None:
        self.slots.release(stream, free, retired, self._clock())
        self._retry_blocked(stream)

    def cancel(self, stream: Stream) -> None:
        for pending in stream.reads.values():
            pending.state = ReadState.CANCELLED
        stream.reads, stream.pending_samples = {}, 0
        stream.without_slot.clear()
        self.leases.withdraw(stream)
        self._drop_waiting_work(stream)
        self._retry_blocked(stream)

    def close(self, stream: Stream) -> None:
        """The stream stays in `streams` until its last task has ended."""
        stream.closed = True
        self.slots.close_client(stream)
        self.extents.datasets[stream.dataset].readers -= 1
        self.cancel(stream)

    def add_catalog_work(self, work: CatalogWork) -> None:
        self._enqueue(work)

    # Events from workers and from the clock.

    @property
    def has_work(self) -> bool:
        return bool(self._queue or self._ahead)

    def next_work(self) -> Work | None:
        """Reading ahead gets only the time that nothing else wants."""
        while work := self._queue.pop() if self._queue else self._next_ahead():
            server = queue_of(work).server
            if isinstance(work, CatalogWork) and work.future.cancelled():
                continue
            if isinstance(work, BatchPart):
                if work.stream.without_slot:
                    self._advance(work.stream)
                if not self._screen(work):
                    continue
            if self.stalls.has_its_share(server):
                self._hold(work, _SERVER)
                continue
            self.stalls.running[server] += 1
            return work
        return None

    def task_for(self, work: Work) -> tasks.Task:
        if not isinstance(work, BatchPart):
            return work.task
        pending = work.pending
        assert pending.slot
        return tasks.BatchTask(
            work.source.number,
            work.window,
            pending.read,
            work.start,
            work.stop,
            pending.slot.number,
            pending.slot.new,
            work.portion,
            work.has_paused,
            work.setbacks < _MOST_SETBACKS,
            work.deaths,
        )

    def grant(self, work: Work, wanted: RoomWanted | int) -> Grant | bool | None:
        """Answers a worker that asks for memory in the middle of a task."""
        if isinstance(wanted, int):
            return self.extents.grow_table(wanted)
        assert not isinstance(work, CatalogWork)
        stream = work.source if isinstance(work, BatchPart) else work.stream
        needs = stream.needs
        if stream.queue.server in self.stalls.set_aside:
            return None
        window = work.window if isinstance(work, BatchPart) else work.task.window
        expected = needs.window_bytes if window and wanted.essential else sum(needs.total.values())
        request = stream.dataset, window, wanted, expected, needs.ahead
        grant = self.extents.grant(*request)
        if (
            not (grant or self.extents.is_draining)
            and wanted.essential
            and isinstance(work, BatchPart)
        ):
            # Doing without an essential block is far worse than doing without a lease in reserve.
            self.leases.revoke_spare(stream, self._clock())
            self.slots.close_free(before=math.inf)
            grant = self.extents.grant(*request)
        return grant

    def done(self, work: Work, done: tasks.Done, seat: int) -> None:
        queue = queue_of(work)
        self._left_worker(work)
        if done.usage.requests and not done.error and queue.server in self.stalls:
            self._end_stall(queue.server)
        if isinstance(work, ReadAhead):
            self._ahead_done(work, done.pause)
        elif isinstance(work, BatchPart):
            self._queue.learn(queue, done.usage)
            self._part_done(work, done)
        elif done.pause:
            self._enqueue(work, first=True)
        else:
            _resolve(work, done)
        self._task_ended(seat)

    def lost(self, work: Work, death: tasks.Death | None) -> None:
        """For work whose worker has died. `death` is None where this work was not the cause."""
        self._left_worker(work)
        if isinstance(work, ReadAhead):
            if death:  # The batches will meet the cause by themselves.
                self._ahead.pop(work, None)
            return
        if isinstance(work, BatchPart):
            self._end_trial(work, survived=False)
        if not (error := death and self._crashes.blame(work, death, self._clock())):
            self._enqueue(work, first=True)
        elif isinstance(work, BatchPart):
            self._part_done(work, tasks.Done(error=error))
        else:
            _resolve(work, tasks.Done(error=error))

    def vacated(self, seat: int) -> None:
        """Clears the claims and the pins of a worker that has been reaped."""
        self.extents.arena.table.end_task(seat)
        self._task_ended(seat)

    def tick(self) -> list[Stream]:
        """Returns the closed streams that have now ended."""
        now = self._clock()
        self._crashes.tick(now)
        self.extents.tick()
        self._review_stalls(now)
        self._wake(_ROOM)
        self.slots.close_free(before=now - (0 if self._blocked else _UNUSED_FOR))
        for stream, since in list(self.slots.starved.items())[:1]:
            if now - since > _STARVED_FOR:
                self._make_room(slot_size(self._size_of(stream, stream.without_slot[0])), now)
        self._retry_blocked()
        ended = []
        for stream in list(self.streams.values()):
            if stream.is_over:
                ended.append(self.streams.pop(stream.number))
                self.slots.remove(stream)
                self.leases.remove(stream)
            elif not self.slots.starved:
                self.leases.look_ahead(stream)
        return ended

    # A slot and a turn.

    def _advance(self, stream: Stream) -> None:
        reads, parts, queued = stream.without_slot, stream.without_turn, stream.queue.waiting
        while True:
            while parts and self._give_turn(parts[0]):
                stream.under_way += 1
                self._queue.push(stream.queue, parts.popleft())
            # A read gets its slot only shortly before a worker is free, so few slots go round.
            early = (
                reads and reads[0].state is ReadState.NEW and len(queued) + len(parts) >= _QUEUED
            )
            if not reads or early:
                stream.lacks_slot = False
                break
            busy = stream.queue.server in self.stalls.set_aside and (stream.under_way or parts)
            if busy or not self._give_slot(stream, reads[0]):
                stream.lacks_slot = True
                break
            reads.popleft()
        if stream in self.slots.starved or stream in self.leases.waiting:
            self._blocked[stream] = None

    def _retry_blocked(self, then: Stream | None = None) -> None:
        """Retries the streams that wait for memory, oldest first, and then the given one."""
        if self._blocked:
            blocked, self._blocked = self._blocked, {}
            for other in {**dict.fromkeys([*self.slots.starved, *self.leases.waiting]), **blocked}:
                self._advance(other)
        if then and (then.without_slot or then.without_turn):
            self._advance(then)

    def _give_slot(self, stream: Stream, pending: PendingRead) -> bool:
        """Returns False if the read must wait."""
        now, size = self._clock(), self._size_of(stream, pending)
        if slot_size(size) > self._budget.shared:
            try:
                admission.check_fit(stream.spec, pending.read.count, size, 0, self._budget)
            except ConfigError as error:
                self.slots.stop_waiting(stream)
                self._answer(stream, pending, Failure.of(error, pending.read.id))
                return True
        # Later batches may hold all of the client's slots, and it takes none before this one.
        outgrown = pending.state is ReadState.OUTGROWN
        owed = pending.state is not ReadState.NEW and pending is next(iter(stream.reads.values()))
        # A client that was promised this slot frees none until a further batch says otherwise.
        owed |= pending.read.id <= stream.promised and not (stream.under_way or stream.without_turn)
        pending.slot = self.slots.take(stream, size, owed, now)
        if not pending.slot and stream in self.slots.starved:
            self.leases.revoke_spare(stream, now)
            if owed and pending.state is not ReadState.NEW:
                self.slots.reclaim(slot_size(size))
            pending.slot = self.slots.take(stream, size, owed, now)
        if not pending.slot:
            return False
        parts = parts_of(stream, pending, size)
        pending.state, pending.unfinished_parts, pending.outcome = (
            ReadState.RUNNING,
            len(parts),
            None,
        )
        if outgrown:
            stream.without_turn.extendleft(parts)
        else:
            stream.without_turn.extend(parts)
        return True

    def _size_of(self, stream: Stream, pending: PendingRead) -> int:
        """Exact where the spec is uniform, and else a guess from earlier batches."""
        spec, count = stream.spec, pending.read.count
        if spec.uniform:
            return spec.typical_size(count)
        roomy = math.ceil(_HEADROOM * stream.sample_bytes * count)
        roomy += ALIGNMENT * (len(spec.column_names) + 8)
        return max(pending.known_size, min(roomy, self._budget.shared // 2))

    def _give_turn(self, part: BatchPart) -> bool:
        """Returns False if the part must wait. One that is made again has had its turn."""
        stream, lease = part.stream, part.lease
        if lease is None or not stream.spec.essential:
            return True
        if not part.pending.known_size:
            if not stream.needs_leases or stream.queue.server in self.stalls.set_aside:
                self.leases.pass_over(stream, lease)
            elif not self.leases.acquire(stream, lease, self._clock()):
                return False
        self.leases.enter(part)
        return True

    def _make_room(self, size: int, now: float) -> None:
        """For a client without any slot: takes back what trainers sit on, and then the leases."""
        self.slots.reclaim_delivered(size, before=now - _STARVED_FOR)
        for stream in self.streams.values():
            if size > self.extents.room:
                self.leases.revoke_all(stream)
                self._blocked[stream] = None

    def _drop_waiting_work(self, stream: Stream) -> None:
        """For a stream whose running reads have been cancelled, and whose leases have ended."""
        self.slots.stop_waiting(stream)
        while stream.without_turn:
            self._end_part(stream.without_turn.pop())
        for ahead in [ahead for ahead in self._ahead if ahead.stream is stream]:
            del self._ahead[ahead]
        self._wake(_SERVER)  # Its parts that are held there still have their slots.

    # A server that does not answer.

    def _review_stalls(self, now: float) -> None:
        for server in self.stalls.forgotten(now):
            self._end_stall(server)
        for server in self.stalls.overdue(now):
            streams = [stream for stream in self.streams.values() if stream.queue.server == server]
            if streams and self._keeps_others_waiting(server):
                self.stalls.put_aside(server, now)
                for stream in streams:
                    self._set_aside(stream)
                self.actions.append(EndWaits(server))

    def _keeps_others_waiting(self, server: str) -> bool:
        """Whether a client of a sound server, or of none, lacks memory that this one may hold."""
        queues = [stream.queue for stream in self.slots.starved]
        queues += map(queue_of, self._held.get(_ROOM, ()))
        if server not in self.stalls.set_aside:
            queues += (stream.queue for stream in self.leases.waiting)
        return any(queue.server not in self.stalls for queue in queues)

    def _set_aside(self, stream: Stream) -> None:
        """Begins its running reads anew. Their slots come back as their old parts end."""
        for number, pending in stream.reads.items():
            if pending.state is ReadState.RUNNING:
                pending.state = ReadState.CANCELLED
                stream.reads[number] = PendingRead(pending.read, pending.arrival, ReadState.PUT_OFF)
        reads = stream.reads.values()
        stream.without_slot = deque(read for read in reads if read.state is not ReadState.FAILED)
        self.leases.revoke_all(stream)
        self._drop_waiting_work(stream)
        self._blocked[stream] = None

    def _end_stall(self, server: str) -> None:
        self.stalls.end(server)
        self._wake(_SERVER)

    # A worker.

    def _enqueue(self, work: Work, first: bool = False) -> None:
        self._queue.push(queue_of(work), work, first)

    def _screen(self, part: BatchPart) -> bool:
        """Returns whether it may run. If not, it is ended, or held behind its suspect sample."""
        pending = part.pending
        if self._crashes and pending.state is ReadState.RUNNING:
            verdict = self._crashes.screen(part)
            if isinstance(verdict, bool):
                return verdict
            pending.state, pending.outcome = ReadState.FAILED, verdict
        if pending.state is ReadState.RUNNING:
            return True
        self._part_done(part, tasks.Done())
        return False

    def _hold(self, work: Work, reason: int) -> None:
        if isinstance(work, BatchPart):
            self._end_trial(work, survived=False)
        self._held[reason].append(work)

    def _wake(self, reason: int) -> None:
        for work in reversed(self._held.pop(reason, ())):
            self._enqueue(work, first=True)

    def _next_ahead(self) -> ReadAhead | None:
        for ahead in self._ahead:
            wanted = (ahead.has_more or not ahead.running) and self._clock() >= ahead.rests_until
            if wanted and not self.stalls.has_its_share(ahead.stream.queue.server):
                ahead.running += 1
                ahead.stream.reading_ahead += 1
                return ahead
        return None

    def _left_worker(self, work: Work) -> None:
        server = queue_of(work).server
        self.stalls.running[server] -= 1
        if self._held and server in self.stalls:
            self._wake(_SERVER)
        if isinstance(work, ReadAhead):
            work.running -= 1
            work.stream.reading_ahead -= 1

    def _task_ended(self, seat: int) -> None:
        if self._held or self.extents.is_draining:
            freed = self.extents.freed
            self.extents.drain()
            self._wake(seat)
            if self.extents.freed > freed or not self.extents.is_draining:
                self._wake(_ROOM)
        self._retry_blocked()

    def _end_trial(self, part: BatchPart, survived: bool) -> None:
        for held in self._crashes.end_trial(part, survived) if self._crashes else ():
            self._enqueue(held, first=True)

    def _ahead_done(self, ahead: ReadAhead, pause: Pause | None) -> None:
        if pause and pause.lack is Lack.TIME:
            ahead.has_more = True
        elif pause and pause.lack is Lack.ROOM and ahead.window:
            ahead.has_more, ahead.rests_until = False, self._clock() + _REST
        else:
            self._ahead.pop(ahead, None)

    def _paused(self, part: BatchPart, pause: Pause) -> None:
        stream = part.stream
        if pause.lack is Lack.TIME and not part.ahead:
            task = tasks.BatchTask(
                part.source.number, part.window, part.pending.read, part.start, part.stop
            )
            part.ahead = ReadAhead(part.source, task, has_more=True)
            self._ahead[part.ahead] = None
        part.setbacks += _SETBACKS[pause.lack] * (part.has_paused and pause.found <= part.found)
        # A first try counts an entry once for each sample in it, so no later count could match it.
        part.found = max(part.found, pause.found) if part.has_paused else 0
        part.has_paused = True
        stream.progress = part.found / max(pause.looked_for, part.found, 1)
        seat = self.extents.arena.table.seat_of(pause.busy) if pause.lack is Lack.CLAIM else None
        if pause.lack is Lack.ROOM or seat is not None:
            self._hold(part, _ROOM if seat is None else seat)
        else:
            self._end_trial(part, survived=False)
            self._enqueue(part, first=True)

    # An answer.

    def _part_done(self, part: BatchPart, done: tasks.Done) -> None:
        stream, pending = part.stream, part.pending
        if pending.state is ReadState.RUNNING:
            self.extents.datasets[part.source.dataset].active_at = self._clock()
            stream.needs_leases = done.needed_essential or not stream.spec.plan.records
            if done.pause:
                self._paused(part, done.pause)
                return
            stream.progress = 1.0
            if not part.has_paused:
                stream.sample_seconds = max(done.usage.busy / (part.stop - part.start), 1e-9)
            pending.state = ReadState.FAILED if done.error else ReadState.RUNNING
            pending.outcome = done.error or done.result
        self._end_trial(part, survived=done.usage.busy > 0 and not done.pause)
        stream.under_way -= 1
        self.leases.leave(part)
        if part.ahead:
            self._ahead.pop(part.ahead, None)
        self._end_part(part)
        self._retry_blocked(stream)

    def _end_part(self, part: BatchPart) -> None:
        """Answers the read once its last part has ended."""
        stream, pending = part.stream, part.pending
        pending.unfinished_parts -= 1
        if pending.unfinished_parts:
            return
        slot, read, now = pending.slot, pending.read, self._clock()
        assert slot
        if pending.state is not ReadState.RUNNING:
            self.slots.give_back(stream, slot, now)
            if pending.state is ReadState.FAILED:
                self._answer(stream, pending, Failure.of(pending.outcome, read.id))
            return
        layout, size = pending.outcome
        if not stream.spec.uniform and size <= self._budget.shared:
            stream.sample_bytes = max(_DECAY * stream.sample_bytes, size / read.count)
        if size > slot.size:  # A batch is a pure function, so it is simply made again.
            self.slots.give_back(stream, slot, now)
            pending.state, pending.known_size = ReadState.OUTGROWN, size
            bisect.insort(stream.without_slot, pending, key=lambda waiting: waiting.arrival)
            return
        lent = self.slots.deliver(stream, slot, now)
        # A pause within a bundle would cost the client its turn, where others wait for one.
        bundle = 1 if self.leases.waiting else self.slots.bundle_for(stream)
        stream.promised = 0 if stream.lacks_slot else next(reversed(stream.reads))
        batch = Batch(read.id, slot.number, layout, lent, stream.promised, bundle)
        self._answer(stream, pending, batch, size)

    def _answer(
        self, stream: Stream, pending: PendingRead, answer: Batch | Failure, size: int = 0
    ) -> None:
        read = pending.read
        del stream.reads[read.id]
        stream.pending_samples -= read.count
        stream.active_at = self._clock()
        self.actions.append(Send(stream.number, answer, size, read))


def queue_of(work: Work) -> ClientQueue[Work]:
    return work.queue if isinstance(work, CatalogWork) else work.stream.queue


def _resolve(work: CatalogWork, done: tasks.Done) -> None:
    if work.future.cancelled():
        return
    if done.error:
        work.future.set_exception(done.error)
    else:
        work.future.set_result(done.result)
