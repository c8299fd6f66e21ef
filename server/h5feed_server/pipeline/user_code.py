"""Keeps a transform to the code that it was loaded with, whatever is saved over its files later.

The worker that first loads a transform takes a snapshot of the user's source files. Every worker
then imports from that snapshot and not from the disk. Installed packages are left alone.
"""

import contextlib
import functools
import hashlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import linecache
import os
import sys
import weakref
import zlib
from collections.abc import Iterable, Sequence
from types import CodeType, ModuleType
from typing import NamedTuple

from h5feed_protocol.user_modules import SourceFile, find_source, imports_of, is_users, read_source
from h5feed_server.pipeline.file_reads import FileState, are_unchanged

_MOST_NEIGHBOURS = 16 << 20
"""The bytes of neighbouring modules that a snapshot takes along in case they are imported."""


class CodeSnapshot(NamedTuple):
    """A transform's modules by name, as they were when it was loaded."""

    modules: dict[str, SourceFile]
    digest: str
    """Covers the transform's module and those that import statements lead to from there."""
    libraries: str
    """Covers the versions of Python, and of the installed packages that those import."""
    files: dict[str, FileState]
    """The other files that they had read by then."""

    def is_current(self) -> bool:
        if not are_unchanged(self.files):
            return False
        return all(
            file.text is None or read_source(file.path) == file for file in self.modules.values()
        )


class ModuleSet:
    """Modules of the user that fit together, and that several transforms may share.

    Importing a module twice can fail, as where it registers a class with a library. So a worker
    makes another set only where two transforms need different code under one name.
    """

    def __init__(self) -> None:
        self.sources: dict[str, SourceFile] = {}
        self.parked: dict[str, ModuleType] = {}
        """Its modules, while another set has their place in `sys.modules`."""
        self.files: dict[str, FileState] = {}
        """The files that they have read, and whose contents they may still hold."""

    def suits(self, snapshot: CodeSnapshot) -> bool:
        return all(snapshot.modules.get(name, file) == file for name, file in self.sources.items())

    def suits_disk(self) -> bool:
        """Whether the present search path leads to just the code that it has."""
        return all(
            (find_source(name) or read_source(file.path)) == file
            for name, file in self.sources.items()
        )


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Compiles a module from text that was read before."""

    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        # Without a time of change, tracebacks keep to these lines whatever the file holds.
        lines = importlib.util.decode_source(self._text).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._text), None, lines, self.path
        return compile(self._text, self.path, "exec", dont_inherit=True)


class UserImporter(importlib.abc.MetaPathFinder):
    """The import hook of a worker. It notes each of the user's modules in the active set."""

    def __init__(self) -> None:
        self._active = ModuleSet()
        self._sets = weakref.WeakSet([self._active])
        self._pinned: dict[str, SourceFile] = {}

    def activate(
        self, search_path: Sequence[str], snapshot: CodeSnapshot | None, preferred: ModuleSet | None
    ) -> ModuleSet:
        """Has imports give a snapshot's code, or without one the disk's. `preferred` goes first."""
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        # Other transforms' folders stay, behind these, for what they have yet to import.
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        self._pinned = snapshot.modules if snapshot else {}
        if not preferred:
            importlib.invalidate_caches()
        candidates = filter(None, [preferred, self._active, *self._sets])
        fitting = (
            modules
            for modules in candidates
            if (modules.suits(snapshot) if snapshot else modules.suits_disk())
            and (modules is preferred or are_unchanged(modules.files))
        )
        chosen = next(fitting, None) or ModuleSet()
        if chosen is not self._active:
            active = self._active
            active.parked = {
                name: sys.modules.pop(name) for name in active.sources if name in sys.modules
            }
            sys.modules.update(chosen.parked)
            self._active = chosen
            self._sets.add(chosen)
        return chosen

    def snapshot(
        self, roots: Iterable[str], code: CodeType | None, folder: str | None
    ) -> CodeSnapshot:
        """Of a transform that has just run: its modules' names, and its own code and folder."""
        loaded, reached = self._active.sources, {}
        names = [*roots, *(imports_of(code, "") if code else ())]
        packages = {"numpy"}
        while names:
            name = names.pop()
            if name in reached or not (file := loaded.get(name) or find_source(name)):
                packages.add(name.partition(".")[0])
                continue
            reached[name] = file
            names.append(name.rpartition(".")[0])
            with contextlib.suppress(SyntaxError, ValueError):  # Importing it would say so.
                package = name if file.path.endswith("__init__.py") else names[-1]
                names += imports_of(
                    compile(file.text or b"", file.path, "exec", dont_inherit=True), package
                )
        digest = hashlib.sha256(
            ascii(sorted((name, reached[name].text) for name in reached)).encode()
        )
        return CodeSnapshot(
            _neighbours(reached, folder) | loaded | reached,
            digest.hexdigest(),
            versions_of(packages - reached.keys()),
            dict(self._active.files),
        )

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        file = self._pinned.get(name)
        if not file or file.text is None:
            others = (
                finder
                for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]
                if hasattr(finder, "find_spec")
            )
            spec = next(
                filter(None, (finder.find_spec(name, path, target) for finder in others)), None
            )
            if not spec:
                return None
            if spec.origin is None and (folders := list(spec.submodule_search_locations or ())):
                if is_users(name, folders[0]):
                    self._active.sources[name] = SourceFile(folders[0], None)
                return spec
            plain = type(spec.loader) is importlib.machinery.SourceFileLoader
            file = (
                read_source(spec.origin)
                if plain and spec.origin and is_users(name, spec.origin)
                else None
            )
            if not file or file.text is None:
                return spec
        self._active.sources[name] = file
        loader = _SourceLoader(name, file.path, file.text)
        return importlib.util.spec_from_file_location(name, file.path, loader=loader)


def versions_of(packages: Iterable[str]) -> str:
    """A digest of Python's version and these packages'."""
    others = sorted(set(packages) - sys.stdlib_module_names - {""})
    return hashlib.sha256(
        ascii([sys.version_info[:2], *map(_version, others)]).encode()
    ).hexdigest()


@functools.cache
def _version(package: str) -> tuple[object, ...]:
    """As it was first seen, since a process keeps what it has imported.

    The first file of a package stands in for the version of one that was built and not installed.
    """
    versions = sorted(map(importlib.metadata.version, _distributions().get(package, ())))
    spec = importlib.machinery.PathFinder.find_spec(package)
    first = read_source(spec.origin) if spec and spec.origin else None
    return package, versions, first and zlib.crc32(first.text or b"")


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _neighbours(modules: dict[str, SourceFile], folder: str | None) -> dict[str, SourceFile]:
    """The modules that lie beside these, which code may import by a computed name."""
    folders = {folder: ""} if folder else {}
    for name, file in modules.items():
        package = (
            name
            if file.text is None or file.path.endswith("__init__.py")
            else name.rpartition(".")[0]
        )
        folders[file.path if file.text is None else os.path.dirname(file.path)] = package
    found, size = {}, 0
    for path, package in folders.items():
        with contextlib.suppress(OSError):
            for entry in sorted(listed for listed in os.listdir(path) if listed.endswith(".py")):
                name = f"{package}.{entry[:-3]}".lstrip(".")
                if (
                    size < _MOST_NEIGHBOURS
                    and entry != "__init__.py"
                    and (beside := find_source(name))
                ):
                    found[name], size = beside, size + len(beside.text or b"")
    return found


importer = UserImporter()
