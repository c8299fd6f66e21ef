"""A Loader that Keras 3's `fit`, `evaluate` and `predict` accept.

Keras asks for batches by number, in an order that `fit` shuffles, and first peeks at some to build
the model. Reading in that order would undo prefetch and the shuffle's plan, so each request gets
the next batch, whatever its number. Whenever Keras starts a pass, so does the loader.

Keras has no hook for that. Its `on_epoch_begin` and `on_epoch_end` also surround a peek, and each
part of a pass that `steps_per_epoch` cuts up. But it reads `num_batches` to start a pass and to
throw a peek away, and not to go on, which tells the three apart.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras

import h5feed
from h5feed._dataset.fields import META_KEYS, flattened
from h5feed._dataset.mix import Mix
from h5feed._values import as_text

__all__ = ["Loader"]

_Names = str | bytes | Sequence[str | bytes] | Mapping[str, str | bytes]


class Loader(keras.utils.PyDataset):  # type: ignore[misc]
    """Batches as `(x,)`, `(x, y)` or `(x, y, sample_weight)`, for `fit`, `evaluate` and `predict`.

        model.fit(h5feed.keras.Loader(train, 64, x="images", y="labels", shuffle=True), epochs=10)

    Each of the three is a field's name, a list of them, or a dict from the model's names to the
    fields'. No other fields are read. `dataset`, `batch_size` and the `options` are those of
    `h5feed.Loader`, less `fields` and `meta`. Its `shuffle` sets the order, and not `fit`'s.
    """

    def __init__(
        self,
        dataset: h5feed.Dataset | Mix,
        batch_size: int | None = None,
        *,
        x: _Names,
        y: _Names | None = None,
        sample_weight: _Names | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if y is None and sample_weight is not None:
            raise ValueError("sample_weight weighs the targets, so it needs y")
        parts = [part for part in (x, y, sample_weight) if part is not None]
        parts = keras.tree.map_structure(as_text, parts)
        self._parts = keras.tree.lists_to_tuples(parts)  # TensorFlow takes no lists.
        self._names = list(dict.fromkeys(keras.tree.flatten(self._parts)))
        fields = [name for name in self._names if name not in (*META_KEYS, "_dataset")]
        self._loader = h5feed.Loader(
            dataset, batch_size, fields=fields, meta=fields != self._names, **options
        )
        self._batches: Iterator[dict[str, Any]] | None = None
        self._asked: set[int] = set()
        self._beginning = False  # An epoch of Keras's has begun, and has had no batch yet.
        self._counted = False  # `num_batches` was read since that beginning or the last batch.
        self._used = False  # This pass was more than a peek.

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once the last batch is out."""
        return self._loader.epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next pass. It goes with `fit(initial_epoch=…)`."""
        self._loader.set_epoch(epoch)
        self._batches = None

    @property
    def stats(self) -> dict[str, float]:
        """As `h5feed.Loader.stats`."""
        return self._loader.stats

    def close(self) -> None:
        """Gives its memory back now, and not when it is collected."""
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        self._batches = None
        return map(self._arrange, self._loader)

    @property
    def num_batches(self) -> int:
        self._counted = True
        return len(self)

    def on_epoch_begin(self) -> None:
        # Keras's threads would mix up the order, and each of its processes would repeat the pass.
        if self.workers > 1 or self.use_multiprocessing:
            raise ValueError(
                "h5feed's own workers read ahead, and Keras's would reorder or repeat batches; "
                "leave the loader's workers and use_multiprocessing as they are"
            )
        self._beginning, self._counted = True, False

    def on_epoch_end(self) -> None:
        self._used |= not self._counted

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        """The next batch of the pass. A number that was asked for before starts another pass."""
        if not 0 <= index < len(self):
            raise IndexError(f"there is no batch {index} in an epoch of {len(self)}")
        if self._batches is None or index in self._asked or (self._beginning and self._counted):
            self._batches = self._start_pass()
        self._asked.add(index)
        self._beginning = self._counted = False
        return self._arrange(next(self._batches))

    def _start_pass(self) -> Iterator[dict[str, Any]]:
        distribution = keras.distribution.distribution()
        if getattr(distribution, "num_data_shards", 1) > 1 and distribution.auto_shard_dataset:
            raise ValueError(
                "h5feed splits the data among the processes, and Keras would split it again; "
                "set auto_shard_dataset=False on the distribution"
            )
        if self._batches is not None and not self._used:
            self._loader.set_epoch(self._loader.epoch)  # A peek does not use up its epoch.
        self._asked.clear()
        self._used = False
        return iter(self._loader)

    def _arrange(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        batch = batch | flattened(batch)
        for name in self._names:
            if isinstance(batch[name], list):  # Keras would take each sample for an input.
                raise ValueError(
                    f"Keras needs arrays, but {name!r} varies in shape or length; "
                    "give the field a pad_value, or make it an array in a transform"
                )
        return tuple(keras.tree.map_structure(batch.__getitem__, self._parts))
