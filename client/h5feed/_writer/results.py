"""The public `Results`: rows in any order and from any rank, and in the end one plain file.

Each process appends its rows to a journal of its own. Whichever closes and finds all rows there
merges the journals through a `Writer`. Nothing is removed until that file has its name.
"""

import contextlib
import errno
import logging
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from h5feed._dataset.dataset import Dataset, as_dataset
from h5feed._order.numbers import Numbers, checked_indices, counted_up
from h5feed._ranks import Ranks, ranks_of
from h5feed._values import optional_int
from h5feed._writer.arrays import Rows
from h5feed._writer.journal import NO_ROOM, Journal, ResultArray, SavedRun, merged_rows, saved_runs
from h5feed._writer.partial import ATTRIBUTE, Owner, PartialFolder
from h5feed._writer.roster import Mask, Roster
from h5feed._writer.values import as_rows, conform, file_type
from h5feed._writer.writer import Writer, check_paths
from h5feed_protocol.errors import StateError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import counted, listing, printable, quoted

log = logging.getLogger("h5feed")


class Results:
    """Writes an HDF5 file whose row `i` belongs to `dataset[i]`, and goes on after a killed run.

        with h5feed.Results("predictions.h5", val) as results:
            for batch in h5feed.Loader(val, 256, indices=results.missing, meta=True):
                results.write(batch, score=model(batch["x"]))

    Until all rows are there they lie in the folder `predictions.h5.partial`. The last rank to close
    makes the file.

    Args:
        path: The file to make. All ranks must reach it.
        dataset: A dataset, a subset, a view or a zip.
        rank: This trainer's. Like `world_size`, it is looked up where it is not given.
        world_size: The number of trainers that write.
    """

    def __init__(
        self,
        path: str | bytes | os.PathLike[str] | os.PathLike[bytes],
        dataset: Dataset,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        dataset = as_dataset(dataset)
        ranks = ranks_of(
            optional_int("rank", rank, 0, 2**31), optional_int("world_size", world_size, 1, 2**31)
        )
        target = Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))
        self._folder = folder = PartialFolder(target, Owner.of(dataset))
        self._finder, self._arrays = _RowFinder(dataset), list[ResultArray]()
        self._pid, self._closed = os.getpid(), False
        self._written: Mask = np.ones(len(dataset), bool)
        self._finalizer: weakref.finalize[..., Results] | None = None
        """There is none where the file was finished before."""
        if not folder.is_finished():
            with self._unless_finished():
                folder.make()
                self._join(ranks)
        # Another rank may have finished the file, and removed its rows, while they were counted.
        self._was_finished = folder.is_finished()
        if self._was_finished:
            self._stop()
            self._written[:] = True
            folder.remove()
            if not ranks.rank:
                log.warning(
                    "%s is complete already; to compute it anew, delete it", printable(target)
                )
        self._agreed = self._written.copy() if ranks.world_size > 1 else None

    def __repr__(self) -> str:
        return f"<h5feed.Results {str(self._folder.target)!r} of {len(self._written)} samples>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._closed = True
            self._stop()

    @property
    def missing(self) -> Indices:
        """The samples that are not written yet, in ascending order.

        Several ranks must agree on them, so until they close they get those that their run lacked
        when it began.
        """
        return np.flatnonzero(~(self._written if self._agreed is None else self._agreed))

    def write(self, batch: Any, /, **arrays: Any) -> None:
        """Stores a row of each array for each sample that is not written yet.

        Args:
            batch: From a loader of the dataset with `meta=True`. Or else the samples' numbers.
            arrays: Arrays, tensors or lists, with the batch's samples along their first axis.
        """
        if self._closed or os.getpid() != self._pid:
            raise ValueError(
                f"the Results of {quoted(self._folder.target)} are "
                + ("closed" if self._closed else "another process's; let each make its own")
            )
        count, places, rows = self._finder.find(batch)
        if self._was_finished and isinstance(batch, Mapping) and len(rows):
            # Skipping these would pass an earlier model's predictions off as this one's.
            reason = "The file is complete, and is never overwritten; delete it to compute it anew"
            reason += ", or give the loader indices=results.missing"
            raise FileExistsError(errno.EEXIST, reason, str(self._folder.target))
        values = _checked_arrays(arrays, count)
        rows, firsts = np.unique(rows, return_index=True)
        is_new = ~self._written[rows]
        if not (isinstance(batch, Mapping) or is_new.all()):
            self._check_not_filling(rows)
        if not is_new.any():
            return
        rows, places = rows[is_new], places[firsts[is_new]]
        with self._unless_finished():
            self._journal.add(rows, [array[places] for array in self._conformed(values)])
        self._written[rows] = True

    def close(self) -> None:
        """Saves this rank's rows, and makes the file if all are there. Later calls do nothing."""
        self._closed = True
        if os.getpid() != self._pid or not (self._finalizer and self._finalizer.detach()):
            return
        self._agreed, failed = None, True
        try:
            with self._unless_finished():
                self._journal.close()
                self._folder.check_owner()
                self._written = self._covered(runs := self._runs())
                if self._written.all() and self._roster.claim_finishing():
                    self._finish(runs)
            failed = False
        finally:
            self._roster.leave(failed)
        if self._folder.is_finished():
            self._written[:] = True
            self._folder.remove()
        elif not self._written.all():
            with self._unless_finished():
                if self._roster.is_run_over():
                    self._warn_if_left_incomplete()

    def _check_not_filling(self, rows: Indices) -> None:
        """A filling for whatever is left would take the place of rows that other ranks compute."""
        if self._agreed is not None and len(rows) and np.array_equal(rows, self.missing):
            raise ValueError(
                "on several ranks, missing also lists what the others write in this run; to fill "
                "what is left, close on all ranks, and open the Results again on one, with "
                "world_size=1"
            )

    def _join(self, ranks: Ranks) -> None:
        self._roster = roster = Roster(self._folder, ranks, lambda: self._covered(self._runs()))
        try:
            self._journal = Journal(self._folder.path / f"{roster.number}.rows")
        except BaseException:
            roster.leave(failed=True)
            raise
        target = self._folder.target
        self._finalizer = weakref.finalize(self, _abandon, self._journal, roster, self._pid, target)
        self._written = roster.written.copy()

    def _stop(self) -> None:
        """Saves what can be saved, and raises nothing that would hide the reason for stopping."""
        if self._finalizer and self._finalizer.detach():
            _abandon(self._journal, self._roster, self._pid, None)

    @contextlib.contextmanager
    def _unless_finished(self) -> Iterator[None]:
        """Another rank that finishes the file removes the folder, after which nothing matters."""
        try:
            yield
        except (OSError, StateError) as error:
            if self._folder.is_finished():
                return
            if not isinstance(error, OSError):
                raise
            remedy = "make room for twice the file" if error.errno in NO_ROOM else "mend that"
            reason = f"{error.strerror}; {remedy}, and run again to go on with the rows kept in"
            raise OSError(error.errno, reason, str(self._folder.path)) from error

    def _conformed(self, values: dict[str, Rows]) -> list[Rows]:
        """The first batch that any rank writes sets the arrays' names, types and shapes."""
        if not self._arrays:
            check_paths(values)
            for name, rows in values.items():
                file_type(name, rows)
            given = [ResultArray.of(name, rows) for name, rows in values.items()]
            self._folder.create("arrays.json", msgspec.json.encode(given))
            self._arrays = self._folder.read("arrays.json", list[ResultArray])
        try:
            if values.keys() != set(names := [array.name for array in self._arrays]):
                raise ValueError(
                    f"this batch has {listing(values)}, and the first had {listing(names)}; write "
                    "all of a batch's arrays in one call"
                )
            return [conform(a.name, values[a.name], a.shape, a.dtype) for a in self._arrays]
        except ValueError as error:
            raise ValueError(
                f"{error}, or delete {quoted(self._folder.path)} to begin anew"
            ) from None

    def _runs(self) -> list[SavedRun]:
        journals = (self._folder.path / f"{n}.rows" for n in self._folder.numbers("rows"))
        return [run for journal in journals for run in saved_runs(journal)]

    def _covered(self, runs: list[SavedRun]) -> Mask:
        covered = np.zeros(len(self._written), bool)
        for run in runs:
            covered[run.rows] = True
        return covered

    def _finish(self, runs: list[SavedRun]) -> None:
        folder, length = self._folder, len(self._written)
        for left_over in folder.path.glob("*.h5*"):  # A finisher that was killed has left these.
            left_over.unlink(missing_ok=True)
        with Writer(whole := folder.path / f"{self._roster.number}.h5") as writer:
            writer.file.attrs[ATTRIBUTE] = msgspec.json.encode(folder.owner).decode()
            for place, array in enumerate(folder.read("arrays.json", list[ResultArray])):
                writer.add_array(array.name, merged_rows(runs, place, array, length), length=length)
        folder.publish(whole)

    def _warn_if_left_incomplete(self) -> None:
        # The others may have saved their last rows since this rank has looked.
        if len(lacking := np.flatnonzero(~self._covered(self._runs()))):
            log.warning(
                "%s is not made yet, since it lacks %s, from sample %d on; run again for those",
                printable(self._folder.target),
                counted(len(lacking), "row"),
                lacking[0],
            )


