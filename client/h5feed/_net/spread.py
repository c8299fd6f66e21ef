"""One transport over several daemons, each of which gets the reads that it can finish first.

When a daemon is lost or stalls, the whole transport ends, and the request queue sends all that is
pending again. Moving only that daemon's reads could leave another holding its one slot for a later
batch, while the trainer waits for an earlier one.

All times are seconds that the trainer has spent waiting. So daemons that keep up with the trainer
count as equally quick, and a trainer's own pauses count against none.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import zmq

from h5feed._net.dialling import Dialler
from h5feed._net.link import PING_EVERY, Link
from h5feed._net.transport import ConnectionLost
from h5feed_protocol import limits, messages
from h5feed_protocol.addresses import Address
from h5feed_protocol.messages import Batch, Lease, Read, Reply, Request, Started

T = TypeVar("T")

_MEMORY = 0.9
"""The weight that a daemon's earlier answers keep, at each new one, in the measure of its speed."""
_LEAST_READ = 0.001
_FORGIVEN_IN = 1.0
"""An idle daemon counts as twice as quick after each such time, so that it is tried again."""
_PATIENT_FOR_READS = 4
"""A daemon is given at least so many times as long as a quicker one takes for a read."""


class DaemonLost(ConnectionLost):
    """Ends a `SpreadTransport`, and says which of its daemons is the cause."""

    def __init__(
        self, address: Address, reason: object, silence: float = 0.0, stalled_for: float = 0.0
    ) -> None:
        super().__init__(str(reason), silence)
        self.address, self.stalled_for = address, stalled_for


@dataclass
class Patience:
    """How long one daemon may hold up the others. A `Connection` owns it.

    Each bound doubles when it is reached, since the cause may lie in the data or in the link.
    """

    without_a_pong: float = 2.0
    without_a_batch: float = 5.0


class _Member:
    """One daemon's connection, its open reads and its speed. The transport owns it."""

    def __init__(self, link: Link, number: int) -> None:
        self.link, self.number = link, number
        self.reads: dict[int, int] = {}
        """By id, the number of samples in each read that has no answer yet."""
        self.last_lease, self.max_bundle, self.reads_sent = -1, 1, 0
        self.since_change = 0.0
        """Since its last answer, or since it last went from idle to busy."""
        self._seconds = self._samples = self._answers = 0.0
        self._last_answered = 0

    @property
    def seconds_for_a_read(self) -> float | None:
        return self._seconds / self._answers if self._answers else None

    @property
    def seconds_for_a_sample(self) -> float | None:
        if not self._answers:
            return None
        if self.reads:  # The wait for the next answer counts already.
            return (self._seconds + self.since_change) / self._samples
        return self._seconds / self._samples * self._forgiven()

    def is_past(self, id: int) -> bool:
        """Whether it is alive, and is idle or has answered a later read."""
        return self.link.silence < 3 * PING_EVERY and (not self.reads or self._last_answered > id)

    def add(self, read: Read) -> None:
        if not self.reads:
            self._seconds *= self._forgiven()
            self.since_change = 0.0
        self.reads[read.id] = read.count
        self.reads_sent += 1

    def answered(self, id: int) -> None:
        if samples := self.reads.pop(id, 0):
            self._seconds = _MEMORY * self._seconds + self.since_change + _LEAST_READ
            self._samples = _MEMORY * self._samples + samples
            self._answers = _MEMORY * self._answers + 1
            self.since_change, self._last_answered = 0.0, id

    def do(self, action: Callable[..., T], *arguments: Any) -> T:
        """Calls a method of the link, and names this daemon if that finds it lost."""
        try:
            return action(*arguments)
        except ConnectionLost as lost:
            raise DaemonLost(self.link.address, lost, lost.silence) from None

    def send(self, request: Request) -> None:
        self.do(self.link.send, request)

    def _forgiven(self) -> float:
        return float(0.5 ** min(self.since_change / _FORGIVEN_IN, 30))


