"""Has the ranks of a run agree on which rows are missing, with no collective call and no barrier.

Each process that comes takes the next number. The first of a run notes which rows are written, and
the others take that note, however much has been written since. A process belongs to the latest run

- if one of that run's members is still at work, or
- if all of them have closed, and it is a rank that they lack.

Otherwise it begins a run. A number can be taken only once, so each process has decided on the
strength of all those before it.
"""

import contextlib
import itertools
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed._ranks import Ranks
from h5feed._writer.partial import PartialFolder

Mask = NDArray[np.bool_]

_HEARTBEAT = 0.25
"""Seconds after which a member touches its file again, so that other hosts see it live."""
_SILENCE = 15.0
"""Seconds without that, after which a member on another host counts as killed."""


class RunMember(msgspec.Struct, frozen=True):
    """One process's `Results`."""

    rank: int
    world_size: int
    host: str
    """Equal for processes that can see each other. Empty where that is unknown."""
    pid: int
    started: str | None
    """Tells the process from a later one with the same `pid`."""
    written: bytes | None = None
    """For the first of a run, a bit for each row, compressed by zlib."""


class Roster:
    """One process's place among those that have worked in a folder. Its `Results` owns it."""

    def __init__(self, folder: PartialFolder, ranks: Ranks, written: Callable[[], Mask]) -> None:
        self._folder, self._members = folder, dict[int, RunMember]()
        self._own = RunMember(*ranks, _host(), os.getpid(), _start_of(os.getpid()))
        seen_alive = None
        while True:
            run = self._latest_run()
            self.number = run.stop
            if run.start != seen_alive and self._is_alive(run):
                seen_alive = run.start
            joins = run.start == seen_alive or self._is_awaited(run)
            bits = None if joins else zlib.compress(np.packbits(written()).data, 1)
            member = msgspec.structs.replace(self._own, written=bits)
            if folder.create(f"{self.number}.member", msgspec.json.encode(member)):
                break
        self._first = run.start if joins else self.number
        packed = np.frombuffer(
            zlib.decompress(bits or self._member(self._first).written or b""), "u1"
        )
        self.written: Mask = np.unpackbits(packed, count=folder.owner.samples).view(bool)
        """The rows that there were when the run began."""
        self._left = threading.Event()
        threading.Thread(target=self._beat, name="h5feed-heartbeat", daemon=True).start()

    def leave(self, failed: bool) -> None:
        self._left.set()
        with contextlib.suppress(OSError):  # Without the mark, it counts as killed.
            (self._folder.path / f"{self.number}.{'failed' if failed else 'closed'}").touch()

    def is_run_over(self) -> bool:
        """Whether all of its ranks have come and closed."""
        run = self._latest_run()
        return len(run) >= self._own.world_size and {*run} <= {*self._folder.numbers("closed")}

    def claim_finishing(self) -> bool:
        """Whether this process is to make the file. It is not, while another is at that."""
        for turn in itertools.count():
            if self._folder.create(name := f"{turn}.finisher", msgspec.json.encode(self.number)):
                break
            # This run began because nobody of the earlier ones was at work any more.
            if (other := self._folder.read(name, int)) >= self._first and self._is_alive([other]):
                return False
        return True

    def _member(self, number: int) -> RunMember:
        if number not in self._members:
            self._members[number] = self._folder.read(f"{number}.member", RunMember)
        return self._members[number]

    def _latest_run(self) -> range:
        """The numbers of its members."""
        numbers = self._folder.numbers("member")
        firsts = (n for n in reversed(numbers) if self._member(n).written is not None)
        return range(next(firsts, 0), max(numbers, default=-1) + 1)

    def _is_awaited(self, run: range) -> bool:
        own, members = self._own, map(self._member, run)
        lacked = all(one.world_size == own.world_size and one.rank != own.rank for one in members)
        return bool(run) and lacked and {*run} <= {*self._folder.numbers("closed")}

    def _is_alive(self, numbers: Iterable[int]) -> bool:
        """Whether one of these members is at work. Those on other hosts it has to watch."""
        own, beats, deadline = self._own, dict[int, int](), time.monotonic() + _SILENCE
        while True:
            gone = {*self._folder.numbers("closed"), *self._folder.numbers("failed")}
            overdue, unknown = time.monotonic() > deadline, False
            for number in set(numbers) - gone:
                member = self._member(number)
                if not own.host or member.host != own.host:
                    beat, unknown = _last_beat(self._folder.path / f"{number}.member"), True
                    if beats.setdefault(number, beat) != beat:
                        return True
                elif (member.pid, member.rank) == (own.pid, own.rank):
                    continue  # It was left open, as by a notebook's cell that is now run again.
                elif _start_of(member.pid) == member.started:
                    return True
            if overdue or not unknown:
                return False
            time.sleep(_HEARTBEAT / 2)

    def _beat(self) -> None:
        while not self._left.wait(_HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(self._folder.path / f"{self.number}.member")


def _last_beat(path: Path) -> int:
    with path.open("rb") as file:  # An NFS client asks its server only when a file is opened.
        return os.fstat(file.fileno()).st_mtime_ns


def _host() -> str:
    """A host's name would not do, since containers may share one and see different processes."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _start_of(pid: int) -> str | None:
    """When a process on this host began. None if it has ended."""
    try:
        state, *others = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in b"ZX" else others[18].decode()
