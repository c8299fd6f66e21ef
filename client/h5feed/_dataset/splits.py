"""Finds a dataset's groups for `split` and `folds`, and keeps the parts from sharing a row.

It works on runs of samples, so a split by item or by file takes no memory for each sample.
"""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset import dealing
from h5feed._dataset.columns import LazyItems, facts_of, info_of
from h5feed._dataset.parts import Part
from h5feed._order.draws import coded
from h5feed._order.numbers import Numbers, check_sortable
from h5feed._values import as_text, checked_int, checked_name
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Hashes, Indices, hashed
from h5feed_protocol.text import quoted

if TYPE_CHECKING:
    from h5feed._dataset.dataset import Dataset

_ITEMS_SUFFICE = Fraction(1, 4)
"""Whole items are dealt if no part then misses its size by more than this share of it."""
_MOST_FOLDERS = 7


class RunValues(NamedTuple):
    """A value for each sample of a dataset, kept once for each run of samples."""

    values: NDArray[Any]
    edges: Indices | None = None
    """Where each run begins, and where the last ends. Without them each sample is a run."""

    def bounds(self) -> Indices:
        return np.arange(len(self.values) + 1) if self.edges is None else self.edges

    def spread(self) -> NDArray[Any]:
        return self.values if self.edges is None else np.repeat(self.values, np.diff(self.edges))

    def where(self, value: int) -> Numbers:
        if self.edges is None:
            return Numbers.of(np.flatnonzero(self.values == value))
        runs = np.flatnonzero(self.values == value)
        return Numbers.of_ranges(self.edges[runs], self.edges[runs + 1])


