"""What every source is given: where and how to write, and whom to tell of its progress."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from h5feed._writer import Writer
from h5feed._writer.compression import Gzip
from h5feed._writer.draft import Draft
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable

_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 1 << 20


def batch_rows(row_bytes: int) -> int:
    """How many rows of this size to move at a time."""
    return max(1, min(_BATCH_BYTES // max(row_bytes, 1), _BATCH_ROWS))


@dataclass(frozen=True)
class Target:
    path: Path
    compression: Literal["gzip"] | None
    level: int | None
    force: bool
    memory: int
    """The most that decoded chunks may take."""
    progress: Callable[[int, int], object]
    """Called with the bytes written so far, and those in all."""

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

    def writer(self, length: int | None) -> Writer:
        """For fields of equal length."""
        return Writer(
            self.path,
            length=length,
            compression=self.compression,
            level=self.level,
            overwrite=self.force,
        )

    @contextlib.contextmanager
    def draft(
        self, user_block: bytes = b"", track_order: bool = False
    ) -> Iterator[tuple[Draft, Gzip | None]]:
        """The layer below `Writer`, for arrays that have nothing to do with each other."""
        with contextlib.ExitStack() as stack:
            gzip = Gzip(self.level) if self.compression else None
            if gzip:
                stack.callback(gzip.close)
            draft = Draft(
                self.path, overwrite=self.force, user_block=user_block, track_order=track_order
            )
            yield stack.enter_context(draft), gzip
