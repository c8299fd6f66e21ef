"""Which datasets are served. An edition stays for as long as it has a name or a client."""

import functools
from collections.abc import Callable, Iterable

from h5feed_protocol import codec
from h5feed_protocol.errors import ConfigError, Error
from h5feed_protocol.messages import Definition, Open
from h5feed_protocol.text import quoted, suggestion
from h5feed_server import memory
from h5feed_server.config.load import defined
from h5feed_server.config.model import Dataset
from h5feed_server.daemon.editions import Edition
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.loading import Loading, attempt

Outcome = Edition | Error


class Shelf:
    def __init__(self, loading: Loading, engine: Engine, private: bool) -> None:
        self.named: dict[str, Outcome] = {}
        self.editions: list[Edition] = []
        self.ready = private
        self._loading, self._engine, self._private = loading, engine, private
        self._early: list[Callable[[], None]] = []
        self._jobs = 0
        self._known: list[Edition] = []
        """The editions, and those that the loading thread has made and not yet handed over."""

    def load(
        self, read: Callable[[], dict[str, Dataset]], then: Callable[[Error | None], None]
    ) -> None:
        """Replaces the named datasets, or else leaves them all as they are.

        A fault in the config refuses the whole. Damaged data costs only its own dataset.
        """

        def load_all() -> dict[str, Outcome]:
            outcomes: dict[str, Outcome] = {}
            for name, dataset in read().items():
                outcomes[name] = outcome = attempt(functools.partial(self._edition, name, dataset))
                if isinstance(outcome, ConfigError):
                    raise outcome
            if all(isinstance(outcome, Error) for outcome in outcomes.values()):
                raise next(iter(outcomes.values()))  # type: ignore[misc]
            return outcomes

        def install(result: dict[str, Outcome] | Error) -> None:
            self._collect()
            if not isinstance(result, Error):
                self.named, self.ready = result, True
                while self._early:
                    self._early.pop()()
            then(result if isinstance(result, Error) else None)

        self._jobs += 1
        self._loading.submit(load_all, install)

    def find(self, request: Open, then: Callable[[Outcome], None]) -> None:
        name, wanted = request.name, (request.definition or request.name, request.stamp)
        current = self.named.get(name)
        editions = [*self.editions, current] if isinstance(current, Edition) else self.editions
        if not self.ready:
            self._early.append(lambda: self.find(request, then))
        elif known := [one for one in editions if (one.key, one.opened.stamp) == wanted]:
            then(known[-1])
        elif not request.definition:
            then(current or self._unknown(name))
        elif self._private:
            self._define(request.definition, then)
        else:
            then(ConfigError("a daemon serves the datasets of its config; ask for one by name"))

    def tidy(self, in_use: Iterable[int]) -> None:
        """`in_use` has the numbers of the editions that clients or tasks still read."""
        if self._jobs:  # The loading thread may be about to choose any of them.
            return
        wanted = {one.shared.number for one in self.named.values() if isinstance(one, Edition)}
        wanted.update(in_use)
        for edition in self.editions:
            if edition.shared.number not in wanted:
                self._engine.unshare(edition.shared.number)
        self.editions = [one for one in self.editions if one.shared.number in wanted]
        self._known = list(self.editions)
        keys = {blocks.key for one in self.editions for blocks in one.planned.blocks.values()}
        self._engine.scheduler.cache.keep_only(keys)

    def _unknown(self, name: str) -> ConfigError:
        return ConfigError(f"there is no dataset {quoted(name)}; {suggestion(name, self.named)}")

    def _define(self, packed: bytes, then: Callable[[Outcome], None]) -> None:
        def load() -> Edition:
            return self._edition(packed, defined(codec.convert(codec.unpack(packed), Definition)))

        def hand_over(outcome: Outcome) -> None:
            self._collect()
            then(outcome)

        self._jobs += 1
        self._loading.submit(load, hand_over)

    def _edition(self, key: str | bytes, dataset: Dataset) -> Edition:
        edition = self._loading.load(key, dataset, self._known)
        if edition not in self._known:
            self._known.append(edition)
        return edition

    def _collect(self) -> None:
        self._jobs -= 1
        memory.trim_heap()
        self.editions = list(self._known)
        for edition in self.editions:
            self._engine.share(edition.shared)