class Splitter:
    """The arguments of one call of `split` or `folds`."""

    def __init__(
        self, dataset: "Dataset", by: object, seed: object, stratify: object, stable: bool
    ) -> None:
        dataset._check_open()
        self._dataset, self._stable = dataset, stable
        self._seed = checked_int("seed", seed, 0, 2**64 - 1)
        self._by = None if by is None else checked_name("by", by)
        self._stratify = None if stratify is None else checked_name("stratify", stratify)
        if stable and self._stratify:
            raise ValueError(
                "under stable a group's part cannot depend on the other groups, and stratify needs "
                "just that; pass only one of them"
            )
        overlapping = [part for part in dataset._parts if part.served.opened.overlapping]
        self._overlapping = [] if self._by == "sample" else overlapping
        """The parts of the dataset whose samples have to be kept from sharing rows."""
        self._guide = overlapping[0] if overlapping and by is None else dataset._parts[0]
        """The one whose samples, items and files are dealt."""
        self._is_folding = False

    def split(self, fractions: list[Fraction]) -> list[Numbers]:
        return self._parts(self._deal(fractions), len(fractions))

    def folds(self, count: int) -> Iterator[list[Numbers]]:
        """For each fold, the samples outside it and those within it."""
        self._is_folding = True
        folds, edges = self._deal([Fraction(1, count)] * count)
        return (self._parts(RunValues(1 * (folds == fold), edges), 2) for fold in range(count))

    def _deal(self, fractions: list[Fraction]) -> RunValues:
        """Each sample's part."""
        by, guide = self._by, self._guide
        if by or not self._overlapping:
            return self._deal_by(by or "sample", fractions)
        if guide.served.opened.shared_rows:
            if self._stable or self._stratify:
                return self._deal_by("item", fractions)
            with contextlib.suppress(ValueError):
                dealt = self._deal_by("item", fractions)
                kept = apart(guide, dealt) if guide.served.opened.tangled else dealt
                sizes = np.bincount(kept.values + 1, np.diff(kept.bounds()), len(fractions) + 1)
                misses = (
                    abs(size / len(guide.samples) / share - 1)
                    for size, share in zip(sizes[1:], fractions, strict=True)
                )
                if max(misses) <= _ITEMS_SUFFICE:
                    return dealt
        check_sortable("split", len(guide.samples))
        spans = facts_of(guide.served, guide.samples, "span", 2)
        if guide.served.opened.shared_rows:
            return RunValues(dealing.in_runs(spans, fractions, self._seed))
        return self._deal_groups(RunValues(spans[:, 0]), "sample", fractions)

    def _parts(self, dealt: RunValues, count: int) -> list[Numbers]:
        """Each part's samples, without those that reach into a later sample of another part."""
        for part in self._overlapping:
            dealt = apart(part, dealt)
        parts = list(map(dealt.where, range(count)))
        if not all(parts):
            raise ValueError(
                "a part would be empty, since each of its samples shares rows with another part; "
                'take larger fractions, a shorter window or a longer stride, or pass by="sample" '
                "to let the parts overlap"
            )
        return parts

    def _deal_by(self, by: str, fractions: list[Fraction]) -> RunValues:
        if by in ("item", "file"):
            return self._deal_groups(places_of(self._guide, by), by, fractions)
        check_sortable("split", len(self._dataset))
        if by == "sample":
            return self._deal_groups(RunValues(self._guide.samples.array()), by, fractions)
        labels = labels_of(self._dataset, by, "split", decoded=self._stable)
        return self._deal_groups(RunValues(labels), by, fractions)

    def _deal_groups(self, labels: RunValues, by: str, fractions: list[Fraction]) -> RunValues:
        """Samples with equal labels are a group."""
        _, groups, sizes = coded(labels.values)
        if labels.edges is not None:
            sizes[:] = 0
            np.add.at(sizes, groups, np.diff(labels.edges))
        if len(sizes) < len(fractions):  # Some part stays empty, so no time goes into dealing.
            parts = np.arange(len(sizes))
        elif self._stable:
            members = np.empty(len(sizes), np.int64)
            members[groups] = np.arange(len(groups))
            names = self._names(by, labels.values[members], labels.bounds()[members])
            parts = dealing.by_name(names, fractions, self._seed)
        elif self._stratify:
            check_sortable("stratify", len(self._dataset))
            strata = labels_of(self._dataset, self._stratify, "stratify")
            each = RunValues(groups, labels.edges).spread()
            parts = dealing.stratified(each, strata, fractions, self._seed, self._stratify, by)
        elif self._is_folding and len(sizes) == len(fractions):
            parts = np.arange(len(sizes))  # Each group is held out once, whatever its size.
        else:
            parts = dealing.by_size(sizes, fractions, self._seed)
        dealing.check_filled(parts, sizes, fractions, by, bool(self._overlapping))
        return RunValues(parts[groups], labels.edges)

    def _names(self, by: str, labels: NDArray[Any], places: Indices) -> Hashes:
        """For each group, a hash of what it is called. `places` has one sample of each."""
        if by not in ("file", "item", "sample"):
            return _hashes(map(_written, labels.tolist()))
        served, samples = self._guide.served, Numbers(self._guide.samples.at(places))
        items = facts_of(served, samples, "item")[:, 0]
        listed = LazyItems(Part(served, Numbers.all(served.opened.plan.samples)), {})
        # The items of one array, such as its segments, are told apart by their count.
        seen, names = Counter[tuple[str, str]](), []
        for file, path, _ in listed:
            names.append((file.split("/"), "" if by == "file" else f"\0{path}\0{seen[file, path]}"))
            seen[file, path] += 1
        # Folders change when data is moved, so they count only where nothing else differs.
        for depth in range(1, 2 if by == "sample" else _MOST_FOLDERS + 2):
            hashes = _hashes("/".join(file[-depth:]) + within for file, within in names)
            if (hashes != hashes[0]).any():
                break
        if by == "sample":
            return hashed(facts_of(served, samples, "row")[:, 0], hashes[items])
        return hashes[items]


def _written(label: object) -> str:
    """A number has one name, whichever type it is stored in."""
    if isinstance(label, bool | float) and float(label).is_integer():
        return str(int(label))
    return str(label)


