"""Imports a transform as a fresh process would.

A worker outlives reloads and calls of `h5feed.open`. So a user's module that it has imported may
since have been edited, or the next transform's search path may lead to another of that name.
"""

import functools
import importlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from h5feed_protocol.text import printable, quoted
from h5feed_server.catalog.files import Stamp, stamp_of
from h5feed_server.config.model import Transform

Function = Callable[[dict[str, Any], np.random.Generator], Any]


class Unfit(Exception):
    """A transform that is named or declared wrongly. The message has the remedy."""


_imported: dict[str, tuple[str, tuple[str, Stamp] | None]] = {}
"""The users' modules, each with its place in a search path and the file that was found there."""


def load(transform: Transform) -> Function:
    """The function, with its arguments bound."""
    _note_imports()  # An earlier transform may have imported more since it was loaded.
    # Earlier transforms' folders stay, behind these, for what they have yet to import.
    sys.path[:] = dict.fromkeys([*transform.search_path, *sys.path])
    importlib.invalidate_caches()
    if any(_find(file) != found for file, found in _imported.values()):
        # All of them, since one may hold names from another.
        while _imported:
            sys.modules.pop(_imported.popitem()[0], None)
    try:
        return _function(transform)
    finally:
        _note_imports()


def imported_files() -> dict[str, Stamp]:
    """The files of the users' modules, as they were when this worker imported them."""
    return dict(found for _, found in _imported.values() if found)


def _function(transform: Transform) -> Function:
    function: Any = transform.target
    arguments = transform.arguments
    if transform.pickled:
        function, arguments = pickle.loads(transform.pickled)
    if isinstance(function, str):
        module, _, name = function.partition(":")
        if module.endswith(".py"):
            meant = f"{os.path.basename(module).removesuffix('.py')}:{name}"
            raise Unfit(f"it must name a module and not a file, so drop the .py: {quoted(meant)}")
        function = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    bound = functools.partial(function, **arguments)
    _check_signature(function, arguments)
    return bound


def _check_signature(function: Function, arguments: dict[str, Any]) -> None:
    try:
        # A decorator may take other arguments than the function that it wraps.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Compiled functions may not tell.
        return
    try:
        signature.bind(None, None, **arguments)
    except TypeError as error:
        raise Unfit(
            f"it takes ({printable(', '.join(signature.parameters))}), but must take (sample, rng) "
            f"and then any transform_args: {printable(error)}"
        ) from None


def _note_imports() -> None:
    """Installed packages are left out: many cannot be imported twice."""
    for name in sys.modules.keys() - _imported.keys():
        path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if not isinstance(path, str) or not _is_users(name, path):
            continue
        stem = name.replace(".", "/")
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if path.endswith(f"/{file}"):
                _imported[name] = file, _find(file)


def _is_users(name: str, path: str) -> bool:
    package = name.partition(".")[0]
    ours = package in ("h5feed", "h5feed_protocol", "h5feed_server")
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return not (ours or installed or package in sys.stdlib_module_names)


def _find(file: str) -> tuple[str, Stamp] | None:
    """The first such file on the search path. An import hook's modules are not there."""
    paths = filter(os.path.isfile, (os.path.join(folder, file) for folder in sys.path))
    return next(((path, stamp_of(os.stat(path))) for path in paths), None)
