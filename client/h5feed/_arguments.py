"""Checks what a loader is given, so that a mistake is named at once and not within an epoch."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset import Dataset
from h5feed._indices import check_sortable
from h5feed._names import as_text
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted

P = ParamSpec("P")

_WORKERS = "the server's workers read for it; leave it out, and set workers= in h5feed.open or "
_WORKERS += "in the daemon's [server] table if the default is too few"
_IN_PLACE_OF = {
    "collate_fn": "batches arrive collated; pass map=, a function that is given each batch as a "
    "dict of arrays, and give a field of varying shape a pad_value to have it padded",
    "num_workers": _WORKERS,
    "persistent_workers": _WORKERS,
    "sampler": "pass shuffle=True for a RandomSampler, weights= or balance= with num_samples= for "
    "a WeightedRandomSampler, indices= with shuffle=True for a SubsetRandomSampler, only shuffle= "
    "for a DistributedSampler, or batch_sampler=BatchSampler(sampler, size, False) for any other",
    "transform": "pass transform= to h5feed.open, or set it in the daemon's config, to run "
    "transform(sample, rng) in the workers; or pass map=, a function that is given each batch",
    "prefetch_factor": "pass prefetch=, the number of batches to ask for ahead, or leave it out",
    "generator": "pass seed=, which with the epoch decides the order",
    "worker_init_fn": "leave it out; a transform's rng is seeded for each sample",
    "pin_memory": "only tensors can be pinned; use h5feed.torch.Loader",
    "device": "it gives NumPy arrays; use h5feed.torch.Loader",
}


def advising_on_habits(init: Callable[P, None]) -> Callable[P, None]:
    """Has the arguments of a DataLoader raise an error that says what to write in their place."""

    @functools.wraps(init)
    def checked(*arguments: P.args, **options: P.kwargs) -> None:
        advice = [f"no {name}: {_IN_PLACE_OF[name]}" for name in options if name in _IN_PLACE_OF]
        if advice:
            raise TypeError("this loader takes " + ". It takes ".join(advice))
        init(*arguments, **options)

    return checked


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
    raise ValueError(
        f"a dataset must come from h5feed.connect or h5feed.open, and this is a "
        f"{type(given).__name__}; for a part of one use its subset or split, and for several, "
        "h5feed.mix of them all"
    )


def checked_int(name: str, value: Any, low: int, high: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r:.80}")


def optional_int(name: str, value: Any, low: int, high: int) -> int | None:
    return None if value is None else checked_int(name, value, low, high)


def field_names(fields: Iterable[str | bytes] | None) -> list[str] | None:
    if fields is None:
        return None
    single = isinstance(fields, str | bytes) or not isinstance(fields, Iterable)
    names = [as_text(name) for name in ([fields] if single else fields)]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("fields must be a list of at least one of the dataset's field names")
    return names


def check_sampler(sampler: object, of_mix: bool, **order_options: object) -> None:
    """`order_options` say for each argument that decides the order whether it was given."""
    if not isinstance(sampler, Iterable):
        raise ValueError(f"batch_sampler must be an iterable of index lists, not {sampler!r:.80}")
    if of_mix:
        raise ValueError(
            "a mix has no sample numbers for a batch_sampler to give; leave it out, or open all "
            "the files as one dataset"
        )
    if given := [name for name, is_given in order_options.items() if is_given]:
        raise ValueError(f"a batch_sampler makes the batches itself; leave out {', '.join(given)}")


def check_unsplit(world_size: int) -> None:
    if world_size > 1:
        raise ValueError(
            f"a batch_sampler is not split among the {world_size} ranks; give each a sampler of "
            "its own, and pass world_size=1"
        )


def labels_of(dataset: Dataset, balance: object) -> NDArray[Any]:
    """Each sample's class."""
    name = _field_name("balance", balance)
    remedy = "name a field with one label for each sample, or pass weights="
    field = dataset.fields.get(name)
    # Looking at the shape first spares the reading of a large field.
    if field and any(length != 1 for length in field.shape):
        raise ValueError(
            f"balance: a sample of {quoted(name)} has the shape {field.shape}; {remedy}"
        )
    check_sortable("balance", len(dataset))
    labels = dataset.column(name).ravel()
    if len(labels) != len(dataset):
        raise ValueError(f"balance: a sample of {quoted(name)} has several values; {remedy}")
    if labels.dtype.kind in "fc" and len(odd := labels[labels != labels.round()]):
        raise ValueError(
            f"balance: {quoted(name)} holds {odd[0]}, which is no whole number; {remedy}"
        )
    return labels


def sizes_of(dataset: Dataset, bucket_by: object) -> Indices:
    """The number of values that each sample has in a field."""
    name = _field_name("bucket_by", bucket_by)
    check_sortable("bucket_by", len(dataset))
    sizes: Indices = dataset.shapes(name).prod(axis=1, dtype=np.int64)
    field = dataset.fields.get(name)
    if field and None not in field.shape and (sizes == sizes[:1]).all():
        raise ValueError(
            f"bucket_by: every sample of {quoted(name)} has the shape {field.shape}; name a field "
            "whose shape varies, or leave bucket_by out"
        )
    return sizes


def _field_name(argument: str, given: object) -> str:
    if not isinstance(name := as_text(given), str):
        raise ValueError(f"{argument} must be the name of a field, not {given!r:.80}")
    return name
