"""A dataset as a trainer sees it: its fields, its items, and its samples by number."""

import operator
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray

from h5feed import _columns, _display, _splits, _views
from h5feed._connector import Connector
from h5feed._indices import check_sortable, checked_indices
from h5feed._names import as_text
from h5feed._nesting import flattened, nested, paths_of
from h5feed._pool import DaemonPool
from h5feed._queue import PendingRequest, RequestQueue
from h5feed._warnings import warn
from h5feed_protocol import dtypes, limits, messages
from h5feed_protocol.categories import contradicting_codes
from h5feed_protocol.columns import csr_rows
from h5feed_protocol.errors import ConfigError, ProtocolError
from h5feed_protocol.messages import FieldInfo, Read, Start
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, quoted, suggestion

_with_categories: "weakref.WeakSet[Dataset]" = weakref.WeakSet()


class _FieldPair(NamedTuple):
    """The two entries that a `Field` unpacks to."""

    shape: tuple[int | None, ...]
    """None on the axes that vary."""
    dtype: np.dtype[Any]
    """`object` for variable-length strings."""


class Field(_FieldPair):
    """What one sample holds of a field, as `Dataset.fields` gives it: a shape and a type."""

    categories: list[Any] | None = None
    """What the codes of a categorical field stand for."""
    width: int | None = None
    """For the three arrays of a sparse field, the number of the matrix's columns."""


class Item(NamedTuple):
    """A group or array that samples are taken from, as `Dataset.items` gives it."""

    file: str
    path: str
    samples: range


