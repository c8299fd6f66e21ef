"""The folder of an unfinished `Results`, which processes on several hosts share.

It asks no more of a file system than NFS gives. No two processes write to one file, nothing is
locked, and no clocks are compared. Whatever must happen once is a file that can be made only once.

    dataset.json   the format, and which dataset the rows belong to
    arrays.json    each array's name, type and shape
    N.member       the Nth process to come. See `roster` for it, N.closed, N.failed and N.finisher.
    N.rows         that process's rows. See `journal`.

Users store such folders, so a change to any of these files raises `FORMAT`.
"""

import contextlib
import errno
import os
import secrets
import shutil
from pathlib import Path
from typing import TypeVar

import h5py
import msgspec

from h5feed._dataset.dataset import Dataset
from h5feed._loader.selection import digest_of
from h5feed._loader.state import is_same_data
from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import DataIdentity
from h5feed_protocol.text import quoted

T = TypeVar("T")

FORMAT = 1
ATTRIBUTE = "h5feed_results"
"""The finished file keeps its `Owner` in this attribute of its root."""
_TEMPORARY = ".temporary"
_NO_LINKS = errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS


class Versioned(msgspec.Struct, frozen=True):
    """What every format of an `Owner` has."""

    format: int


class Owner(Versioned, frozen=True):
    """The dataset that results belong to. Each list has an entry for each part of a zip."""

    samples: int
    data: list[DataIdentity]
    keys: list[str]
    subsets: list[str]

    @classmethod
    def of(cls, dataset: Dataset) -> "Owner":
        parts = dataset._parts
        data = [part.served.opened.data for part in parts]
        keys = [part.prefix + part.served.opened.keys for part in parts]
        subsets = [digest_of(samples=part.samples) for part in parts]
        return cls(FORMAT, len(dataset), data, keys, subsets)

    def difference(self, stored: bytes | str) -> str | None:
        """What stored results belong to, if that is another dataset."""
        try:
            if (format := msgspec.json.decode(stored, type=Versioned).format) > FORMAT:
                return f"a later h5feed, in format {format}"
            other = msgspec.json.decode(stored, type=Owner)
        except (msgspec.DecodeError, TypeError):
            return "an unknown dataset"
        if other.keys != self.keys:
            return "another view, or a dataset with other keys or another transform"
        if not is_same_data(other.data, self.data):
            return "other data"
        if other.subsets != self.subsets:
            return f"another subset or split, of {other.samples:,} samples"
        return None


class PartialFolder:
    """The folder `NAME.partial`, and the file `NAME` that it becomes."""

    def __init__(self, target: Path, owner: Owner) -> None:
        self.target, self.owner = target, owner
        self.path = target.with_name(f"{target.name}.partial")

    def is_finished(self) -> bool:
        """Whether the file is there. Raises FileExistsError if it holds anything else."""
        _revalidate(self.target.parent)
        if not self.target.exists():
            return False
        stored = None
        # A file object spares HDF5's lock, which some network file systems lack.
        with contextlib.suppress(OSError), self.target.open("rb") as raw, h5py.File(raw) as file:
            stored = file.attrs.get(ATTRIBUTE)
        if isinstance(stored, str) and not self.owner.difference(stored):
            return True
        what = (
            f"holds results of {self.owner.difference(stored)}"
            if isinstance(stored, str)
            else "exists"
        )
        reason = f"The file {what}, and is never overwritten; delete it, or choose another name"
        raise FileExistsError(errno.EEXIST, reason, str(self.target))

    def make(self) -> None:
        """Makes the folder, unless it is there for the same dataset."""
        self.path.mkdir(exist_ok=True)
        if all(name.endswith(_TEMPORARY) for name in os.listdir(self.path)):
            self.create("dataset.json", msgspec.json.encode(self.owner))
        self.check_owner()

    def check_owner(self) -> None:
        _revalidate(self.path)
        header = self.path / "dataset.json"
        if other := self.owner.difference(header.read_bytes() if header.exists() else b""):
            raise StateError(
                f"{quoted(self.path)} holds partial results of {other}; go on with the same as "
                "before, choose another name, or delete that folder to begin anew"
            )

    def create(self, name: str, content: bytes) -> bool:
        """Makes a file that appears whole. False if another process has made it first."""
        temporary = self.path / f"{secrets.token_hex(8)}{_TEMPORARY}"
        try:
            with temporary.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            return _link(temporary, self.path / name)
        finally:
            temporary.unlink(missing_ok=True)

    def read(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode((self.path / name).read_bytes(), type=kind)
        except msgspec.DecodeError:
            raise StateError(
                f"{quoted(self.path / name)} is damaged; delete its folder to begin anew"
            ) from None

    def numbers(self, suffix: str) -> list[int]:
        """Each N for which there is a file with this suffix now, in ascending order."""
        names = (name.partition(".") for name in os.listdir(self.path))
        return sorted(int(n) for n, _, rest in names if n.isdecimal() and rest == suffix)

    def publish(self, whole: Path) -> None:
        """Gives a file its name, unless that is taken."""
        _link(whole, self.target)
        # The rows must not be removed until the name would survive a power cut.
        folder = os.open(self.target.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can flush a folder.
            os.fsync(folder)
        os.close(folder)

    def remove(self) -> None:
        """It is renamed first, so that a killed process leaves no half of it to go on with."""
        spent = self.path.with_suffix(".partial-spent")
        shutil.rmtree(spent, ignore_errors=True)
        with contextlib.suppress(OSError, StateError):
            self.check_owner()
            self.path.rename(spent)
            shutil.rmtree(spent)


def _revalidate(folder: Path) -> None:
    """An NFS client remembers which names a folder lacks, until the folder is opened again."""
    os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def _link(source: Path, name: Path) -> bool:
    """Whether the name now leads to that file. It never replaces another."""
    try:
        os.link(source, name)
    except FileExistsError:
        return source.stat().st_nlink > 1  # NFS may repeat a request that has succeeded.
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if name.exists():
            return False
        source.rename(name)
    return True
