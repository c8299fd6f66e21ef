"""Hold a daemon's sampled peak memory against its `memory` setting."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.daemon import Daemon, serve
from benchmarks.harness import Figure
from benchmarks.usage import PeakMemory

MIB = 1 << 20
# What the budget does not count: an interpreter with NumPy and h5py.
PER_PROCESS = 100e6


class Budget:
    """Starts daemons under one `memory`, and remembers the highest peak among them."""

    def __init__(self, mebibytes: int) -> None:
        self._mebibytes = mebibytes
        self._peaks: list[PeakMemory] = []

    @contextlib.contextmanager
    def serve(self, dataset: Mapping[str, Any], **server: Any) -> Iterator[Daemon]:
        with (
            serve(dataset, memory=f"{self._mebibytes}MiB", **server) as daemon,
            PeakMemory(daemon.pid) as peak,
        ):
            self._peaks.append(peak)
            yield daemon

    def figure(self, name: str = "peak memory") -> Figure:
        peak = max(self._peaks, key=lambda peak: peak.bytes)
        allowed = round(self._mebibytes + peak.processes * PER_PROCESS / MIB)
        note = f"memory = {self._mebibytes:,} MiB, {peak.processes} processes"
        return Figure(name, peak.bytes / MIB, "MiB", at_most=allowed, note=note)
