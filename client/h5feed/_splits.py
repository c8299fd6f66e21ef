"""Divides samples into parts by fractions, without dividing a group.

Users hold out data by a seed, so what this gives never changes. It counts in integers, and takes
its randomness from the protocol's permutation.
"""

import contextlib
import itertools
import math
import numbers
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices, Purpose, mix, permute
from h5feed_protocol.text import counted, quoted

_TOLERANCE = 1e-6
_MOST_SWEEPS = 64
_MOST_TRIED = 16
_ITEMS_SUFFICE = Fraction(1, 4)
"""Whole items are dealt if no part then misses its size by more than this share of it."""
_MOST_RUNS, _RUN_OVER_OVERLAP = 8, 32
"""A part gets up to so many runs of windows, each so many times as long as what is dropped."""

_Trade = tuple[list[int], list[int]]
"""The groups that one part gives to another, and those that it takes back."""


def checked_fractions(given: Any) -> list[Fraction]:
    """The fractions, scaled so that they add up to exactly 1."""
    listed = list(given) if isinstance(given, Iterable) else []
    if not listed or not all(
        isinstance(one, numbers.Real) and math.isfinite(one) and float(one) > 0 for one in listed
    ):
        raise ValueError(
            f"fractions must be a list of numbers above 0, such as [0.9, 0.1], not {given!r:.80}"
        )
    if abs((total := math.fsum(listed)) - 1) > _TOLERANCE:
        raise ValueError(
            f"the fractions add up to {total:.7g}, and must add up to 1; divide each by that sum, "
            "or add a part for what is left"
        )
    exact = [Fraction(float(one)).limit_denominator(10**9) for one in listed]
    return [one / sum(exact) for one in exact]


def checked_seed(seed: Any) -> int:
    if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**64):
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r:.80}")
    return int(seed)


def one_label_each(name: str, column: NDArray[Any]) -> NDArray[Any]:
    """A field's one value for each sample. The rows of a window may repeat it."""
    table = column.reshape(len(column), -1)
    if not table.shape[1] or (table[:, 1:] != table[:, :1]).any():
        raise ConfigError(
            f"split needs one value for each sample, and {quoted(name)} has "
            f'{table.shape[1]} that differ; name another field, or split by "item"'
        )
    return table[:, 0]


def split(labels: NDArray[Any], fractions: list[Fraction], seed: int, by: str) -> list[Indices]:
    """Each part's samples, ascending. Samples with equal labels are a group."""
    _, group, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = permute(np.arange(len(sizes)), len(sizes), mix(Purpose.SPLIT, seed))
    edges = [math.floor(share * len(labels) + Fraction(1, 2)) for share in _running(fractions)]
    part_of = np.empty(len(sizes), np.int64)
    for number, members in enumerate(_parts(sizes[order], edges)):
        if not len(members):
            raise ValueError(
                f"the part of {float(fractions[number]):.4g} would be empty: by {quoted(by)}, the "
                f"{counted(len(labels), 'sample')} form {counted(len(sizes), 'group')}, and the "
                f"smallest holds {sizes.min():,} of them; take fewer parts or "
                "larger fractions, or split by something finer"
            )
        part_of[order[members]] = number
    own = part_of[group]
    return [np.flatnonzero(own == number) for number in range(len(fractions))]


