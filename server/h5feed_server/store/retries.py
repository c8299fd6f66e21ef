"""Tells the faults that may pass from those that last, and retries the former with back-off.

Once a service has asked for a pause, no process of this server sends it a request until that ends.
No fault's text holds a credential or a query: a library's own text, which may quote the URL, is
never passed on.
"""

import email.utils
import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from h5feed_protocol.text import printable
from h5feed_protocol.urls import shown
from h5feed_server.store import notes

T = TypeVar("T")

log = logging.getLogger("h5feed")

TIMEOUT = 10.0
"""Seconds of silence after which a request is made again."""
LONGEST_PAUSE = 15 * 60.0
"""Seconds for which one request waits where a service asks it to, in all."""
_FEWEST_TRIES = 3
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.05, 8.0
_PASSING_STATUSES = (408, 425, 429)
_SPENT_RATE_LIMIT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]+)")
"""In a RateLimit header: no requests remain, for so many seconds."""

MISSING = "there is no such object; check the URL"
REFUSED = "access is refused; check the credentials, and whether a signature has expired"
NO_RANGES = (
    "the server ignores ranges and would send the whole file for each read; download the file, or "
    "use a server that supports Range"
)
REPLACED = (
    "it was replaced while it was served; restore it, or load it anew by sending the daemon SIGHUP "
    "or by calling h5feed.open again"
)


class LastingFault(Exception):
    """A fault that asking again would not mend. Its text gives the cause and the remedy."""


class PassingFault(Exception):
    """A fault that may pass. Its text gives the cause."""


class Paused(Exception):
    """The service has asked not to be sent a request for so many more seconds."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def retried(call: Callable[[], T], seconds: float) -> T:
    """Tries for so many seconds after the last pause, and then raises LastingFault."""
    began = time.monotonic()
    deadline, back_off, tries = began + seconds, _FIRST_BACK_OFF, 0
    while True:
        try:
            return call()
        except Paused as pause:
            end = time.monotonic() + pause.seconds
            if end - began > LONGEST_PAUSE:
                raise LastingFault(
                    f"the service asks for a pause of {end - began:,.0f} s in all, and h5feed "
                    f"waits at most {LONGEST_PAUSE:g} s; try again later, or download the file"
                ) from None
            notes.put("waiting until", max(end, notes.get("waiting until") or 0))
            time.sleep(pause.seconds)
            deadline = end + seconds
        except PassingFault as fault:
            tries += 1
            if tries >= _FEWEST_TRIES and time.monotonic() > deadline:
                raise LastingFault(
                    f"{fault}, in {tries} tries; check the address, the network and the server"
                ) from None
        time.sleep(back_off * random.uniform(0.5, 1))
        back_off = min(2 * back_off, _LONGEST_BACK_OFF, seconds / 4)


def is_waiting() -> bool:
    """Whether any process of this server is waiting out a pause."""
    return time.monotonic() < (notes.get("waiting until") or 0)


def check_pause(url: str) -> None:
    """Raises Paused while no request may go to this URL's host."""
    if (seconds := _rest_of_pause(url)) > 0:
        raise Paused(seconds)


def fault_of(url: str, status: int, headers: Mapping[str, str]) -> Exception:
    """What a failed answer means. A pause that it asks for is noted for all processes."""
    if status not in _PASSING_STATUSES and status < 500:
        causes = {401: REFUSED, 403: REFUSED, 404: MISSING, 410: MISSING, 416: REPLACED}
        return LastingFault(causes.get(status, f"the server answers {status}; check the URL"))
    seconds, rest = _pause_in(headers), _rest_of_pause(url)
    if seconds <= 0:
        return PassingFault(f"the server answers {status}")
    notes.put(f"pause {host_of(url)}", time.monotonic() + max(seconds, rest))
    if rest <= 0:
        log.warning("%s asks for a pause of %.0f s", printable(host_of(url)), seconds)
    return Paused(seconds)


def timestamp(date: str) -> int:
    """The seconds since 1970 of a date in any of HTTP's three forms, or 0 for anything else."""
    try:
        parts = email.utils.parsedate_tz(date)
        return email.utils.mktime_tz(parts) if parts else 0
    except (ValueError, OverflowError):
        return 0


def server_time(headers: Mapping[str, str]) -> float:
    """When an answer was sent, by the clock that its other dates come from."""
    return timestamp(headers.get("date", "")) or time.time()


def _pause_in(headers: Mapping[str, str]) -> float:
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    if end := timestamp(asked):
        return end - server_time(headers)
    spent = _SPENT_RATE_LIMIT.search(headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0


def _rest_of_pause(url: str) -> float:
    return (notes.get(f"pause {host_of(url)}") or 0) - time.monotonic()


def host_of(url: str) -> str:
    return "/".join(shown(url).split("/")[:3])
