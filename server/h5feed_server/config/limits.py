"""Fits `memory` to the limits that `ulimit -v` and `ulimit -f` put on each process.

The cache's arena is a file in memory of up to twice `memory`, which the dispatcher and every worker
map whole. Its pages are taken only as needed, but both limits count its full size.

This imports little, since it also explains why an import has failed.
"""

import errno
import resource
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from h5feed_protocol.text import size

_MIB = 1 << 20
_ARENA_OVER_MEMORY = 2
_INTERPRETER = 384 * _MIB
"""The address space that Python, the libraries and their threads take in one process."""
_KINDS = {
    # The other half is left for batches, mapped files and what a transform imports.
    resource.RLIMIT_AS: ("the limit on address space (`ulimit -v`)", _INTERPRETER, 0.5),
    resource.RLIMIT_FSIZE: ("the limit on a file's size (`ulimit -f`)", 0, 1.0),
}


class ProcessLimit(NamedTuple):
    """A resource limit that is set on this process, and that a server's processes inherit."""

    limit: int
    name: str
    overhead: int
    """The bytes of the limit that are used whatever `memory` is."""
    arena_share: float
    """The part of the rest that the arena gets by default."""

    def __str__(self) -> str:
        return f"{self.name} is {size(self.limit)}"

    @property
    def most_memory(self) -> int:
        return max(self.limit - self.overhead, 0) // _ARENA_OVER_MEMORY

    @property
    def default_memory(self) -> int:
        return int(self.most_memory * self.arena_share)

    def needed_for(self, memory: int) -> int:
        """The limit, in whole MiB, under which this `memory` would be the default."""
        return -(-int(self.overhead + memory * _ARENA_OVER_MEMORY / self.arena_share) // _MIB)


def process_limits(kinds: Iterable[int] = _KINDS) -> Iterator[ProcessLimit]:
    """Those that are set."""
    for kind in kinds:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield ProcessLimit(limit, *_KINDS[kind])


def check_memory(memory: int) -> None:
    """Raises ValueError where a limit leaves no room for the arena of such a `memory`."""
    too_low = [limit for limit in process_limits() if memory > limit.most_memory]
    if not too_low:
        return
    most = min(limit.most_memory for limit in too_low) // _MIB
    lower = f'set memory = "{most}MiB" or less, or ' if most else ""
    higher = " and ".join(f"{limit.needed_for(memory)} MiB" for limit in too_low)
    raise ValueError(
        f"{size(memory)} cannot be had, since the cache reserves twice that as shared memory, and "
        f"{' and '.join(map(str, too_low))}; {lower}raise the limit to {higher}"
    )


def limit_behind(error: BaseException) -> ProcessLimit | None:
    """The limit that is the likely cause of an error, if one is set."""
    number = error.errno if isinstance(error, OSError) else None
    if number == errno.EFBIG:
        return next(process_limits([resource.RLIMIT_FSIZE]), None)
    # The dynamic loader has only words for a library that finds no room.
    unmapped = isinstance(error, ImportError) and any(
        words in str(error).lower() for words in ("failed to map", "cannot map", "cannot allocate")
    )
    if unmapped or number == errno.ENOMEM or isinstance(error, MemoryError):
        return next(process_limits([resource.RLIMIT_AS]), None)
    # NumPy 2.0 wraps the loader's error in one of its own.
    cause = error.__cause__ if isinstance(error, ImportError) else None
    return limit_behind(cause) if cause else None
