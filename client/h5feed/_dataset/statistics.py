"""Asks the server for a field's statistics, and holds them as users see them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from h5feed._dataset.parts import Part
from h5feed._order.numbers import Numbers
from h5feed._values import as_text, checked_int, optional_int
from h5feed_protocol import limits
from h5feed_protocol.errors import ProtocolError
from h5feed_protocol.messages import Summarize, Summarized
from h5feed_protocol.permutation import Purpose, key_of, permute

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
    # The session is spent on this, and ending it stops the pass.
    with contextlib.closing(part.served.copy()) as served:
        answer = served.queue.ask_in_turn(requests, Summarized)
    shape = answer.shape if axes else ()
    try:
        ranks = np.frombuffer(answer.ranks, "<f8")
        points = np.frombuffer(answer.points, "<f8").reshape(len(ranks), *shape)
        table = np.frombuffer(answer.table, "<f8").reshape(7, *shape)
    except ValueError:
        raise ProtocolError("an answer with statistics is incomplete") from None
    return Statistics(*table[:2].astype(np.int64), *table[2:].copy(), ranks, points)  # type: ignore[call-arg]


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
