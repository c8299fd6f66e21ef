"""The iterator that trainers use. It owns the cursor, of which the daemon knows nothing.

`next()` asks the `Prefetcher` for the step at the cursor. The prefetcher draws requests from
`_steps` and submits them to its `RequestQueue`, which sends them over a `Connection`. The answer
comes back the same way, and `_slots` makes arrays of it. A mix has a prefetcher for each dataset,
and `_feeds` joins their batches.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import msgspec

from h5feed import _arguments
from h5feed._arguments import checked_int, optional_int
from h5feed._dataset import Dataset
from h5feed._feeds import Feed, MixFeed
from h5feed._joining import Joiner
from h5feed._mix import Mix
from h5feed._nesting import nested
from h5feed._partition_steps import check_partitions
from h5feed._prefetch import Prefetcher
from h5feed._queue import Cursor, RequestQueue
from h5feed._ranks import Ranks, ranks_of, world_size_of
from h5feed._selection import selection_of
from h5feed._state import LAST_EPOCH, State, check_step_size, restored
from h5feed._steps import SamplerRequests, Split
from h5feed_protocol import limits
from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Start


class Loader:
    """Batches of a dataset, as plain dicts. Each pass over it is the next epoch.

    Args:
        dataset: From `h5feed.connect`, `h5feed.open` or `h5feed.mix`.
        batch_size: Samples in each rank's batch.
        shuffle: Whether each epoch has an order of its own.
        seed: With the epoch, decides the order, the crops and a transform's `rng`.
        drop_last: Whether to leave out a last step that is not full.
        fields: The fields to keep. The default is all.
        meta: Whether to add `_index`, `_item`, `_row`, `_valid` and, with crops, `_origin`.
        indices: The samples of an epoch, in that order unless shuffled.
        weights: One for each sample of the dataset. An epoch is drawn with replacement.
        balance: A field whose values are drawn equally often.
        num_samples: The length of an epoch under `weights`, `balance` or a mix's weights.
        bucket_by: A field of varying shape, in which a step's samples are then of similar size.
        partitions: Divides the data into so many parts, so that each node reads only its own.
        map: Is given each batch. The loader yields its result.
        batch_sampler: Lists of indices, which are followed as they are.
        fixed_epoch: Makes every pass this epoch, as for validation.
        rank: This trainer's. Like `world_size`, it is looked up where it is not given.
        world_size: The number of trainers that split each epoch.
        prefetch: Batches to ask for ahead. The default follows from their size.
    """

    @_arguments.advising_on_habits
    def __init__(
        self,
        dataset: Dataset | Mix,
        batch_size: int = 1,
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
        bucket_by: str | bytes | None = None,
        partitions: int | None = None,
        map: Callable[[dict[str, Any]], Any] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        fixed_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        self._dataset, self._sampler, self._map = dataset, batch_sampler, map
        batch_size = checked_int("batch_size", batch_size, 1, limits.MAX_BATCH)
        self._seed = checked_int("seed", seed, 0, 2**64 - 1)
        self._fixed_epoch = optional_int("fixed_epoch", fixed_epoch, 0, LAST_EPOCH)
        self._rank = optional_int("rank", rank, 0, 2**31)
        self._world_size = optional_int("world_size", world_size, 1, 2**31)
        if rank is not None and world_size is not None:
            ranks_of(self._rank, self._world_size)
        if not (map is None or callable(map)):
            raise ValueError(f"map must be a function that takes a batch, not {map!r:.80}")
        if batch_sampler is not None:
            _arguments.check_sampler(
                batch_sampler,
                isinstance(dataset, Mix),
                batch_size=batch_size > 1,
                shuffle=shuffle,
                drop_last=drop_last,
                indices=indices is not None,
                weights=weights is not None,
                balance=balance is not None,
                num_samples=num_samples is not None,
                bucket_by=bucket_by is not None,
                partitions=partitions is not None,
            )
            _arguments.check_unsplit(self._world_size or 1)
        names = _arguments.field_names(fields)
        prefetch = optional_int("prefetch", prefetch, 1, limits.MAX_PREFETCH)
        selection = selection_of(
            dataset, indices, weights, balance, num_samples, bucket_by, partitions
        )
        self._selection, shuffle = selection, bool(shuffle) or selection.drawn
        self._split = Split(selection.length, batch_size, bool(drop_last))
        # A world of one may only mean that the framework has not been initialised yet.
        if selection.partitions and (world_size or world_size_of(None) > 1):
            self._checked_world_size()
        sizes = selection.batch_sizes(batch_size, shuffle) if batch_sampler is None else [None]
        parts = selection.partitions or 1
        self._starts = [
            Start(plan, size, shuffle, own_seed, names, bool(meta), prefetch, partitions=parts)
            for plan, size, own_seed in zip(
                selection.plans(), sizes, selection.seeds(self._seed), strict=True
            )
        ]
        self._bucket_size = 0
        """Under `bucket_by`, the size of step that the cursor's epoch was cut for."""
        self._cursor = Cursor(self._fixed_epoch or 0)
        """Where the next batch begins. A saved state holds this."""
        self._next_pass = self._cursor
        """Where the next pass begins."""
        self._states_loaded = 0
        """A pass that sees this change goes on from the state that was loaded."""
        self._batches = self._samples = 0
        self._began: float | None = None
        self._source: tuple[Ranks, object] | None = None
        self._set_up_feed(self._connected_queues(self._starts))
        selection.warn_of_order(shuffle, batch_sampler is not None)

    def __getstate__(self) -> dict[str, Any]:
        self._check_open()
        return vars(self) | {"_prefetchers": None, "_feed": None, "_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _batches=0, _samples=0, _began=None)
        self._set_up_feed(self._new_queues(self._starts))

    def __repr__(self) -> str:
        return f"<h5feed.Loader of {self.dataset!r}, at epoch {self.epoch}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives its memory back now, and not when it is collected. Its batches stay right."""
        for prefetcher in self._prefetchers:
            prefetcher.close()

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        if self._sampler is not None:
            return len(self._sampler)  # type: ignore[arg-type]
        return self._split.steps(self._checked_world_size())

    def __iter__(self) -> Iterator[Any]:
        return _LoaderIterator(self)

    @property
    def dataset(self) -> Dataset | Mix:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """None under a `batch_sampler`."""
        return self._split.batch_size if self._sampler is None else None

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
        """Counts what was handed out. It is small, ready for JSON, and the same on all ranks."""
        return self._state().saved()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Has the next pass go on from a saved state, at any batch size and world size."""
        self._check_open()
        length = self._split.length if self._sampler is None else None
        state = restored(state_dict, self._state(), length)
        if self._fixed_epoch not in (None, state.epoch):
            raise StateError(
                f"the state is of epoch {state.epoch}, and fixed_epoch is {self._fixed_epoch}; "
                "load it into the loader that saved it"
            )
        if state.position % self._starts[0].partitions and state.position != length:
            raise StateError("the state's position lies within a step; pass what state_dict() gave")
        if state.position:
            check_step_size(state.step_size, self._step_size_for_buckets(), state.epoch)
        seeds = self._selection.seeds(state.seed)
        starts = [
            msgspec.structs.replace(start, seed=seed, plan=plan)
            for start, seed, plan in zip(self._starts, seeds, state.plans, strict=True)
        ]
        if starts != self._starts:
            queues = self._connected_queues(starts)
            for prefetcher, queue in zip(self._prefetchers, queues, strict=True):
                prefetcher.replace_queue(queue)
            self._starts, self._seed, self._source = starts, state.seed, None
        self._go_to(Cursor(state.epoch, state.position))
        self._states_loaded += 1

    @property
    def stats(self) -> dict[str, float]:
        """This loader's figures since its first batch was asked for."""
        seconds = 0.0 if self._began is None else time.perf_counter() - self._began
        waited = sum(prefetcher.waited for prefetcher in self._prefetchers)
        return {
            "batches": self._batches,
            "samples": self._samples,
            "seconds": seconds,
            "waited": waited,
            "rate": self._samples / seconds if seconds else 0.0,
            "waiting": waited / seconds if seconds else 0.0,
            "reconnects": sum(prefetcher.queue.reconnects for prefetcher in self._prefetchers),
        }

    def _convert(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A framework's loader overrides this to make its own arrays."""
        return batch

    def _new_queues(self, starts: list[Start]) -> list[RequestQueue]:
        pairs = zip(self._selection.datasets, starts, strict=True)
        return [dataset._new_queue(start) for dataset, start in pairs]

    def _connected_queues(self, starts: list[Start]) -> list[RequestQueue]:
        queues = self._new_queues(starts)
        for queue in queues:
            queue.connect()
        return queues

    def _set_up_feed(self, queues: list[RequestQueue]) -> None:
        self._prefetchers = [Prefetcher(queue) for queue in queues]
        self._feed: Feed = self._prefetchers[0]
        if self._selection.counts:
            joiner = Joiner(self._selection.datasets[0]._opened.fields)
            self._feed = MixFeed(self._prefetchers, joiner, self._starts[0].meta)

    def _check_open(self) -> None:
        if any(prefetcher.queue.closed for prefetcher in self._prefetchers):
            raise ValueError("the loader or its dataset is closed")

    def _checked_world_size(self) -> int:
        world_size = world_size_of(self._world_size)
        check_partitions(self._selection.partitions or 1, self._split.batch_size, world_size)
        return world_size

    def _step_size_for_buckets(self) -> int:
        """0 without `bucket_by`."""
        if self._selection.choices[0].sizes is None:
            return 0
        return self._split.batch_size * world_size_of(self._world_size)

    def _state(self) -> State:
        selection, cursor = self._selection, self._cursor
        return State(
            2 if selection.extended else 1,
            *cursor,
            self._seed,
            self._starts[0].shuffle,
            [start.plan for start in self._starts],
            ("" if self._sampler is None else "batch_sampler") + selection.digest,
            self._bucket_size if cursor.position else self._step_size_for_buckets(),
        )

    def _go_to(self, cursor: Cursor) -> None:
        """Has the next pass begin at a step of this batch size and world size."""
        self._bucket_size = self._step_size_for_buckets()
        self._cursor = self._next_pass = cursor

    def _begin_pass(self) -> tuple[Cursor, object]:
        self._check_open()
        source, cursor = self._request_source(), self._skip_spent_epoch(self._next_pass)
        if cursor.position:  # The world size may have become known since the state was loaded.
            check_step_size(self._bucket_size, self._step_size_for_buckets(), cursor.epoch)
        self._bucket_size = self._step_size_for_buckets()
        self._began = self._began or time.perf_counter()
        self._cursor, self._next_pass = cursor, self._next_epoch(cursor)
        return cursor, source

    def _request_source(self) -> object:
        selection = self._selection
        if self._sampler is not None:
            _arguments.check_unsplit(world_size_of(self._world_size))
            opened = selection.datasets[0]._opened
            return SamplerRequests(self._sampler, opened, selection.choices[0].indices)
        ranks, fixed = ranks_of(self._rank, self._world_size), self._fixed_epoch is not None
        self._checked_world_size()
        selection.advise_partitions(ranks)
        # Prefetch goes on into the next pass only where that has the very same source object.
        if self._source is None or self._source[0] != ranks:
            source = selection.source(self._starts, self._seed, self._split, ranks, fixed)
            self._source = ranks, source
        return self._source[1]

    def _skip_spent_epoch(self, cursor: Cursor) -> Cursor:
        """The cursor, or the next epoch's if no step is left at this batch size and world size."""
        if self._sampler is not None or not cursor.position:
            return cursor
        left = self._split.steps(world_size_of(self._world_size), cursor.position)
        return cursor if left else self._next_epoch(cursor)

    def _next_epoch(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch + (self._fixed_epoch is None))


class _LoaderIterator(Iterator[Any]):
    """One pass over a loader, owned by whoever called `iter()`.

    It takes its epoch at the first `next()`. Unlike a generator, it can go on after a DataError.
    """

    _source: object

    def __init__(self, loader: Loader) -> None:
        self._loader, self._states_loaded = loader, -1
        self._cursor: Cursor | None = Cursor(0)
        """None once the pass has ended. The first `next()` sets the real start."""

    def __next__(self) -> Any:
        loader = self._loader
        if self._cursor is None:
            raise StopIteration
        # The counts differ at the first call, and after each `load_state_dict`.
        if self._states_loaded != loader._states_loaded:
            self._cursor, self._source = loader._begin_pass()
            self._states_loaded = loader._states_loaded
        taken = loader._feed.take(self._cursor, self._source)
        self._cursor = taken[0].after if taken else None
        loader._cursor = self._cursor or loader._next_pass
        if taken is None:
            raise StopIteration
        step, batch = taken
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
