"""Pickles a user's function for the workers, with the state of the modules that it uses.

A worker imports those modules afresh, so it would miss `aug.STRENGTH = 5` in the script. Hence each
value that the function's code can name goes along, and so does code whose file has been edited.
"""

import contextlib
import enum
import functools
import hashlib
import importlib.machinery
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from h5feed_protocol.user_modules import (
    ModuleValue,
    Path,
    StatePickler,
    codes_within,
    digest_of_value,
    find_source,
    imports_of,
    is_users,
    read_source,
)

_LARGEST_VALUE = 8 << 20
_OUTLINE_DEPTH, _OUTLINE_VALUES = 8, 1 << 18
_COMPUTING_NAMES = frozenset(("getattr", "globals", "vars", "__dict__", "eval"))
"""Code that uses one of these may read any setting, without naming it."""
_SETTINGS = bool, int, float, str, tuple, list, dict, type(None)


class _TooLarge(Exception):
    """A value's pickle exceeds `_LARGEST_VALUE`."""


class _NotingPickler(StatePickler):
    """Only counts and hashes the bytes, and shows each object that it meets to `note`."""

    def __init__(self, note: Callable[[object], None], most: float) -> None:
        self._note, self._left, self.digest = note, most, hashlib.sha256()
        super().__init__(self)

    def write(self, data: Any) -> None:
        self._left -= memoryview(data).nbytes
        if self._left < 0:
            raise _TooLarge
        self.digest.update(data)

    def reducer_override(self, value: Any) -> Any:
        self._note(value)
        return super().reducer_override(value)


class FunctionCapture:
    """A function or its name, its arguments, and all that they reach in the user's modules."""

    def __init__(self, function: Any, arguments: dict[str, Any]) -> None:
        self._call = function, arguments
        self._names: set[str] = set()
        """All that the code found so far mentions, as a name or as text."""
        self._owners: dict[Path, Any] = {}
        """The modules, classes and objects whose members are taken one by one."""
        self._modules: set[str] = set()
        self._values: list[ModuleValue] = []
        self._codes_in = functools.cache(_codes_in_file)
        module = getattr(function, "__module__", None) or ""
        if isinstance(function, str):
            module, _, name = function.partition(":")
            self._names.update(name.split("."))
        self._package = module.partition(".")[0]
        """The function's own package counts as the user's even where it is installed."""
        self._reach(module)
        _NotingPickler(self._note, float("inf")).dump(self._call)
        seen: set[Path] = set()
        while new := sorted((m for m in self._members() if m[0] not in seen), key=lambda m: m[0]):
            for path, value in new:
                seen.add(path)
                self._take(path, value)
        self.variables = self._names.intersection(os.environ)
        """The environment variables that the code names."""

    def pickled(self) -> bytes:
        # Kept results are found by these bytes, so they cover the variables without showing them.
        variables = ascii([(name, os.environ[name]) for name in sorted(self.variables)])
        buffer = io.BytesIO()
        environment = hashlib.sha256(variables.encode()).hexdigest()
        StatePickler(buffer).dump((*self._call, self._values, environment))
        return buffer.getvalue()

    def _members(self) -> Iterator[tuple[Path, Any]]:
        any_setting = not self._names.isdisjoint(_COMPUTING_NAMES)
        for path, owner in self._owners.items():
            for name, value in (owner if isinstance(owner, dict) else vars(owner)).items():
                method = isinstance(owner, type) and isinstance(value, FunctionType)
                named = name in self._names or (any_setting and isinstance(value, _SETTINGS))
                if method or (isinstance(name, str) and named and not name.startswith("__")):
                    yield (*path, name), value

    def _take(self, path: Path, value: Any) -> None:
        home = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if isinstance(value, property | functools.cached_property):
            member = "fget" if isinstance(value, property) else "func"
            self._take_definition((*path, member), getattr(value, member))
        elif home == (path[0], ".".join(path[1:])):
            self._take_definition(path, value)
        elif not (isinstance(self._owners[path[:-1]], type) and _is_made_with_its_class(value)):
            self._take_value(path, value)

    def _take_definition(self, path: Path, value: Any) -> None:
        """A class or a function at the place where it is written, which the workers import."""
        if isinstance(value, type):
            for base in value.__bases__:
                self._note(base)
            if not issubclass(value, enum.Enum):
                self._owners[path] = value
            return
        if isinstance(value, FunctionType) and self._is_users(value.__globals__):
            code = value.__code__
            self._reach(value.__globals__["__name__"])
            self._scan(code, value.__globals__.get("__package__") or "")
            if (saved := self._codes_in(code.co_filename)) and code not in saved:
                self._take_value((*path, "__code__"), code)
            for name in ("__defaults__", "__kwdefaults__"):
                if defaults := getattr(value, name):
                    self._take_value((*path, name), defaults)
        if hasattr(value, "__wrapped__"):
            self._take_definition((*path, "__wrapped__"), value.__wrapped__)

    def _take_value(self, path: Path, value: Any) -> None:
        try:
            try:
                (pickler := _NotingPickler(self._note, _LARGEST_VALUE)).dump(value)
                self._values.append(ModuleValue(path, value, pickler.digest.hexdigest()))
            except _TooLarge:
                self._values.append(ModuleValue(path, None, digest_of_value(value), sent=False))
        except Exception:
            # A lock or an open file is made anew by the import, but may have settings beside it.
            if isinstance(value, dict) or hasattr(value, "__dict__"):
                self._note(type(value))
                if not any(value is owner for owner in self._owners.values()):
                    self._owners[path] = value

    def _note(self, value: object) -> None:
        """Follows what a pickle names but does not hold."""
        if isinstance(value, ModuleType):
            self._reach(value.__name__)
        elif isinstance(value, FunctionType) and self._is_users(value.__globals__):
            self._scan(value.__code__, value.__globals__.get("__package__") or "")
        if callable(value) and isinstance(name := getattr(value, "__qualname__", None), str):
            module = getattr(value, "__module__", None) or ""
            self._reach(module)
            self._names.update(name.split(".") if (module,) in self._owners else ())

    def _scan(self, code: CodeType, package: str) -> None:
        for inner in codes_within(code):
            self._names.update(inner.co_names, (c for c in inner.co_consts if isinstance(c, str)))
        for module in imports_of(code, package):
            self._reach(module)

    def _reach(self, name: str) -> None:
        if name in self._modules or name in ("", "__main__"):
            return
        self._modules.add(name)
        if module := sys.modules.get(name):
            if self._is_users(vars(module)):
                self._owners[name,] = module
        elif (file := find_source(name)) and file.text:
            # Only the workers will import this one, but it may use others that have been changed.
            package = name if file.path.endswith("__init__.py") else name.rpartition(".")[0]
            with contextlib.suppress(SyntaxError, ValueError):  # The workers' import says so.
                self._scan(compile(file.text, file.path, "exec", dont_inherit=True), package)

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        name = namespace.get("__name__") or ""
        path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), "")
        own = name.partition(".")[0] == self._package not in sys.stdlib_module_names
        return name == "__main__" or own or bool(path and is_users(name, path))


