"""Finds a transform's function: by its name, or in the pickle that `h5feed.open` has sent."""

import functools
import importlib
import inspect
import io
import os
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal

from h5feed_protocol.text import printable, quoted
from h5feed_server.config.model import Transform
from h5feed_server.workers.user_code import CodeSnapshot, ModuleSet, importer, imports_of

Function = Callable[..., Any]
Role = Literal["transform", "prepare"]

_PARAMETERS = {"transform": ("sample", "rng"), "prepare": ("sample",)}


class UnfitTransform(Exception):
    """A transform that is named or declared wrongly. The message has the remedy."""


class LoadedTransform:
    """A dataset's transform or prepare, in one process. Without a snapshot it is the disk's."""

    def __init__(self, transform: Transform, role: Role, snapshot: CodeSnapshot | None) -> None:
        self._transform, self._role, self._snapshot = transform, role, snapshot
        self._modules: ModuleSet | None = None
        self._function: functools.partial[Any] | None = None
        self._roots: list[str] = []

    def function(self) -> Function:
        """With its arguments bound. Call this before each use, so that it imports its own code."""
        if self._function is None or self._snapshot:
            modules = importer.activate(self._transform.search_path, self._snapshot, self._modules)
            if self._function is None or modules is not self._modules:
                self._function = None
                self._function, self._modules = self._load(), modules
        return self._function

    def take_snapshot(self) -> CodeSnapshot:
        """Call it once the function has run, since that may have imported more."""
        assert self._function
        function = inspect.unwrap(self._function.func)
        code = getattr(
            function if inspect.isroutine(function) else type(function).__call__, "__code__", None
        )
        # A function of the training script has no module, but may import its script's neighbours.
        script = (
            self._transform.search_path[0]
            if self._transform.pickled and self._transform.search_path
            else None
        )
        self._snapshot = importer.snapshot(self._roots, code, script)
        return self._snapshot

    def _load(self) -> functools.partial[Any]:
        function: Any = self._transform.target
        arguments = self._transform.arguments
        if self._transform.pickled:
            function, arguments = _NotingUnpickler(self._transform.pickled, self._roots).load()
        if isinstance(function, str):
            module, _, name = function.partition(":")
            if module.endswith(".py"):
                meant = f"{os.path.basename(module).removesuffix('.py')}:{name}"
                raise UnfitTransform(
                    f"it must name a module and not a file, so drop the .py: {quoted(meant)}"
                )
            self._roots.append(module)
            function = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        bound = functools.partial(function, **arguments)
        _check_signature(function, arguments, self._role)
        return bound


class _NotingUnpickler(pickle.Unpickler):
    """Notes the modules that a pickle refers to. It is the user's own, from a private socket."""

    def __init__(self, pickled: bytes, modules: list[str]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._modules = modules

    def find_class(self, module: str, name: str) -> Any:
        self._modules.append(module)
        found = super().find_class(module, name)
        # cloudpickle writes a reference to a whole module as a call of `subimport`.
        if module.startswith("cloudpickle") and name == "subimport":
            return self._import
        if module.startswith("cloudpickle") and name == "_make_function":
            return functools.partial(self._make_function, found)
        return found

    def _make_function(self, make: Callable[..., object], code: CodeType, *rest: object) -> object:
        """Any function of the training script may import its neighbours once it is called."""
        self._modules.extend(imports_of(code, ""))
        return make(code, *rest)

    def _import(self, module: str) -> object:
        self._modules.append(module)
        return importlib.import_module(module)


def _check_signature(function: Function, arguments: dict[str, Any], role: Role) -> None:
    try:
        # A decorator may take other arguments than the function that it wraps.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Compiled functions may not tell.
        return
    try:
        signature.bind(*_PARAMETERS[role], **arguments)
    except TypeError as error:
        raise UnfitTransform(
            f"it takes ({printable(', '.join(signature.parameters))}), but must take "
            f"({', '.join(_PARAMETERS[role])}) and then any {role}_args: {printable(error)}"
        ) from None
