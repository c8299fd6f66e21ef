"""One client's connection: what it has opened, and the way by which its batches reach it."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from h5feed_protocol.columns import Bytes
from h5feed_protocol.messages import Batch, Dropped, Failure, Read, Reply, Summarize, Trainer
from h5feed_server import memory
from h5feed_server.daemon.endpoints import RouterSocket, SlotSocket
from h5feed_server.daemon.versions import DatasetVersion
from h5feed_server.schedule.prefetch import Prefetch
from h5feed_server.schedule.streams import Stream


@dataclass(eq=False, slots=True)
class Session:
    """One connection. `RequestHandler` owns it."""

    router: RouterSocket
    peer: bytes
    slot_socket: SlotSocket | None
    trainer: Trainer | None = None
    opening: str | bytes | None = None
    """The name or the definition that it has asked to open."""
    version: DatasetVersion | None = None
    viewing: bool = False
    """Whether it has asked for a view. It has no version until that is ready."""
    starting: bool = False
    """Whether it has asked to start. It has no stream until that is admitted."""
    stream: Stream | None = None
    guests: list[Stream] = field(default_factory=list)
    """The streams of the datasets that it has started before the latest."""
    form: str = ""
    """What those have in common."""
    pages: list[Summarize] = field(default_factory=list)
    """Those of a request for statistics that has more."""
    divert: Callable[[Batch | Failure], None] | None = None
    """Takes the answers to its stream's reads, where the server makes those itself."""
    gone: bool = False
    """Whether something could not be sent. Nothing may follow a gap, so the session must end."""
    quiet: int = 0
    """The dispatcher's ticks since the client was last heard."""
    rank: int = 0
    epochs: deque[int] = field(default_factory=deque)
    """The epochs of its latest requests. The trainer is at the first."""
    started: float = field(default_factory=time.monotonic)
    samples: int = 0
    waited: float = 0.0
    _passed: set[int] = field(default_factory=set)
    _mapped: dict[int, Bytes] = field(default_factory=dict)

    @property
    def maps_slots(self) -> bool:
        return memory.SEALABLE and self.slot_socket is not None

    def note(self, read: Read, prefetch: Prefetch) -> None:
        """Keeps what `h5feed status` shows."""
        self.rank = read.rank
        self.epochs.append(read.epoch)
        while len(self.epochs) > max(prefetch.batches // read.batches, prefetch.reads, 1) + 1:
            self.epochs.popleft()
        self.waited += read.waited / 1e6

    def send(self, reply: Reply, payload: Bytes | None = None) -> None:
        if self.divert and isinstance(reply, Failure) and reply.id:
            self.divert(reply)
        else:
            self.gone = self.gone or not self.router.send(self.peer, reply, payload)

    def deliver(self, batch: Batch, size: int, descriptor: int, slot_size: int) -> None:
        if self.divert:
            self.divert(batch)
            return
        if self.slot_socket and self.maps_slots:
            if batch.slot not in self._passed:
                self._passed.add(batch.slot)
                self.gone |= not self.slot_socket.pass_slot(batch.slot, descriptor)
            self.send(batch)
            return
        if batch.slot not in self._mapped:
            try:
                self._mapped[batch.slot] = memory.view(descriptor, slot_size, writable=False)
            except OSError:
                self.gone = True  # The client asks again, on a connection without slots.
                return
        # ZeroMQ reads the slot after `send` returns. It is reused only once the client, having
        # received it, frees it.
        self.send(batch, self._mapped[batch.slot][:size])

    def drop(self, slot: int) -> None:
        self._mapped.pop(slot, None)
        if slot in self._passed:
            self._passed.remove(slot)
            self.send(Dropped(slot))
