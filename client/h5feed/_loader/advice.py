"""Warns of a loader whose arguments will cost much time or accuracy on its data."""

from h5feed._loader.selection import Selection
from h5feed._ranks import Ranks, host_count
from h5feed._warnings import warn
from h5feed_protocol.addresses import Local

_advised: list[str] = []
"""The dataset for which this process has advised partitions, once it has."""


def warn_of_order(selection: Selection, has_sampler: bool) -> None:
    """Of a shuffle that mixes poorly, or of an order that is costly to read."""
    for dataset, choice in zip(selection.datasets, selection.choices, strict=True):
        opened = dataset._parts[0].served.opened
        if selection.shuffle:
            if opened.mixing:
                warn(opened.mixing)
        elif len(opened.plan.sizes()) > opened.plan.window and (
            has_sampler or not dataset._parts[0].samples.subset(choice.samples).ascending
        ):
            warn(
                f"{opened.name}: an order of your own is costly on these chunks, since each "
                "sample may decode a whole block unless memory holds them all; sort the "
                "indices, pass shuffle=True, or rewrite the data with `h5feed pack`"
            )


def advise_partitions(selection: Selection, ranks: Ranks) -> None:
    """Tells a job on several hosts, once, that each of them is reading all of costly data."""
    served, hosts = selection.datasets[0]._parts[0].served, host_count()
    possible = not selection.partitions and 1 < hosts <= ranks.world_size
    own_daemon = all(isinstance(address, Local) for address in served.connector.target.addresses)
    if possible and own_daemon and served.opened.costly and not ranks.rank and not _advised:
        _advised.append(name := served.opened.name)
        warn(
            f"{name}: each of this job's {hosts} hosts reads and keeps all of the data; "
            f"pass partitions={hosts} to the loader, and each does so for only its own part"
        )