class Dataset:
    """A dataset's samples by number, made by `h5feed.connect` or `h5feed.open`.

    It owns one connection, and survives pickling and forks. So does each of its views and subsets.
    """

    def __init__(self, connector: Connector, indices: Indices | None = None) -> None:
        self._connector, self._queue = connector, RequestQueue(connector.connect)
        # An unpickled dataset knows its description already, and connects when it is first used.
        if connector.opened is None:
            self._queue.connect()
            assert connector.opened
            for warning in connector.opened.warnings:
                warn(warning)
        self._opened = connector.opened
        self._indices = indices
        """For a subset, its samples' numbers in `_opened`."""
        self._parent: Dataset | None = None
        """A subset connects late. Until then its parent's connection keeps the data served."""
        self._paths = paths_of(self._opened.fields)
        self._loader_queues: weakref.WeakSet[RequestQueue] = weakref.WeakSet()
        self._locks: dict[int, threading.RLock] = {}
        """One for each process id, since a fork may copy a lock that is held."""
        self._pages: dict[int, messages.Items] = {}
        """The pages of `items` that have been fetched."""
        if any(info.categories for info in self._opened.fields):
            _with_categories.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_open()
        return Dataset, (self._connector.copy(), self._indices)

    def __repr__(self) -> str:
        fields = listing(info.name for info in self._opened.fields)
        return f"<h5feed.Dataset {self._opened.name!r}: {len(self)} samples of {fields}>"

    def _repr_html_(self) -> str:
        return _display.fields_as_html(self._opened.name, len(self), self.fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also closes its loaders. Batches that were handed out stay right."""
        with self._lock():
            for queue in (self._queue, *self._loader_queues):
                queue.close()

    @property
    def fields(self) -> dict[str, Field]:
        return {info.name: _field(info) for info in self._opened.fields}

    @property
    def items(self) -> Sequence[Item]:
        if self._indices is not None and (np.diff(self._indices) < 0).any():
            raise ValueError(
                "an item's samples are no range in a subset that is out of order; sort its indices"
            )
        return _LazyItems(self._opened.items, self._list_items, self._pages)

    def view(self, **keys: Any) -> "Dataset":
        """The same files and fields under other keys. `None` removes a key.

        They are `sample`, `window`, `stride`, `window_pad`, `crop`, `crops_per_sample`,
        `crop_stride`, `crop_focus`, `where`, `shuffle_plan`, `shuffle_buffer` and `fields`.
        """
        self._check_open()
        view = Dataset(_views.view_of(self._connector, keys))
        if self._indices is not None:
            try:
                view._indices = _views.carried_over(
                    self._indices, self._connector, view._connector, keys
                )
            except BaseException:
                view.close()
                raise
        return view

    def column(self, name: str | bytes) -> NDArray[Any]:
        """A field's value for every sample, as it is before `prepare` and `transform`."""
        self._check_open()
        return _columns.values_of(self._connector, name, self._indices)

    def shapes(self, name: str | bytes) -> Indices:
        """Each sample's shape, as it is before `prepare` and `transform`, in an (N, axes) array."""
        self._check_open()
        return _columns.shapes_of(self._connector, name, self._indices)

    def subset(self, indices: Iterable[int] | slice) -> "Dataset":
        """These samples, numbered from 0. `_index`, crops and `rng` stay those of this dataset."""
        self._check_open()
        listed = range(len(self))[indices] if isinstance(indices, slice) else indices
        chosen = checked_indices(listed, len(self))
        if not len(chosen):
            raise ValueError("the subset would be empty; choose at least one sample")
        subset = Dataset(self._connector.copy(), self._in_opened(chosen))
        subset._parent = self._parent or self
        return subset

    def split(
        self, fractions: Iterable[float], *, by: str | bytes | None = None, seed: int = 0
    ) -> list["Dataset"]:
        """Subsets that share no stored value. A seed's split never changes.

        `by` is "item", "file" or a field, and what has one value of it stays in one part. Windows
        that reach into another part are dropped. "sample" deals all samples, even if they overlap.
        """
        self._check_open()
        shares, seed = _splits.checked_fractions(fractions), _splits.checked_seed(seed)
        check_sortable("split", len(self))
        name, connector, indices = as_text(by), self._connector, self._indices
        overlapping = self._opened.overlapping and name != "sample"
        spans = _columns.spans_of(connector, indices) if overlapping else None
        if name is None and spans is not None:
            items = _columns.places_of(connector, "item", indices)
            parts = _splits.split_overlapping(spans, items, shares, seed)
        elif name in (None, "sample"):
            parts = _splits.split(self._in_opened(np.arange(len(self))), shares, seed, "sample")
        elif name in ("item", "file"):
            parts = _splits.split(_columns.places_of(connector, name, indices), shares, seed, name)
        else:
            labels = _splits.one_label_each(name, self.column(name))
            parts = _splits.split(labels, shares, seed, name)
        return list(map(self.subset, parts if spans is None else _splits.apart(parts, spans)))

    def show(
        self, samples: int | Iterable[int] = 4, *, fields: Iterable[str | bytes] | None = None
    ) -> None:
        """Draws so many samples, spread over the dataset, or else those that are listed."""
        count = operator.index(samples) if isinstance(samples, int | np.integer) else None
        if count is not None:
            count = min(count, len(self), _display.MOST_SAMPLES + 1)
            samples = [number * len(self) // count for number in range(count)]
        chosen = checked_indices(samples, len(self)).tolist()
        if not 0 < len(chosen) <= _display.MOST_SAMPLES:
            raise ValueError(f"show draws from 1 to {_display.MOST_SAMPLES} samples at a time")
        known = self.fields
        listed = [fields] if isinstance(fields, str | bytes) else fields or known
        names = list(map(as_text, listed))
        for name in names:
            if name not in known:
                raise ConfigError(
                    f"there is no field {quoted(name)}; {suggestion(str(name), known)}"
                )
        numbered = list(zip(chosen, map(flattened, self.__getitems__(chosen)), strict=True))
        _display.show(numbered, {name: known[name] for name in names})

    def __len__(self) -> int:
        return self._opened.plan.samples if self._indices is None else len(self._indices)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """One sample for an integer, and a batch for a list, an array or a slice."""
        self._check_open()
        if isinstance(index, slice):
            try:
                chosen = range(len(self))[index]
            except (TypeError, ValueError) as error:
                raise IndexError(f"{index!r:.80} chooses no samples: {error}") from None
            _check_count(len(chosen))
            return nested(self._read(checked_indices(chosen, len(self))), self._paths)
        if hasattr(index, "__index__") and not getattr(index, "ndim", 0):
            return self.__getitems__([index])[0]
        if isinstance(index := as_text(index), str):
            raise IndexError(f"choose samples first and then a field, as in ds[0][{index!r:.80}]")
        if isinstance(index, tuple):
            raise IndexError("a dataset has one axis; give several samples as a list")
        return nested(self._read(checked_indices(index, len(self))), self._paths)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Lets PyTorch's DataLoader fetch a batch in one request."""
        chosen = checked_indices(indices, len(self))
        batch = self._read(chosen)
        samples: list[dict[str, Any]] = [{} for _ in chosen]
        sparse = [info.name for info in self._opened.fields if info.width is not None]
        for names in zip(sparse[::3], sparse[1::3], sparse[2::3], strict=False):
            arrays = [batch.pop(name) for name in names]
            for at, sample in enumerate(samples):
                sample.update(zip(names, csr_rows(arrays, at, len(samples)), strict=True))
        for at, sample in enumerate(samples):
            sample.update({name: column[at] for name, column in batch.items()})
        return [nested(sample, self._paths) for sample in samples]

    def _contradiction(self) -> str | None:
        others = {id(o._opened): o._opened for o in list(_with_categories) if not o._queue.closed}
        found = (contradicting_codes(other, self._opened) for other in others.values())
        return next(filter(None, found), None)

    def _in_opened(self, indices: Indices) -> Indices:
        return indices if self._indices is None else self._indices[indices]

    def _read(self, indices: Indices) -> dict[str, Any]:
        count, indices = len(indices), self._in_opened(indices)
        _check_count(count)
        if not count:
            return {info.name: _empty(info) for info in self._opened.fields}
        read = Read(0, count, indices=indices)
        if self._opened.random:
            # A random epoch gives each call fresh crops and a fresh `rng`.
            read = Read(0, count, secrets.randbits(62), indices=indices, draws=np.arange(count))
        with self._lock():
            queue, connector = self._queue, self._connector
            if queue.pending:  # An interrupt or a fork has left a request unanswered.
                queue.cancel()
            if connector.start is None:
                connector.begin(queue, Start(self._opened.plan))
            queue.submit(PendingRequest(read))
            _, answer = queue.take()
        if isinstance(answer, Exception):
            raise answer
        return answer[0]

    def _list_items(self, start: int) -> messages.Items:
        with self._lock():
            page = self._queue.ask(messages.ListItems(start), messages.Items)
        if self._indices is None:
            return page
        return messages.Items(
            page.files, page.paths, self._indices.searchsorted(page.bounds).tolist()
        )

    def _lock(self) -> "threading.RLock":
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _new_queue(self, start: Start) -> RequestQueue:
        """A queue for a loader, with a connection of its own. It is closed with the dataset."""
        self._check_open()
        with self._lock():
            connector = self._connector.copy(start)
            spread = connector.target.spread
            queue = RequestQueue(DaemonPool(connector).connect if spread else connector.connect)
            self._loader_queues.add(queue)
        return queue

    def _check_open(self) -> None:
        if self._queue.closed:
            raise ValueError("the dataset is closed")


class _LazyItems(Sequence[Item]):
    """The sequence that `Dataset.items` gives. It fetches pages, which the dataset keeps."""

    def __init__(
        self, count: int, fetch: Callable[[int], messages.Items], pages: dict[int, messages.Items]
    ) -> None:
        self._count, self._fetch, self._pages = count, fetch, pages

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count} items>"

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[one] for one in range(self._count)[index]]
        index = operator.index(index)
        if not -self._count <= index < self._count:
            raise IndexError(f"index {index} is outside the dataset's {self._count} items")
        number, at = divmod(index % self._count, limits.MAX_ITEMS_LISTED)
        if number not in self._pages:
            self._pages[number] = self._fetch(number * limits.MAX_ITEMS_LISTED)
        page = self._pages[number]
        if not at < len(page.files) == len(page.paths) == len(page.bounds) - 1:
            raise ProtocolError("a list of items is incomplete")
        return Item(page.files[at], page.paths[at], range(*page.bounds[at : at + 2]))


def _check_count(count: int) -> None:
    if count > limits.MAX_BATCH:
        raise ValueError(
            f"{count} samples were asked for at once, and the limit is {limits.MAX_BATCH}; "
            "take them in parts"
        )


def _field(info: FieldInfo) -> Field:
    field = Field(info.shape, _dtype(info))
    field.categories = None if info.categories is None else list(info.categories)
    field.width = info.width
    return field


def _dtype(info: FieldInfo) -> np.dtype[Any]:
    return np.dtype(object) if info.dtype is None else dtypes.rebuild(info.dtype)


def _empty(info: FieldInfo) -> Any:
    if info.width is not None:  # A matrix without rows still has one row pointer.
        return np.zeros(int(info.name.endswith("_indptr")), _dtype(info))
    return [] if info.listed else np.empty((0, *(one or 0 for one in info.shape)), _dtype(info))
