"""Turns a loader's data and arguments into what it reads of each dataset, and into its requests."""

import functools
from typing import Any, NamedTuple

import numpy as np

from h5feed._arguments import as_dataset, labels_of, optional_int, sizes_of
from h5feed._choice import Choice, choice_of, digest_of
from h5feed._dataset import Dataset
from h5feed._epochs import Epoch, is_ascending
from h5feed._feeds import MixSource
from h5feed._mix import Mix
from h5feed._mix_steps import MemberRequests, MixSteps
from h5feed._partition_steps import PartitionRequests
from h5feed._partitions import Partitioning, plan_for_partitions
from h5feed._ranks import Ranks, host_count
from h5feed._steps import EpochRequests, Split
from h5feed._warnings import warn
from h5feed_protocol import limits
from h5feed_protocol.addresses import Local
from h5feed_protocol.messages import Start
from h5feed_protocol.order import Plan
from h5feed_protocol.permutation import Purpose, mix
from h5feed_protocol.text import listing

_MAX_DRAWN = 1 << 32
"""An epoch that is drawn from one dataset is held in memory."""
_advised: list[str] = []
"""The dataset for which this process has advised partitions, once it has."""


class Selection(NamedTuple):
    """The samples that a loader takes, from one dataset or from those of a mix. It owns this."""

    datasets: list[Dataset]
    choices: list[Choice]
    counts: list[int] | None
    """For a mix, each dataset's samples in an epoch."""
    drawn: bool
    """Whether weights or a balance choose the samples, which implies a shuffle."""
    extended: bool
    """Whether its states need the second format."""
    partitions: int = 0
    """0 where none were asked for."""

    @property
    def length(self) -> int:
        return sum(self.counts) if self.counts else self.choices[0].length

    @property
    def digest(self) -> str:
        if not self.counts:
            return self.choices[0].digest + f"/{self.partitions}" * bool(self.partitions)
        digests = " ".join(choice.digest for choice in self.choices).encode()
        return digest_of(counts=np.array(self.counts), choices=np.frombuffer(digests, np.uint8))

    def plans(self) -> list[Plan]:
        described = (dataset._opened for dataset in self.datasets)
        return [plan_for_partitions(one) if self.partitions else one.plan for one in described]

    def seeds(self, seed: int) -> list[int]:
        """Each dataset of a mix has its own, or equal numbers would get equal orders and crops."""
        if not self.counts:
            return [seed]
        return [mix(Purpose.MIX_SEED, seed, at) for at in range(len(self.counts))]

    def batch_sizes(self, batch_size: int, shuffle: bool) -> list[int]:
        """About how many samples each dataset gives to a batch that it has a part in."""
        counts, length = self.counts or [self.length], self.length
        sizes = (-(-batch_size * count // length) if shuffle else batch_size for count in counts)
        return [max(min(size, count), 1) for size, count in zip(sizes, counts, strict=True)]

    def source(
        self, starts: list[Start], seed: int, split: Split, ranks: Ranks, fixed_epoch: bool
    ) -> EpochRequests | PartitionRequests | MixSource:
        """It holds no reference to the loader, so a dropped loader is freed at once."""
        if self.partitions:
            dealt = Partitioning(self.datasets[0]._opened, starts[0], self.choices[0].indices)
            return PartitionRequests(split, ranks, fixed_epoch, dealt)
        epochs = [
            functools.partial(
                Epoch,
                dataset._opened,
                start.plan,
                choice,
                start.shuffle,
                start.seed,
                step_size=split.batch_size * ranks.world_size,
            )
            for dataset, choice, start in zip(self.datasets, self.choices, starts, strict=True)
        ]
        if not self.counts:
            return EpochRequests(split, ranks, fixed_epoch, epochs[0])
        steps = MixSteps(split, ranks, fixed_epoch, self.counts, starts[0].shuffle, seed)
        members = [
            MemberRequests(steps, at, self.choices[at].length, dataset._opened.random, epochs[at])
            for at, dataset in enumerate(self.datasets)
        ]
        return MixSource(steps, steps.interleaving(), members)

    def warn_of_order(self, shuffle: bool, has_sampler: bool) -> None:
        """Warns of a shuffle that mixes poorly, or of an order that is costly to read."""
        for dataset, choice in zip(self.datasets, self.choices, strict=True):
            opened, indices = dataset._opened, choice.indices
            if shuffle:
                if opened.mixing:
                    warn(opened.mixing)
            elif len(opened.plan.sizes()) > opened.plan.window and (
                has_sampler or not (indices is None or is_ascending(indices))
            ):
                warn(
                    f"{opened.name}: an order of your own is costly on these chunks, since each "
                    "sample may decode a whole block unless memory holds them all; sort the "
                    "indices, pass shuffle=True, or rewrite the data with `h5feed pack`"
                )

    def advise_partitions(self, ranks: Ranks) -> None:
        """Tells a job on several hosts, once, that each of them is reading all of costly data."""
        dataset, hosts = self.datasets[0], host_count()
        opened, addresses = dataset._opened, dataset._connector.target.addresses
        possible = not (self.extended or self.drawn) and 1 < hosts <= ranks.world_size
        own_daemon = all(isinstance(address, Local) for address in addresses)
        if possible and own_daemon and opened.costly and not ranks.rank and not _advised:
            _advised.append(opened.name)
            warn(
                f"{opened.name}: each of this job's {hosts} hosts reads and keeps all of the data; "
                f"pass partitions={hosts} to the loader, and each does so for only its own part"
            )


def selection_of(
    data: object,
    indices: Any,
    weights: Any,
    balance: Any,
    num_samples: Any,
    bucket_by: Any,
    partitions: Any,
) -> Selection:
    is_mix = isinstance(data, Mix)
    if parts := optional_int("partitions", partitions, 1, limits.MAX_PARTITIONS) or 0:
        _check_divisible(is_mix, weights=weights, balance=balance, bucket_by=bucket_by)
    length = optional_int(
        "num_samples", num_samples, 1, limits.MAX_SAMPLES if is_mix else _MAX_DRAWN
    )
    if weights is not None and balance is not None:
        raise ValueError("weights and balance both say how often a sample is drawn; pass only one")
    shares = data._weights if isinstance(data, Mix) else weights
    drawn = shares is not None or balance is not None
    if length and not drawn:
        raise ValueError(
            "num_samples is the length of an epoch that is drawn, so it needs weights, balance or "
            "a mix with weights; for fewer samples without those, use the dataset's subset"
        )
    if isinstance(data, Mix):
        _check_mixable(indices=indices, weights=weights, bucket_by=bucket_by)
        datasets = list(data._datasets)
        choices = [_choice(one, None, None, balance, None, None) for one in datasets]
        _check_classes(choices)
        return Selection(datasets, choices, data._counts(length or len(data)), drawn, True)
    dataset = as_dataset(data)
    choice = _choice(dataset, indices, weights, balance, length, bucket_by)
    if parts > choice.length:
        raise ValueError(f"{choice.length} samples cannot fill {parts} partitions; pass fewer")
    extended = any(option is not None for option in (balance, length, bucket_by, partitions))
    return Selection([dataset], [choice], None, drawn, extended, parts)


def _choice(
    dataset: Dataset, indices: Any, weights: Any, balance: Any, length: int | None, bucket_by: Any
) -> Choice:
    return choice_of(
        indices,
        weights,
        len(dataset),
        subset=dataset._indices,
        labels=None if balance is None else labels_of(dataset, balance),
        sizes=None if bucket_by is None else sizes_of(dataset, bucket_by),
        length=length,
    )


def _check_mixable(**options: object) -> None:
    remedies = {
        "indices": "mix subsets of the datasets",
        "weights": "give h5feed.mix one weight for each dataset, or pass balance=",
        "bucket_by": "leave it out, or open all the files as one dataset",
    }
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"a loader of a mix takes no {name}; {remedies[name]}")


def _check_divisible(is_mix: bool, **options: object) -> None:
    if is_mix:
        raise ValueError(
            "a mix cannot be divided into partitions; leave them out, or open all the files as "
            "one dataset"
        )
    reasons = {
        "weights": "draws from all of the data; repeat samples in indices instead",
        "balance": "draws from all of the data; repeat rare samples in indices instead",
        "bucket_by": "sorts samples across all of a step; leave one of the two out",
    }
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"partitions cannot be combined with {name}, which {reasons[name]}")


def _check_classes(choices: list[Choice]) -> None:
    """Each dataset is balanced by itself, which balances the mix only if all have all values."""
    values = [set(choice.classes.values.tolist()) for choice in choices if choice.classes]
    every = set().union(*values)
    for at, own in enumerate(values):
        if own != every:
            raise ValueError(
                f"balance: the mix's dataset {at} has no sample of {listing(sorted(every - own))}, "
                "so the values cannot come equally often; keep the values that all have, with "
                "view(where=…), or open all the files as one dataset"
            )
