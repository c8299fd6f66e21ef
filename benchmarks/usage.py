"""The CPU time and memory of a process and its descendants, as the kernel accounts for them.

Memory is `Pss_Anon` plus `Pss_Shmem`. Resident size would count mapped pages of data files, which
are the page cache's, and would count shared memory once for each process.
"""

import contextlib
import threading
import time
from pathlib import Path
from typing import Self

import psutil


def family(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def cpu_seconds(*pids: int) -> float:
    """From each process's CPU clock, which also counts the threads that have ended.

    /proc/PID/stat would do that too, but it ticks only at 100 Hz.
    """
    total = 0.0
    for pid in pids:
        with contextlib.suppress(OSError):  # The process has ended.
            total += time.clock_gettime(~pid << 3 | 2)  # This is `clock_getcpuclockid` on Linux.
    return total


def ended_children_seconds(pid: int) -> float:
    """The CPU time of the children that a process has waited for."""
    times = psutil.Process(pid).cpu_times()
    return times.children_user + times.children_system


def main_thread_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def await_idle(pid: int, limit: float = 10) -> None:
    """Wait until a process family has stopped working, or for `limit` seconds."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        before = cpu_seconds(*family(pid))
        time.sleep(0.05)
        if cpu_seconds(*family(pid)) - before < 0.005:
            return


def memory_bytes(*pids: int) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                    total += int(line.split()[1]) * 1024
    return total


class PeakMemory:
    """Samples a process family's memory while its `with` block runs, and once at the end.

    A sample walks page tables and so takes CPU from what is measured: keep `interval` long
    wherever time is measured too.
    """

    def __init__(self, pid: int, interval: float = 1.0) -> None:
        self.bytes = 0
        self.processes = 0
        self._pid = pid
        self._interval = interval
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._sample()

    def _watch(self) -> None:
        while not self._done.wait(self._interval):
            self._sample()

    def _sample(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            pids = family(self._pid)
            self.bytes = max(self.bytes, memory_bytes(*pids))
            self.processes = max(self.processes, len(pids))
