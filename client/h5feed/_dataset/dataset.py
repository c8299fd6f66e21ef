"""A dataset as a trainer sees it: its fields, its items, and its samples by number."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset import columns, display, views
from h5feed._dataset.dealing import checked_fractions
from h5feed._dataset.debugging import read_here
from h5feed._dataset.fields import (
    Field,
    field_of,
    flattened,
    matrices_of,
    paths_of,
    unknown_field,
)
from h5feed._dataset.parts import Part, merged_batch
from h5feed._dataset.splits import Splitter
from h5feed._dataset.statistics import Statistics, statistics_of
from h5feed._order.numbers import Numbers, checked_indices, checked_numbers
from h5feed._values import as_text, checked_int, checked_name
from h5feed_protocol import limits, messages
from h5feed_protocol.categories import contradicting_codes
from h5feed_protocol.columns import csr_rows, nested
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, quoted

T = TypeVar("T")
_Reader = Callable[[int, Indices, bool], dict[str, Any]]
"""Takes a part's place, the dataset's numbers, and whether to leave out a `batch_transform`."""
_MOST_FOLDS = 1 << 16
_with_categories: "weakref.WeakSet[Dataset]" = weakref.WeakSet()


class Dataset:
    """A dataset's samples by number, made by `h5feed.connect`, `h5feed.open` or `h5feed.zip`.

    `ds[7]` is one sample, as a dict, and `ds[[9, 2]]` or `ds[:64]` a batch. For training, give it
    to a `h5feed.Loader`, which reads ahead.

    It owns its connections, and survives pickling and forks. So does each view and subset.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        """Only a zip has several. The first gives the order and the items."""
        self._infos: dict[str, messages.FieldInfo] = merged_batch(
            {info.name: info for info in part.infos} for part in parts
        )
        self._name = " + ".join(part.served.opened.name for part in parts)
        self._paths = paths_of(self._infos.values())
        self._pages: dict[int, messages.Items] = {}
        """The pages of `items` that have been fetched."""
        if any(info.categories for info in self._infos.values()):
            _with_categories.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._parts,)

    def __copy__(self) -> "Dataset":
        """It has connections of its own, so that closing it leaves this one open."""
        return self._subset(Numbers.all(len(self)))

    def __repr__(self) -> str:
        return f"<h5feed.Dataset {self._name!r}: {len(self)} samples of {listing(self._infos)}>"

    def _repr_html_(self) -> str:
        return display.fields_as_html(self._name, len(self), self.fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the dataset and its loaders. Batches that were handed out stay right."""
        for part in self._parts:
            part.served.close()

    @property
    def fields(self) -> dict[str, Field]:
        """Name → the `shape` and `dtype` of one sample, and any `categories` or `columns`."""
        return {name: field_of(info) for name, info in self._infos.items()}

    @property
    def items(self) -> Sequence[columns.Item]:
        """Each item's `file`, its HDF5 `path`, and the range of its `samples`."""
        if not self._parts[0].samples.ascending:
            raise ValueError(
                "an item's samples are no range in a subset that is out of order; sort its indices"
            )
        return columns.LazyItems(self._parts[0], self._pages)

    def view(self, **keys: Any) -> "Dataset":
        """The same files under other keys, with the same cache. `None` removes a key.

            ds.view(crop=[32, 32], where={"label": [1, 2]}, normalize={"x": ds.statistics("x")})

        Args:
            keys: `sample`, `window`, `stride`, `window_pad`, `crop`, `crops_per_sample`,
                `crop_stride`, `crop_focus`, `shuffle_plan` and `shuffle_buffer` replace the
                dataset's. `where` and `normalize` add to its own. `fields` keeps only those in a
                list, or maps them to a `select` and a `dtype`. Under `open` there are also
                `transform` and `batch_transform`, their `_args`, and `varying`.
        """
        self._check_open()
        if len(self._parts) > 1 or self._parts[0].keys:
            raise ValueError("a view would undo a zip's pairs; take the views first, and zip those")
        return Dataset([views.view_of(self._parts[0], keys)])

    def column(self, name: str | bytes) -> NDArray[Any]:
        """The field `name` of all samples, as one array, before any function or `normalize`."""
        return self._of_field(columns.values_of, name)

    def shapes(self, name: str | bytes) -> Indices:
        """Each sample's shape in the field `name`, before any function, as an (N, axes) array."""
        return self._of_field(columns.shapes_of, name)

    def statistics(
        self,
        name: str | bytes,
        per_axis: int | Iterable[int] | None = None,
        samples: int | None = None,
    ) -> Statistics:
        """A field's mean, deviation, extremes and quantiles, as it is just before `normalize`.

        The workers make one pass, at seed 0 and epoch 0, and the result is saved for other jobs.

        Args:
            name: A field of numbers. NaN and padding are left out.
            per_axis: The axes of a sample that are kept, such as 0 for channels that come first.
            samples: Estimates from so many, which are the same each time.
        """
        return self._of_field(lambda part, own: statistics_of(part, own, per_axis, samples), name)

    def debug(self, index: Any, *, seed: int = 0, epoch: int = 0) -> dict[str, Any]:
        """As `ds[index]`, but runs the dataset's functions in this process, where breakpoints work.

        Their exceptions are raised as they are. Crops and `rng` are those of a loader with this
        `seed`, in this `epoch`. It needs a dataset from `h5feed.open`.
        """
        seed, epoch = checked_int("seed", seed, 0, 2**64 - 1), checked_int("epoch", epoch, 0, 2**60)
        return self._chosen(index, functools.partial(read_here, self._parts, seed, epoch))

    def subset(self, indices: Iterable[int] | slice) -> "Dataset":
        """These samples, numbered from 0. `_index`, crops and `rng` stay those of this dataset.

        `indices` is a list, an array, a range, a slice or a boolean mask.
        """
        if not (chosen := checked_numbers(indices, len(self))):
            raise ValueError("the subset would be empty; choose at least one sample")
        return self._subset(chosen)

    def split(
        self,
        fractions: Iterable[float],
        *,
        by: str | bytes | None = None,
        seed: int = 0,
        stratify: str | bytes | None = None,
        stable: bool = False,
    ) -> list["Dataset"]:
        """Subsets that share no stored value. A seed's split never changes.

        Args:
            fractions: Each part's share of the samples. They add up to 1.
            by: "item", "file" or a field. What has one value of it stays in one part, and windows
                that reach into another are dropped. "sample" deals all, even if they overlap.
            seed: Deals the groups.
            stratify: A field, of each of whose values every part gets its share.
            stable: Deals each group by its name or value alone, so that it stays in its part when
                data is added or dropped. The fractions then hold only on average.
        """
        shares, splitter = checked_fractions(fractions), Splitter(self, by, seed, stratify, stable)
        return list(map(self._subset, splitter.split(shares)))

    def folds(
        self,
        k: int,
        *,
        by: str | bytes | None = None,
        seed: int = 0,
        stratify: str | bytes | None = None,
        stable: bool = False,
    ) -> list[tuple["Dataset", "Dataset"]]:
        """`k` pairs of (training, validation), for cross-validation.

        `by`, `seed`, `stratify` and `stable` are as for `split`.
        """
        k = checked_int("k", k, 2, _MOST_FOLDS)
        pairs = Splitter(self, by, seed, stratify, stable).folds(k)
        return [(self._subset(training), self._subset(held)) for training, held in pairs]

    def show(
        self, samples: int | Iterable[int] = 4, *, fields: Iterable[str | bytes] | None = None
    ) -> None:
        """Draws so many samples, spread over the dataset, or else those that are listed.

        `fields` chooses what is drawn. Without matplotlib, the values are printed.
        """
        if isinstance(samples, int | np.integer):
            count = min(int(samples), len(self), display.MOST_SAMPLES + 1)
            samples = [number * len(self) // count for number in range(count)]
        chosen = checked_indices(samples, len(self)).tolist()
        if not 0 < len(chosen) <= display.MOST_SAMPLES:
            raise ValueError(f"show draws from 1 to {display.MOST_SAMPLES} samples at a time")
        known = self.fields
        listed = [fields] if isinstance(fields, str | bytes) else fields or known
        names = list(map(as_text, listed))
        for name in names:
            if name not in known:
                raise unknown_field(name, known)
        numbered = list(zip(chosen, map(flattened, self.__getitems__(chosen)), strict=True))
        display.show(numbered, {name: known[name] for name in names})

    def __len__(self) -> int:
        return len(self._parts[0].samples)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """One sample for an integer, and a batch for a list, an array or a slice."""
        return self._chosen(index, self._read_part)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Lets PyTorch's DataLoader fetch a batch in one request."""
        return self._samples(indices, self._read_part)

    def _chosen(self, index: Any, read: _Reader) -> dict[str, Any]:
        self._check_open()
        if isinstance(index, slice):
            try:
                index = range(len(self))[index]
            except (TypeError, ValueError) as error:
                raise IndexError(f"{index!r:.80} chooses no samples: {error}") from None
            _check_count(len(index))  # A huge slice is refused before it takes memory.
        if hasattr(index, "__index__") and not getattr(index, "ndim", 0):
            return self._samples([index], read)[0]
        if isinstance(index := as_text(index), str):
            raise IndexError(f"choose samples first and then a field, as in ds[0][{index!r:.80}]")
        if isinstance(index, tuple):
            raise IndexError("a dataset has one axis; give several samples as a list")
        return nested(self._read(checked_indices(index, len(self)), read, False), self._paths)

    def _samples(self, indices: Sequence[int], read: _Reader) -> list[dict[str, Any]]:
        chosen = checked_indices(indices, len(self))
        batch = self._read(chosen, read, True)
        samples: list[dict[str, Any]] = [{} for _ in chosen]
        for names in matrices_of(self._infos.values()):
            arrays = [batch.pop(name) for name in names]
            for at, sample in enumerate(samples):
                sample.update(zip(names, csr_rows(arrays, at, at + 1, len(samples)), strict=True))
        for at, sample in enumerate(samples):
            sample.update({name: column[at] for name, column in batch.items()})
        return [nested(sample, self._paths) for sample in samples]

    def _named(self, place: int) -> str:
        """How messages name it, as one of a list."""
        return f"dataset {place} ({quoted(self._name)})"

    def _contradiction(self) -> str | None:
        served = [part.served for other in list(_with_categories) for part in other._parts]
        others = {id(other.opened): other.opened for other in served if not other.queue.closed}
        opened = self._parts[0].served.opened
        found = (contradicting_codes(other, opened) for other in others.values())
        return next(filter(None, found), None)

    def _subset(self, places: Numbers) -> "Dataset":
        return Dataset([part.subset(places) for part in self._parts])

    def _of_field(self, fetch: Callable[[Part, str], T], given: object) -> T:
        """In a zip it asks the part that has the field, which a transform may have left out."""
        self._check_open()
        name, errors = checked_name("name", given), []
        for part in sorted(self._parts, key=lambda part: all(i.name != name for i in part.infos)):
            try:
                if name.startswith(part.prefix):
                    return fetch(part, name.removeprefix(part.prefix))
            except ConfigError as error:
                errors.append(error)
        raise errors[0] if errors else unknown_field(name, self.fields)

    def _read(self, indices: Indices, read: _Reader, as_samples: bool) -> dict[str, Any]:
        _check_count(len(indices))
        return merged_batch(
            part.renamed(read(place, indices, as_samples)) for place, part in enumerate(self._parts)
        )

    def _read_part(self, place: int, indices: Indices, as_samples: bool) -> dict[str, Any]:
        served, samples, _ = self._parts[place]
        return served.read(samples.at(indices), as_samples)

    def _check_open(self) -> None:
        self._parts[0].served.check_open()


def _check_count(count: int) -> None:
    if count > limits.MAX_BATCH:
        raise ValueError(
            f"{count} samples were asked for at once, and the limit is {limits.MAX_BATCH}; "
            "take them in parts"
        )


def as_datasets(given: object, function: str, forms: str) -> list[Dataset]:
    """What a user has listed for `zip` or `mix`. A set is refused: its order differs by rank."""
    if isinstance(given, str | Mapping | Set) or not isinstance(given, Iterable):
        raise ValueError(
            f"{function} takes {forms} of datasets, as in h5feed.{function}([first, second])"
        )
    if not (datasets := list(map(as_dataset, given))):
        raise ValueError(f"the {function} is empty; give at least one dataset")
    if any(dataset._parts[0].served.opened.whole_batches for dataset in datasets):
        raise ValueError(
            f"a batch_transform sees only its own dataset, and not the batch of a {function}; take "
            "it off with view(batch_transform=None), and give the loader a map="
        )
    return datasets


def as_dataset(given: object) -> Dataset:
    """The dataset itself, or the subset that one of PyTorch's stands for."""
    if isinstance(given, Dataset):
        return given
    torch = sys.modules.get("torch.utils.data")
    if torch and isinstance(given, torch.Subset):
        if type(given).__getitem__ is not torch.Subset.__getitem__:
            raise ValueError(
                f"{type(given).__name__} has a __getitem__ of its own, which a loader would not "
                "call; pass dataset.subset(indices), and do its work in a transform or in map="
            )
        return as_dataset(given.dataset).subset(given.indices)
    if hasattr(given, "_datasets"):
        raise ValueError(
            "only a loader takes a mix; zip its datasets before you mix them, and give "
            "h5feed.mix all datasets in one list"
        )
    raise ValueError(
        f"a dataset must come from h5feed.connect or h5feed.open, and this is a "
        f"{type(given).__name__}; for a part of one use its subset or split, and for several, "
        "h5feed.mix of them all"
    )
