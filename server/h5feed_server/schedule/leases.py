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
from h5feed_server.schedule.streams import Holding, Stream, Window

IDLE_AFTER = 3.0
"""Seconds after which a client that asks for nothing loses its turn to one that waits."""


class Leases:
    def __init__(self, budget: int, cache: Cache, actions: list[Action]) -> None:
        self.leased: dict[Window, Stream] = {}
        self.queue: dict[Stream, None] = {}
        """Who waits for a turn, in order."""
        self._budget, self._cache, self._actions = budget, cache, actions

    def acquire(self, stream: Stream, number: int, now: float) -> bool:
        """Whether the client may read from this window now. It gives up all earlier ones."""
        for earlier in [one for one in stream.windows if one < number]:
            self._revoke(stream.windows.pop(earlier), now)
        window = stream.windows.get(number)
        if window and not window.leased:
            self.queue[stream] = None
            shared = any(window.is_twin_of(other) for other in self.leased)
            if not shared and next(iter(self.queue)) is not stream:
                return self._wait(stream)
            if not self._lease(stream, window):
                self.revoke_spare(now)
                # What does not fit into an empty cache never will, so it goes ahead unleased.
                if not self._lease(stream, window) and not self._hopeless(window):
                    return self._wait(stream)
        self.queue.pop(stream, None)
        stream.current = number
        return True

    def look_ahead(self, stream: Stream) -> None:
        if stream.current is None or self.queue:
            return
        current, following = (stream.windows.get(stream.current + step) for step in (0, 1))
        if current and current.leased and following and not following.leased:
            self._lease(stream, following)

    def revoke_spare(self, now: float) -> None:
        """Look-ahead goes first, and so do the windows of clients that are idle."""
        for window, stream in list(self.leased.items()):
            ahead = stream.current is None or stream.windows.get(stream.current) is not window
            if ahead or (not stream.jobs and now - stream.active_at > IDLE_AFTER):
                self._revoke(window, now)
                stream.current = stream.current if ahead else None

    def revoke_all(self, stream: Stream, now: float) -> None:
        for window in stream.windows.values():
            self._revoke(window, now)
        stream.current = None
        self.queue.pop(stream, None)

    def _lease(self, stream: Stream, window: Window) -> bool:
        blocks = self._blocks(stream, window)
        if sum(image.unheld_bytes(some) for image, some in blocks) > max(self._cache.room, 0):
            return False
        for image, some in blocks:
            image.hold(some)
        window.leased, window.unfilled = True, list(blocks)
        self.leased[window] = stream
        return True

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

    def _hopeless(self, window: Window) -> bool:
        need = sum(int(image.sizes(some).sum()) for image, some in window.blocks or ())
        return need > self._budget or self._cache.unheld

    def _wait(self, stream: Stream) -> bool:
        rivals = {other for other in self.leased.values() if other is not stream}
        if rivals and stream.window_bytes and not stream.warned:
            stream.warned = True
            need = sum(one.window_bytes for one in {stream, *rivals, *self.queue})
            warning = (
                f"{stream.recipe.catalog.name}: this loader takes turns with others, because their "
                f"shuffle windows need {size(need)} together and memory is {size(self._budget)}; "
                f"set memory = {setting(need + self._budget - self._cache.capacity)}, or lower "
                "shuffle_buffer"
            )
            self._actions.append(Send(stream.number, Notice(warning)))
        return False
