"""Units of time as the CF conventions write them, and the exact conversion between two.

A unit is a duration, as "hours", or one since a date, as "days since 2001-01-01". A calendar other
than the standard one follows in brackets.
"""

import re
from fractions import Fraction
from typing import NamedTuple

from h5feed_protocol.text import listing, quoted
from h5feed_server.index.encodings import Unservable

_DAY = 86400
_STEPS = {
    name: Fraction(seconds)
    for names, seconds in {
        "nanoseconds nanosecond ns": "1e-9",
        "microseconds microsecond microsecs microsec us": "1e-6",
        "milliseconds millisecond millisecs millisec msecs msec ms": "1e-3",
        "seconds second secs sec s": "1",
        "minutes minute mins min": "60",
        "hours hour hrs hr h": "3600",
        "days day d": "86400",
        "weeks week": "604800",
    }.items()
    for name in names.split()
}
_DURATIONS = ("nanoseconds", "microseconds", "milliseconds", "seconds", "minutes", "hours", "days")
_SYNONYMS = {"": "standard", "gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_REAL = ("standard", "proleptic_gregorian", "julian")
"""These name the same days differently, so one converts into another."""
_CALENDARS = (*_REAL, "noleap", "all_leap", "360_day", "utc", "tai", "none")
_MONTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_UNITS = re.compile(r"(.*?)(?: \(([^()]*)\))?", re.DOTALL)
_SINCE = re.compile(
    r"(?P<step>\w+) since (?P<year>\d{1,4})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?)?"
    r"(?:[ t](?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:\.\d{1,18})?))?)?)?"
    r" ?(?:z|utc|gmt|(?P<sign>[+-]?)(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?"
)


class _Clock(NamedTuple):
    """A unit and its origin, in seconds. Only clocks of one family can be compared."""

    step: Fraction
    origin: Fraction
    family: str


def units_of(units: str, calendar: str = "") -> str:
    """The form that this module reads, or "" where the units are not those of time."""
    units, calendar = " ".join(units.split()), calendar.strip().lower()
    if " since " not in units.lower():
        return units if units in _DURATIONS else ""
    calendar = _SYNONYMS.get(calendar, calendar)
    return units if calendar == "standard" else f"{units} ({calendar})"


def check_calendar(units: str) -> None:
    if (calendar := _split(units)[1]) not in _CALENDARS:
        raise Unservable(
            f"has the unknown calendar {quoted(calendar)}; correct it to one of "
            f"{listing(_CALENDARS, len(_CALENDARS))}, or set unpack = false"
        )


def conversion(old: str, new: str) -> tuple[Fraction, Fraction]:
    """The scale and the offset that turn a count of one unit into one of another.

    Raises ValueError with the reason where there are none.
    """
    if old == new:
        return Fraction(1), Fraction(0)
    source, target = _clock(old), _clock(new)
    if source.family != target.family:
        both = source.family and target.family
        raise ValueError(
            "their calendars differ" if both else "only one of them counts from a date"
        )
    return source.step / target.step, (source.origin - target.origin) / target.step


def _split(units: str) -> tuple[str, str]:
    found = _UNITS.fullmatch(units.lower())
    assert found
    return found[1], _SYNONYMS.get(found[2] or "", found[2])


def _clock(units: str) -> _Clock:
    text, calendar = _split(units)
    if text in _STEPS:
        return _Clock(_STEPS[text], Fraction(0), "")
    found = _SINCE.fullmatch(text)
    steps = _STEPS | dict.fromkeys(
        ("months", "month") * (calendar == "360_day"), Fraction(30 * _DAY)
    )
    if not found or found["step"] not in steps or calendar not in _CALENDARS[:-1]:
        raise ValueError(f"{quoted(units)} is no fixed span of time since a date")
    year, month, day = (int(found[part] or 1) for part in ("year", "month", "day"))
    if not (1 <= month <= 12 and 1 <= day <= 31):
        raise ValueError(f"{quoted(units)} has no valid date")
    hour, minute, second, hours, minutes = (
        Fraction(found[part] or 0) for part in ("hour", "minute", "second", "hours", "minutes")
    )
    zone = (60 * hours + minutes) * (-1 if found["sign"] == "-" else 1)
    origin = _DAY * _day_number(year, month, day, calendar) + 60 * (60 * hour + minute - zone)
    return _Clock(steps[found["step"]], origin + second, "real" if calendar in _REAL else calendar)


def _day_number(year: int, month: int, day: int, calendar: str) -> int:
    if calendar == "360_day":
        return 360 * year + 30 * month + day
    days = 365 * year + sum(_MONTHS[: month - 1]) + day
    leaping = year - (month <= 2)  # The last year whose February is over.
    if calendar in ("noleap", "all_leap"):
        return days + leaping * (calendar == "all_leap")
    if calendar == "julian" or (calendar == "standard" and (year, month, day) < (1582, 10, 15)):
        return days + leaping // 4 - 2  # The two calendars agree in the third century.
    return days + leaping // 4 - leaping // 100 + leaping // 400
