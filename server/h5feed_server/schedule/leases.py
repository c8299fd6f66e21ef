"""Which shuffle windows have their blocks pinned.

A client leases its current shuffle window and, where there is room, its next. Where the current
ones do not fit together, clients take turns by whole windows. Dividing the room batch by batch
instead would produce every block again for nearly every batch.
"""

from dataclasses import dataclass, field

from h5feed_protocol.messages import Lease, Notice
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import size
from h5feed_server.blocks.table import ABSENT, READY, BlockTable, Pin
from h5feed_server.config.sizes import setting
from h5feed_server.ints import pick
from h5feed_server.plan.blocks import TASK_BYTES
from h5feed_server.schedule.actions import Action, Send
from h5feed_server.schedule.slots import SlotPool
from h5feed_server.schedule.streams import Stream

IDLE_AFTER, IDLE_IN_ONE_PROCESS = 3.0, 0.1
"""Seconds after which a client that takes no batches loses its turn to one that waits.

Where both are in one process, the one that waits is most likely why the other takes none.
"""
_PATIENCE = 1.0
_LOOKED_AT_ONCE = 4096


@dataclass(eq=False, slots=True)
class ShuffleWindow:
    """Ranges of samples that a client has announced that it will mix."""

    epoch: int
    signature: tuple[int, int]
    """The dataset's number, and a hash of `starts` and `stops`."""
    starts: Indices
    stops: Indices
    blocks: dict[int, Indices] | None = None
    """By source. They are worked out when first needed."""
    pins: dict[int, Pin] = field(default_factory=dict)
    """By source, while it is leased."""
    unproduced: list[tuple[int, Indices]] = field(default_factory=list)
    """Sources with the blocks that nobody has yet looked at to produce them ahead."""

    def is_twin_of(self, other: "ShuffleWindow") -> bool:
        """The ranks of one job announce twins, and take their turn together."""
        return (self.epoch, self.signature) == (other.epoch, other.signature)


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
        self, budget: int, memory: int, table: BlockTable, slots: SlotPool, actions: list[Action]
    ) -> None:
        """`budget` is the part of the `memory` setting that blocks and slots have."""
        self.leased: dict[ShuffleWindow, Stream] = {}
        self.waiting: dict[Stream, float] = {}
        """The streams that wait for a turn, in order, and since when."""
        self._budget, self._memory = budget, memory
        self._table, self._slots, self._actions = table, slots, actions
        self._clients: dict[Stream, _ClientWindows] = {}

    def add(self, stream: Stream) -> None:
        self._clients[stream] = _ClientWindows()

    def remove(self, stream: Stream) -> None:
        del self._clients[stream]

    def announced(self, stream: Stream) -> dict[int, ShuffleWindow]:
        return self._clients[stream].announced

    def announce(self, stream: Stream, lease: Lease) -> None:
        signature = stream.dataset, hash((lease.starts.tobytes(), lease.stops.tobytes()))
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
        """For a read that needs no block of its shuffle window. It gives up earlier ones too."""
        client = self._clients[stream]
        if client.current != number:
            self._forget_before(client, number)
            self.waiting.pop(stream, None)
            client.current = None

    def pinned(self, stream: Stream, number: int | None) -> dict[int, tuple[Indices, Pin]]:
        """By source, the blocks of one of a client's shuffle windows, if that is leased."""
        window = None if number is None else self.announced(stream).get(number)
        if not (window and window.blocks):
            return {}
        return {source: (window.blocks[source], pin) for source, pin in window.pins.items()}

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

    def next_unproduced(self) -> tuple[Stream, int, Indices] | None:
        """A task's worth of leased blocks that no batch has asked for yet, with their source."""
        for window, stream in self.leased.items():
            while window.unproduced:
                source, blocks = window.unproduced.pop(0)
                kept, grid = stream.blocks[source], stream.spec.plan.blocks[source]
                each = pick(grid.full_size, pick(grid.array_of(blocks[:1]), 0))
                near = blocks[:_LOOKED_AT_ONCE]
                absent = near[kept.state(near) == ABSENT][: max(TASK_BYTES // each, 1)]
                rest = blocks[
                    blocks.searchsorted(absent[-1] if len(absent) else near[-1], "right") :
                ]
                if len(rest):
                    window.unproduced.append((source, rest))
                if len(absent):
                    return stream, source, absent
        return None

    def progress(self, stream: Stream) -> tuple[int, int]:
        """How many blocks of the client's current shuffle window are ready, and of how many."""
        client = self._clients[stream]
        window = None if client.current is None else client.announced.get(client.current)
        blocks = (window.blocks or {}) if window else {}
        ready = sum(
            int((stream.blocks[n].state(some) == READY).sum()) for n, some in blocks.items()
        )
        return ready, sum(map(len, blocks.values()))

    def revoke_spare(self, waiter: Stream, now: float) -> None:
        """Ends the leases that look ahead, and those that their clients do not need at present."""
        self._table.release_whole_pins()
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
        for earlier in [one for one in client.announced if one < number]:
            self._revoke(client.announced.pop(earlier))

    def _take_turn(self, stream: Stream, window: ShuffleWindow, now: float) -> bool:
        self.waiting.setdefault(stream, now)
        shared = any(window.is_twin_of(other) for other in self.leased)
        if not shared and next(iter(self.waiting)) is not stream:
            return False
        if self._lease(stream, window):
            return True
        self.revoke_spare(stream, now)
        self._slots.reclaim(self._unpinned_bytes(stream, window))
        if self._lease(stream, window):
            return True
        # No turn will come for a window that does not fit even where nothing is pinned.
        needed = sum(
            int(stream.blocks[n].sizes(some).sum())
            for n, some in self._blocks(stream, window).items()
        )
        waited = now - self.waiting[stream]
        if needed > self._budget or (not self._table.pinned_bytes and waited > _PATIENCE):
            self._warn(stream, "decodes blocks again and again", [needed])
            return True
        return False

    def _lease(self, stream: Stream, window: ShuffleWindow) -> bool:
        if self._unpinned_bytes(stream, window) > max(self._table.room, 0):
            return False
        window.unproduced = [one for one in self._blocks(stream, window).items() if len(one[1])]
        window.pins = {
            source: stream.blocks[source].pin(some) for source, some in window.unproduced
        }
        self.leased[window] = stream
        return True

    def _revoke(self, window: ShuffleWindow) -> None:
        for pin in window.pins.values():
            pin.release()
        window.pins, window.unproduced = {}, []
        self.leased.pop(window, None)

    def _unpinned_bytes(self, stream: Stream, window: ShuffleWindow) -> int:
        blocks = self._blocks(stream, window).items()
        return sum(stream.blocks[source].unpinned_bytes(some) for source, some in blocks)

    def _blocks(self, stream: Stream, window: ShuffleWindow) -> dict[int, Indices]:
        if window.blocks is None:
            # A dataset that is one shuffle window announces the same one for every epoch.
            others = self.announced(stream).values()
            alike = (one.blocks for one in others if one.signature == window.signature)
            window.blocks = next(filter(None, alike), None)
        if window.blocks is None:
            window.blocks = stream.spec.blocks_within(window.starts, window.stops)
        return window.blocks

    def _warn_of_turns(self, stream: Stream) -> None:
        if stream.window_bytes and not self._clients[stream].warned:
            # The ranks of a job count once.
            jobs = {
                _job_of(one): one.window_bytes for one in (*self.leased.values(), *self.waiting)
            }
            if len(jobs) > 1:
                self._warn(stream, "takes turns with others", list(jobs.values()))

    def _warn(self, stream: Stream, what: str, windows: list[int]) -> None:
        client = self._clients[stream]
        if client.warned:
            return
        client.warned = True
        need, rest = sum(windows), self._memory - self._table.capacity
        whose = "their shuffle windows need" if windows[1:] else "its shuffle window needs"
        warning = (
            f"{stream.spec.catalog.name}: this loader {what}, because memory is "
            f"{size(self._memory)}, and {whose} {size(need)} beside {size(rest)} of batches; set "
            f"memory = {setting(max(need + rest, self._memory) * 5 // 4)}, or lower shuffle_buffer"
        )
        self._actions.append(Send(stream.number, Notice(warning)))


def _job_of(stream: Stream) -> tuple[int, int, bool]:
    return stream.dataset, stream.spec.start.seed, stream.spec.start.shuffle


def _can_do_without(holder: Stream, current: int, waiter: Stream, now: float) -> bool:
    """Reads that wait for a slot do not count as use: they wait for the holder's own trainer."""
    if holder.under_way or holder.without_blocks:
        return False
    cuts = holder.without_slot[0].read.leases if holder.without_slot else ()
    if cuts and cuts[0][0] != current:  # The holder has asked for all that it wants of this one.
        return True
    trainer = holder.spec.start.trainer
    together = trainer and trainer == waiter.spec.start.trainer
    return now - holder.active_at > (IDLE_IN_ONE_PROCESS if together else IDLE_AFTER)
