"""Finds a transform's function: by its name, or in the pickle that `h5feed.open` has sent."""

import functools
import importlib
import inspect
import io
import operator
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, ClassVar

import msgspec

from h5feed_protocol.messages import Role
from h5feed_protocol.text import printable, quoted
from h5feed_protocol.user_modules import ModuleValue, Path, digest_of_value, imports_of
from h5feed_server.config.model import Transform
from h5feed_server.pipeline.file_reads import noting_reads
from h5feed_server.pipeline.generators import CACHED_FUNCTION
from h5feed_server.pipeline.user_code import CodeSnapshot, ModuleSet, importer

Function = Callable[..., Any]

_PARAMETERS = {
    "transform": ("sample", "rng"),
    "prepare": ("sample",),
    "batch_transform": ("batch", "rng"),
}
_ABSENT = object()


class UnfitTransform(Exception):
    """A transform that is named or declared wrongly. The message has the remedy."""


class ModuleState:
    """The values that the user's modules had in the trainer. One state at a time is in them."""

    _active: ClassVar["ModuleState | None"] = None
    _latest: ClassVar[dict[Path, str]] = {}
    """The digests of the values from which cached functions may have made their results."""

    def __init__(self, values: Sequence[ModuleValue]) -> None:
        self._digests = {value.path: value.digest for value in values}
        self._entries: list[list[Any]] = []
        """An owner, a name, and the value that the name does not have at present."""
        for (module, *steps, name), value, digest, sent in values:
            owner: Any = functools.reduce(_member, steps, importlib.import_module(module))
            where = quoted(".".join([module, *steps, name]))
            if not sent:
                # What the import leaves empty is filled on first use, or else fails plainly.
                imported = _member(owner, name)
                if imported is not None and digest_of_value(imported) != digest:
                    raise UnfitTransform(
                        f"{where} is too large to send to the workers, and importing its module "
                        "gives another value than the trainer has; save it to a file, and have a "
                        "function load it on first use"
                    )
            elif owner is not _ABSENT and owner is not None:
                self._entries.append([owner, name, value])
            elif name == "__code__":
                raise UnfitTransform(
                    f"{where} is no longer in its file; reload the module, or restart the trainer"
                )

    def activate(self) -> None:
        if ModuleState._active is not self:
            for state in filter(None, (ModuleState._active, self)):
                state._swap()
            ModuleState._active = self
            if any(
                self._latest.get(path, digest) != digest for path, digest in self._digests.items()
            ):
                for module in {path[0] for path in self._digests}:
                    for value in vars(sys.modules[module]).values():
                        if isinstance(value, CACHED_FUNCTION):
                            value.cache_clear()
            self._latest.update(self._digests)

    def _swap(self) -> None:
        for entry in self._entries:
            owner, name, value = entry
            entry[2] = _member(owner, name)
            is_dict = isinstance(owner, dict)
            if value is not _ABSENT:
                (operator.setitem if is_dict else setattr)(owner, name, value)
            elif entry[2] is not _ABSENT:
                (operator.delitem if is_dict else delattr)(owner, name)


def _member(owner: Any, name: str) -> Any:
    """Of a class, only what it has itself, and as it was written there."""
    if isinstance(owner, dict | type):
        return (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)
    return getattr(owner, name, _ABSENT)


class LoadedTransform:
    """One of a dataset's functions, in one worker. Without a snapshot it is the disk's."""

    def __init__(self, transform: Transform, role: Role, snapshot: CodeSnapshot | None) -> None:
        self._transform, self._role, self._snapshot = transform, role, snapshot
        self.modules: ModuleSet | None = None
        self._function: functools.partial[Any] | None = None
        self._state = ModuleState(())
        self._roots: list[str] = []

    def function(self) -> Function:
        """With its arguments bound. Call this before each use, so that it has its own modules."""
        if self._function is None or self._snapshot:
            modules = importer.activate(self._transform.search_path, self._snapshot, self.modules)
            if self._function is None or modules is not self.modules:
                self._function, self.modules = None, modules
                with noting_reads(modules.files):
                    self._function = self._load()
        self._state.activate()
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
        ModuleState(()).activate()
        if self._transform.pickled:
            unpickler = _NotingUnpickler(self._transform.pickled, self._roots)
            function, arguments, values, _environment = unpickler.load()
            self._roots += (value.path[0] for value in values)
            self._state = ModuleState(values)
            self._state.activate()
        return self._bound(function, arguments)

    def _bound(self, function: Any, arguments: dict[str, Any]) -> functools.partial[Any]:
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


class CallersTransform(LoadedTransform):
    """The same in the trainer's process, whose modules are the user's own and stay as they are."""

    def function(self) -> Function:
        if self._function is None:
            target, arguments, folders, pickled = msgspec.structs.astuple(self._transform)
            # These bytes have never left this process.
            function, arguments, *_ = pickle.loads(pickled) if pickled else (target, arguments)
            sys.path.extend(folder for folder in folders if folder not in sys.path)
            self._function = self._bound(function, arguments)
        return self._function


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
