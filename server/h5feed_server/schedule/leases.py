"""Which shuffle windows are held in the cache.

A client leases its current window and, where there is room, its next. Where the current windows
do not fit together, clients take turns by whole windows. Sharing the room batch by batch instead
would decode every block again for nearly every batch.
"""

from h5feed_protocol.messages import Notice
from h5feed_protocol.text import size
from h5feed_server.config.sizes import setting
from h5feed_server.schedule.actions import Action, Send
from h5feed_server.schedule.cache import Cache
from h5feed_server.schedule.slots import Slots
from h5feed_server.schedule.streams import Holding, Stream, Window

IDLE_AFTER, IDLE_IN_ONE_PROCESS = 3.0, 0.1
"""Seconds after which a client that takes no batches loses its turn to one that waits.

Where both are in one process, that is most likely why it takes none.
"""
_PATIENCE = 1.0


class Leases:
    def __init__(
        self, budget: int, reserved: int, cache: Cache, slots: Slots, actions: list[Action]
    ) -> None:
        self.leased: dict[Window, Stream] = {}
        self.queue: dict[Stream, float] = {}
        """Who waits for a turn and since when, in order."""
        self._budget, self._cache, self._actions = budget, cache, actions
        self._memory, self._slots = budget + reserved, slots

    def acquire(self, stream: Stream, number: int, now: float) -> bool:
        """Whether the client may read from this window now. It gives up all earlier ones."""
        for earlier in [one for one in stream.windows if one < number]:
            self._revoke(stream.windows.pop(earlier), now)
        window = stream.windows.get(number)
        if window and not window.leased:
            self.queue.setdefault(stream, now)
            shared = any(window.is_twin_of(other) for other in self.leased)
            if not shared and next(iter(self.queue)) is not stream:
                return self._wait(stream)
            if not self._lease(stream, window):
                self.revoke_spare(stream, now)
                self._slots.reclaim(self._unheld_bytes(stream, window))
                if not self._lease(stream, window):
                    if not self._hopeless(window, now - self.queue[stream]):
                        return self._wait(stream)
                    self._warn(stream, "decodes blocks again and again", [_size(window)])
        self.queue.pop(stream, None)
        stream.current = number
        return True

    def look_ahead(self, stream: Stream) -> None:
        if stream.current is None or self.queue:
            return
        current, following = (stream.windows.get(stream.current + step) for step in (0, 1))
        if current and not current.leased:
            self._lease(stream, current)
        elif current and following and not following.leased:
            self._lease(stream, following)

    def revoke_spare(self, waiter: Stream, now: float) -> None:
        """Look-ahead goes, and so do the windows that their clients have no use for at present."""
        for window, stream in list(self.leased.items()):
            if stream.current is None or stream.windows.get(stream.current) is not window:
                self._revoke(window, now)
            elif stream is not waiter and _can_do_without(stream, waiter, now):
                self._revoke(window, now)
                stream.current = None

    def revoke_all(self, stream: Stream, now: float) -> None:
        for window in stream.windows.values():
            self._revoke(window, now)
        stream.current = None
        self.queue.pop(stream, None)

    def _lease(self, stream: Stream, window: Window) -> bool:
        blocks = self._blocks(stream, window)
        if self._unheld_bytes(stream, window) > max(self._cache.room, 0):
            return False
        for image, some in blocks:
            image.hold(some)
        window.leased, window.unfilled = True, list(blocks)
        self.leased[window] = stream
        return True

    def _unheld_bytes(self, stream: Stream, window: Window) -> int:
        return sum(image.unheld_bytes(some) for image, some in self._blocks(stream, window))

    def _revoke(self, window: Window, now: float) -> None:
        if window.leased:
            for image, some in window.blocks or ():
                image.release(some, now)
            window.leased, window.unfilled = False, []
            del self.leased[window]

    def _blocks(self, stream: Stream, window: Window) -> Holding:
        if window.blocks is None:
            # A dataset that is one window announces the same one for every epoch.
            alike = (one.blocks for one in stream.windows.values() if one.ranges == window.ranges)
            window.blocks = next(filter(None, alike), None)
        if window.blocks is None:
            found = stream.recipe.blocks_within(window.starts, window.stops)
            window.blocks = [(stream.images[source], some) for source, some in found.items()]
        return window.blocks

    def _hopeless(self, window: Window, waited: float) -> bool:
        """Whether no turn will come, since the window does not fit even where nothing is held."""
        return _size(window) > self._budget or (self._cache.unheld and waited > _PATIENCE)

    def _wait(self, stream: Stream) -> bool:
        if not stream.warned and stream.window_bytes:
            # The ranks of a job count once.
            jobs = {_job_of(one): one.window_bytes for one in (*self.leased.values(), *self.queue)}
            if len(jobs) > 1:
                self._warn(stream, "takes turns with others", list(jobs.values()))
        return False

    def _warn(self, stream: Stream, what: str, windows: list[int]) -> None:
        if stream.warned:
            return
        stream.warned = True
        need, rest = sum(windows), self._memory - self._cache.capacity
        whose = "their shuffle windows need" if windows[1:] else "its shuffle window needs"
        warning = (
            f"{stream.recipe.catalog.name}: this loader {what}, because memory is "
            f"{size(self._memory)}, and {whose} {size(need)} beside {size(rest)} of batches; set "
            f"memory = {setting(max(need + rest, self._memory) * 5 // 4)}, or lower shuffle_buffer"
        )
        self._actions.append(Send(stream.number, Notice(warning)))


def _size(window: Window) -> int:
    return sum(int(image.sizes(some).sum()) for image, some in window.blocks or ())


def _job_of(stream: Stream) -> tuple[int, int, bool]:
    return stream.dataset, stream.recipe.start.seed, stream.recipe.start.shuffle


def _can_do_without(holder: Stream, waiter: Stream, now: float) -> bool:
    """Requests that wait for a slot do not count: they wait for the holder's own trainer."""
    if holder.under_way or holder.parts:
        return False
    cuts = holder.waiting[0].read.leases if holder.waiting else ()
    if cuts and cuts[0][0] != holder.current:  # It has asked for all that it wants of this one.
        return True
    trainer = holder.recipe.start.trainer
    together = trainer and trainer == waiter.recipe.start.trainer
    return now - holder.active_at > (IDLE_IN_ONE_PROCESS if together else IDLE_AFTER)
