"""Which datasets are served. Each loads, becomes ready or fails by itself.

A version stays for as long as it has a name or a client.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from h5feed_protocol import codec
from h5feed_protocol.categories import contradicting_codes
from h5feed_protocol.errors import ConfigError, Error
from h5feed_protocol.messages import Definition, Open
from h5feed_protocol.text import quoted, suggestion
from h5feed_server import memory
from h5feed_server.config.load import defined
from h5feed_server.config.model import DatasetDefinition
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.loading import DatasetLoader
from h5feed_server.daemon.versions import DatasetVersion, Key

Outcome = DatasetVersion | Error
Listener = Callable[[Outcome], None]


@dataclass(eq=False, slots=True)
class NamedDataset:
    """A dataset of the config."""

    version: DatasetVersion | None = None
    """What is served. A reload that fails leaves it as it was."""
    error: Error | None = None
    """Why the latest loading failed."""
    loadings: int = 0
    waiters: list[Listener] = field(default_factory=list)


class _Loading(NamedTuple):
    """One wish to have a dataset loaded, with all who share it."""

    definition: DatasetDefinition | bytes
    """The arguments of `h5feed.open` stay packed until a loading thread checks them."""
    listeners: list[Listener]


class DatasetRegistry:
    """The versions of all datasets. It lives in the dispatcher's thread."""

    def __init__(self, loader: DatasetLoader, engine: Engine, private: bool) -> None:
        self.named: dict[str, NamedDataset] = {}
        self.ready = private
        """Whether every dataset has once loaded or failed, and one is served."""
        self.loader = loader
        self._engine, self._private = engine, private
        self._versions: list[DatasetVersion] = []
        self._loading: dict[Key, _Loading | None] = {}
        """The keys that are being loaded, each with the loading that is to follow."""
        self._when_settled: list[Callable[[], None]] = []

    def load(
        self,
        definitions: dict[str, DatasetDefinition],
        each: Callable[[str, NamedDataset], None],
        settled: Callable[[], None],
    ) -> None:
        """Makes these the named datasets. Calls `each` as one loads or fails, then `settled`."""
        for name in self.named.keys() - definitions.keys():
            for waiter in self.named.pop(name).waiters:
                waiter(self._unknown(name))
        self.named = {name: self.named.get(name) or NamedDataset() for name in definitions}
        self._when_settled.append(settled)
        for name, definition in definitions.items():
            self.named[name].loadings += 1
            install = functools.partial(self._install, name, self.named[name], each)
            self._request(name, definition, install)

    def find(self, request: Open, then: Listener) -> None:
        """Answers at once, unless the dataset has yet to be loaded."""
        wanted = request.definition or request.name, request.stamp
        named = self.named.get(request.name)
        if known := [
            version for version in self._versions if (version.key, version.opened.stamp) == wanted
        ]:
            then(known[-1])
        elif request.definition and self._private:
            self._request(request.definition, request.definition, then)
        elif request.definition:
            then(ConfigError("a daemon serves the datasets of its config; ask for one by name"))
        elif not named:
            then(self._unknown(request.name))
        elif named.loadings and not named.version:
            named.waiters.append(then)
        else:
            then(named.version or named.error or self._unknown(request.name))

    def drop_unused(self, in_use: Iterable[int]) -> None:
        """`in_use` has the numbers of the versions that clients or tasks still read."""
        wanted = {named.version.shared.number for named in self.named.values() if named.version}
        wanted.update(in_use)
        # A loading thread may be about to choose any version of its key.
        for version in [version for version in self._versions if version.key not in self._loading]:
            if version.shared.number not in wanted:
                self._versions.remove(version)
                self._engine.remove_version(version)

    def _unknown(self, name: str) -> ConfigError:
        return ConfigError(f"there is no dataset {quoted(name)}; {suggestion(name, self.named)}")

    def _request(self, key: Key, definition: DatasetDefinition | bytes, then: Listener) -> None:
        """A loading that is under way may have seen the files too early, so another follows."""
        if key not in self._loading:
            self._start(key, _Loading(definition, [then]))
        else:
            following = self._loading[key]
            earlier = following.listeners if following else []
            self._loading[key] = _Loading(definition, [*earlier, then])

    def _start(self, key: Key, loading: _Loading) -> None:
        known = [version for version in reversed(self._versions) if version.key == key]

        def finish(outcome: Outcome) -> None:
            if isinstance(outcome, DatasetVersion) and outcome not in self._versions:
                self._versions.append(outcome)
                self._engine.add_version(outcome)
            if following := self._loading.pop(key):
                self._start(key, following)
            elif not self._loading:
                memory.trim_heap()
            for listener in loading.listeners:
                listener(outcome)

        self._loading[key] = None
        self.loader.submit(
            lambda: self.loader.load(key, _unpacked(loading.definition), known), finish
        )

    def _install(
        self,
        name: str,
        named: NamedDataset,
        each: Callable[[str, NamedDataset], None],
        outcome: Outcome,
    ) -> None:
        named.loadings -= 1
        if isinstance(outcome, Error):
            named.error = outcome
        else:
            named.version, named.error = outcome, None
        self._refuse_contradictions(name, each)
        outcome = named.version or named.error or outcome
        while named.waiters and (named.version or not named.loadings):
            named.waiters.pop()(outcome)
        if self.named.get(name) is named:
            each(name, named)
        if not any(named.loadings for named in self.named.values()):
            self.ready = any(named.version for named in self.named.values())
            while self._when_settled:
                self._when_settled.pop(0)()

    def _refuse_contradictions(self, name: str, each: Callable[[str, NamedDataset], None]) -> None:
        """Of two datasets whose codes contradict each other, the one with fewer is not served."""
        loaded = self.named.get(name)
        for other_name, other in self.named.items():
            if not (loaded and loaded.version and other.version) or other.loadings:
                continue
            pair = loaded.version.opened, other.version.opened
            if contradiction := contradicting_codes(*pair):
                counts = [sum(len(f.categories or ()) for f in opened.fields) for opened in pair]
                refused = loaded if (counts[0], other_name) < (counts[1], name) else other
                refused.version, refused.error = None, ConfigError(contradiction)
                if refused is other:
                    each(other_name, other)


def _unpacked(definition: DatasetDefinition | bytes) -> DatasetDefinition:
    if isinstance(definition, bytes):
        return defined(codec.convert(codec.unpack(definition), Definition))
    return definition
