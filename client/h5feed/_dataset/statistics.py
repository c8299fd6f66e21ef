"""Asks the server for a field's statistics, and holds them as users see them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from h5feed._dataset.parts import Part, Served
from h5feed._order.numbers import Numbers
from h5feed._values import as_text, checked_int, optional_int
from h5feed_protocol import limits
from h5feed_protocol.errors import ConfigError, ProtocolError
from h5feed_protocol.messages import FieldInfo, Opened, Summarize, Summarized
from h5feed_protocol.permutation import Purpose, key_of, permute
from h5feed_protocol.text import quoted

_RANGES_OF_A_PAGE = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """What `Dataset.statistics` gives, and `normalize` takes.

    Each is a number or, under `per_axis`, an array that broadcasts against a sample.
    """

    count: Any
    """The values that are neither NaN nor padding. All else is of those."""
    nans: Any
    mean: Any
    std: Any
    min: Any
    max: Any
    quantile_error: Any
    """The true rank of `quantile(q)` is within so much of `q`, 999 times in 1,000."""
    _ranks: NDArray[np.float64] = dataclasses.field(repr=False)
    _points: NDArray[np.float64] = dataclasses.field(repr=False)
    _field: FieldInfo | None = dataclasses.field(repr=False)
    """The one that they are of, whose columns and units they follow."""

    def quantile(self, q: ArrayLike) -> Any:
        """For a number from 0 to 1. Several give results along a new first axis."""
        ranks = np.asarray(q, np.float64)
        if not ((ranks >= 0) & (ranks <= 1)).all():
            raise ValueError(f"q must lie from 0 to 1, as 0.5 does for the median, not {q!r:.80}")
        places = np.interp(ranks, self._ranks, np.arange(len(self._ranks)))
        low, high = (self._points[edge(places).astype(np.int64)] for edge in (np.floor, np.ceil))
        share = (places % 1).reshape(ranks.shape + (1,) * (self._points.ndim - 1))
        with np.errstate(invalid="ignore"):
            return np.where(low == high, low, low * (1 - share) + high * share)[()]


def statistics_of(part: Part, name: str, per_axis: Any, samples: object) -> Statistics:
    given = [] if per_axis is None else per_axis if isinstance(per_axis, Iterable) else [per_axis]
    axes = tuple(checked_int("per_axis", axis, -64, 64) for axis in given)
    chosen, count = part.samples, optional_int("samples", samples, 1, limits.MAX_SAMPLES)
    if count and count < len(chosen):
        chosen = Numbers(
            chosen.at(permute(np.arange(count), len(chosen), key_of(Purpose.ESTIMATE)))
        )
    starts, stops = chosen.ranges()
    order = starts.argsort(kind="stable")
    pages = np.split(order, range(_RANGES_OF_A_PAGE, len(order), _RANGES_OF_A_PAGE))
    requests = [
        Summarize(name, axes, starts[page], stops[page], page is not pages[-1]) for page in pages
    ]
    if name in part.served.opened.filled:
        served = Served(part.served.connector.of_field(name, unfilled=True), quiet=True)
    else:
        served = part.served.copy()
    # The session is spent on this, and ending it stops the pass.
    with contextlib.closing(served):
        answer = served.queue.ask_in_turn(requests, Summarized)
    shape = answer.shape if axes else ()
    try:
        ranks = np.frombuffer(answer.ranks, "<f8")
        points = np.frombuffer(answer.points, "<f8").reshape(len(ranks), *shape)
        table = np.frombuffer(answer.table, "<f8").reshape(7, *shape)
    except ValueError:
        raise ProtocolError("an answer with statistics is incomplete") from None
    field = _described(part.served.opened, name)
    return Statistics(*table[:2].astype(np.int64), *table[2:].copy(), ranks, points, field)  # type: ignore[call-arg]


def _described(opened: Opened, name: str) -> FieldInfo | None:
    return next((info for info in opened.fields if info.name in (name, f"{name}_indices")), None)


def check_fit(normalize: Mapping[Any, Any] | None, opened: Opened) -> None:
    """Refuses the statistics of another dataset whose values mean something else."""
    for name, entry in (normalize or {}).items():
        ours = _described(opened, str(as_text(name)))
        theirs = entry._field if isinstance(entry, Statistics) else None
        if ours and theirs and (difference := _difference(ours, theirs, np.shape(entry.mean))):
            raise ConfigError(
                f"the statistics that normalize has for {quoted(ours.name)} are of a field with "
                + difference
            )


def _difference(ours: FieldInfo, theirs: FieldInfo, shape: tuple[int, ...]) -> str:
    if ours.units and theirs.units and ours.units != theirs.units:
        return f"other units; give the field units = {quoted(theirs.units)}"
    own, others = ours.columns or (), theirs.columns or ()
    if own != others and len(others) in shape and {*own} & {*others}:
        return "other columns, or another order; give the field that one's .columns as its column"
    for (axis, direction), other, kept in zip(ours.axes, theirs.axes, shape, strict=False):
        if direction and kept > 1 and other == (axis, -direction):
            return f'{quoted(axis)} running the other way; reverse that axis with "::-1" in select'
    return ""


def as_sent(normalize: object) -> Any:
    """The value of `normalize`, with each array as its shape and its bytes."""
    if not isinstance(normalize, Mapping):
        raise TypeError('normalize takes a dict by field, as in {"x": dataset.statistics("x")}')
    tables = {}
    for name, entry in normalize.items():
        if isinstance(entry, Statistics):
            # Where there was no value, as in a channel of NaN, values are left as they are.
            empty = entry.count == 0
            entry = {"mean": np.where(empty, 0, entry.mean), "std": np.where(empty, 1, entry.std)}
        if isinstance(entry, Mapping):
            entry = {str(as_text(key)): _packed(value) for key, value in entry.items()}
        tables[str(as_text(name))] = entry if isinstance(entry, dict) else None
    return tables


def _packed(numbers: Any) -> dict[str, Any] | None:
    """None for anything but numbers, which the server then names."""
    with contextlib.suppress(TypeError, ValueError):
        if (array := np.asarray(numbers)).dtype.kind in "iuf" and math.prod(array.shape):
            return {"shape": list(array.shape), "data": array.astype("<f8").tobytes()}
    return None
