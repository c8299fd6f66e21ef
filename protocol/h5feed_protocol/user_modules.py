"""What `h5feed.open` and the workers both need to know of a user's modules.

Those are the modules that are neither installed nor Python's own. Their state goes from a trainer
to its private server alone, and never over a network.
"""

import contextlib
import dis
import hashlib
import importlib.util
import itertools
import os
import random
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

Path = tuple[str, ...]
"""A module's name, and then the attributes or keys that lead to a value in it."""


class ModuleValue(NamedTuple):
    """What a name in one of the user's modules stood for when `open` was called."""

    path: Path
    value: Any
    digest: str
    sent: bool = True
    """False for a value that is too large, and that the workers' import must give too."""


class StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives equal bytes for equal tensors, and does not copy the libraries' own generators."""

    def reducer_override(self, value: Any) -> Any:
        for name, generator in library_generators().items():
            if value is generator:
                return _library_generator, (name,)
        if isinstance(value, np.memmap):
            raise TypeError("a mapped file cannot be pickled")
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot hold every tensor.
                return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


def library_generators() -> dict[str, Any]:
    """By module, those behind `random.random`, `numpy.random.rand` and `torch.rand`."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    found = {"random": vars(random)["_inst"], "numpy": vars(np.random.mtrand)["_rand"]}
    return found | ({"torch": torch} if torch else {})


def _library_generator(module: str) -> Any:
    importlib.import_module(module)
    return library_generators()[module]


def digest_of_value(value: object) -> str:
    """Equal in any process for equal values, unless they hold sets. Raises what pickle raises."""
    digest = hashlib.sha256()
    pickler = StatePickler(SimpleNamespace(write=digest.update))
    pickler.fast = True  # Otherwise the bytes depend on which equal strings are one object.
    pickler.dump(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
    return digest.hexdigest()


class SourceFile(NamedTuple):
    """One of the user's modules. A package without an `__init__.py` is its folder, and no text."""

    path: str
    text: bytes | None


def codes_within(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of the functions and classes in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_within(constant)


def imports_of(code: CodeType, package: str) -> Iterator[str]:
    """The modules that some code's import statements may name, those within functions included."""
    constants: list[object] = [0, None]
    for instruction in itertools.chain(*map(dis.get_instructions, codes_within(code))):
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants = [constants[1], instruction.argval]
        elif instruction.opname == "IMPORT_NAME":
            level, members = constants
            with contextlib.suppress(ImportError, ValueError):
                dots = "." * level if isinstance(level, int) else ""
                name = importlib.util.resolve_name(dots + instruction.argval, package)
                yield name
                yield from (
                    f"{name}.{member}" for member in (members if isinstance(members, tuple) else ())
                )


def find_source(name: str) -> SourceFile | None:
    """The user's module that an import would find on the search path. It imports nothing."""
    parent, _, last = name.rpartition(".")
    folders: Sequence[str] = sys.path
    if parent:
        package = find_source(parent)
        if not package or not (package.text is None or package.path.endswith("__init__.py")):
            return None
        folders = [package.path if package.text is None else os.path.dirname(package.path)]
    stems = [os.path.join(folder, last) for folder in folders if last]
    files = (path for stem in stems for path in (f"{stem}/__init__.py", f"{stem}.py"))
    if path := next(filter(os.path.isfile, files), None):
        return read_source(path) if is_users(name, path) else None
    path = next(filter(os.path.isdir, stems), None)
    return SourceFile(path, None) if path and is_users(name, path) else None


def read_source(path: str) -> SourceFile | None:
    try:
        with open(path, "rb") as file:
            return SourceFile(path, file.read())
    except OSError:
        return None


def is_users(name: str, path: str) -> bool:
    package = name.partition(".")[0]
    ours = package in ("h5feed", "h5feed_protocol", "h5feed_server")
    installed = "/site-packages/" in path or "/dist-packages/" in path
    standard = package in sys.stdlib_module_names or path.startswith(
        os.path.dirname(os.__file__) + "/"
    )
    return not (ours or installed or standard)
