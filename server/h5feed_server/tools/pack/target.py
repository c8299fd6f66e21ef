"""What every source is given and gives back: where to write, and what to tell the user."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
from numpy.typing import NDArray

import h5feed
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable, size
from h5feed_server.config.model import Label
from h5feed_server.formats.packed import CATEGORIES
from h5feed_server.names import encode
from h5feed_server.store.finding import version_of
from h5feed_server.store.local import ChangeDetector
from h5feed_server.store.versions import FileVersion
from h5feed_server.tools.inspection.figures import times

Rows = NDArray[Any]

_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 1 << 20
IN_PLACE = "reads each sample in place, with nothing to decode"


def batch_rows(row_bytes: int) -> int:
    """How many rows of this size to move at a time."""
    return max(1, min(_BATCH_BYTES // max(row_bytes, 1), _BATCH_ROWS))


def write_categories(writer: h5feed.Writer, name: str, categories: Sequence[Label]) -> None:
    """Says what a field's codes stand for. In a writer's files, an attribute may exceed 64 KiB."""
    stored = np.array(categories)
    if stored.dtype.kind == "U":
        stored = np.array([encode(str(label)) for label in categories], h5py.string_dtype())
    writer.file[encode(name)].attrs[CATEGORIES] = stored


@dataclass
class PackOutput:
    """The file that one `pack` writes: its options, its progress and the sources to guard."""

    path: Path
    compression: Literal["gzip"] | None
    level: int | None
    force: bool
    memory: int
    """The most that decoded chunks may take."""
    progress: Callable[[int, int], object]
    """Called with the bytes written so far, and those in all."""
    fetching: Callable[[int, int], object] = lambda *_: None
    """Called with the bytes that have come from a URL so far, and those in all."""
    _done: int = 0
    _total: int = 0
    _versions: dict[str, FileVersion] = field(default_factory=dict)

    def protect(self, sources: Iterable[str | Path]) -> None:
        """Refuse to replace a file that is being read, under whatever name."""
        if not self.path.exists():
            return
        for source in sources:
            if os.path.exists(source) and self.path.samefile(source):
                raise ConfigError(
                    f"{printable(self.path)} is part of the source, which is never overwritten; "
                    "choose another name for the output"
                )

    def watch(self, sources: Iterable[str | Path]) -> None:
        """Protect these files, and fail if one changes, since a truncated file reads as zeros."""
        new = [path for path in map(str, sources) if path not in self._versions]
        self.protect(new)
        self._versions |= {path: version_of(path) for path in new}

    def free_if_short(self, needed: int) -> int | None:
        """The free bytes of the output's disk, where those are fewer than are needed."""
        disk = shutil.disk_usage(self.path.resolve().parent)
        # Some network mounts report no size at all.
        return disk.free if disk.total and needed > disk.free else None

    def expect(self, total: int, *, compressible: bool = True) -> None:
        """Note the bytes that will be written, and fail now if the disk has no room for them."""
        self._total = total
        free = self.free_if_short(total)
        if free is not None and not (self.compression and compressible):
            other = ", or pass --compression gzip" if compressible else ""
            raise ConfigError(
                f"{printable(self.path)} needs {size(total)}, but its disk has {size(free)} "
                f"free; choose another disk{other}"
            )

    def advance(self, count: int) -> None:
        self._done += count
        self.progress(self._done, max(self._done, self._total))

    def tracked(self, batches: Iterable[Rows]) -> Iterator[Rows]:
        for rows in batches:
            yield rows
            self.advance(rows.nbytes)

    @contextlib.contextmanager
    def writer(self, length: int | None = None, user_block: bytes = b"") -> Iterator[h5feed.Writer]:
        with h5feed.Writer(
            self.path,
            length=length,
            compression=self.compression,
            level=self.level,
            overwrite=self.force,
            user_block=user_block,
        ) as writer:
            yield writer
            for version in self._versions.values():
                if changed := ChangeDetector().change(version):
                    raise DataError(
                        f"{printable(version.name)} {changed} while it was packed; let its writer "
                        "finish"
                    )


@dataclass(frozen=True)
class SourceSummary:
    """The part of `pack`'s final summary that depends on the kind of source."""

    before: str
    """What a shuffled read of the source costs."""
    notes: Sequence[str] = ()
    hint: str = ""
    """A closing advice, such as another kind of source that would pack this data better."""
    after: str = ""
    """What a shuffled read of the output costs, where its layout does not tell."""


def decoding(decoded: float, wanted: float) -> str:
    return f"decodes {size(decoded)} for {size(wanted)} of samples ({times(decoded / wanted)})"
