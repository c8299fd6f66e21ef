"""Writes one `select` that takes what a second one takes of the result of a first."""

from collections.abc import Sequence

from h5feed_protocol.text import quoted
from h5feed_server.config.selection import (
    AxisTerm,
    Term,
    list_leads,
    parse_selection,
    terms_by_axis,
)

_ALL = slice(None)


def nested_selection(first: str, second: str, shape: Sequence[int | None] | None) -> str:
    """`shape` is a sample's before either. Raises ValueError where no one `select` can do it."""
    unfit = ValueError(
        f"select {quoted(second[:80])} cannot be joined with the select that the field has, "
        f"{quoted(first[:80])}; remove it, and index the batch"
    )
    if shape is None:
        raise unfit
    outer = terms_by_axis(first, len(shape))
    kept = [axis for axis, term in enumerate(outer) if not isinstance(term, int)]
    inner, joined = terms_by_axis(second, len(kept)), list(outer)
    for axis, term in zip(kept, inner, strict=True):
        length = shape[axis]
        if _ALL in (term, outer[axis]):
            joined[axis] = outer[axis] if term == _ALL else term
        elif length is None:
            raise unfit
        else:
            joined[axis] = _within(outer[axis], term, length, second)
    lists = sum(isinstance(term, tuple) for term in joined)
    if lists > 1 or any(
        map(_moves_its_list, [parse_selection(first), parse_selection(second), joined])
    ):
        raise unfit
    return ", ".join(map(_written, joined)) or "..."


def _within(outer: AxisTerm, inner: AxisTerm, length: int, text: str) -> AxisTerm:
    assert not isinstance(outer, int)
    offered = range(length)[outer] if isinstance(outer, slice) else outer
    try:
        if isinstance(inner, tuple):
            return tuple(offered[entry] for entry in inner)
        taken = offered[inner]
    except IndexError:
        raise ValueError(
            f"select {quoted(text[:80])} reaches past an axis of length {len(offered)}; indices "
            "count from 0, in what the dataset serves"
        ) from None
    if isinstance(taken, int):
        return taken
    if not taken:
        return slice(0, 0)
    if isinstance(taken, tuple):
        return taken
    return slice(taken.start, None if taken.stop < 0 else taken.stop, taken.step)


def _moves_its_list(terms: Sequence[Term]) -> bool:
    """Whether the list's axis leads, and would not have come first anyway."""
    kept = [term for term in terms if not isinstance(term, int)]
    return list_leads(terms) and not isinstance(kept[0], tuple)


def _written(term: AxisTerm) -> str:
    if isinstance(term, slice):
        bounds = term.start, term.stop, term.step
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    return str(list(term) if isinstance(term, tuple) else term)
