"""Reaches a target's daemons: the first that answers, or under `spread` all of them."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from h5feed._net.dialling import Dialler
from h5feed._net.link import Link
from h5feed._net.private import starter
from h5feed._net.spread import DaemonLost, Patience, SpreadTransport
from h5feed._net.target import DaemonTarget, target_of
from h5feed._net.transport import ConnectionLost, Transport, ask
from h5feed._warnings import warn
from h5feed_protocol.addresses import Address
from h5feed_protocol.errors import Error, ServerUnavailable
from h5feed_protocol.messages import Report, Status
from h5feed_protocol.text import printable

log = logging.getLogger("h5feed")

_GRACE = 1.0
"""Seconds to wait for the other daemons once one has answered. Later ones join as they come."""
_LOOK_EVERY, _TELL_AFTER = 0.002, 3.0
_SILENT = ConnectionLost("it does not answer")
_BENCHED_FOR = 10
"""A daemon that answers pings but no reads is left out for so many times the wait that it cost."""


class Connection:
    """Makes each transport of one request queue, and remembers the daemons that have failed it."""

    def __init__(
        self,
        target: DaemonTarget,
        greet: Callable[[Link], object],
        first: Address | None = None,
        spread: bool = False,
        prefetch: int | None = None,
    ) -> None:
        """`greet` prepares each new link. `first` is the address that has answered before."""
        self._target, self._greet, self._last, self._prefetch = target, greet, first, prefetch
        self._spread, self._began, self._patience = spread, False, Patience()
        self._absent: dict[Address, float] = {}
        """Under `spread`, the daemons that nobody waits for, and from when on each is dialled."""
        self._refused: set[Address] = set()

    def connect(self, lost: ConnectionLost | None) -> Transport:
        """Waits up to the timeout for a daemon. `lost` is how the previous transport ended."""
        addresses = self._target.addresses
        first = addresses.index(self._last) + bool(lost) if self._last else 0
        diallers = [
            Dialler(address, self._target, self._greet)
            for address in addresses[first:] + addresses[:first]
        ]
        if isinstance(lost, DaemonLost):
            self._go_without(lost.address, lost, time.monotonic() + _BENCHED_FOR * lost.stalled_for)
        elif lost and not self._spread:
            diallers[-1].failure = lost
        try:
            for dialler in diallers if self._spread else ():
                dialler.due = self._absent.get(dialler.address, 0)
                dialler.go_on_in_background()
            link = self._await_first(diallers, lost.silence if lost else 0.0)
        except BaseException:
            for dialler in diallers:
                dialler.stopped = True
            raise
        if not self._spread:
            self._last = link.address
            return link
        for dialler in diallers:
            if not dialler.link:
                self._go_without(dialler.address, dialler.failure or _SILENT, 0)
        self._began = True
        return SpreadTransport(diallers, self._prefetch, self._patience, self._note)

    def _await_first(self, diallers: list[Dialler], spent: float) -> Link:
        """Without `spread` it makes the attempts itself, in turn."""
        target, grace = self._target, _GRACE * self._spread
        told = target.private is not None or target.timeout < 4 * _TELL_AFTER
        with starter(target) as start_private_server:
            for dialler in itertools.cycle(diallers):
                began, silence = time.monotonic(), 0.0
                if not self._spread and began >= dialler.due and spent < target.timeout:
                    dialler.attempt(target.timeout - spent)
                    if not dialler.link and isinstance(dialler.failure, ConnectionLost):
                        silence = dialler.failure.silence
                        start_private_server()
                self._check_refusals(diallers)
                untried = [other for other in diallers if not (other.link or other.failure)]
                expected = any(other.address not in self._absent for other in untried)
                if link := next((other.link for other in diallers if other.link), None):
                    if grace <= 0 or not expected:
                        return link
                elif spent >= target.timeout:
                    break
                elif not expected:
                    for other in untried:  # A daemon that has stalled is better than none.
                        other.due = 0.0
                if not told and spent >= _TELL_AFTER:
                    told, left, where = True, target.timeout - spent, _reasons([dialler])
                    log.warning("h5feed: waiting %.0f s more for a daemon at %s", left, where)
                time.sleep(_LOOK_EVERY)
                # Whatever is beyond this bound is time for which the process was suspended.
                elapsed = min(time.monotonic() - began, silence + 0.25)
                spent, grace = spent + elapsed, grace - elapsed * bool(link)
        diallers = sorted(diallers, key=lambda dialler: target.addresses.index(dialler.address))
        if target.private is not None:
            raise ServerUnavailable(
                f"the private server fails at {_reasons(diallers)}; see its output"
            )
        raise ServerUnavailable(
            f"no daemon answered within {target.timeout:g} s at {_reasons(diallers)}; start one "
            "with `h5feed serve CONFIG.toml`, give the address of one that runs, or use "
            "h5feed.open, which needs none"
        )

    def _check_refusals(self, diallers: list[Dialler]) -> None:
        refused = [dialler for dialler in diallers if dialler.is_refused]
        # Once training has begun, a daemon that comes back with other data must not end it.
        if refused and (not self._began or len(refused) == len(diallers)):
            raise self._refusal(refused[0])

    def _refusal(self, dialler: Dialler) -> Exception:
        """Its failure, under `spread` in words that name the daemon."""
        failure, address = dialler.failure or _SILENT, printable(dialler.address)
        if self._spread and isinstance(failure, Error) and address not in str(failure):
            return type(failure)(f"at {address}: {failure}")
        return failure

    def _go_without(self, address: Address, reason: object, until: float) -> None:
        if address not in self._absent:
            log.warning("h5feed: going on without %s (%s)", printable(address), printable(reason))
        self._absent[address] = max(until, self._absent.get(address, 0))

    def _note(self, dialler: Dialler) -> None:
        """Is told of each daemon that the transport takes up, and of those that it still lacks."""
        if dialler.link:
            self._absent.pop(dialler.address, None)
            self._refused.discard(dialler.address)
        elif dialler.is_refused and dialler.address not in self._refused:
            self._refused.add(dialler.address)
            warn(f"one daemon is left out: {self._refusal(dialler)}")


def _reasons(diallers: list[Dialler]) -> str:
    return ", or at ".join(
        f"{printable(dialler.address)} ({dialler.failure or _SILENT})" for dialler in diallers
    )


def daemon_status(
    address: str | None, token: str | None = None, encrypt: bool | None = None, timeout: float = 5
) -> dict[str, Any]:
    """The daemon's report. The public way to it is `h5feed status --json`."""
    reports: list[Report] = []
    target = target_of(address, token, encrypt, timeout)
    Connection(target, lambda link: reports.append(ask(link, Status(), Report))).connect(
        None
    ).close()
    return reports[-1].status