def _abandon(journal: Journal, roster: Roster, owner: int, unclosed: Path | None) -> None:
    if os.getpid() != owner:  # A forked child leaves its parent's files alone.
        return
    with contextlib.suppress(OSError):
        journal.close()
    roster.leave(failed=True)
    if unclosed:
        log.warning(
            "the Results of %s were never closed, which makes the file", printable(unclosed)
        )


class _RowFinder:
    """Finds the rows of a batch's samples, whose `_index` counts in a subset's parent."""

    def __init__(self, dataset: Dataset) -> None:
        first, *partners = (part.samples for part in dataset._parts)
        self._sorted, self._order, self._is_ambiguous = first, None, False
        self._is_mixable = "_dataset" not in dataset.fields
        if not first.ascending:
            self._order = first.array().argsort(kind="stable")
            self._sorted = Numbers(first.at(self._order))
        if partners and first.occurrences() is not None:
            order = first.array().argsort(kind="stable")
            repeats = np.diff(first.at(order)) == 0
            self._is_ambiguous = any(np.diff(other.at(order))[repeats].any() for other in partners)

    def find(self, batch: Any) -> tuple[int, Indices, Indices]:
        """The batch's size, and pairs of a place in it and a row. A subset may repeat a sample."""
        if not isinstance(batch, Mapping):
            try:
                rows = checked_indices(_from_tensors(batch), len(self._sorted))
            except IndexError as error:
                raise IndexError(
                    f"write takes a loader's batch, or else samples: {error}"
                ) from None
            return len(rows), np.arange(len(rows)), rows
        self._check_meta(batch)
        numbers = np.asarray(_from_tensors(batch["_index"]), np.int64)
        places = np.flatnonzero(_from_tensors(batch.get("_valid", np.ones(len(numbers)))))
        firsts, stops = (self._sorted.count_below(numbers[places] + step) for step in (0, 1))
        if not (counts := stops - firsts).all():
            raise ValueError(
                f"the batch has a sample with _index {numbers[places][counts == 0][0]}, which the "
                "dataset of these Results lacks; give the Loader and the Results the same dataset"
            )
        rows = counted_up(firsts, counts)
        rows = rows if self._order is None else self._order[rows]
        return len(numbers), places.repeat(counts), rows

    def _check_meta(self, batch: Mapping[str, Any]) -> None:
        if "_index" not in batch:
            raise ValueError(
                "the batch does not say which samples it has; give the Loader meta=True"
            )
        if "_dataset" in batch and self._is_mixable:
            raise ValueError("the batch is of a mix; load each of its datasets for its own Results")
        if self._is_ambiguous:
            raise ValueError(
                "the zip's first dataset repeats a sample with different partners, so a batch's "
                "meta does not tell their rows apart; put a dataset without repeats first"
            )


