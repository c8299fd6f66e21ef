"""Tries a target's addresses in turn until one answers, or the timeout is spent."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from h5feed._link import HungUp, Link, Lost, refusal
from h5feed._private import starter
from h5feed._target import Target
from h5feed_protocol.addresses import Address
from h5feed_protocol.errors import ServerUnavailable
from h5feed_protocol.text import printable

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_HANG_UPS_OF_A_REFUSAL = 3


def dial(
    target: Target, greet: Callable[[Link], T], lost: tuple[Address, Lost] | None = None
) -> tuple[Link, T]:
    """A link on which `greet` has succeeded. `lost` says which one this is to replace, and why."""
    addresses = list(target.addresses)
    reasons: dict[Address, Lost] = dict([lost] if lost else [])
    hang_ups: Counter[Address] = Counter()
    spent = lost[1].silence if lost else 0.0
    if lost:
        at = addresses.index(lost[0]) + 1
        addresses = addresses[at:] + addresses[:at]
    with starter(target) as start:
        for address in itertools.cycle(addresses):
            if spent >= target.timeout:
                break
            began, link = time.monotonic(), None
            try:
                link = Link(address, target, target.timeout - spent)
                return link, greet(link)
            except BaseException as error:
                if link:
                    link.close()
                if not isinstance(error, Lost):
                    raise
                reasons[address] = error
            # Once a token has been admitted, a hang-up is more likely a proxy's than a refusal.
            hung_up = isinstance(reasons[address], HungUp) and not lost
            hang_ups[address] = hang_ups[address] + 1 if hung_up else 0
            if hang_ups[address] >= _HANG_UPS_OF_A_REFUSAL:
                raise refusal(address)
            start()
            pause = min(_FIRST_PAUSE + spent / 8, _LONGEST_PAUSE, target.timeout / 4)
            time.sleep(pause if address == addresses[-1] else 0)
            # Whatever is beyond this bound is time for which the process was suspended.
            spent += min(time.monotonic() - began, reasons[address].silence + pause + 0.25)
    raise unavailable(target, reasons)


def unavailable(target: Target, reasons: dict[Address, Lost]) -> ServerUnavailable:
    found = ", or at ".join(f"{printable(address)} ({why})" for address, why in reasons.items())
    if target.settings is not None:
        return ServerUnavailable(f"the private server fails at {found}; see its output")
    return ServerUnavailable(
        f"no daemon answered within {target.timeout:g} s at {found}; start one with `h5feed serve "
        "CONFIG.toml`, or read the file without one through h5feed.open"
    )
