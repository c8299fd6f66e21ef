"""Turns bundles of steps into reads for each of a loader's connections, and answers into batches.

A plain loader has one connection, and a zip one for each part. A mix has one for each dataset, or
only one where the server can gather all into one slot.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed._dataset.dataset import Dataset
from h5feed._dataset.parts import Part, merged_batch
from h5feed._loader.joining import BatchPiece, Joiner
from h5feed._loader.selection import Selection
from h5feed._net.queue import PendingRequest, RequestQueue
from h5feed._order.epochs import seed_of
from h5feed._order.order import Picks
from h5feed._order.stepper import Bundle, Step
from h5feed_protocol import limits
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Read, Start
from h5feed_protocol.order import Plan
from h5feed_protocol.permutation import Indices, Purpose, hashed, key_of
from h5feed_protocol.text import quoted, suggestion

Batch = dict[str, Any]


class Route(NamedTuple):
    """The way to one part of one of the loader's datasets."""

    dataset: int
    place: int
    """Among the parts of a zip."""
    part: Part
    fields: list[str] | None
    aligned: bool
    """Whether it numbers its samples as the first part does, so that it can share its leases."""


class Request(NamedTuple):
    """The reads of one bundle."""

    steps: list[Step]
    samples: int
    reads: list[tuple[int, PendingRequest]]
    """Each with the number of its connection."""
    owners: Indices | None
    """In a mix, each sample's dataset."""


