"""The iterator that trainers use. It owns the cursor, of which the daemon knows nothing.

`next()` asks the `Prefetcher` for the step at the cursor. The prefetcher draws requests from
`_steps` and submits them to its `RequestQueue`, which sends them over a `Connection`. The answer
comes back the same way, and `_slots` makes arrays of it.
"""

import contextlib
import functools
import operator
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import msgspec

from h5feed._dataset import Dataset
from h5feed._epochs import Epoch, choice_of, is_ascending
from h5feed._names import as_text
from h5feed._nesting import nested
from h5feed._prefetch import Prefetcher
from h5feed._queue import Cursor, RequestQueue
from h5feed._ranks import ranks_of, world_size_of
from h5feed._state import FORMAT, LAST_EPOCH, State, restored
from h5feed._steps import EpochRequests, RequestSource, SamplerRequests, Split
from h5feed._warnings import warn
from h5feed_protocol import limits
from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Start


class Loader:
    """Batches of a dataset, as plain dicts. Each pass over it is the next epoch.

    Args:
        dataset: From `h5feed.connect` or `h5feed.open`.
        batch_size: Samples in each rank's batch.
        shuffle: Whether each epoch has an order of its own.
        seed: With the epoch, decides the order, the crops and a transform's `rng`.
        drop_last: Whether to leave out a last step that is not full.
        fields: The fields to keep. The default is all.
        meta: Whether to add `_index`, `_item`, `_row`, `_valid` and, with crops, `_origin`.
        indices: The samples of an epoch, in that order unless shuffled.
        weights: One for each sample of the dataset. An epoch is drawn with replacement.
        batch_sampler: Lists of indices, which are followed as they are.
        fixed_epoch: Makes every pass this epoch, as for validation.
        rank: This trainer's. Like `world_size`, it is looked up where it is not given.
        world_size: The number of trainers that split each epoch.
        prefetch: Batches to ask for ahead. The default follows from their size.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        fields: Iterable[str | bytes] | None = None,
        meta: bool = False,
        indices: Iterable[int] | None = None,
        weights: Iterable[float] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        fixed_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise ValueError(
                "dataset must come from h5feed.connect or h5feed.open; for a part of one, pass "
                "indices="
            )
        self._dataset = dataset
        batch_size = _checked_int("batch_size", batch_size, 1, limits.MAX_BATCH)
        self._sampler = batch_sampler
        self._fixed_epoch = _optional_int("fixed_epoch", fixed_epoch, 0, LAST_EPOCH)
        self._rank = _optional_int("rank", rank, 0, 2**31)
        self._world_size = _optional_int("world_size", world_size, 1, 2**31)
        if rank is not None and world_size is not None:
            ranks_of(self._rank, self._world_size)
        if batch_sampler is not None:
            chosen = indices is not None or weights is not None
            _check_sampler(batch_sampler, batch_size > 1 or shuffle or drop_last or chosen)
            _check_unsplit(self._world_size or 1)
        self._choice = choice_of(indices, weights, len(dataset))
        self._split = Split(self._choice.length, batch_size, bool(drop_last))
        self._start = Start(
            plan=dataset._opened.plan,
            batch_size=None if batch_sampler is not None else min(batch_size, self._choice.length),
            shuffle=bool(shuffle) or weights is not None,
            seed=_checked_int("seed", seed, 0, 2**64 - 1),
            fields=_field_names(fields),
            meta=bool(meta),
            prefetch=_optional_int("prefetch", prefetch, 1, limits.MAX_PREFETCH),
        )
        self._cursor = Cursor(self._fixed_epoch or 0)
        """Where the next batch begins. A saved state holds this."""
        self._next_pass = self._cursor
        """Where the next pass begins."""
        self._states_loaded = 0
        """A pass that sees this change goes on from the state that was loaded."""
        self._batches = self._samples = 0
        self._began: float | None = None
        self._epoch_requests: EpochRequests | None = None
        self._prefetcher = Prefetcher(self._connected_queue(self._start))
        self._warn_of_order()

    def __getstate__(self) -> dict[str, Any]:
        self._check_open()
        return vars(self) | {"_prefetcher": None, "_epoch_requests": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _batches=0, _samples=0, _began=None)
        self._prefetcher = Prefetcher(self._dataset._new_queue(self._start))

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
        return self._split.steps(world_size_of(self._world_size))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _LoaderIterator(self)

    @property
    def dataset(self) -> Dataset:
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
        epoch = _checked_int("epoch", epoch, 0, LAST_EPOCH)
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
        start = msgspec.structs.replace(self._start, seed=state.seed, plan=state.plan)
        if start != self._start:
            self._prefetcher.replace_queue(self._connected_queue(start))
            self._start, self._epoch_requests = start, None
        self._cursor = self._next_pass = Cursor(state.epoch, state.position)
        self._states_loaded += 1

    @property
    def stats(self) -> dict[str, float]:
        """This loader's figures since its first batch was asked for."""
        seconds = 0.0 if self._began is None else time.perf_counter() - self._began
        waited = self._prefetcher.waited
        return {
            "batches": self._batches,
            "samples": self._samples,
            "seconds": seconds,
            "waited": waited,
            "rate": self._samples / seconds if seconds else 0.0,
            "waiting": waited / seconds if seconds else 0.0,
            "reconnects": self._prefetcher.queue.reconnects,
        }

    def _convert(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A framework's loader overrides this to make its own arrays."""
        return batch

    def _connected_queue(self, start: Start) -> RequestQueue:
        queue = self._dataset._new_queue(start)
        queue.connect()
        return queue

    def _check_open(self) -> None:
        if self._prefetcher.queue.closed:
            raise ValueError("the loader or its dataset is closed")

    def _warn_of_order(self) -> None:
        """Warns of a shuffle that mixes poorly, or of an order that is costly to read."""
        opened, indices = self._dataset._opened, self._choice.indices
        if self._start.shuffle:
            if opened.mixing:
                warn(opened.mixing)
        elif len(opened.plan.sizes()) > opened.plan.window and (
            self._sampler is not None or not (indices is None or is_ascending(indices))
        ):
            warn(
                f"{opened.name}: an order of your own is costly on these chunks, since each "
                "sample may decode a whole block unless memory holds them all; sort the "
                "indices, pass shuffle=True, or rewrite the data with `h5feed pack`"
            )

    def _state(self) -> State:
        start = self._start
        choice = self._choice.digest if self._sampler is None else "batch_sampler"
        return State(FORMAT, *self._cursor, start.seed, start.shuffle, start.plan, choice)

    def _begin_pass(self) -> tuple[Cursor, RequestSource]:
        self._check_open()
        source, cursor = self._request_source(), self._skip_spent_epoch(self._next_pass)
        self._began = self._began or time.perf_counter()
        self._cursor, self._next_pass = cursor, self._next_epoch(cursor)
        return cursor, source

    def _request_source(self) -> RequestSource:
        """The source holds no reference to the loader, so a dropped loader is freed at once."""
        opened, start = self._dataset._opened, self._start
        if self._sampler is not None:
            _check_unsplit(world_size_of(self._world_size))
            return SamplerRequests(self._sampler, opened)
        ranks = ranks_of(self._rank, self._world_size)
        # Prefetch goes on into the next pass only where that has the very same source object.
        if self._epoch_requests is None or self._epoch_requests.ranks != ranks:
            epoch_of = functools.partial(
                Epoch, opened, start.plan, self._choice, start.shuffle, start.seed
            )
            self._epoch_requests = EpochRequests(
                self._split, ranks, self._fixed_epoch is not None, epoch_of
            )
        return self._epoch_requests

    def _skip_spent_epoch(self, cursor: Cursor) -> Cursor:
        """The cursor, or the next epoch's if no step is left at this batch size and world size."""
        if self._sampler is not None or not cursor.position:
            return cursor
        left = self._split.steps(world_size_of(self._world_size), cursor.position)
        return cursor if left else self._next_epoch(cursor)

    def _next_epoch(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch + (self._fixed_epoch is None))


class _LoaderIterator(Iterator[dict[str, Any]]):
    """One pass over a loader, owned by whoever called `iter()`.

    It takes its epoch at the first `next()`. Unlike a generator, it can go on after a DataError.
    """

    _source: RequestSource

    def __init__(self, loader: Loader) -> None:
        self._loader, self._states_loaded = loader, -1
        self._cursor: Cursor | None = Cursor(0)
        """None once the pass has ended. The first `next()` sets the real start."""

    def __next__(self) -> dict[str, Any]:
        loader = self._loader
        if self._cursor is None:
            raise StopIteration
        # The counts differ at the first call, and after each `load_state_dict`.
        if self._states_loaded != loader._states_loaded:
            self._cursor, self._source = loader._begin_pass()
            self._states_loaded = loader._states_loaded
        taken = loader._prefetcher.take(self._cursor, self._source)
        self._cursor = taken[0].after if taken else None
        loader._cursor = self._cursor or loader._next_pass
        if taken is None:
            raise StopIteration
        step, batch = taken
        if isinstance(batch, Exception):
            raise batch
        loader._batches += 1
        loader._samples += step.samples
        return loader._convert(nested(batch, loader._dataset._paths))


def _check_sampler(sampler: object, has_order_options: bool) -> None:
    if not isinstance(sampler, Iterable):
        raise ValueError(f"batch_sampler must be an iterable of index lists, not {sampler!r:.80}")
    if has_order_options:
        raise ValueError(
            "a batch_sampler makes the batches itself; leave out batch_size, shuffle, drop_last, "
            "indices and weights"
        )


def _check_unsplit(world_size: int) -> None:
    if world_size > 1:
        raise ValueError(
            f"a batch_sampler is not split among the {world_size} ranks; give each a sampler of "
            "its own, and pass world_size=1"
        )


def _checked_int(name: str, value: Any, low: int, high: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r:.80}")


def _optional_int(name: str, value: Any, low: int, high: int) -> int | None:
    return None if value is None else _checked_int(name, value, low, high)


def _field_names(fields: Iterable[str | bytes] | None) -> list[str] | None:
    if fields is None:
        return None
    single = isinstance(fields, str | bytes) or not isinstance(fields, Iterable)
    names = [as_text(name) for name in ([fields] if single else fields)]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("fields must be a list of at least one of the dataset's field names")
    return names
