"""The loader owns the cursor, of which the daemon knows nothing."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import msgspec

from h5feed._dataset.dataset import Dataset
from h5feed._dataset.mix import Mix
from h5feed._loader import advice, arguments
from h5feed._loader.attendance import Attendance
from h5feed._loader.gathering import GatheredPass, accelerate_state, announce
from h5feed._loader.look_ahead import LookAhead
from h5feed._loader.prefetch import Prefetcher, StepSource
from h5feed._loader.replacing import ReplacingRouter
from h5feed._loader.router import Router
from h5feed._loader.selection import Selection, is_random
from h5feed._loader.state import FORMAT, LAST_EPOCH, State, check_cut, restored
from h5feed._net.queue import RequestQueue
from h5feed._order.numbers import Numbers
from h5feed._order.sampled import SampledSteps
from h5feed._order.stepper import Batching, Cursor, LastStep, Stepper
from h5feed._ranks import Ranks, ranks_of, this_trainer, world_size_of
from h5feed._values import checked_int, optional_int
from h5feed_protocol import limits
from h5feed_protocol.columns import nested
from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Pass, Start, Trainer
from h5feed_protocol.order import Plan


class Loader:
    """Batches of a dataset, as plain dicts. Each pass over it is the next epoch.

    Args:
        dataset: From `h5feed.connect`, `open`, `zip` or `mix`.
        batch_size: Samples in each rank's batch: by default 1, or under `max_size` any number.
        shuffle: Whether each epoch has an order of its own.
        seed: With the epoch, decides the order, the crops and a transform's `rng`.
        drop_last: Whether to leave out a last step that is not full.
        fields: The fields to keep. The default is all.
        meta: Whether to add `_index`, `_item`, `_row`, `_valid` and, with crops, `_origin`.
        indices: The samples of an epoch, in that order unless shuffled.
        weights: One for each sample of the dataset. An epoch is drawn with replacement.
        balance: A field whose values are drawn equally often, or "_item" or "_file".
        num_samples: The length of a shuffled or drawn epoch.
        bucket_by: Gives a step samples of similar length. It is a field of varying shape, a field
            that holds lengths, or each sample's length.
        max_size: For such fields, the most that the lengths in a batch may add up to.
        partitions: Divides the data into so many parts, so that each node reads only its own.
        map: Is given each batch. The loader yields its result.
        batch_sampler: Lists of indices, which are followed as they are.
        on_error: "replace" puts another sample in the place of one that cannot be made.
        fixed_epoch: Makes every pass this epoch, as for validation.
        rank: This trainer's. Like `world_size`, it is looked up where it is not given.
        world_size: The number of trainers that split each epoch.
        prefetch: Batches to ask for ahead. The default follows from their size.
    """

    @arguments.reject_dataloader_arguments
    def __init__(
        self,
        dataset: Dataset | Mix,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        fields: Iterable[str | bytes] | None = None,
        meta: bool = False,
        indices: Iterable[int] | None = None,
        weights: Iterable[float] | None = None,
        balance: str | bytes | None = None,
        num_samples: int | None = None,
        bucket_by: str | bytes | Iterable[int] | None = None,
        max_size: Mapping[str, int] | None = None,
        partitions: int | None = None,
        map: Callable[[dict[str, Any]], Any] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        fixed_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        self._dataset, self._sampler, self._map = dataset, batch_sampler, map
        self._batch_size = optional_int("batch_size", batch_size, 1, limits.MAX_BATCH)
        seed = checked_int("seed", seed, 0, 2**64 - 1)
        self._fixed_epoch = optional_int("fixed_epoch", fixed_epoch, 0, LAST_EPOCH)
        self._rank = optional_int("rank", rank, 0, 2**31)
        self._world_size = optional_int("world_size", world_size, 1, 2**31)
        if rank is not None and world_size is not None:
            ranks_of(self._rank, self._world_size)
        if not (map is None or callable(map)):
            raise ValueError(f"map must be a function that takes a batch, not {map!r:.80}")
        if on_error not in ("raise", "replace"):
            raise ValueError(f'on_error must be "raise" or "replace", not {on_error!r:.80}')
        if batch_sampler is not None:
            arguments.check_sampler(
                batch_sampler,
                batch_size=(self._batch_size or 1) > 1,
                shuffle=shuffle,
                drop_last=drop_last,
                indices=indices is not None,
                weights=weights is not None or bool(isinstance(dataset, Mix) and dataset._weights),
                balance=balance is not None,
                num_samples=num_samples is not None,
                bucket_by=bucket_by is not None,
                max_size=max_size is not None,
                partitions=partitions is not None,
                on_error=on_error == "replace",
            )
            arguments.check_unsplit(self._world_size or 1)
        names = arguments.field_names(fields)
        prefetch = optional_int("prefetch", prefetch, 1, limits.MAX_PREFETCH)
        self._selection = selection = Selection(
            dataset,
            shuffle=bool(shuffle),
            indices=indices,
            weights=weights,
            balance=balance,
            num_samples=num_samples,
            bucket_by=bucket_by,
            max_size=max_size,
            partitions=partitions,
        )
        most = self._batch_size or (limits.MAX_BATCH if selection.limits else 1)
        self._batching = Batching(most, self._fixed_epoch, selection.sizes, selection.limits)
        self._drop_last, routed = bool(drop_last), (selection, names, bool(meta))
        replaces = on_error == "replace"
        self._router = ReplacingRouter(*routed, self._world_size) if replaces else Router(*routed)
        described = [dataset._parts[0].served.opened for dataset in selection.datasets]
        # Partitions need groups that are small enough to be dealt.
        self._plans = [(selection.partitions and own.fine_plan) or own.plan for own in described]
        typical = [int(limit / max(lengths.mean(), 1)) for lengths, limit in selection.limits or ()]
        size = max(min([most, *typical]), 1) if batch_sampler is None else None
        self._start = Start(
            self._plans[0],
            size,
            selection.shuffle,
            seed,
            names,
            bool(meta),
            prefetch,
            partitions=selection.partitions or 1,
        )
        self._steppers: dict[tuple[Ranks, LastStep], Stepper] = {}
        """Prefetch goes on into the next pass only where that has the very same stepper."""
        # A world of one may only mean that the framework has not been initialised yet.
        if selection.partitions and (world_size or world_size_of(None) > 1):
            self._counting()
        self._cut = 0, 0
        """What `_present_cut` gave when the cursor's epoch began."""
        self._cursor = Cursor(self._fixed_epoch or 0)
        """Where the next batch begins. A saved state holds this."""
        self._next_pass = self._cursor
        """Where the next pass begins."""
        self._states_loaded = 0
        """A pass that sees this change goes on from the state that was loaded."""
        self._batches = self._samples = 0
        self._began: float | None = None
        self._set_up_feed(self._connected_queues(self._start, self._plans))
        advice.warn_of_order(selection, batch_sampler is not None)

    def __getstate__(self) -> dict[str, Any]:
        self._check_open()
        return vars(self) | {"_prefetcher": None, "_feed": None, "_steppers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _batches=0, _samples=0, _began=None)
        self._set_up_feed(self._router.new_queues(self._router.starts(self._start, self._plans)))

    def __repr__(self) -> str:
        return f"<h5feed.Loader of {self.dataset!r}, at epoch {self.epoch}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives its memory back now, and not when it is collected. Its batches stay right."""
        self._prefetcher.close()

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        if self._sampler is not None:
            return len(self._sampler)  # type: ignore[arg-type]
        return self._counting().count(Cursor(self._cursor.epoch))

    def __iter__(self) -> Iterator[Any]:
        return _LoaderIterator(self)

    @property
    def dataset(self) -> Dataset | Mix:
        """The dataset or mix that it was given."""
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """Samples in each rank's batch. None under a `batch_sampler`, or under `max_size` alone."""
        if self._sampler is not None:
            return None
        return self._batch_size if self._selection.limits else self._batching.batch_size

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once the last batch is out."""
        cursor = self._cursor
        return self._skip_spent_epoch(cursor).epoch if cursor is self._next_pass else cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next pass. For one that is being resumed, keeps the position."""
        epoch = checked_int("epoch", epoch, 0, LAST_EPOCH)
        if self._fixed_epoch is None and epoch != self._next_pass.epoch:
            self._next_pass = Cursor(epoch)
        self._cursor = self._next_pass

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, for `load_state_dict`.

        It is small, ready for JSON, and the same on all ranks.
        """
        return self._state().saved()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Has the next pass go on from a `state_dict`, at any batch size and world size.

        Raises StateError for one of other data or another order. `strict=False` takes a state that
        was saved on other data of the same length.
        """
        self._check_open()
        length = self._selection.length if self._sampler is None else None
        state = restored(state_dict, self._state(), length, strict)
        if self._fixed_epoch not in (None, state.epoch):
            raise StateError(
                f"the state is of epoch {state.epoch}, and fixed_epoch is {self._fixed_epoch}; "
                "load it into the loader that saved it"
            )
        if state.position:
            check_cut((state.step_size, state.world_size), self._present_cut(), state.epoch)
        start = msgspec.structs.replace(self._start, seed=state.seed)
        if (start, state.plans) != (self._start, self._plans):
            self._prefetcher.replace_queues(self._connected_queues(start, state.plans))
            self._start, self._plans, self._steppers = start, state.plans, {}
            self._router.begin(self._router.starts(start, state.plans))
        self._go_to(Cursor(state.epoch, state.position))
        self._states_loaded += 1

    @property
    def stats(self) -> dict[str, float]:
        """This loader's figures since its first batch was asked for.

        They are `batches`, `samples`, `seconds`, the `rate` in samples a second, the seconds that
        it has `waited` and their share as `waiting`, its `reconnects`, and the samples `replaced`.
        """
        seconds = 0.0 if self._began is None else time.perf_counter() - self._began
        waited = self._prefetcher.waited
        return {
            "batches": self._batches,
            "samples": self._samples,
            "seconds": seconds,
            "waited": waited,
            "rate": self._samples / seconds if seconds else 0.0,
            "waiting": waited / seconds if seconds else 0.0,
            "reconnects": sum(queue.reconnects for queue in self._prefetcher.queues),
            "replaced": len(self._router.replaced),
        }

    def _convert(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A framework's loader overrides this to make its own arrays."""
        return batch

    def _connected_queues(self, start: Start, plans: list[Plan]) -> list[RequestQueue]:
        queues = self._router.new_queues(self._router.starts(start, plans))
        for queue in queues:
            queue.connect()
        return queues

    def _set_up_feed(self, queues: list[RequestQueue]) -> None:
        self._router.begin(self._router.starts(self._start, self._plans))
        self._prefetcher = Prefetcher(self._router, queues)
        self._feed: Prefetcher | LookAhead = self._prefetcher

    def _check_open(self) -> None:
        if self._prefetcher.closed:
            raise ValueError("the loader or its dataset is closed")

    def _stepper(self, ranks: Ranks) -> Stepper:
        key = ranks, self._last_step(ranks.world_size)
        if key not in self._steppers:
            epochs = self._selection.epochs(self._plans, self._start.seed)
            self._steppers[key] = Stepper(epochs, self._batching, *key)
        return self._steppers[key]

    def _counting(self) -> Stepper:
        """A stepper for what all ranks have in common, since this one's may not be known yet."""
        world_size = world_size_of(self._world_size)
        known = (ranks for ranks, _ in self._steppers if ranks.world_size == world_size)
        return self._stepper(next(known, Ranks(self._rank or 0, world_size)))

    def _last_step(self, world_size: int) -> LastStep:
        if self._drop_last:
            return LastStep.DROPPED
        if not self._selection.shuffle and world_size > 1 and accelerate_state():
            return LastStep.PADDED_AT_END
        return LastStep.PADDED if self._selection.shuffle or self._start.meta else LastStep.UNEVEN

    def _remainder(self, at: Cursor) -> int:
        """The samples to keep of a last step that all processes gather, or 0 to keep all."""
        world_size, left = world_size_of(self._world_size), self._selection.length - at.position
        is_cut = world_size == world_size_of(None) and not self._selection.limits
        return left if is_cut and left < self._batching.batch_size * world_size else 0

    def _present_cut(self) -> tuple[int, int]:
        """The state's `step_size` and `world_size`."""
        size, _, sizes, packed = self._batching
        if sizes is None and not packed:
            return 0, 0
        world_size = world_size_of(self._world_size)
        return size * world_size, world_size * bool(packed)

    def _state(self) -> State:
        selection, cursor = self._selection, self._cursor
        return State(
            FORMAT,
            *cursor,
            self._start.seed,
            selection.shuffle,
            self._plans,
            ("" if self._sampler is None else "batch_sampler") + selection.digest,
            *(self._cut if cursor.position else self._present_cut()),
            [part.served.opened.data for dataset in selection.datasets for part in dataset._parts],
        )

    def _go_to(self, cursor: Cursor) -> None:
        """Has the next pass begin at a step of this batch size and world size."""
        self._cut = self._present_cut()
        self._cursor = self._next_pass = cursor

    def _begin_pass(self) -> tuple[Cursor, StepSource]:
        self._check_open()
        if self._next_pass.position:  # The world size may have become known since a state came.
            check_cut(self._cut, self._present_cut(), self._next_pass.epoch)
        cursor, selection = self._skip_spent_epoch(self._next_pass), self._selection
        source: StepSource
        if self._sampler is None:
            source = self._stepper(ranks := ranks_of(self._rank, self._world_size))
            source.check(cursor)
            advice.advise_partitions(selection, ranks)
        else:
            arguments.check_unsplit(world_size_of(self._world_size))
            own = selection.datasets[0]._parts[0].samples
            samples = Numbers.all(selection.length) if selection.is_mix else own
            source = SampledSteps(self._sampler, samples, any(map(is_random, selection.datasets)))
        self._cut, self._began = self._present_cut(), self._began or time.perf_counter()
        self._cursor, self._next_pass = cursor, self._batching.following(cursor)
        return cursor, source

    def _attendance(self, stepper: Stepper, epoch: int) -> Attendance | None:
        """For ranks that were looked up, and that have one address to meet at."""
        served, (rank, world_size) = self._selection.datasets[0]._parts[0].served, stepper.ranks
        if self._rank is not None or world_size == 1 or served.connector.target.addresses[1:]:
            return None
        state = self._state()
        data = [own.layout + (own.names if own.remote else own.content) for own in state.data or ()]
        same = ascii([data, state.choice, state.shuffle, self._batching.batch_size, world_size])
        trainer = Trainer(this_trainer().launch, rank)
        order = (state.seed, epoch) if state.shuffle else (0, 0)
        request = Pass(trainer, hashlib.sha256(same.encode()).hexdigest(), *order)
        return Attendance(served, request, world_size)

    def _skip_spent_epoch(self, cursor: Cursor) -> Cursor:
        """The cursor, or the next epoch's if no step is left at this batch size and world size."""
        if self._sampler is not None or not cursor.position or self._counting().count(cursor):
            return cursor
        return self._batching.following(cursor)


class _LoaderIterator(Iterator[Any]):
    """One pass over a loader, owned by whoever called `iter()`.

    It takes its epoch at the first `next()`. Unlike a generator, it can go on after a DataError.
    """

    _source: StepSource
    _attendance: Attendance | None = None
    _gathered: GatheredPass | None = None
    _under_accelerate = False

    def __init__(self, loader: Loader) -> None:
        self._loader, self._states_loaded = loader, -1
        self._cursor: Cursor | None = Cursor(0)
        """None once the pass has ended. The first `next()` sets the real start."""

    def __next__(self) -> Any:
        loader = self._loader
        if self._cursor is None:
            if self._gathered:
                self._gathered.end()
            raise StopIteration
        # The counts differ at the first call, and after each `load_state_dict`.
        if self._states_loaded != loader._states_loaded:
            self._begin()
        taken = loader._feed.take(self._cursor, self._source)
        if taken and self._attendance:
            self._attendance.check(is_last=taken[0].after is None)
        self._cursor = taken[0].after if taken else None
        loader._cursor = self._cursor or loader._next_pass
        if taken is None:
            raise StopIteration
        step, batch = taken
        if self._under_accelerate:
            announce(self._gathered)
        if (gathered := self._gathered) and step.after is None:
            gathered.end_of_dataloader, gathered.remainder = True, loader._remainder(step.at)
        if isinstance(batch, Exception):
            raise batch
        loader._batches += 1
        loader._samples += step.samples
        batch = loader._convert(nested(batch, loader._selection.datasets[0]._paths))
        if loader._map is None:
            return batch
        try:
            return loader._map(batch)
        except StopIteration as error:
            raise RuntimeError("map raised StopIteration, which would end the epoch") from error

    def _begin(self) -> None:
        loader = self._loader
        self._cursor, self._source = cursor, source = loader._begin_pass()
        self._states_loaded = loader._states_loaded
        self._under_accelerate = bool(accelerate_state())
        if isinstance(source, Stepper):
            self._attendance = loader._attendance(source, cursor.epoch)
            if not (self._gathered or loader._selection.shuffle) and self._under_accelerate:
                self._gathered = GatheredPass(self)
