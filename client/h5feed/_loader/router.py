"""Turns bundles of steps into reads for each of a loader's connections, and answers into batches.

A plain loader has one connection, and a zip one for each part. A mix has one for each dataset, or
only one where the server can gather all into one slot.
"""

import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed._dataset.dataset import Dataset
from h5feed._dataset.fields import META_KEYS, unknown_field
from h5feed._dataset.parts import Part, merged_batch, partner_draws, seed_at
from h5feed._loader.joining import BatchPiece, Joiner
from h5feed._loader.selection import Selection
from h5feed._net.queue import Answer, PendingRequest, RequestQueue
from h5feed._order.epochs import seed_of
from h5feed._order.leases import WindowLeases
from h5feed._order.order import Picks
from h5feed._order.stepper import Bundle, Step
from h5feed_protocol import limits
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Read, Start
from h5feed_protocol.order import Plan
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted

Batch = dict[str, Any]


class PartRoute(NamedTuple):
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
    bundle: Bundle
    substitutes: Mapping[int, int] = MappingProxyType({})
    """By place, the samples that are asked for instead of the bundle's."""


class Router:
    """It keeps nothing from one bundle to the next, unless it is a `ReplacingRouter`."""

    joins_in_a_slot = True

    def __init__(self, selection: Selection, fields: list[str] | None, meta: bool) -> None:
        self._selection, self._meta, datasets = selection, meta, selection.datasets
        self._routes = [
            PartRoute(number, place, part, names, _is_aligned(part, dataset._parts[0]))
            for number, dataset in enumerate(datasets)
            for place, (part, names) in enumerate(_chosen_fields(dataset, fields))
            if names != [] or (meta and not place)
        ]
        self._channels: list[list[tuple[int, PartRoute]]] = [[] for _ in datasets]
        """For each dataset, its routes with the numbers of their connections."""
        for channel, route in enumerate(self._routes):
            self._channels[route.dataset].append((channel, route))
            if meta and route.place and not route.part.keys:
                _check_meta_keys(route)
        self.replaced: dict[int, str] = {}
        """By the loader's number, why each sample has been replaced."""
        self._joiner = Joiner(list(datasets[0]._infos.values()))
        self._joint = self.joins_in_a_slot and len(datasets) > 1 and _can_share_a_slot(self._routes)

    def starts(self, common: Start, plans: Sequence[Plan]) -> list[Start]:
        """One for each route. `common` is as for a single dataset, and each has a plan."""
        starts, selection = [], self._selection
        for number, place, part, fields, aligned in self._routes:
            seed, size = seed_of(common.seed, number, selection.is_mix), common.batch_size
            if size and not self._joint:  # About as many as this dataset gives to a batch.
                count = selection.choices[number].per_epoch
                share = -(-size * count // selection.length) if common.shuffle and count else size
                size = max(min(share, count), 1)
            start = msgspec.structs.replace(
                common,
                plan=plans[number] if aligned else Plan(part.served.opened.plan.samples),
                batch_size=size,
                seed=seed_at(place, seed),
                fields=fields,
                meta=self._meta and not place,
            )
            starts.append(start)
        return starts

    def new_queues(self, starts: list[Start]) -> list[RequestQueue]:
        """They are closed with the datasets."""
        connectors = []
        for route, start in zip(self._routes, starts, strict=True):
            route.part.served.check_open()
            connectors.append(route.part.served.connector.copy(start))
        sessions = [connectors] if self._joint else [[connector] for connector in connectors]
        queues = [last.new_queue(earlier, last.target.spread) for *earlier, last in sessions]
        for route, queue in zip(self._routes, itertools.cycle(queues), strict=False):
            route.part.served.loader_queues.add(queue)
        return queues

    def begin(self, starts: list[Start]) -> None:
        """Is told under which of those the requests go out from now on."""

    def close(self) -> None:
        """Closes any connections of its own."""

    def mended(self, request: Request, answers: list[Answer]) -> tuple[Request, list[Answer]]:
        """Gives what is to stand for a request and its answers, of which some may be errors."""
        return request, answers

    def request(self, bundle: Bundle, rank: int) -> Request:
        steps, picks, positions, leases, repeats = bundle
        sizes, count = [step.samples for step in steps], len(positions)
        read = Read(0, count, steps[0].at.epoch, repeats=repeats, rank=rank, batches=len(steps))
        if not (picks and self._selection.is_mix):
            reads = self._reads(0, read, sizes, picks, positions, leases.get(0))
            return Request(steps, count, reads, None, bundle)
        owners = self._selection.edges.searchsorted(picks.samples, "right") - 1
        if self._joint:
            joint = PendingRequest(self._joint_read(read, picks, owners), sizes)
            return Request(steps, count, [(0, joint)], owners, bundle)
        reads, edges = [], np.cumsum([0, *sizes])
        for number, first in enumerate(self._selection.edges[:-1]):
            if not len(places := np.flatnonzero(owners == number)):
                continue
            # A dataset's read leaves out the steps to which it gives no sample.
            sizes = list(filter(None, np.diff(places.searchsorted(edges)).tolist()))
            padding = len(places) - int(places.searchsorted(count - repeats))
            read = msgspec.structs.replace(
                read, count=len(places), repeats=padding, batches=len(sizes)
            )
            samples, draws = picks.at(places)
            share = Picks(samples - first, draws)
            reads += self._reads(number, read, sizes, share, positions[places], leases.get(number))
        return Request(steps, count, reads, owners, bundle)

    def batches(self, request: Request, answers: list[list[Batch]]) -> list[Batch]:
        """One for each step, from the answers to all reads."""
        by_dataset: dict[int, list[Batch]] = {}
        for (channel, _), answer in zip(request.reads, answers, strict=True):
            route = self._routes[channel]
            if route.part.keys:
                answer = list(map(route.part.renamed, answer))
            if earlier := by_dataset.get(route.dataset):
                answer = list(map(merged_batch, zip(earlier, answer, strict=True)))
            by_dataset[route.dataset] = answer
        if request.owners is None:
            return by_dataset[0]
        batches, stop = [], 0
        pieces = {number: iter(answer) for number, answer in by_dataset.items()}
        for step in request.steps:
            owners = request.owners[stop : (stop := stop + step.samples)]
            if self._joint:
                batch = next(pieces[0])
            else:
                places = {number: np.flatnonzero(owners == number) for number in pieces}
                batch = self._joiner.join(
                    [BatchPiece(next(pieces[n]), at) for n, at in places.items() if len(at)]
                )
            if self._meta:
                batch.setdefault("_dataset", owners.copy())  # A field of that name wins.
            batches.append(batch)
        return batches

    def _reads(
        self,
        dataset: int,
        common: Read,
        sizes: list[int],
        picks: Picks | None,
        positions: Indices,
        leases: WindowLeases | None,
    ) -> list[tuple[int, PendingRequest]]:
        """One for each route to a dataset, under whose own numbers the samples are given."""
        cuts = tuple((0, *cut) for cut in leases.cuts(positions)) if leases else ()
        reads = []
        for channel, route in self._channels[dataset]:
            where = self._samples(route, picks) if picks else _positions(positions, sizes)
            announced = leases.announced() if leases and route.aligned else ()
            read = msgspec.structs.replace(common, cuts=cuts if announced else (), **where)
            reads.append((channel, PendingRequest(read, sizes, announced)))
        return reads

    def _samples(self, route: PartRoute, picks: Picks) -> dict[str, Any]:
        draws = picks.draws if route.part.served.opened.random else None
        if route.place and route.part.served.opened.random:
            first = self._selection.datasets[route.dataset]._parts[0].samples.at(picks.samples)
            draws = partner_draws(first, draws)
        return {"indices": route.part.samples.at(picks.samples), "draws": draws}

    def _joint_read(self, read: Read, picks: Picks, owners: Indices) -> Read:
        """It lists the samples dataset by dataset, each with its row in the slot."""
        rows, counts = owners.argsort(kind="stable"), np.bincount(owners).tolist()
        picks, cuts, stop = picks.at(rows), [], 0
        for number, count in enumerate(counts):
            if count:
                run = picks.samples[stop : (stop := stop + count)]
                run[:] = self._routes[number].part.samples.at(run - self._selection.edges[number])
                cuts.append((number, None, count))
        where = {"indices": picks.samples, "draws": picks.draws, "cuts": tuple(cuts), "rows": rows}
        return msgspec.structs.replace(read, **where)


def _positions(positions: Indices, sizes: list[int]) -> dict[str, Any]:
    """Where the server works out the samples, the batches of a bundle are evenly spaced."""
    start = int(positions[0])
    return {"start": start, "gap": int(positions[sizes[0]]) - start - sizes[0] if sizes[1:] else 0}


def _can_share_a_slot(routes: list[PartRoute]) -> bool:
    """A joint read gives all datasets the draws of a first part, so it takes no partner."""
    forms = {
        (route.part.served.connector.target, route.part.served.opened.form, str(route.fields))
        for route in routes
    }
    is_joinable = all(route.part.served.opened.form and not route.place for route in routes)
    return is_joinable and len(forms) == 1 and len(routes) <= limits.MAX_JOINED


def _check_meta_keys(partner: PartRoute) -> None:
    """The server checks only the first part of a zip, which is the one that it gives meta for."""
    for name in partner.fields or [info.name for info in partner.part.infos]:
        if name in META_KEYS:
            raise ConfigError(
                f"the zip has a field {quoted(name)}, which meta=True would overwrite; give the "
                "field another name, or give zip a dict"
            )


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
    chosen: list[list[str]] = [[] for _ in parts]
    for name in names:
        found = [
            (at, info.name.removeprefix(part.prefix))
            for at, part in enumerate(parts)
            for info in part.infos
            if info.name == name
            or info.name.startswith(f"{name}/")
            or (info.name == f"{name}_data" and info.width is not None)
        ]
        if not found:
            raise unknown_field(name, dataset.fields)
        for at, field in found:
            chosen[at].append(field)
    return [(part, list(dict.fromkeys(chosen[at]))) for at, part in enumerate(parts)]