class SpreadTransport:
    """The `Transport` of a loader under `spread`. It owns the diallers and their connections."""

    def __init__(
        self,
        diallers: Sequence[Dialler],
        prefetch: int | None,
        patience: Patience,
        note: Callable[[Dialler], None],
    ) -> None:
        """At least one dialler has a connection. `note` is shown each dialler now and then."""
        self._count, self._patience, self._note = len(diallers), patience, note
        self._dialling = dict(enumerate(diallers))
        self._stop_dialling = weakref.finalize(self, _stop, diallers)
        self._members: dict[int, _Member] = {}
        self._poller = zmq.Poller()
        self._leases: deque[Lease] = deque(maxlen=2)
        """Those of the current shuffle window and the next."""
        self._admit()
        advice = [member.link.started for member in self._members.values()]
        batches = prefetch or self._count * max(started.prefetch for started in advice)
        reads = min(self._count * max(started.reads for started in advice), batches)
        self.started = Started(*(min(count, limits.MAX_PREFETCH) for count in (batches, reads)))

    def __str__(self) -> str:
        return ", ".join(str(member.link) for member in self._members.values())

    @property
    def usable(self) -> bool:
        return all(member.link.usable for member in self._members.values())

    def send(self, request: Request) -> None:
        if isinstance(request, Lease):
            self._leases.append(request)
        elif isinstance(request, Read):
            self._release(request.free, ())
            self._assign(request)
        elif isinstance(request, messages.Release):
            self._release(request.free, request.retired)
        else:
            assert isinstance(request, messages.Cancel)
            self._leases.clear()
            for member in self._members.values():
                member.reads.clear()
                member.last_lease = -1
                member.send(request)

    def ready(self) -> bool:
        return self._with_a_reply() is not None

    def receive(self) -> tuple[Reply, Any]:
        """Slots get numbers that tell their daemons apart, or 0 if they have been freed."""
        while not (member := self._with_a_reply()):
            self._wait()
        reply, buffer = member.do(member.link.receive)
        if isinstance(reply, Batch | messages.Failure):
            member.answered(reply.id)
        if isinstance(reply, Batch):
            member.max_bundle = reply.bundle
            bundle = min(other.max_bundle for other in self._members.values() if other.reads_sent)
            slot = 1 + reply.slot * self._count + member.number
            if isinstance(buffer, zmq.Frame):
                # Until its turn the batch would hold a slot, and a quick daemon would run out.
                member.send(messages.Release((reply.slot,)))
                slot = 0
            reply = msgspec.structs.replace(reply, slot=slot, slotted=0, bundle=bundle)
        return reply, buffer

    def report_wait(self) -> int:
        return 0  # Each link reports its own, with the reads that it is given.

    def close(self, bye: bool = False) -> None:
        self._stop_dialling()
        for member in self._members.values():
            member.link.close(bye=True)  # The daemons that are not lost would not notice.

    def _admit(self) -> None:
        """Takes up the connections that the diallers have made."""
        for number, dialler in list(self._dialling.items()):
            link = dialler.link
            self._note(dialler)
            if link:
                del self._dialling[number]
                self._members[number] = _Member(link, number)
                for socket, events in link.watched:
                    self._poller.register(socket, events)

    def _assign(self, read: Read) -> None:
        self._admit()
        speeds = {member: member.seconds_for_a_sample for member in self._members.values()}
        # A daemon that has not answered yet is taken to be as slow as the slowest.
        unknown = max(filter(None, speeds.values()), default=1.0)

        def done_after(member: _Member) -> tuple[float, int]:
            samples = sum(member.reads.values()) + read.count
            return samples * (speeds[member] or unknown), member.reads_sent

        member = min(speeds, key=done_after)
        for lease in self._leases:
            if lease.number > member.last_lease:
                member.last_lease = lease.number
                member.send(lease)
        member.add(read)
        member.send(msgspec.structs.replace(read, free=(), waited=member.link.report_wait()))

    def _release(self, free: Sequence[int], retired: Sequence[int]) -> None:
        lists = [
            [divmod(slot - 1, self._count) for slot in each if slot] for each in (free, retired)
        ]
        for number in {owner for slots in lists for _, owner in slots}:
            own = (tuple(slot for slot, owner in slots if owner == number) for slots in lists)
            self._members[number].send(messages.Release(*own))

    def _with_a_reply(self) -> _Member | None:
        return next((member for member in self._members.values() if member.link.ready()), None)

    def _wait(self) -> None:
        """Waits a short while for any daemon, and ends the transport if one has failed."""
        began, members = time.monotonic(), list(self._members.values())
        interval = members[0].link.ping_interval
        self._poller.poll(max(int(1000 * interval), 1))
        elapsed = min(time.monotonic() - began, 2 * interval)
        self._admit()
        for member in members:
            member.since_change += elapsed
            try:
                member.link.waited(elapsed)
            except ConnectionLost as lost:
                raise DaemonLost(
                    member.link.address, lost, lost.silence * (len(members) == 1)
                ) from None
            if not member.link.ready():
                self._check_progress(member)

    def _check_progress(self, member: _Member) -> None:
        """A slow daemon is given up only where it has the oldest read, and another is past that."""
        address, patience = member.link.address, self._patience
        stalled, members = member.since_change, self._members.values()
        if not member.reads or stalled < patience.without_a_pong:
            return
        oldest = min(min(other.reads) for other in members if other.reads)
        ahead = [other for other in members if other is not member and other.is_past(oldest)]
        if not (ahead and oldest in member.reads):
            return
        if member.link.silence >= patience.without_a_pong:
            patience.without_a_pong *= 2
            raise DaemonLost(address, "it does not answer")
        usual = min(filter(None, (other.seconds_for_a_read for other in ahead)), default=None)
        if usual and stalled >= max(patience.without_a_batch, _PATIENT_FOR_READS * usual):
            patience.without_a_batch *= 2
            raise DaemonLost(address, f"it has given no batch for {stalled:.0f} s", 0, stalled)


def _stop(diallers: Sequence[Dialler]) -> None:
    for dialler in diallers:
        dialler.stopped = True