class Router:
    """It keeps nothing from one bundle to the next."""

    def __init__(self, selection: Selection, fields: list[str] | None, meta: bool) -> None:
        self._selection, self._meta, datasets = selection, meta, selection.datasets
        self._routes = [
            Route(number, place, part, names, _is_aligned(part, dataset._parts[0]))
            for number, dataset in enumerate(datasets)
            for place, (part, names) in enumerate(_chosen_fields(dataset, fields))
            if names != [] or (meta and not place)
        ]
        self._joiner = Joiner(datasets[0]._infos)
        parts = [route.part for route in self._routes]
        served = [part.served for part in parts]
        forms = {(own.connector.target, own.opened.form) for own in served}
        self._joint = (
            1 < len(datasets) == len(parts) <= limits.MAX_JOINED
            and len(forms) == 1
            and bool(served[0].opened.form)
        )

    def starts(self, common: Start, plans: Sequence[Plan]) -> list[Start]:
        """One for each route. `common` is as for a single dataset, and each has a plan."""
        starts, selection = [], self._selection
        for number, place, part, fields, aligned in self._routes:
            seed, size = seed_of(common.seed, number, selection.is_mix), common.batch_size
            if size and not self._joint:  # About as many as this dataset gives to a batch.
                count = selection.choices[number].per_epoch
                share = -(-size * count // selection.length) if common.shuffle else size
                size = max(min(share, count), 1)
            own = {
                "plan": plans[number] if aligned else Plan(part.served.opened.plan.samples),
                "seed": key_of(Purpose.ZIP_SEED, seed, place) if place else seed,
                "meta": self._meta and not place,
            }
            starts.append(msgspec.structs.replace(common, batch_size=size, fields=fields, **own))
        return starts

    def new_queues(self, starts: list[Start]) -> list[RequestQueue]:
        """They are closed with the datasets."""
        served = [route.part.served for route in self._routes]
        for own in served:
            own.check_open()
        connectors = [own.connector.copy(start) for own, start in zip(served, starts, strict=True)]
        sessions = [connectors] if self._joint else [[connector] for connector in connectors]
        queues = [last.new_queue(earlier, last.target.spread) for *earlier, last in sessions]
        for own, queue in zip(served, itertools.cycle(queues), strict=False):
            own.loader_queues.add(queue)
        return queues

    def request(self, bundle: Bundle, rank: int) -> Request:
        steps, picks, positions, leases, repeats = bundle
        sizes, count = [step.samples for step in steps], len(positions)
        read = Read(0, count, steps[0].at.epoch, repeats=repeats, rank=rank, batches=len(steps))
        owners = None
        if picks and self._selection.is_mix:
            owners = self._selection.edges.searchsorted(picks.samples, "right") - 1
            if self._joint:
                joint = PendingRequest(self._joint_read(read, picks, owners), sizes)
                return Request(steps, count, [(0, joint)], owners)
        reads = []
        for number, routes in itertools.groupby(enumerate(self._routes), lambda e: e[1].dataset):
            own_picks, own_sizes, reached, keys = picks, sizes, positions, dict[str, Any]()
            if picks and owners is not None:
                if not len(places := np.flatnonzero(owners == number)):
                    continue
                own_picks, reached = self._own(picks.at(places), number), positions[places]
                edges = places.searchsorted(np.cumsum([0, *sizes]))
                own_sizes = list(filter(None, np.diff(edges).tolist()))
                padding = len(places) - int(places.searchsorted(count - repeats))
                keys = {"count": len(places), "repeats": padding, "batches": len(own_sizes)}
            windows = leases.get(number)
            cuts = tuple((0, *cut) for cut in windows.cuts(reached)) if windows else ()
            for channel, route in routes:
                leased = windows and route.aligned
                where = self._samples(route, own_picks) if own_picks else _positions(reached, sizes)
                own = msgspec.structs.replace(read, cuts=cuts if leased else (), **keys, **where)
                announced = windows.announced() if windows and leased else ()
                reads.append((channel, PendingRequest(own, own_sizes, announced)))
        return Request(steps, count, reads, owners)

    def batches(self, request: Request, answers: list[list[Batch]]) -> list[Batch]:
        """One for each step, from the answers to all reads."""
        by_dataset: dict[int, list[Batch]] = {}
        for (channel, _), answer in zip(request.reads, answers, strict=True):
            route = self._routes[channel]
            own = list(map(route.part.renamed, answer)) if route.part.keys else answer
            if earlier := by_dataset.get(route.dataset):
                own = list(map(merged_batch, zip(earlier, own, strict=True)))
            by_dataset[route.dataset] = own
        if request.owners is None:
            return by_dataset[0]
        batches, stop = [], 0
        pieces = {number: iter(own) for number, own in by_dataset.items()}
        for step in request.steps:
            owners = request.owners[stop : (stop := stop + step.samples)]
            if self._joint:
                batch = next(pieces[0])
            else:
                places = ((own, np.flatnonzero(owners == number)) for number, own in pieces.items())
                batch = self._joiner.join(
                    [BatchPiece(next(own), at) for own, at in places if len(at)]
                )
            if self._meta:
                batch.setdefault("_dataset", owners.copy())  # A field of that name wins.
            batches.append(batch)
        return batches

    def _own(self, picks: Picks, dataset: int) -> Picks:
        """Under one dataset's own numbers."""
        return Picks(picks.samples - self._selection.edges[dataset], picks.draws)

    def _samples(self, route: Route, picks: Picks) -> dict[str, Any]:
        draws = picks.draws if route.part.served.opened.random else None
        if route.place and route.part.served.opened.random:
            # A sample that is the partner of several gets another crop and `rng` beside each.
            first = self._selection.datasets[route.dataset]._parts[0].samples.at(picks.samples)
            keys = hashed(0 * first if draws is None else draws, hashed(first, 0))
            draws = (keys >> np.uint64(2)).view(np.int64)
        return {"indices": route.part.samples.at(picks.samples), "draws": draws}

    def _joint_read(self, read: Read, picks: Picks, owners: Indices) -> Read:
        rows, counts = owners.argsort(kind="stable"), np.bincount(owners).tolist()
        picks, cuts, stop = picks.at(rows), [], 0
        for number, count in enumerate(counts):
            own = picks.samples[stop : (stop := stop + count)]
            own[:] = self._routes[number].part.samples.at(own - self._selection.edges[number])
            cuts += [(number, None, count)] * bool(count)
        where = {"indices": picks.samples, "draws": picks.draws, "cuts": tuple(cuts), "rows": rows}
        return msgspec.structs.replace(read, **where)


def _positions(positions: Indices, sizes: list[int]) -> dict[str, Any]:
    """Where the server works out the samples, the batches of a bundle are evenly spaced."""
    start = int(positions[0])
    return {"start": start, "gap": int(positions[sizes[0]]) - start - sizes[0] if sizes[1:] else 0}


def _is_aligned(part: Part, first: Part) -> bool:
    if part is first or part.served.opened.plan.samples != first.served.opened.plan.samples:
        return part is first
    return all(map(np.array_equal, part.samples.ranges(), first.samples.ranges()))


def _chosen_fields(
    dataset: Dataset, names: list[str] | None
) -> list[tuple[Part, list[str] | None]]:
    """For each part, its own names for these fields. None stands for all."""
    parts = dataset._parts
    if names is None or not (parts[1:] or parts[0].keys):
        return [(part, names) for part in parts]
    chosen: list[dict[str, None]] = [{} for _ in parts]
    for name in names:
        found = [
            (at, info.name.removeprefix(part.prefix))
            for at, part in enumerate(parts)
            for info in part.infos
            if info.name.startswith(f"{name}/")
            or info.name == name + "_data" * (info.width is not None)
        ]
        if not found:
            raise ConfigError(
                f"there is no field {quoted(name)}; {suggestion(name, dataset.fields)}"
            )
        for at, own in found:
            chosen[at][own] = None
    return [(part, list(own)) for part, own in zip(parts, chosen, strict=True)]
