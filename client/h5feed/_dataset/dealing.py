"""Deals groups of samples to parts, by fractions.

Users hold out data by a seed, so what this gives never changes. It counts in integers, and takes
its randomness from the protocol's permutation.
"""

import itertools
import math
import numbers
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed._order.draws import coded
from h5feed_protocol.permutation import Hashes, Indices, Purpose, hashed, key_of, permute
from h5feed_protocol.text import counted, quoted

_TOLERANCE = 1e-6
_MOST_SWEEPS = 64
_MOST_TRIED = 16
_MOST_SWAPPED, _LARGEST_TABLE = 128, 1 << 22
_MOST_RUNS, _RUN_OVER_OVERLAP = 8, 32
"""A part gets up to so many runs of windows, each so many times as long as what is dropped."""

_Trade = tuple[list[int], list[int]]
"""The groups that one part gives to another, and those that it takes back."""


def checked_fractions(given: Any) -> list[Fraction]:
    """The fractions, scaled so that they add up to exactly 1."""
    listed = list(given) if isinstance(given, Iterable) else []
    if not listed or not all(
        isinstance(share, numbers.Real) and 0 < float(share) < math.inf for share in listed
    ):
        raise ValueError(
            f"fractions must be a list of numbers above 0, such as [0.9, 0.1], not {given!r:.80}"
        )
    if abs((total := math.fsum(listed)) - 1) > _TOLERANCE:
        raise ValueError(
            f"the fractions add up to {total:.7g}, and must add up to 1; divide each by that sum, "
            "or add a part for what is left"
        )
    exact = [Fraction(float(share)).limit_denominator(10**9) for share in listed]
    exact_total = sum(exact)
    return [share / exact_total for share in exact]


def by_size(sizes: Indices, fractions: list[Fraction], seed: int) -> Indices:
    """Each group's part, here and below."""
    order, part_of = _shuffled(len(sizes), seed), np.empty(len(sizes), np.int64)
    for number, members in enumerate(_parts(sizes[order], _edges(fractions, int(sizes.sum())))):
        part_of[order[members]] = number
    return part_of


def by_name(names: Hashes, fractions: list[Fraction], seed: int) -> Indices:
    edges = np.array([math.floor(share * 2**64) for share in _running(fractions)[1:-1]], np.uint64)
    return edges.searchsorted(hashed(names, key_of(Purpose.STABLE_SPLIT, seed)), "right")


def stratified(
    groups: Indices, labels: NDArray[Any], fractions: list[Fraction], seed: int, name: str, by: str
) -> Indices:
    """`groups` and `labels` have an entry for each sample. A group goes with its rarest label."""
    values, codes, totals = coded(labels)
    pairs, counts = np.unique(groups * np.int64(len(values)) + codes, return_counts=True)
    group, code = np.divmod(pairs, len(values))
    if (spread := np.bincount(code)).min() < len(fractions):
        finer = "" if by == "sample" else "split by something finer, "
        raise ValueError(
            f"stratify: {quoted(str(values[spread.argmin()]))} of {quoted(name)} comes in only "
            f"{counted(int(spread.min()), 'sample' if by == 'sample' else 'group')}, and there are "
            f"{len(fractions)} parts; take fewer parts, {finer}or drop that value with "
            "view(where=…)"
        )
    sizes, rarest_last = np.bincount(groups), np.lexsort((-totals[code], group))
    stratum = code[rarest_last][np.flatnonzero(np.diff(group, append=-1))]
    order = _shuffled(len(sizes), seed)
    order = order[stratum[order].argsort(kind="stable")]
    part_of, done = np.empty(len(sizes), np.int64), 0
    for alike in np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1):
        # Rounding the running totals keeps many small strata from all favouring one part.
        size = int(sizes[alike].sum())
        edges = np.subtract(_edges(fractions, done + size), _edges(fractions, done))
        edges, done = np.maximum.accumulate(edges).clip(0, size), done + size
        for number, members in enumerate(_parts(sizes[alike], edges.tolist())):
            part_of[alike[members]] = number
    if len(pairs) > len(sizes) and len(sizes) * len(values) <= _LARGEST_TABLE:
        table = np.zeros((len(sizes), len(values)), np.int64)
        table[group, code] = (counts << 20) // totals[code]
        _even_out(part_of, table, fractions, _shuffled(len(sizes), seed))
    return part_of


