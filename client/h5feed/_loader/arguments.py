"""Checks what a loader is given, so that a mistake is named at once and not within an epoch."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset.columns import info_of
from h5feed._dataset.dataset import Dataset
from h5feed._dataset.splits import places_of
from h5feed._order.numbers import check_sortable
from h5feed._values import as_text, checked_name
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


def reject_dataloader_arguments(init: Callable[P, None]) -> Callable[P, None]:
    """Has the arguments of a DataLoader raise an error that says what to write in their place."""

    @functools.wraps(init)
    def checked(*arguments: P.args, **options: P.kwargs) -> None:
        advice = [f"no {name}: {_IN_PLACE_OF[name]}" for name in options if name in _IN_PLACE_OF]
        if advice:
            raise TypeError("this loader takes " + ". It takes ".join(advice))
        init(*arguments, **options)

    return checked


def field_names(fields: Iterable[str | bytes] | None) -> list[str] | None:
    if fields is None:
        return None
    single = isinstance(fields, str | bytes) or not isinstance(fields, Iterable)
    names = [as_text(name) for name in ([fields] if single else fields)]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("fields must be a list of at least one of the dataset's field names")
    return names


def check_sampler(sampler: object, **order_options: object) -> None:
    """`order_options` say for each argument that decides the order whether it was given."""
    if not isinstance(sampler, Iterable):
        raise ValueError(f"batch_sampler must be an iterable of index lists, not {sampler!r:.80}")
    if given := [name for name, is_given in order_options.items() if is_given]:
        raise ValueError(f"a batch_sampler makes the batches itself; leave out {', '.join(given)}")


def check_unsplit(world_size: int) -> None:
    if world_size > 1:
        raise ValueError(
            f"a batch_sampler is not split among the {world_size} ranks; give each a sampler of "
            "its own, and pass world_size=1"
        )


def checked_weights(given: Any, samples: int) -> NDArray[np.float64]:
    try:
        array = np.asarray(list(given) if isinstance(given, Iterator) else given)
        weights = array.astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError("weights must be numbers, one for each sample of the dataset") from None
    if weights.shape != (samples,):
        raise ValueError(
            f"weights has the shape {weights.shape}; give one for each of the {samples} samples"
        )
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"weight {bad[0]} is {weights[bad[0]]}; weights must be finite, and 0 or more"
        )
    return weights


def classes_of(dataset: Dataset, name: str) -> NDArray[Any]:
    """Each sample's class."""
    check_sortable("balance", len(dataset))
    if name in ("_item", "_file"):
        return places_of(dataset._parts[0], name[1:]).spread()
    remedy = "name a field with one label for each sample, or pass weights="
    field = dataset.fields.get(name)
    # Looking at the shape first spares the reading of a large field.
    if field and any(length != 1 for length in field.shape):
        raise ValueError(
            f"balance: a sample of {quoted(name)} has the shape {field.shape}; {remedy}"
        )
    labels = dataset.column(name).ravel()
    if len(labels) != len(dataset):
        raise ValueError(f"balance: a sample of {quoted(name)} has several values; {remedy}")
    if labels.dtype.kind in "fc" and len(odd := labels[labels != labels.round()]):
        raise ValueError(
            f"balance: {quoted(name)} holds {odd[0]}, which is no whole number; {remedy}"
        )
    return labels


def sizes_of(datasets: list[Dataset], bucket_by: Any) -> Indices:
    """What `bucket_by` sorts by, for the samples of all datasets in turn."""
    if isinstance(bucket_by, str | bytes) or not isinstance(bucket_by, Iterable):
        return lengths_of(datasets, checked_name("bucket_by", bucket_by), "bucket_by")
    sizes = np.asarray(bucket_by if hasattr(bucket_by, "__array__") else list(bucket_by))
    if sizes.shape != (samples := sum(map(len, datasets)),) or sizes.dtype.kind not in "iuf":
        raise ValueError(
            f"bucket_by must be the name of a field, or a length for each of the {samples} "
            f"samples, and not {bucket_by!r:.80}"
        )
    return _whole("bucket_by", sizes)


def lengths_of(datasets: list[Dataset], name: str, argument: str = "max_size") -> Indices:
    """A field's number where it has one for each sample, and else the size of its samples.

    Axes that never vary count only for `bucket_by`, whose digests rely on that.
    """
    check_sortable(argument, sum(map(len, datasets)))
    shapes = np.concatenate([dataset.shapes(name) for dataset in datasets])
    stored = [dataset._of_field(info_of, name) for dataset in datasets]
    varies = (shapes != shapes[0]).any(axis=0)
    for info in stored:
        varies |= np.array([extent is None for extent in info.shape], bool)
    if not varies.any() and (shapes == 1).all() and not stored[0].categories:
        values = np.concatenate([dataset.column(name).ravel() for dataset in datasets])
        if values.dtype.kind in "iuf":
            return _whole(f"{argument}: {quoted(name)}", values)
    # Saved states may have been bucketed by a field that only its transform leaves out or varies.
    given = datasets[0].fields.get(name)
    is_harmless = argument == "bucket_by" and (not given or None in given.shape)
    if not (varies.any() or is_harmless):
        raise ValueError(
            f"{argument}: every sample of {quoted(name)} has the shape {(*shapes[0].tolist(),)}; "
            f"name a field whose shape varies or that holds a length, or leave {argument} out"
        )
    lengths: Indices = shapes[:, varies | (argument == "bucket_by")].prod(axis=1)
    return lengths


def _whole(what: str, lengths: NDArray[Any]) -> Indices:
    if len(odd := lengths[~((lengths >= 0) & (lengths < 2**40) & (lengths == lengths.round()))]):
        raise ValueError(
            f"{what} holds {odd[0]}, and a length is a whole number from 0 on; round it"
        )
    return lengths.astype(np.int64)
