"""Takes each request through its stages: a slot, a turn, its blocks, a worker, an answer.

A client's requests pass the first three in order, so its earliest is never starved by its later
ones. Whatever cannot go on is tried again whenever memory comes free.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from h5feed_protocol.columns import ALIGNMENT
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.messages import Batch, Failure, Lease, Read
from h5feed_server.plan.recipe import Recipe
from h5feed_server.schedule import admission, holds
from h5feed_server.schedule.actions import Action, Send
from h5feed_server.schedule.cache import Cache
from h5feed_server.schedule.fills import Fills, FillWork
from h5feed_server.schedule.lanes import FairQueue, Lane
from h5feed_server.schedule.leases import Leases
from h5feed_server.schedule.parts import parts_of
from h5feed_server.schedule.prefetch import prefetch_for
from h5feed_server.schedule.slots import Slots, slot_size
from h5feed_server.schedule.streams import Job, Part, Stream, Use, Window
from h5feed_server.schedule.work import FATAL_KILLS, Chore, Work, fatal
from h5feed_server.workers import tasks

_BATCHES, _FILLS = 0, 1
_STARVED_FOR = 1.0
_UNUSED_FOR = 10.0
_HEADROOM = 1.25


class Scheduler:
    def __init__(
        self, budget: int, reserved: int, workers: int, most_slots: int, clock: Callable[[], float]
    ) -> None:
        """`budget` is for blocks and slots, and `reserved` is the rest of `memory`."""
        self.actions: list[Action] = []
        self.streams: dict[int, Stream] = {}
        self.cache = Cache(budget, self.actions)
        self.slots = Slots(budget, most_slots, self.cache, self.actions)
        self.leases = Leases(budget, reserved, self.cache, self.slots, self.actions)
        self._budget, self._reserved, self._workers, self._clock = budget, reserved, workers, clock
        self._fills = Fills(self.cache)
        self._queue: FairQueue[Work] = FairQueue()
        self._chores: Lane[Work] = Lane()
        self._blocked: dict[Stream, None] = {}
        """Those that wait for memory which others hold."""

    # Events from clients.

    def open(self, dataset: int, recipe: Recipe, lends: bool) -> Stream:
        """Raises ConfigError where the client's batches or windows can never fit."""
        start, planned = recipe.start, recipe.planned
        count, sample = start.batch_size or 1, admission.sample_bytes(recipe)
        batch = math.ceil(count * sample) if recipe.staged else recipe.typical_size(count)
        window = planned.window_bytes(start.plan, recipe.cached) if start.shuffle else 0
        if start.batch_size:
            admission.check_fit(recipe, count, batch, window, self._budget, self._reserved)
        images = {source: self.cache.image(planned.blocks[source]) for source in recipe.cached}
        for image in images.values():
            image.streams += 1
        stream = Stream(
            next(tasks.numbers),
            dataset,
            recipe,
            images,
            lends,
            prefetch_for(recipe, batch, self._workers, remote=not lends),
            max(batch, 1),
            window,
            sample,
            recipe.sample_weight(),
        )
        self.streams[stream.number] = stream
        self._divide()
        return stream

    def announce(self, stream: Stream, lease: Lease) -> None:
        if not stream.images:
            return
        admission.check_lease(stream, lease)
        ranges = stream.dataset, hash((lease.starts.tobytes(), lease.stops.tobytes()))
        stream.windows[lease.number] = Window(lease.epoch, ranges, lease.starts, lease.stops)
        self.leases.look_ahead(stream)

    def read(self, stream: Stream, read: Read) -> None:
        admission.check_read(stream, read)
        if read.batches > 1 and not self.slots.has_room_for(stream, read.batches):
            raise ConfigError("there is no room for such a bundle; ask for its batches one by one")
        stream.jobs[read.id] = job = Job(read)
        stream.pending += read.count
        stream.active_at = self._clock()
        stream.waiting.append(job)
        self._advance(stream)

    def release(self, stream: Stream, free: tuple[int, ...], retired: tuple[int, ...] = ()) -> None:
        for number in (*retired, *free):
            slot = stream.slots.get(number)
            if slot and slot.use in (Use.LENT, Use.PASSING):
                if number in retired:
                    self.slots.close(stream, slot)
                else:
                    self.slots.give_back(stream, slot, self._clock())
        self._stir(stream)

    def cancel(self, stream: Stream) -> None:
        for job in stream.jobs.values():
            job.cancelled = True
        stream.jobs, stream.pending = {}, 0
        stream.waiting.clear()
        self.slots.starved.pop(stream, None)
        while stream.parts:
            self._end_part(stream.parts.pop())
        self.leases.revoke_all(stream, self._clock())
        stream.windows.clear()
        self._stir(stream)

    def close(self, stream: Stream) -> None:
        """The stream stays in `streams` until its last task has ended."""
        stream.closed, stream.free = True, []
        for slot in [slot for slot in stream.slots.values() if slot.use is not Use.FILLING]:
            self.slots.close(stream, slot)
        for image in stream.images.values():
            image.streams -= 1
        self._divide()
        self.cancel(stream)

    def add_chore(self, chore: Chore) -> None:
        self._queue.push(self._chores, _FILLS, chore)

    # Events from workers and from the clock.

    def next_work(self) -> Work | None:
        """Decoding ahead gets only the time that nothing else wants."""
        while self._queue or self._decode_ahead():
            work = self._queue.pop()
            if isinstance(work, Part) and (work.job.cancelled or work.job.error):
                self._finish_part(work)
            elif not (isinstance(work, Chore) and work.future.cancelled()):
                return work
        return None

    def task_for(self, work: Work) -> tuple[tasks.Task, float]:
        """What to send, and how many seconds it may take."""
        lane, queue = self._lane_of(work)
        if not isinstance(work, Part):
            return work.task, lane.seconds[queue]
        stream, job = work.stream, work.job
        assert job.slot
        task = tasks.Gather(
            stream.number,
            job.slot.number,
            job.read,
            work.start,
            work.stop,
            work.share,
            work.shares,
            {source: image.table for source, image in stream.images.items()},
            work.absent,
            self.cache.frames.arena_size,
            job.slot.new,
            work.kills > 0,
        )
        return task, lane.seconds[queue]

    def done(self, work: Work, done: tasks.Done) -> None:
        lane, queue = self._lane_of(work)
        lane.learn(queue, done.busy)
        if isinstance(work, Part):
            work.stream.sample_seconds = max(done.busy / (work.stop - work.start), 1e-9)
            work.job.result = done.result or work.job.result
            work.job.error = work.job.error or done.error
            self._finish_part(work)
        elif isinstance(work, FillWork):
            for part in self._fills.finish(work, not done.error, self._clock()):
                self._enqueue(part)
            self._stir(work.stream)
        elif work.future.cancelled():
            pass
        elif done.error:
            work.future.set_exception(done.error)
        else:
            work.future.set_result(done.result)

    def lost(self, work: Work, death: tasks.Death | None) -> None:
        work.kills += death is not None
        if death and work.kills >= FATAL_KILLS:
            self.done(work, tasks.Done(error=fatal(work, death)))
        else:
            self._queue.push(*self._lane_of(work), work, first=True)

    def tick(self) -> list[Stream]:
        """Returns the closed streams that have now ended."""
        now, ended = self._clock(), []
        self.cache.forgive(now)
        for stream in list(self.streams.values()):
            self.slots.close_free(stream, before=now - (0 if self._blocked else _UNUSED_FOR))
            if stream.closed and not (stream.under_way or stream.tasks):
                ended.append(self.streams.pop(stream.number))
        for stream, since in list(self.slots.starved.items())[:1]:
            if now - since > _STARVED_FOR:
                self._make_room(slot_size(stream.waiting[0].size), now)
        self._stir()
        for stream in self.streams.values():
            if not self.slots.starved:
                self.leases.look_ahead(stream)
        return ended

    # The stages.

    def _advance(self, stream: Stream) -> None:
        while stream.waiting and self._give_slot(stream, stream.waiting[0]):
            stream.waiting.popleft()
        while stream.parts and self._give_blocks(stream.parts[0]):
            stream.parts.popleft()
        if stream in self.slots.starved or stream in self.leases.queue:
            self._blocked[stream] = None

    def _stir(self, stream: Stream | None = None) -> None:
        """Something has come free. Those who were waiting for it go first."""
        if self._blocked:
            blocked, self._blocked = self._blocked, {}
            for other in {**dict.fromkeys([*self.slots.starved, *self.leases.queue]), **blocked}:
                self._advance(other)
        if stream and (stream.waiting or stream.parts):
            self._advance(stream)

    def _give_slot(self, stream: Stream, job: Job) -> bool:
        recipe, count, now = stream.recipe, job.read.count, self._clock()
        job.size = job.size or self._expected_size(stream, job)
        if slot_size(job.size) > self._budget:
            try:
                admission.check_fit(recipe, count, job.size, 0, self._budget, self._reserved)
            except ConfigError as error:
                job.error = error
                self._answer(stream, job)
                return True
        job.slot = self.slots.take(stream, job.size, job.repeated, now)
        if not job.slot and stream in self.slots.starved:
            self.leases.revoke_spare(stream, now)
            job.slot = self.slots.take(stream, job.size, job.repeated, now)
        if not job.slot:
            return False
        stream.slotted = max(stream.slotted, job.read.id)
        parts = parts_of(stream, job)
        job.unfinished = len(parts)
        if job.repeated:
            stream.parts.extendleft(parts)
        else:
            stream.parts.extend(parts)
        return True

    def _expected_size(self, stream: Stream, job: Job) -> int:
        """Exact for a sized recipe."""
        recipe, count = stream.recipe, job.read.count
        if not recipe.staged:
            return recipe.layout(count, job.samples(recipe) if recipe.ragged else None).size
        if recipe.sized:
            return recipe.transformed(count).size
        least = math.ceil(admission.sample_bytes(recipe) * count)
        roomy = math.ceil(stream.sample_bytes * count) + ALIGNMENT * (len(recipe.infos) + 8)
        return max(least, min(roomy, self._budget // 2))

    def _give_blocks(self, part: Part) -> bool:
        stream = part.stream
        if stream.images:
            now = self._clock()
            if part.lease is not None and part.lease != stream.current and not part.job.repeated:
                if not self.leases.acquire(stream, part.lease, now):
                    return False
                self.leases.look_ahead(stream)
            works = holds.hold(part, self.cache, self._fills, not self._blocked, now)
            if works is None:
                return False
            for work in works:
                self._queue.push(stream.lane, _FILLS, work)
        stream.under_way += 1
        if not part.awaited:
            self._enqueue(part)
        return True

    def _enqueue(self, part: Part) -> None:
        holds.settle(part)
        self._queue.push(part.stream.lane, _BATCHES, part)

    def _finish_part(self, part: Part) -> None:
        holds.release(part, self._clock())
        part.stream.under_way -= 1
        self._end_part(part)
        self._stir(part.stream)

    def _end_part(self, part: Part) -> None:
        stream, job = part.stream, part.job
        job.unfinished -= 1
        if job.unfinished:
            return
        slot, now = job.slot, self._clock()
        assert slot
        if not (job.cancelled or job.error) and job.result[1] <= slot.size:
            slot.new = False
            layout, size = job.result
            lent = self.slots.deliver(stream, slot, now)
            # A pause within a bundle would cost the client its turn, where others wait for one.
            bundle = 1 if self.leases.queue else self.slots.bundle_for(stream)
            batch = Batch(job.read.id, slot.number, layout, lent, stream.slotted, bundle)
            self._answer(stream, job, batch, size)
            return
        self.slots.give_back(stream, slot, now)
        if job.cancelled:
            return
        if job.error:
            self._answer(stream, job)
            return
        # A batch is a pure function, so one that outgrew its slot is simply made again.
        job.size, job.repeated = job.result[1], True
        stream.sample_bytes = max(stream.sample_bytes, _HEADROOM * job.size / job.read.count)
        stream.waiting.appendleft(job)

    def _answer(self, stream: Stream, job: Job, batch: Batch | None = None, size: int = 0) -> None:
        del stream.jobs[job.read.id]
        stream.pending -= job.read.count
        stream.active_at = self._clock()
        answer = batch or Failure.of(job.error or DataError(), job.read.id)
        self.actions.append(Send(stream.number, answer, size, job.read.count, job.read.batches))

    def _decode_ahead(self) -> bool:
        for window, stream in self.leases.leased.items():
            if window.unfilled:
                for work in self._fills.ahead(stream, window, self._clock()):
                    self._queue.push(stream.lane, _FILLS, work)
                if self._queue:
                    return True
        return False

    def _make_room(self, size: int, now: float) -> None:
        """For a client without any slot: takes back what trainers sit on, and then the leases."""
        for stream in self.streams.values():
            for slot in list(stream.slots.values()):
                delivered = slot.use in (Use.LENT, Use.PASSING) and now - slot.since > _STARVED_FOR
                if delivered and size > self.cache.room:
                    self.slots.close(stream, slot)
        for stream in self.streams.values():
            if size > self.cache.room:
                self.leases.revoke_all(stream, now)
                self._blocked[stream] = None

    def _divide(self) -> None:
        self.slots.divide([stream for stream in self.streams.values() if not stream.closed])

    def _lane_of(self, work: Work) -> tuple[Lane[Work], int]:
        if isinstance(work, Chore):
            return self._chores, _FILLS
        return work.stream.lane, _BATCHES if isinstance(work, Part) else _FILLS