def in_runs(spans: Indices, fractions: list[Fraction], seed: int) -> Indices:
    """Each window's part. The parts take turns, from a place that the seed chooses."""
    starts, first, step = np.unique(spans[:, 0], return_index=True, return_inverse=True)
    # The steps after each one that share a row with it.
    overlap = int((starts.searchsorted(spans[first, 1]) - np.arange(len(starts))).max()) - 1
    count = len(starts)
    runs = min(max(min(fractions) * count // (_RUN_OVER_OVERLAP * max(overlap, 1)), 1), _MOST_RUNS)
    turned = (step + key_of(Purpose.SPLIT, seed) % count) * runs % count
    edges = [math.ceil(share * count) for share in _running(fractions)[1:]]
    return np.searchsorted(edges, turned, "right")


def check_filled(
    part_of: Indices, sizes: Indices, fractions: list[Fraction], by: str, overlapping: bool
) -> None:
    if not (groups := np.bincount(part_of, minlength=len(fractions))).all():
        rule, finer = f"by {quoted(by)}", ", or split by something finer" * (by != "sample")
        if by == "sample" and overlapping:
            rule = "since crops of one array may overlap"
            finer = (
                ", open a region for each part with the fields' select, or pass "
                'by="sample" to let the parts overlap'
            )
        raise ValueError(
            f"the part of {float(fractions[groups.argmin()]):.4g} would be empty: {rule}, "
            f"the {counted(int(sizes.sum()), 'sample')} form {counted(len(sizes), 'group')}, and "
            f"the smallest holds {sizes.min():,} of them; take fewer parts or larger "
            f"fractions{finer}"
        )


def _shuffled(count: int, seed: int) -> Indices:
    return permute(np.arange(count), count, key_of(Purpose.SPLIT, seed))


def _edges(fractions: list[Fraction], total: int) -> list[int]:
    return [math.floor(share * total + Fraction(1, 2)) for share in _running(fractions)]


def _even_out(part_of: Indices, table: Indices, fractions: list[Fraction], order: Indices) -> None:
    """Moves and swaps groups for as long as that brings each part's labels nearer to its share.

    `table` has each group's share of each label, in 2**20ths.
    """
    shares = np.array([math.floor(share * 2**20) for share in fractions])
    excess = np.array([table[part_of == n].sum(axis=0) - share for n, share in enumerate(shares)])
    for _ in range(_MOST_SWEEPS):
        before = excess.copy()
        for giver, taker in itertools.combinations(range(len(fractions)), 2):
            offered, owned = (order[part_of[order] == n][:_MOST_SWAPPED] for n in (giver, taker))
            # The last row of each stands for no group.
            out, back = (np.vstack([table[side], 0 * table[:1]]) for side in (offered, owned))
            gap = excess[giver] - excess[taker]
            gains = (out @ gap - (out * out).sum(1))[:, None] + 2 * out @ back.T
            gains -= back @ gap + (back * back).sum(1)
            if len(offered) == 1:  # No part gives its last group away.
                gains[0, -1] = 0
            if len(owned) == 1:
                gains[-1, 0] = 0
            give, take = np.unravel_index(gains.argmax(), gains.shape)
            if gains[give, take] > 0:
                part_of[offered[give : give + 1]], part_of[owned[take : take + 1]] = taker, giver
                excess[giver] -= out[give] - back[take]
                excess[taker] += out[give] - back[take]
        if (excess == before).all():
            break


def _running(fractions: list[Fraction]) -> list[Fraction]:
    return list(itertools.accumulate(fractions, initial=Fraction(0)))


def _parts(sizes: Indices, edges: list[int]) -> list[Indices]:
    """Cuts the sequence of groups near the edges, and then evens out what that leaves over."""
    doubled_middles = 2 * np.cumsum(sizes) - sizes
    cuts = doubled_middles.searchsorted(2 * np.array(edges[1:-1], np.int64))
    parts = np.split(np.arange(len(sizes)), cuts)
    targets = np.diff(edges).tolist()
    excess = [int(sizes[part].sum()) - target for part, target in zip(parts, targets, strict=True)]
    for _ in range(_MOST_SWEEPS if any(excess) else 0):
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
    given = [at for at in range(len(offered)) if best >> at & 1]
    return given, [at for at in range(len(owned)) if best >> (len(offered) + at) & 1]
