"""Turns the arguments that choose a loader's samples into a `Choice` for each of its datasets."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset.dataset import Dataset, as_dataset
from h5feed._dataset.mix import Mix
from h5feed._loader.arguments import checked_weights, classes_of, lengths_of, sizes_of
from h5feed._order.draws import Classes, Weights
from h5feed._order.epochs import Choice, Epochs
from h5feed._order.listed import Storage, group_bounds
from h5feed._order.numbers import Numbers, check_sortable, checked_numbers
from h5feed._order.sizes import Limit
from h5feed._values import checked_int, checked_name, optional_int
from h5feed_protocol import limits
from h5feed_protocol.order import Plan
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, quoted

_Drawn = tuple[Sequence[Weights | Classes | None], list[float]]
"""For each dataset: what draws its samples, and the share of an epoch that they should have."""


class Selection:
    """The samples that a loader takes. In a mix, their numbers run on through all datasets."""

    def __init__(
        self,
        data: object,
        *,
        shuffle: bool,
        indices: Any,
        weights: Any,
        balance: Any,
        num_samples: Any,
        bucket_by: Any,
        max_size: Any,
        partitions: Any,
    ) -> None:
        mix = data if isinstance(data, Mix) else None
        self.is_mix, self.datasets = bool(mix), list(mix._datasets) if mix else [as_dataset(data)]
        self.edges = np.cumsum([0, *map(len, self.datasets)])
        self.partitions = optional_int("partitions", partitions, 1, limits.MAX_PARTITIONS) or 0
        length = self._asked_for = optional_int("num_samples", num_samples, 1, limits.MAX_SAMPLES)
        if weights is not None and balance is not None:
            raise ValueError(
                "weights and balance both say how often a sample is drawn; pass only one"
            )
        self.shuffle = shuffle or bool(mix and mix._weights) or not (weights is balance is None)
        if length and not self.shuffle:
            raise ValueError(
                "num_samples is the length of a shuffled epoch; pass shuffle=True, or for the same "
                "few samples in each epoch use the dataset's subset"
            )
        self.pattern: Indices | None = None
        """Where a mix has `indices`, the dataset of each."""
        chosen = self._chosen(indices)
        if not any(chosen) and (length or mix or not (weights is balance is None)):
            raise ValueError("indices is empty, so there is nothing to draw or mix; give a sample")
        self.weights = [] if weights is None else self._weights_of(chosen, weights)
        draws, shares = self._drawn(chosen, balance)
        length = length or sum(map(len, chosen))
        counts = mix._counts(length, shares) if mix else [length]
        self.choices = [
            Choice(samples, drawn, count if drawn and not mix else len(samples), count)
            for samples, drawn, count in zip(chosen, draws, counts, strict=True)
        ]
        for choice in self.choices:
            if choice.draws:
                check_sortable("drawing", choice.length)
            if choice.per_epoch and self.partitions > (fewest := min(choice.length, length)):
                raise ValueError(
                    f"{fewest} samples cannot fill {self.partitions} partitions; pass fewer"
                )
        self.sizes = None if bucket_by is None else sizes_of(self.datasets, bucket_by)
        self.limits = None if max_size is None else self._limits(max_size)

    @property
    def length(self) -> int:
        """The samples in an epoch."""
        return sum(choice.per_epoch for choice in self.choices)

    def epochs(self, plans: list[Plan], seed: int) -> Epochs:
        storages = []
        for dataset, plan in zip(self.datasets, plans, strict=True):
            (served, samples, _), *partners = dataset._parts
            bounds, random = group_bounds(plan, self.partitions), is_random(dataset)
            storages.append(
                Storage(samples, plan, bounds, served.opened.run, random, bool(partners))
            )
        return Epochs(
            storages, self.choices, self.shuffle, seed, self.partitions, self.is_mix, self.pattern
        )

    @functools.cached_property
    def digest(self) -> str:
        """Tells in a saved state whether the choice is the same, so it never changes."""
        digests = list(map(self._digest_of, range(len(self.datasets))))
        digest = digests[0]
        if self.is_mix:
            digest = digest_of(
                counts=np.array([choice.per_epoch for choice in self.choices]),
                choices=np.frombuffer(" ".join(digests).encode(), np.uint8),
                pattern=self.pattern,
            )
        for lengths, most in self.limits or ():
            digest = digest_of(**{f"{digest} within {most}": lengths})
        return f"{digest}/{self.partitions}" if self.partitions else digest

    def _digest_of(self, number: int) -> str:
        (samples, draws, _, _), dataset = self.choices[number], self.datasets[number]
        indices, *partners = (part.samples.subset(samples) for part in dataset._parts)
        sizes = None if self.sizes is None else self.sizes[self.edges[number] + samples.array()]
        classes = draws if isinstance(draws, Classes) else None
        return digest_of(
            indices=None if indices.whole else indices,
            weights=self.weights[number] if self.weights else None,
            members=classes and classes.members,
            counts=classes and classes.counts,
            sizes=sizes,
            length=np.array([self._asked_for]) if self._asked_for and not self.is_mix else None,
            **{f"partners {at}": paired for at, paired in enumerate(partners) if not paired.whole},
        )

    def _chosen(self, indices: Any) -> list[Numbers]:
        """Each dataset's, by its own numbers."""
        if indices is None:
            return [Numbers.all(len(dataset)) for dataset in self.datasets]
        chosen = checked_numbers(indices, int(self.edges[-1]))
        if not self.is_mix:
            return [chosen]
        numbers = chosen.array()
        self.pattern = self.edges.searchsorted(numbers, "right") - 1
        firsts = enumerate(self.edges[:-1])
        return [Numbers.of(numbers[self.pattern == at] - first) for at, first in firsts]

    def _weights_of(self, chosen: list[Numbers], given: Any) -> list[NDArray[np.float64]]:
        """Those of each dataset's chosen samples."""
        each = np.split(checked_weights(given, int(self.edges[-1])), self.edges[1:-1])
        each = [_at(weights, samples) for weights, samples in zip(each, chosen, strict=True)]
        if not any(weights.any() for weights in each):
            raise ValueError("all weights are zero; give at least one sample a positive weight")
        return each

    def _drawn(self, chosen: list[Numbers], balance: object) -> _Drawn:
        if balance is not None:
            return self._balanced(chosen, checked_name("balance", balance))
        if not (each := self.weights):
            return [None] * len(chosen), list(map(len, chosen))
        # Dividing by the largest keeps the sums finite.
        largest = max(weights.max(initial=0) for weights in each)
        return (
            [Weights(np.cumsum(w / w.max())) if w.any() else None for w in each],
            [math.fsum(weights / largest) if self.is_mix else 1 for weights in each],
        )

    def _balanced(self, chosen: list[Numbers], name: str) -> _Drawn:
        """Each dataset is balanced by itself."""
        each = [
            Classes.of(_at(classes_of(dataset, name), samples)) if samples else None
            for dataset, samples in zip(self.datasets, chosen, strict=True)
        ]
        if name in ("_item", "_file"):
            return each, [len(classes.values) if classes else 0 for classes in each]
        values = {at: set(classes.values.tolist()) for at, classes in enumerate(each) if classes}
        every = set().union(*values.values())
        for at, present in values.items():
            if present != every:
                raise ValueError(
                    f"balance: the mix's dataset {at} has no sample of "
                    f"{listing(sorted(every - present))}, so the values cannot come equally often; "
                    "keep the values that all have, with view(where=…), or open all the files as "
                    "one dataset"
                )
        return each, list(map(len, chosen))

    def _limits(self, max_size: object) -> list[Limit]:
        if not (isinstance(max_size, Mapping) and max_size):
            raise ValueError(f'max_size must be a dict such as {{"x": 4096}}, not {max_size!r:.80}')
        found = []
        for given, most in max_size.items():
            name, most = checked_name("max_size", given), checked_int("max_size", most, 1, 2**40)
            found.append(Limit(lengths := lengths_of(self.datasets, name), most))
            for choice, first in zip(self.choices, self.edges, strict=False):
                chosen = choice.samples.array() + first
                if len(beyond := chosen[lengths[chosen] > most]):
                    raise ValueError(
                        f"max_size: sample {beyond[0]} has the length {lengths[beyond[0]]} in "
                        f"{quoted(name)}, and the limit is {most}; raise it to "
                        f"{lengths[beyond].max()}, or drop the {len(beyond):,} longer ones with "
                        "subset"
                    )
        return found


def is_random(dataset: Dataset) -> bool:
    return any(part.served.opened.random for part in dataset._parts)


def _at(values: NDArray[Any], samples: Numbers) -> NDArray[Any]:
    return values if samples.whole else values[samples.array()]


def digest_of(**arrays: NDArray[Any] | Numbers | None) -> str:
    """Covers the arrays that are not None, with their names. It is empty where all are None."""
    given = {name: values for name, values in arrays.items() if values is not None}
    digest = hashlib.sha256()
    for name, values in given.items():
        digest.update(name.encode())
        for page in values.pages() if isinstance(values, Numbers) else [values]:
            digest.update(np.ascontiguousarray(page, page.dtype.newbyteorder("<")).data)
    return digest.hexdigest()[:32] if given else ""