def outline_of(function: object, arguments: dict[str, Any]) -> str:
    """A digest of a function's own code and plain arguments, which is equal in every run.

    A pickle changes with the lines above the function, and with the state of any object.
    """

    visited = itertools.count()

    def outline(value: Any, depth: int) -> object:
        if next(visited) > _OUTLINE_VALUES:  # Lists that hold each other would take for ever.
            return None
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, int | float | str | bytes | None):
            return value
        if isinstance(value, FunctionType):
            closure = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
            value = value.__code__, value.__defaults__, value.__kwdefaults__, closure
        elif isinstance(value, CodeType):
            value = value.co_code, value.co_names, value.co_consts
        elif isinstance(value, functools.partial):
            value = value.func, value.args, value.keywords
        elif isinstance(value, dict):
            value = sorted(value.items(), key=lambda item: ascii(outline(item[0], 0)))
        if depth and isinstance(value, list | tuple):
            return [outline(entry, depth - 1) for entry in value]
        return type(value).__name__

    return hashlib.sha256(
        ascii(outline((function, arguments), _OUTLINE_DEPTH)).encode()
    ).hexdigest()


def _is_made_with_its_class(value: object) -> bool:
    """Slots and the methods of a dataclass are. A function that was assigned to it is not."""
    if isinstance(value, FunctionType):
        return not os.path.exists(value.__code__.co_filename) and value.__module__ != "__main__"
    return hasattr(type(value), "__get__")


def _codes_in_file(path: str) -> set[CodeType]:
    """The functions that importing a file would give now."""
    file = read_source(path) if path.endswith(tuple(importlib.machinery.SOURCE_SUFFIXES)) else None
    with contextlib.suppress(SyntaxError, ValueError):
        if file and file.text:
            return set(codes_within(compile(file.text, path, "exec", dont_inherit=True)))
    return set()
