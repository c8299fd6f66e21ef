"""Which shuffle windows have room set aside for their blocks, which nothing then evicts.

A client leases its current shuffle window and, where there is room, its next. Where the current
ones do not fit together, clients take turns by whole windows. Dividing the room batch by batch
instead would produce every block again for nearly every batch.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from h5feed_protocol.messages import Lease, Notice
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import size
from h5feed_server.cache.extents import Extents
from h5feed_server.config.sizes import setting
from h5feed_server.schedule.actions import Action, ForgetWindow, Send
from h5feed_server.schedule.admission import Budget, MemoryNeeds
from h5feed_server.schedule.slots import SlotPool
from h5feed_server.schedule.streams import BatchPart, ReadAhead, Stream
from h5feed_server.workers import tasks

IDLE_AFTER, IDLE_IN_ONE_PROCESS = 3.0, 0.1
"""Seconds after which a client that takes no batches loses its turn to one that waits.

Where both are in one process, the one that waits is most likely why the other takes none.
"""
_PATIENCE = 1.0


@dataclass(eq=False, slots=True)
class ShuffleWindow:
    """Ranges of samples that a client has announced that it will mix."""

    epoch: int
    signature: Hashable
    """Equal for the same ranges of the same sources."""
    starts: Indices
    stops: Indices

    def is_twin_of(self, other: "ShuffleWindow") -> bool:
        """The ranks of one job announce twins, and take their turn together."""
        return (self.epoch, self.signature) == (other.epoch, other.signature)


@dataclass(eq=False, slots=True)
class _Lease:
    """The room of all leased shuffle windows that have one signature."""

    signature: Hashable
    number: int
    needs: MemoryNeeds
    holders: list[Stream]
    ahead: ReadAhead
    parts: int = 0
    """Those under way. They keep the room after their client has moved on."""


@dataclass(eq=False, slots=True)
class _ClientWindows:
    """What one client has announced."""

    announced: dict[int, ShuffleWindow] = field(default_factory=dict)
    current: int | None = None
    """The number of the shuffle window that it has its turn with."""
    warned: bool = False


class Leases:
    """The shuffle windows of all clients, and whose turn it is."""

    def __init__(
        self,
        budget: Budget,
        extents: Extents,
        slots: SlotPool,
        actions: list[Action],
        ahead: dict[ReadAhead, None],
    ) -> None:
        """It adds each leased shuffle window to `ahead`, for as long as the lease lasts."""
        self.leased: dict[ShuffleWindow, Stream] = {}
        self.waiting: dict[Stream, float] = {}
        """The streams that wait for a turn, in order, and since when."""
        self._budget, self._extents, self._slots = budget, extents, slots
        self._actions, self._ahead = actions, ahead
        self._clients: dict[Stream, _ClientWindows] = {}
        self._leases: dict[Hashable, _Lease] = {}
        self._entered: dict[BatchPart, _Lease] = {}

    def add(self, stream: Stream) -> None:
        self._clients[stream] = _ClientWindows()

    def remove(self, stream: Stream) -> None:
        del self._clients[stream]

    def announced(self, stream: Stream) -> dict[int, ShuffleWindow]:
        return self._clients[stream].announced

    def announce(self, stream: Stream, lease: Lease) -> None:
        ranges = hash((lease.starts.tobytes(), lease.stops.tobytes()))
        signature = stream.dataset, ranges, *stream.spec.essential, stream.needs.window_bytes
        window = ShuffleWindow(lease.epoch, signature, lease.starts, lease.stops)
        self.announced(stream)[lease.number] = window
        self.look_ahead(stream)

    def acquire(self, stream: Stream, number: int, now: float) -> bool:
        """Whether the client may read from this shuffle window now. It gives up earlier ones."""
        client = self._clients[stream]
        if client.current == number:
            return True
        self._forget_before(client, number)
        window = client.announced.get(number)
        if window and window not in self.leased and not self._take_turn(stream, window, now):
            self._warn_of_turns(stream)
            return False
        self.waiting.pop(stream, None)
        client.current = number
        self.look_ahead(stream)
        return True

    def pass_over(self, stream: Stream, number: int) -> None:
        """For a read that is not expected to need any block. It gives up earlier windows too."""
        client = self._clients[stream]
        if client.current != number:
            self._forget_before(client, number)
            self.waiting.pop(stream, None)
            client.current = None

    def enter(self, part: BatchPart) -> None:
        """Has a part count against its shuffle window, if that is leased, until it `leaves`."""
        window = None if part.lease is None else self.announced(part.stream).get(part.lease)
        if window and window in self.leased:
            lease = self._entered[part] = self._leases[window.signature]
            part.window, lease.parts = lease.number, lease.parts + 1

    def leave(self, part: BatchPart) -> None:
        if lease := self._entered.pop(part, None):
            lease.parts -= 1
            if self._end_if_unused(lease) and not self._slots.starved:
                self.look_ahead(part.stream)

    def look_ahead(self, stream: Stream) -> None:
        """Leases the client's next shuffle window, where nobody waits for the room."""
        client = self._clients[stream]
        if client.current is None or self.waiting:
            return
        current, following = (client.announced.get(client.current + step) for step in (0, 1))
        if current and current not in self.leased:
            self._lease(stream, current)
        elif current and following and following not in self.leased:
            self._lease(stream, following)

    def revoke_spare(self, waiter: Stream, now: float) -> None:
        """Ends the leases that look ahead, and those that their clients do not need at present."""
        for window, stream in list(self.leased.items()):
            client = self._clients[stream]
            if client.current is None or client.announced.get(client.current) is not window:
                self._revoke(window)
            elif stream is not waiter and _can_do_without(stream, client.current, waiter, now):
                self._revoke(window)
                client.current = None

    def revoke_all(self, stream: Stream) -> None:
        client = self._clients[stream]
        for window in client.announced.values():
            self._revoke(window)
        client.current = None
        self.waiting.pop(stream, None)

    def withdraw(self, stream: Stream) -> None:
        """Forgets all that a client has announced."""
        self.revoke_all(stream)
        self.announced(stream).clear()

    def _forget_before(self, client: _ClientWindows, number: int) -> None:
        for earlier in [known for known in client.announced if known < number]:
            self._revoke(client.announced.pop(earlier))

    def _take_turn(self, stream: Stream, window: ShuffleWindow, now: float) -> bool:
        self.waiting.setdefault(stream, now)
        shared = any(window.is_twin_of(other) for other in self.leased)
        if not shared and next(iter(self.waiting)) is not stream:
            return False
        if self._lease(stream, window):
            return True
        self.revoke_spare(stream, now)
        self._slots.reclaim(self._extra_bytes(stream, window))
        if self._lease(stream, window):
            return True
        # No turn will come for a window that does not fit even where nothing else is leased.
        needed, waited = stream.needs.window_bytes, now - self.waiting[stream]
        if needed > self._budget.shared or (not self._leases and waited > _PATIENCE):
            self._warn(stream, "decodes blocks again and again", [needed])
            return True
        return False

    def _lease(self, stream: Stream, window: ShuffleWindow) -> bool:
        if (extra := self._extra_bytes(stream, window)) > max(self._extents.room, 0):
            return False
        if window.signature not in self._leases:
            number = next(tasks.numbers)
            shared = tasks.SharedObject(number, tasks.SharedWindow(window.starts, window.stops))
            ahead = ReadAhead(stream, tasks.BatchTask(stream.number, number), shared)
            self._leases[window.signature] = _Lease(
                window.signature, number, stream.needs, [], ahead
            )
            self._ahead[ahead] = None
            self._extents.leased.add(number)
            self._extents.reserved += extra
        self._leases[window.signature].holders.append(stream)
        self.leased[window] = stream
        return True

    def _revoke(self, window: ShuffleWindow) -> None:
        if not (stream := self.leased.pop(window, None)):
            return
        lease = self._leases[window.signature]
        lease.holders.remove(stream)
        unfinished = self._ahead.pop(lease.ahead, False) is None
        if lease.holders and unfinished:  # The stream that it was read for may be about to close.
            stream = lease.holders[0]
            task = tasks.BatchTask(stream.number, lease.number)
            lease.ahead = ReadAhead(stream, task, lease.ahead.window)
            self._ahead[lease.ahead] = None
        self._end_if_unused(lease)

    def _end_if_unused(self, lease: _Lease) -> bool:
        if lease.holders or lease.parts:
            return False
        del self._leases[lease.signature]
        self._extents.leased.remove(lease.number)
        self._extents.reserved = _bytes_of(other.needs for other in self._leases.values())
        self._actions.append(ForgetWindow(lease.number))
        return True

    def _extra_bytes(self, stream: Stream, window: ShuffleWindow) -> int:
        if window.signature in self._leases:
            return 0
        needs = [stream.needs, *(lease.needs for lease in self._leases.values())]
        return _bytes_of(needs) - self._extents.reserved

    def _warn_of_turns(self, stream: Stream) -> None:
        if stream.spec.start.shuffle and not self._clients[stream].warned:
            # The ranks of a job count once.
            others = (*self.leased.values(), *self.waiting)
            jobs = {_job_of(other): other.needs.window_bytes for other in others}
            if len(jobs) > 1:
                self._warn(stream, "takes turns with others", list(jobs.values()))

    def _warn(self, stream: Stream, what: str, windows: list[int]) -> None:
        client = self._clients[stream]
        if client.warned:
            return
        client.warned = True
        memory = self._budget.total
        need, rest = sum(windows), memory - self._extents.capacity
        whose = "their shuffle windows need" if windows[1:] else "its shuffle window needs"
        warning = (
            f"{stream.spec.catalog.name}: this loader {what}, because memory is "
            f"{size(memory)}, and {whose} {size(need)} beside {size(rest)} of batches; set "
            f"memory = {setting(max(need + rest, memory) * 5 // 4)}, or lower shuffle_buffer"
        )
        self._actions.append(Send(stream.number, Notice(warning)))


def _bytes_of(needs: Iterable[MemoryNeeds]) -> int:
    """The shuffle windows of one source never take more together than all its blocks."""
    sizes: dict[str, int] = {}
    for window, total, _ in needs:
        for source, taken in window.items():
            sizes[source] = min(sizes.get(source, 0) + taken, total[source])
    return sum(sizes.values())


def _job_of(stream: Stream) -> tuple[int, int, bool]:
    return stream.dataset, stream.spec.start.seed, stream.spec.start.shuffle


def _can_do_without(holder: Stream, current: int, waiter: Stream, now: float) -> bool:
    """Reads that wait for a slot do not count as use: they wait for the holder's own trainer."""
    if holder.under_way or holder.without_turn:
        return False
    cuts = holder.without_slot[0].read.cuts if holder.without_slot else ()
    if cuts and cuts[0][1] != current:  # The holder has asked for all that it wants of this one.
        return True
    trainer = holder.spec.start.trainer
    together = trainer and trainer == waiter.spec.start.trainer
    return now - holder.active_at > (IDLE_IN_ONE_PROCESS if together else IDLE_AFTER)