def _checked_arrays(arrays: Mapping[str, Any], count: int) -> dict[str, Rows]:
    if not arrays:
        raise ValueError("name what to write, as in results.write(batch, score=scores)")
    checked = {name: as_rows(name, _from_tensors(values)) for name, values in arrays.items()}
    for name, rows in checked.items():
        if len(rows) != count:
            raise ValueError(
                f"{quoted(name)} has the shape {rows.shape}, and the batch has "
                f"{counted(count, 'sample')}; give one row for each, along the first axis"
            )
        if rows.dtype.kind == "V":
            raise ValueError(f"{quoted(name)} is {rows.dtype}; write each of its members by itself")
    return checked


def _from_tensors(values: Any) -> Any:
    """Arrays in place of tensors. Floats that NumPy lacks become float32, which is exact."""
    if isinstance(values, list | tuple):
        return list(map(_from_tensors, values))
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        is_narrow = values.is_floating_point() and values.element_size() < 4
        values = values.detach().to_dense()
        return (values.float() if is_narrow and values.dtype != torch.half else values).numpy(
            force=True
        )
    if hasattr(values, "__array__") and not isinstance(values, np.ndarray):
        values = np.asarray(values)
    # JAX and TensorFlow give bfloat16 and its kin in the types of this package.
    if isinstance(values, np.ndarray) and values.dtype.type.__module__ == "ml_dtypes":
        return values.astype(np.float32)
    return values
