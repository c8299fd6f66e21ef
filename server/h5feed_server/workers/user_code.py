"""Keeps a transform to the code that it was loaded with, whatever is saved over its files later.

The worker that first loads a transform takes a snapshot of the user's source files. Every worker
then imports from that snapshot and not from the disk. Installed packages are left alone.
"""

import contextlib
import dis
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import NamedTuple

_MOST_NEIGHBOURS = 16 << 20
"""The bytes of neighbouring modules that a snapshot takes along in case they are imported."""


class SourceFile(NamedTuple):
    """One of the user's modules. A package without an `__init__.py` is its folder, and no text."""

    path: str
    text: bytes | None


class CodeSnapshot(NamedTuple):
    """A transform's modules by name, as they were when it was loaded."""

    modules: dict[str, SourceFile]
    digest: str
    """Covers the transform's module and those that import statements lead to from there."""

    def is_current(self) -> bool:
        return all(file.text is None or _read(file.path) == file for file in self.modules.values())


class ModuleSet:
    """Modules of the user that fit together, and that several transforms may share.

    Importing a module twice can fail, as where it registers a class with a library. So a worker
    makes another set only where two transforms need different code under one name.
    """

    def __init__(self) -> None:
        self.sources: dict[str, SourceFile] = {}
        self.parked: dict[str, ModuleType] = {}
        """Its modules, while another set has their place in `sys.modules`."""

    def suits(self, snapshot: CodeSnapshot) -> bool:
        return all(snapshot.modules.get(name, file) == file for name, file in self.sources.items())

    def suits_disk(self) -> bool:
        """Whether the present search path leads to just the code that it has."""
        return all((_find(name) or _read(file.path)) == file for name, file in self.sources.items())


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
        self, search_path: Sequence[str], snapshot: CodeSnapshot | None, own: ModuleSet | None
    ) -> ModuleSet:
        """Has imports give a snapshot's code, or without one the disk's. `own` is tried first."""
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        # Other transforms' folders stay, behind these, for what they have yet to import.
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        self._pinned = snapshot.modules if snapshot else {}
        if not own:
            importlib.invalidate_caches()
        candidates = filter(None, [own, self._active, *self._sets])
        fitting = (
            one for one in candidates if (one.suits(snapshot) if snapshot else one.suits_disk())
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
        while names:
            name = names.pop()
            if name in reached or not (file := loaded.get(name) or _find(name)):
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
        return CodeSnapshot(_neighbours(reached, folder) | loaded | reached, digest.hexdigest())

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        file = self._pinned.get(name)
        if not file or file.text is None:
            others = (
                one
                for one in sys.meta_path[sys.meta_path.index(self) + 1 :]
                if hasattr(one, "find_spec")
            )
            spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
            if not spec:
                return None
            if spec.origin is None and (folders := list(spec.submodule_search_locations or ())):
                if _is_users(name, folders[0]):
                    self._active.sources[name] = SourceFile(folders[0], None)
                return spec
            plain = type(spec.loader) is importlib.machinery.SourceFileLoader
            file = (
                _read(spec.origin)
                if plain and spec.origin and _is_users(name, spec.origin)
                else None
            )
            if not file or file.text is None:
                return spec
        self._active.sources[name] = file
        loader = _SourceLoader(name, file.path, file.text)
        return importlib.util.spec_from_file_location(name, file.path, loader=loader)


def imports_of(code: CodeType, package: str) -> Iterator[str]:
    """The modules that some code's import statements may name, those within functions included."""
    constants: list[object] = [0, None]
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants = [constants[1], instruction.argval]
        elif instruction.opname == "IMPORT_NAME":
            level, members = constants
            with contextlib.suppress(ImportError, ValueError):
                dots = "." * level if isinstance(level, int) else ""
                name = importlib.util.resolve_name(dots + instruction.argval, package)
                yield name
                yield from (
                    f"{name}.{one}" for one in (members if isinstance(members, tuple) else ())
                )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imports_of(constant, package)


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
            for entry in sorted(one for one in os.listdir(path) if one.endswith(".py")):
                name = f"{package}.{entry[:-3]}".lstrip(".")
                if size < _MOST_NEIGHBOURS and entry != "__init__.py" and (beside := _find(name)):
                    found[name], size = beside, size + len(beside.text or b"")
    return found


def _find(name: str) -> SourceFile | None:
    """The user's module that an import would find on the search path. It imports nothing."""
    parent, _, last = name.rpartition(".")
    folders: Sequence[str] = sys.path
    if parent:
        package = _find(parent)
        if not package or not (package.text is None or package.path.endswith("__init__.py")):
            return None
        folders = [package.path if package.text is None else os.path.dirname(package.path)]
    stems = [os.path.join(folder, last) for folder in folders if last]
    files = (path for stem in stems for path in (f"{stem}/__init__.py", f"{stem}.py"))
    if path := next(filter(os.path.isfile, files), None):
        return _read(path) if _is_users(name, path) else None
    path = next(filter(os.path.isdir, stems), None)
    return SourceFile(path, None) if path and _is_users(name, path) else None


def _read(path: str) -> SourceFile | None:
    try:
        with open(path, "rb") as file:
            return SourceFile(path, file.read())
    except OSError:
        return None


def _is_users(name: str, path: str) -> bool:
    package = name.partition(".")[0]
    ours = package in ("h5feed", "h5feed_protocol", "h5feed_server")
    installed = "/site-packages/" in path or "/dist-packages/" in path
    standard = package in sys.stdlib_module_names or path.startswith(
        os.path.dirname(os.__file__) + "/"
    )
    return not (ours or installed or standard)


importer = UserImporter()
