"""Loads one of a dataset's functions, and words whatever goes wrong with a sample."""

import copy
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from h5feed_protocol.errors import ConfigError, DataError, bad_sample
from h5feed_protocol.messages import Role
from h5feed_protocol.text import listing, printable, quoted
from h5feed_server.catalog.model import Catalog
from h5feed_server.config.model import Transform
from h5feed_server.ints import pick
from h5feed_server.pipeline import importing
from h5feed_server.pipeline.file_reads import FileState, noting_reads
from h5feed_server.pipeline.generators import ReachedGenerators
from h5feed_server.pipeline.seeding import SampleSeeds
from h5feed_server.pipeline.user_code import CodeSnapshot
from h5feed_server.plan.samples import Samples


class Misfit(Exception):
    """What is wrong with a result, worded to follow "the transform"."""


class UserFunction:
    """One function of one dataset, in one process."""

    _active: Callable[[], object] = weakref.ref(set())
    """Gives the one whose modules are in place."""

    def __init__(
        self,
        dataset: str,
        named: Transform,
        role: Role,
        snapshot: CodeSnapshot | None,
        loaded: type[importing.LoadedTransform] = importing.LoadedTransform,
    ) -> None:
        self.reads: dict[str, FileState] | None = None
        """While this is set, it gets the files that the function reads."""
        self._failed = f"{dataset}: the {role} {quoted(named.target)} cannot be loaded"
        self._search_path = named.search_path
        self._loaded = loaded(named, role, snapshot)
        self._takes_rng = role != "prepare"
        self._generators: ReachedGenerators | None = None
        self._calls = 0

    @property
    def files(self) -> dict[str, FileState]:
        """Those that its modules have read in this process."""
        return self._loaded.modules.files if self._loaded.modules else {}

    def __call__(self, sample: dict[str, Any], seeds: SampleSeeds, at: int) -> Any:
        """Runs it with every generator seeded for the sample. `activate` must come first."""
        generators = self._generators
        assert generators
        self._calls += 1
        if self._calls & (self._calls - 1):
            return self._run(generators, sample, seeds, at)
        # A function may make a generator on first use, so it is searched again, ever more rarely.
        untouched = copy.deepcopy(sample)
        result = self._run(generators, sample, seeds, at)
        return self._run(generators, untouched, seeds, at) if generators.search() else result

    def _run(
        self, generators: ReachedGenerators, sample: dict[str, Any], seeds: SampleSeeds, at: int
    ) -> Any:
        rng = seeds.begin(at, generators)
        arguments = (sample, rng) if self._takes_rng else (sample,)
        if self.reads is None:
            return _as_result(generators.function(*arguments))
        with noting_reads(self.reads):
            return _as_result(generators.function(*arguments))

    def activate(self) -> None:
        """Puts its modules in place, unless they still are."""
        if UserFunction._active() is self:
            return
        UserFunction._active = weakref.ref(set())
        try:
            function = self._loaded.function()
            if not self._generators or self._generators.function is not function:
                self._generators, self._calls = ReachedGenerators(function), 0
        except importing.UnfitTransform as error:
            raise ConfigError(f"{self._failed}: {error}") from None
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"{self._failed}: {type(error).__name__}: {printable(error)}; its module must be "
                f"installed or lie in {listing(self._search_path, 3)}"
            ) from None
        UserFunction._active = weakref.ref(self)

    def take_snapshot(self) -> CodeSnapshot:
        self.activate()
        return self._loaded.take_snapshot()


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """Those of a dict or a NamedTuple, and None for anything else."""
    if type(value) is dict or isinstance(value, Mapping):
        return value
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _as_result(value: Any) -> Mapping[Any, Any]:
    if (members := members_of(value)) is None:
        raise Misfit(f"returned a {type(value).__name__}; it must return a dict or a NamedTuple")
    return members


def sample_error(
    catalog: Catalog, samples: Samples, at: int, what: str, lasting: bool = False
) -> DataError:
    index, place = samples.index[at], catalog.items.item_place(pick(samples.item, at))
    return bad_sample(f"{catalog.name}: on sample {index}, from {place}, {what}", index, lasting)


def what_happened(error: BaseException) -> str:
    """Worded to follow the function's name. A traceback begins in the function's own frame."""
    if isinstance(error, Misfit):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return "\n".join(["raised:", *map(printable, text.splitlines())])