def split_overlapping(
    spans: Indices, items: Indices, fractions: list[Fraction], seed: int
) -> list[Indices]:
    """Keeps a sample's crops together. Windows go by item or, where items are too few, in runs."""
    starts, first, step = np.unique(spans[:, 0], return_index=True, return_inverse=True)
    # The steps after each one that share a row with it.
    overlap = int((starts.searchsorted(spans[first, 1]) - np.arange(len(starts))).max()) - 1
    if not overlap:
        return split(step, fractions, seed, "sample with its crops")
    with contextlib.suppress(ValueError):
        parts = split(items, fractions, seed, "item")
        wanted = (share * len(items) for share in fractions)
        misses = (abs(len(part) / size - 1) for part, size in zip(parts, wanted, strict=True))
        if max(misses) <= _ITEMS_SUFFICE:
            return parts
    count = len(starts)
    runs = min(max(min(fractions) * count // (_RUN_OVER_OVERLAP * overlap), 1), _MOST_RUNS)
    # The parts take turns, from a place that the seed chooses.
    turned = (step + mix(Purpose.SPLIT, seed) % count) * runs % count
    edges = [math.ceil(share * count) for share in _running(fractions)[1:]]
    own = np.searchsorted(edges, turned, "right")
    return [np.flatnonzero(own == number) for number in range(len(fractions))]


def apart(parts: list[Indices], spans: Indices) -> list[Indices]:
    """The parts without the samples that reach into a later sample of another part."""
    own = np.empty(len(spans), np.int64)
    for number, part in enumerate(parts):
        own[part] = number
    kept = ~straddling(own, spans)
    if not all(kept[part].any() for part in parts):
        raise ValueError(
            "a part would be empty, since each of its samples shares rows with another part; take "
            'larger fractions, a shorter window or a longer stride, or pass by="sample" to let '
            "the parts overlap"
        )
    return [part[kept[part]] for part in parts]


def straddling(own: NDArray[Any], spans: Indices) -> NDArray[np.bool_]:
    """For each sample, whether it reaches the next one that has another value of `own`."""
    order = np.argsort(spans[:, 0], kind="stable")
    own, starts, stops = own[order], spans[order, 0], spans[order, 1]
    changes = np.flatnonzero(own[1:] != own[:-1]) + 1
    limits = np.append(starts[changes], stops.max())
    result = np.empty(len(own), bool)
    result[order] = stops > np.repeat(limits, np.diff(changes, prepend=0, append=len(own)))
    return result


def _running(fractions: list[Fraction]) -> list[Fraction]:
    return list(itertools.accumulate(fractions, initial=Fraction(0)))


def _parts(sizes: Indices, edges: list[int]) -> list[Indices]:
    """Cuts the sequence of groups near the edges, and then evens out what that leaves over."""
    doubled_middles = 2 * np.cumsum(sizes) - sizes
    cuts = doubled_middles.searchsorted(2 * np.array(edges[1:-1], np.int64))
    parts = np.split(np.arange(len(sizes)), cuts)
    targets = np.diff(edges).tolist()
    excess = [int(sizes[part].sum()) - target for part, target in zip(parts, targets, strict=True)]
    for _ in range(_MOST_SWEEPS):
        before = list(excess)
        for giver, taker in itertools.permutations(range(len(parts)), 2):
            gap = excess[giver] - excess[taker]
            if gap <= 0:
                continue
            pair = sizes[parts[giver]], sizes[parts[taker]]
            if trade := _best_trade(*pair, gap) or _best_of_all_trades(*pair, gap):
                given, taken = parts[giver][trade[0]], parts[taker][trade[1]]
                moved = int(sizes[given].sum() - sizes[taken].sum())
                parts[giver] = np.union1d(np.delete(parts[giver], trade[0]), taken)
                parts[taker] = np.union1d(np.delete(parts[taker], trade[1]), given)
                excess[giver], excess[taker] = excess[giver] - moved, excess[taker] + moved
        if excess == before:
            break
    return parts


def _best_trade(offered: Indices, owned: Indices, gap: int) -> _Trade | None:
    """The one group to give, and the one or none to take back, that most narrow a gap.

    Moving `n` samples turns the gap into `gap - 2n`. Of equal trades, the earliest is made.
    """
    if not len(offered) or (gap == 1 and len(owned)):
        return None
    # The size 0 stands for taking nothing back.
    sizes, first = np.unique(np.append(owned, 0), return_index=True)
    above = (2 * sizes).searchsorted(2 * offered - gap)
    near = np.clip(np.stack([above - 1, above], axis=1), 0, len(sizes) - 1)
    left = np.abs(gap - 2 * (offered[:, None] - sizes[near]))
    # A trade that leaves the gap as it is may still fill an empty part.
    if left.min() > gap - bool(len(owned) or len(offered) == 1):
        return None
    give, side = divmod(int(left.argmin()), 2)
    take = int(first[near[give, side]])
    return [give], [take] if take < len(owned) else []


def _best_of_all_trades(offered: Indices, owned: Indices, gap: int) -> _Trade | None:
    """As `_best_trade` for any number of groups, where two parts have few enough to try all."""
    if gap == 1 or len(offered) + len(owned) > _MOST_TRIED:
        return None
    moved = np.zeros(1, np.int64)
    for size in (*offered, *-owned):
        moved = np.concatenate([moved, moved + size])
    # The bits of a trade's number say which groups it moves, so 0 is the trade of none.
    if not (best := int(np.abs(gap - 2 * moved).argmin())):
        return None
    given = [one for one in range(len(offered)) if best >> one & 1]
    return given, [one for one in range(len(owned)) if best >> (len(offered) + one) & 1]
