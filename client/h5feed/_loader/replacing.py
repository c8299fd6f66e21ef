"""`on_error="replace"`: asks for a batch again, with a substitute for a sample that has failed.

A substitute follows from the bad sample and the loader's choice of samples alone. So a batch is the
same whether or not its bad samples were known ahead, as they are not after a resume.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5feed._loader.router import Batch, Request, Router
from h5feed._loader.selection import Selection, is_random
from h5feed._net.queue import Answer, RequestQueue
from h5feed._order.order import Picks
from h5feed._order.stepper import Bundle
from h5feed._ranks import world_size_of
from h5feed._warnings import warn
from h5feed_protocol.errors import DataError
from h5feed_protocol.messages import Start
from h5feed_protocol.order import PlainOrder
from h5feed_protocol.permutation import Purpose, hashed, key_of

_MOST_OF_AN_EPOCH = 0.01
_MOST_SUBSTITUTES = 16
_CANDIDATES = 4096


class ReplacingRouter(Router):
    """It asks again on connections of its own, so the requests that are under way go on."""

    joins_in_a_slot = False  # The error of a joint read would not say whose sample has failed.

    def __init__(
        self, selection: Selection, fields: list[str] | None, meta: bool, world_size: int | None
    ) -> None:
        super().__init__(selection, fields, meta)
        self._world_size = world_size
        self._lasting = np.empty(0, np.int64)
        """The samples that would fail in any epoch."""
        self._epoch: tuple[int, set[tuple[int, int]]] = -1, set()
        """The latest epoch, and the steps' positions and places of the replacements in it."""
        self._queues: list[RequestQueue] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queues": []}

    def begin(self, starts: list[Start]) -> None:
        self.close()
        self._queues, first = self.new_queues(starts), starts[0]
        self._plain_order = PlainOrder(first.plan, first.seed, first.shuffle)

    def close(self) -> None:
        for queue in self._queues:
            queue.close()

    def request(self, bundle: Bundle, rank: int) -> Request:
        if not len(self._lasting):
            return super().request(bundle, rank)
        return self._substituted(self._with_picks(bundle), rank, Counter())

    def mended(self, request: Request, answers: list[Answer]) -> tuple[Request, list[Answer]]:
        failures = Counter[int]()
        """By place, the samples that have failed there by chance."""
        while not (excess := self._count(request)):
            found = zip(request.reads, answers, strict=True)
            channel, error = next(
                ((at, e) for (at, _), e in found if isinstance(e, Exception)), (0, None)
            )
            if not isinstance(error, DataError) or error._sample is None:
                return request, answers
            route, bundle = self._routes[channel], self._with_picks(request.bundle)
            lasting = error._lasting or not is_random(self._selection.datasets[route.dataset])
            if not lasting and len(request.steps) > 1:  # Its other draws may be good.
                return request, answers
            assert bundle.picks
            asked, (first, stop) = (
                bundle.picks.samples.copy(),
                self._selection.edges[route.dataset :][:2],
            )
            asked[list(request.substitutes)] = list(request.substitutes.values())
            own = np.flatnonzero((asked >= first) & (asked < stop))
            places = own[route.part.samples.at(asked[own] - first) == error._sample]
            self._report(np.unique(asked[places]).tolist(), error)
            if lasting:
                self._lasting = np.union1d(self._lasting, asked[places])
            else:
                failures.update(places.tolist())
            rank = request.reads[0][1].read.rank
            again = self._substituted(bundle._replace(leases={}), rank, failures)
            if any(again.substitutes.get(at, -1) in (-1, asked[at]) for at in places) or not len(
                places
            ):
                return request, answers
            request, answers = again, self._answers(again)
        return request, [excess]

    def batches(self, request: Request, answers: list[list[Batch]]) -> list[Batch]:
        batches = super().batches(request, answers)
        if not self._meta:
            return batches
        part = self._routes[0].part
        for (step, at), sample in zip(
            _places_of(request), request.substitutes.values(), strict=True
        ):
            batch, places = batches[step], np.array([at])
            if part.served.opened.whole_batches:  # The function may have moved it, or dropped it.
                alike = batch["_valid"] & (batch["_index"] == part.samples.at(np.array([sample])))
                places = places if alike[at : at + 1].any() else np.flatnonzero(alike)[-1:]
            batch["_valid"][places] = False  # A substitute has its own turn as well.
        return batches

    def _with_picks(self, bundle: Bundle) -> Bundle:
        if bundle.picks:
            return bundle
        samples = self._plain_order.samples(bundle.steps[0].at.epoch, bundle.positions)
        return bundle._replace(picks=Picks(samples))

    def _substituted(self, bundle: Bundle, rank: int, failures: Counter[int]) -> Request:
        assert bundle.picks
        samples, substitutes = bundle.picks.samples.copy(), {}
        is_lasting = np.isin(samples, self._lasting)
        for at in {*np.flatnonzero(is_lasting).tolist(), *failures}:
            others = self._substitutes_for(int(samples[at]))
            others = others[~np.isin(others, self._lasting)][failures[at] - (not is_lasting[at]) :]
            if len(others):
                samples[at] = substitutes[at] = int(others[0])
        request = super().request(
            bundle._replace(picks=bundle.picks._replace(samples=samples)), rank
        )
        return request._replace(bundle=bundle, substitutes=substitutes)

    def _substitutes_for(self, sample: int) -> Any:
        """Samples of its dataset that the loader may take, and that respect `max_size`."""
        selection = self._selection
        dataset = int(selection.edges.searchsorted(sample, "right")) - 1
        chosen = selection.choices[dataset].samples
        noise = hashed(np.arange(_CANDIDATES), key_of(Purpose.SUBSTITUTES, sample))
        places = (noise % np.uint64(len(chosen))).astype(np.int64)
        if selection.weights:
            places = places[selection.weights[dataset][places] > 0]
        others = chosen.at(places) + selection.edges[dataset]
        for lengths, _ in selection.limits or ():
            others = others[lengths[others] <= lengths[sample]]
        others = others[np.sort(np.unique(others, return_index=True)[1])]
        return others[others != sample][:_MOST_SUBSTITUTES]

    def _answers(self, request: Request) -> list[Answer]:
        for channel, read in request.reads:
            if self._queues[channel].pending:  # An interrupt has left a request unanswered.
                self._queues[channel].cancel()
            self._queues[channel].submit(read)
        return [self._queues[channel].take() for channel, _ in request.reads]

    def _report(self, samples: list[int], error: DataError) -> None:
        first, *others = str(error).splitlines()
        for sample in set(samples).difference(self.replaced):
            self.replaced[sample] = reason = " ".join([first, *others[-1:]])
            warn(f"a sample is replaced by another: {reason}")

    def _count(self, request: Request) -> DataError | None:
        """Notes a request's replacements, and gives the error where its epoch has too many."""
        if not request.substitutes:
            return None
        if self._epoch[0] != (epoch := request.steps[0].at.epoch):
            self._epoch = epoch, set()
        noted = self._epoch[1]
        noted.update((request.steps[step].at.position, at) for step, at in _places_of(request))
        # A rank sees only its own, so it allows for four deviations of bad luck beyond its share.
        allowed = _MOST_OF_AN_EPOCH * self._selection.length
        share = allowed / world_size_of(self._world_size)
        if len(noted) <= min(allowed, share + 4 * math.sqrt(share) + 1):
            return None
        return DataError(
            f"more than {_MOST_OF_AN_EPOCH:.0%} of the epoch's {self._selection.length:,} samples "
            "fail, which is too many to replace; mend the cause, or leave them out with subset. "
            f"The latest: {next(reversed(self.replaced.values()))}"
        )


def _places_of(request: Request) -> Iterator[tuple[int, int]]:
    """For each substitute, its step among the request's, and its place in that step's batch."""
    edges = [0, *itertools.accumulate(step.samples for step in request.steps)]
    for place in request.substitutes:
        step = bisect.bisect_right(edges, place) - 1
        yield step, place - edges[step]
