"""Connects to all the daemons of a list, and remembers which of them have let a loader down."""

import logging
import time

from h5feed._connector import Connector
from h5feed._dialler import Dialler
from h5feed._dialling import unavailable
from h5feed._spread import DaemonLost, Patience, SpreadTransport
from h5feed._transport import ConnectionLost
from h5feed._warnings import warn
from h5feed_protocol.addresses import Address
from h5feed_protocol.errors import Error
from h5feed_protocol.text import printable

log = logging.getLogger("h5feed")

_GRACE = 1.0
"""Seconds to wait for the other daemons once one has answered. Later ones join as they come."""
_LOOK_EVERY = 0.002
_SILENT = ConnectionLost("it does not answer")
_BENCHED_FOR = 10
"""A daemon that answers pings but no reads is left out for so many times the wait that it cost."""


class DaemonPool:
    """Makes each `SpreadTransport` of one loader. That loader's request queue owns it."""

    def __init__(self, connector: Connector) -> None:
        self._connector, self._patience = connector, Patience()
        self._absent: dict[Address, float] = {}
        """The daemons that nobody waits for, and from when on each may be dialled."""
        self._refused: set[Address] = set()
        self._began = False

    def connect(self, lost: ConnectionLost | None) -> SpreadTransport:
        """Waits up to the timeout for at least one daemon."""
        target, now = self._connector.target, time.monotonic()
        if isinstance(lost, DaemonLost):
            self._go_without(lost.address, lost, now + _BENCHED_FOR * lost.stalled_for)
        diallers = [
            Dialler(self._connector, address, self._absent.get(address, now) - now)
            for address in target.addresses
        ]
        try:
            self._await_first(diallers, lost)
        except BaseException:
            for dialler in diallers:
                dialler.stop()
            raise
        for dialler in diallers:
            if not dialler.connection:
                self._go_without(dialler.address, dialler.failure or _SILENT, 0)
        self._began, start = True, self._connector.start
        prefetch = start.prefetch if start else None
        return SpreadTransport(diallers, target.timeout, prefetch, self._patience, self._note)

    def _await_first(self, diallers: list[Dialler], lost: ConnectionLost | None) -> None:
        target, spent, grace = self._connector.target, lost.silence if lost else 0.0, _GRACE
        while True:
            began = time.monotonic()
            refused = [one for one in diallers if _is_refused(one)]
            # Once training has begun, a daemon that comes back with other data must not end it.
            if refused and (not self._began or len(refused) == len(diallers)):
                raise _refusal(refused[0])
            waiting = [one for one in diallers if not (one.connection or one.failure)]
            expected = [one for one in waiting if one.address not in self._absent]
            if connected := any(one.connection for one in diallers):
                if not expected or grace <= 0:
                    return
            elif spent >= target.timeout:
                reasons = {one.address: one.failure or _SILENT for one in diallers}
                raise unavailable(target, reasons)
            elif not expected:
                for dialler in waiting:  # A daemon that has stalled is better than none.
                    dialler.hurry()
            time.sleep(_LOOK_EVERY)
            # Whatever is beyond this bound is time for which the process was suspended.
            elapsed = min(time.monotonic() - began, 0.25)
            spent, grace = spent + elapsed, grace - elapsed * connected

    def _go_without(self, address: Address, reason: object, until: float) -> None:
        if address not in self._absent and self._connector.start:
            log.warning("h5feed: going on without %s (%s)", printable(address), printable(reason))
        self._absent[address] = max(until, self._absent.get(address, 0))

    def _note(self, dialler: Dialler) -> None:
        """Is told of each daemon that the transport takes up, and of those that it still lacks."""
        if dialler.connection:
            self._absent.pop(dialler.address, None)
            self._refused.discard(dialler.address)
        elif _is_refused(dialler) and dialler.address not in self._refused:
            self._refused.add(dialler.address)
            warn(f"one daemon is left out: {_refusal(dialler)}")


def _refusal(dialler: Dialler) -> Exception:
    """Its failure, in words that name the daemon."""
    failure, address = dialler.failure or _SILENT, printable(dialler.address)
    if isinstance(failure, Error) and address not in str(failure):
        return type(failure)(f"at {address}: {failure}")
    return failure


def _is_refused(dialler: Dialler) -> bool:
    failure = dialler.failure
    return not (dialler.connection or failure is None or isinstance(failure, ConnectionLost))
