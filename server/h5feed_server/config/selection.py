"""Parses `select` and `rows`: NumPy indexing as text. Nothing is evaluated."""

import contextlib
import re
from collections.abc import Sequence
from types import EllipsisType

from h5feed_protocol.text import quoted

AxisTerm = int | slice | tuple[int, ...]
Term = AxisTerm | EllipsisType

MAX_LENGTH = 1 << 16

_NUMBER = r"[+-]?[0-9]{1,15}"
_BOUND = rf"\s*+({_NUMBER})?\s*+"
_TERM = re.compile(
    rf"\s*+(?:(\.\.\.)|\[([^\[\]]*+)\]|{_BOUND}:{_BOUND}(?::{_BOUND})?|({_NUMBER}))\s*+(?:,|\Z)"
)
_ENTRY = re.compile(_NUMBER)


def parse_selection(text: str) -> tuple[Term, ...]:
    """Raises ValueError for anything but integers, slices, one `...` and one list."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"select is longer than {MAX_LENGTH} characters")
    try:
        return _terms(text.strip())
    except ValueError as error:
        raise ValueError(
            f"select {quoted(text[:80])} {error}; write integers, slices, ... and at most one "
            'list, as in "[0, 4, 7], ::2"'
        ) from None


def parse_rows(text: str) -> slice:
    """Raises ValueError for anything but one slice without a step."""
    with contextlib.suppress(ValueError):
        match _terms(text.strip()):
            case [slice(step=None | 1) as rows]:
                return rows
    raise ValueError(
        f'rows {quoted(text[:80])} is not a slice of consecutive rows; write for example ":-1" or '
        '"1:", and skip rows with stride or select'
    )


def terms_by_axis(text: str, rank: int, sample: str = "a sample") -> list[AxisTerm]:
    """One term for each of a sample's axes. Raises ValueError where there are too many."""
    terms = parse_selection(text)
    named = [term for term in terms if not isinstance(term, EllipsisType)]
    if len(named) > rank:
        raise ValueError(
            f"select {quoted(text[:80])} indexes {len(named)} axes, but {sample} has {rank}; "
            "leave out the axis of the samples"
        )
    gap = terms.index(...) if ... in terms else len(named)
    return named[:gap] + [slice(None)] * (rank - len(named)) + named[gap:]


def list_leads(terms: Sequence[Term]) -> bool:
    """NumPy's rule: where a slice stands between a list and an integer, the list's axis leads."""
    advanced = [place for place, term in enumerate(terms) if isinstance(term, int | tuple)]
    has_list = any(isinstance(term, tuple) for term in terms)
    return has_list and advanced[-1] - advanced[0] >= len(advanced)


def _terms(text: str) -> tuple[Term, ...]:
    terms: list[Term] = []
    position = 0
    while position < len(text) or not terms:
        found = _TERM.match(text, position)
        if not found:
            raise ValueError(f"cannot be read from character {position + 1} on")
        ellipsis, entries, start, stop, step, number = found.groups()
        if ellipsis:
            terms.append(...)
        elif entries is not None:
            terms.append(_entries(entries))
        elif number:
            terms.append(int(number))
        elif step and not int(step):
            raise ValueError("has a step of zero")
        else:
            terms.append(slice(*(int(bound) if bound else None for bound in (start, stop, step))))
        position = found.end()
    if terms.count(...) > 1 or sum(isinstance(term, tuple) for term in terms) > 1:
        raise ValueError("has a second list or a second ...")
    return tuple(terms)


def _entries(text: str) -> tuple[int, ...]:
    entries = [entry.strip() for entry in text.strip().removesuffix(",").split(",")]
    if not all(map(_ENTRY.fullmatch, entries)):
        raise ValueError("has a list that is empty or holds something other than integers")
    return tuple(map(int, entries))