def _hashes(names: Iterable[str]) -> Hashes:
    texts = (name.encode(errors="surrogateescape") for name in names)
    return np.frombuffer(b"".join(hashlib.sha256(text).digest()[:8] for text in texts), "<u8")


def places_of(part: Part, place: str) -> RunValues:
    """The number of each sample's "item" or "file"."""
    served, samples, edges = part.served, part.samples, None
    if samples.ascending:
        firsts = facts_of(served, Numbers.all(served.opened.items), "first")[:, 0]
        edges = np.unique(np.append(samples.count_below(firsts), len(samples)))
        samples = Numbers(samples.at(edges[:-1]))
    return RunValues(facts_of(served, samples, "file" if place == "file" else "item")[:, 0], edges)


def labels_of(dataset: "Dataset", name: str, argument: str, decoded: bool = True) -> NDArray[Any]:
    """A field's one value for each sample, which the rows of a window may repeat.

    `decoded` gives text for bytes, and a categorical field's labels for its codes.
    """
    table = dataset.column(name).reshape(len(dataset), -1)
    if not table.shape[1] or (table[:, 1:] != table[:, :1]).any():
        remedy = ', or split by "item"' if argument == "split" else ""
        raise ConfigError(
            f"{argument} needs one value for each sample, and {quoted(name)} has "
            f"{table.shape[1]} that differ; name another field{remedy}"
        )
    labels = table[:, 0]
    if decoded and (categories := dataset._of_field(info_of, name).categories):
        known = np.array(categories, object if isinstance(categories[0], str) else None)
        if labels.min() < 0:  # A code of -1 stands for no label.
            known = np.append(known, "" if known.dtype == object else np.nan)
        labels = known[labels]
    elif decoded and labels.dtype.kind == "S":
        labels = np.array(list(map(as_text, labels.tolist())), object)
    return labels


def apart(part: Part, dealt: RunValues) -> RunValues:
    """Gives -1 to each sample that reaches into the next one with another value."""
    if part.served.opened.tangled:
        return RunValues(_apart_in_any_order(part, dealt.spread()))
    if not part.samples.ascending:
        order = part.samples.array().argsort(kind="stable")
        in_order = part._replace(samples=Numbers(part.samples.at(order)))
        values = np.empty(len(order), np.int64)
        values[order] = apart(in_order, RunValues(dealt.spread()[order])).spread()
        return RunValues(values)
    firsts = np.flatnonzero(np.diff(dealt.values, prepend=-2))
    values, edges = dealt.values[firsts], np.append(dealt.bounds()[firsts], len(part.samples))

    def spans(places: Indices) -> Indices:
        return facts_of(part.served, Numbers(part.samples.at(places)), "span", 2)

    # Spans ascend, so bisection finds where each run begins to reach into the next.
    limits, low, high = spans(edges[1:-1])[:, 0], edges[:-2].copy(), edges[1:-1].copy()
    while len(open_runs := np.flatnonzero(low < high)):
        middle = (low[open_runs] + high[open_runs]) // 2
        reaches = spans(middle)[:, 1] > limits[open_runs]
        high[open_runs[reaches]], low[open_runs[~reaches]] = middle[reaches], middle[~reaches] + 1
    return RunValues(
        np.stack([values, np.full(len(values), -1)], axis=1).ravel(),
        np.append(np.stack([edges[:-1], np.append(low, edges[-1])], axis=1), edges[-1]),
    )


def _apart_in_any_order(part: Part, dealt: Indices) -> Indices:
    """As `apart`, where a sample's number says nothing of its span."""
    check_sortable("split", len(dealt))
    starts, stops = facts_of(part.served, part.samples, "span", 2).T
    order = starts.argsort(kind="stable")
    is_first = np.diff(dealt[order], prepend=-2) != 0
    limits = np.append(starts[order][is_first], stops.max())[np.cumsum(is_first)]
    values = dealt.copy()
    values[order[stops[order] > limits]] = -1
    return values
