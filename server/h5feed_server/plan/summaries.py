"""What `statistics` asks of the workers, and how their answers combine.

A *cell* is one place on the axes that are kept. The samples are cut into reads by the data alone,
and their summaries are merged in order, so no result depends on the number of workers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import FieldInfo, Start, Summarize, Summarized
from h5feed_protocol.text import quoted, suggestion
from h5feed_server.catalog.model import Catalog

Floats = NDArray[np.float64]

MOST_CELLS = 1 << 21
_DRAWN_VALUES, _MOST_DRAWN = 1 << 21, 1 << 20
"""The values that are drawn for quantiles: in all, and for one cell."""
_KEPT_VALUES, _MOST_KEPT = 1 << 18, 4097
"""The same for those of them that the answer keeps."""
_RISK = 0.001
"""How likely a quantile is to be further off than its stated error."""


class SummaryStart(Start, frozen=True):
    """Starts a stream that the server reads itself. Each read is answered by a `Summary`."""

    field: str = ""
    axes: tuple[int, ...] = ()
    """Those that are kept. They ascend."""
    shape: tuple[int | None, ...] = ()
    """A sample's, as far as it is known."""
    samples: int = 1
    """The number of all that are summarized."""


class Moments(NamedTuple):
    """For each cell, of its values that are not NaN."""

    size: Floats
    mean: Floats
    """It is 0 where there are none."""
    squares: Floats
    """The sum of their squared distances from the mean."""
    least: Floats
    most: Floats

    def merged(self, axis: int) -> "Moments":
        """Joins the cells along an axis, by the formula of Chan, Golub and LeVeque."""
        size = self.size.sum(axis, keepdims=True)
        with np.errstate(all="ignore"):
            mean = (self.mean * (self.size / np.maximum(size, 1))).sum(axis, keepdims=True)
            squares = (self.squares + self.size * (self.mean - mean) ** 2).sum(axis)
        ends = self.least.min(axis), self.most.max(axis)
        return Moments(size.squeeze(axis), mean.squeeze(axis), squares, *ends)


class Summary(NamedTuple):
    """What some samples hold."""

    shape: tuple[int, ...]
    """That of the cells, with 1 on the axes that are not kept."""
    moments: Moments
    real: Floats
    """For each cell, its values that are no padding, with those that are NaN."""
    drawn: list[tuple[NDArray[Any], float]]
    """Rows of one value for each cell, drawn at random, and how many rows each stands for."""

    def joined(self, later: "Summary") -> "Summary":
        moments = Moments(*np.stack([self.moments, later.moments], axis=1)).merged(0)
        self.drawn.extend(later.drawn)
        return Summary(self.shape, moments, self.real + later.real, self.drawn)


def summary_start(
    catalog: Catalog, infos: Sequence[FieldInfo], request: Summarize, start: Start, samples: int
) -> SummaryStart:
    """Raises ConfigError where the field has no such statistics."""
    name, known = request.field, {info.name: info for info in infos}
    subject, info = f"{catalog.name}: {quoted(name)}", known.get(name)
    if (matrix := known.get(f"{name}_data")) and matrix.width is not None:
        rows = next(field.shape[:-1] for field in catalog.fields if field.name == name)
        info = FieldInfo(name, (*[None] * len(rows), matrix.width), matrix.dtype)
    if not info:
        raise ConfigError(f"{catalog.name} has no field {quoted(name)}; {suggestion(name, known)}")
    if info.width is not None:
        raise ConfigError(
            f"{subject} is a part of a matrix; name {quoted(name.rpartition('_')[0])}"
        )
    if info.dtype is None or dtypes.rebuild(info.dtype).kind not in "biuf":
        raise ConfigError(f"{subject} holds no real numbers; name another field")
    rank = len(info.shape)
    axes = sorted({axis % rank for axis in request.axes if -rank <= axis < rank})
    if len(axes) != len(request.axes):
        raise ConfigError(
            f"{subject} has samples of the shape {info.shape}, and per_axis must name different "
            f"axes of that, not {list(request.axes)}; the batch's axis does not count"
        )
    check_cells(subject, [info.shape[axis] or 1 for axis in axes])
    return SummaryStart(
        start.plan, fields=[name], field=name, axes=tuple(axes), shape=info.shape, samples=samples
    )


def check_cells(subject: str, extents: Sequence[int]) -> None:
    if (cells := math.prod(extents)) > MOST_CELLS:
        raise ConfigError(
            f"{subject} has {cells:,} places on the axes of per_axis, and the limit is "
            f"{MOST_CELLS:,}; keep fewer axes, or take parts of it in views with select"
        )


def rows_to_draw(cells: int) -> int:
    return min(_DRAWN_VALUES // cells, _MOST_DRAWN)


def answer_of(summary: Summary) -> Summarized:
    size, mean, squares, least, most = summary.moments
    with np.errstate(all="ignore"):
        # Rounding must not give a constant a deviation, by which `normalize` would divide.
        std = np.where(least == most, 0 * least, np.sqrt(squares / size))
        mean = np.where(np.isinf(least) | np.isinf(most), least + most, np.clip(mean, least, most))
    least, most = (np.where(size > 0, end, np.nan) for end in (least, most))
    ranks, points, error = _quantiles(summary)
    points[0], points[-1] = least, most
    table = [size, summary.real - size, mean, std, least, most, error]
    return Summarized(
        summary.shape, *(np.array(a, "<f8").tobytes() for a in (table, ranks, points))
    )


def _quantiles(summary: Summary) -> tuple[Floats, Floats, Floats]:
    """Some ranks from 0 to 1, each cell's values at those, and how far off in rank it may be."""
    size = summary.moments.size
    drawn = [(rows, weight) for rows, weight in summary.drawn if len(rows)]
    drawn = drawn or [(np.full((1, len(size)), np.nan), 1.0)]
    lengths, weights = np.array([len(rows) for rows, _ in drawn]), [weight for _, weight in drawn]
    values = np.empty((len(size), lengths.sum()), drawn[0][0].dtype)
    np.concatenate([rows.T for rows, _ in drawn], axis=1, out=values)
    is_whole = all(weight == 1 for _, weight in summary.drawn)
    # Rows that weigh unequally tell as much as fewer that weigh alike.
    worth = (lengths @ weights) ** 2 / (lengths @ np.square(weights)) / lengths.sum()
    if not math.isclose(min(weights), max(weights)):
        ends = np.cumsum(np.repeat(weights, lengths))
        values = values.take(
            ends.searchsorted((np.arange(len(ends)) + 0.5) * ends[-1] / len(ends)), 1
        )
    values.sort()  # NaN comes last.
    counts = values.shape[1] - np.isnan(values).sum(axis=1)

    kept = min(max(_KEPT_VALUES // len(size), 2), _MOST_KEPT)
    if is_exact := values.shape[1] <= kept and len(set(counts.tolist())) == 1:
        ranks = np.linspace(0, 1, max(counts[0], 2))
    else:  # They lie closer towards the ends, where quantiles are most used and change the most.
        ranks = (1 - np.cos(np.linspace(0, np.pi, kept))) / 2
    places = ranks[:, None] * np.maximum(counts - 1, 0)
    points = values[np.arange(len(size)), np.rint(places).astype(np.int64)].astype(np.float64)

    # The first part is the bound of Dvoretzky, Kiefer and Wolfowitz.
    by_chance = np.sqrt(math.log(2 / _RISK) / (2 * np.maximum(counts * worth, 1)))
    between = np.diff(ranks).max() + 1 / np.maximum(counts, 1)
    return ranks, points, np.minimum(by_chance * (not is_whole) + between * (not is_exact), 1)
