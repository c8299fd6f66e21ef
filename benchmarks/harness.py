"""What a case is given, and what it gives back.

A case is a generator of figures. Machines differ and drift, so a case races its contenders in
turns within one run, and targets are ratios of their medians.
"""

import contextlib
import fnmatch
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import pagecache


@dataclass(frozen=True)
class Figure:
    """One measured value, and the bound that it should keep if it has one."""

    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    curve: Sequence[tuple[float, float]] = ()  # How the value came about, for a plot.

    @property
    def amount(self) -> str:
        number = f"{self.value:,.0f}" if abs(self.value) >= 100 else f"{self.value:.3g}"
        return f"{number} {self.unit}".strip()

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:,g}"
        return "" if self.at_most is None else f"≤ {self.at_most:,g}"

    @property
    def verdict(self) -> str:
        if self.at_least is not None:
            return "met" if self.value >= self.at_least else "missed"
        if self.at_most is not None:
            return "met" if self.value <= self.at_most else "missed"
        return ""


def ratio(
    name: str,
    value: float,
    base: float,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    note: str = "",
) -> Figure:
    return Figure(name, value / base, "x", at_least, at_most, note)


class Unavailable(Exception):
    """This machine lacks something that the case needs. The message says what."""


@dataclass(frozen=True)
class Bench:
    """The settings of one invocation."""

    data: Path
    scale: float
    runs: int
    rows: Sequence[str] = ()  # Globs that choose among a case's rows. None means all.
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # Until a case ends.

    def chosen(self, names: Iterable[str]) -> list[str]:
        """Those of a case's rows that were asked for."""
        names = list(names)
        for pattern in self.rows:
            if not fnmatch.filter(names, pattern):
                raise Unavailable(f"no row matches {pattern}; the rows are {', '.join(names)}")
        patterns = self.rows or ["*"]
        return [name for name in names if any(fnmatch.fnmatch(name, one) for one in patterns)]

    def scaled(self, count: int, multiple: int = 1) -> int:
        """`count` at this scale, rounded to a positive multiple of `multiple`."""
        return max(1, round(count * self.scale / multiple)) * multiple

    def seconds(self, full: float) -> float:
        """A time limit at this scale. It stays long enough to see a few batches."""
        return full * min(1.0, max(self.scale, 0.2))

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """The file or folder `name` in the data folder, which `make(path)` creates once.

        The name must hold whatever depends on the scale. `make` writes under another name, so
        that an interrupted run leaves nothing that looks complete.
        """
        path = self.data / name
        if not path.exists():
            partial = path.with_name(f"partial-{name}")
            if partial.is_dir():
                shutil.rmtree(partial)
            partial.unlink(missing_ok=True)
            self.data.mkdir(parents=True, exist_ok=True)
            print(f"  making {name}", file=sys.stderr, flush=True)
            make(partial)
            partial.rename(path)
        return path

    def warm(self, path: Path) -> Path:
        """Keep a file or folder in the page cache for the rest of the case."""
        self.held.enter_context(pagecache.pinned(path))
        return path

    def race(self, contenders: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        """Each contender's median over the runs. They take turns, so drift hits all alike."""
        return self.medians(lambda: {name: run() for name, run in contenders.items()})

    def medians(self, run: Callable[[], Mapping[str, float]]) -> dict[str, float]:
        """The same for a run that measures several things at once."""
        rounds = [run() for _ in range(self.runs)]
        return {name: statistics.median(seen[name] for seen in rounds) for name in rounds[0]}


def timed(work: Callable[[], object]) -> float:
    """The seconds that `work()` takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


Case = Callable[[Bench], Iterator[Figure]]
CASES: dict[str, Case] = {}
HEADLINE = ["images", "features", "table", "gzip-rows"]


def case(function: Case) -> Case:
    """Register a case under its function's name. Its docstring's first line is its title."""
    CASES[function.__name__.replace("_", "-")] = function
    return function


def title(function: Case) -> str:
    return (function.__doc__ or "").partition("\n")[0]
