"""Finds the random generators that a user's function can reach, and seeds them for each sample.

Left alone, each worker's copy of such a generator gives the same draws. A generator's seed follows
from the sample and from the way to it, so it does not depend on what else has been found.
"""

import functools
import gc
import itertools
import logging
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from h5feed_protocol.permutation import key_of
from h5feed_protocol.user_modules import imports_of, is_users, library_generators

_MOST_OBJECTS, _MOST_ENTRIES = 200_000, 10_000
_WITHOUT_GENERATORS = str | bytes | int | float | np.ndarray | np.generic | logging.Logger | None
CACHED_FUNCTION = type(functools.cache(len))
_HIDING_MEMBERS = functools.partial, MethodType, CACHED_FUNCTION

_first_states: dict[int, tuple[object, int]] = {}
"""By its id, each generator that was found, with a checksum of the state that it had then."""


class ReachedGenerators:
    """Those of one function, through its globals, its closure, its arguments and attributes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._ways: set[int] = set()
        self._found: list[tuple[Any, int]] = []
        self.search()

    def seed(self, key: int) -> None:
        for generator, way in self._found:
            seed = key_of(key, way)
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(seed).state
            elif isinstance(generator, np.random.RandomState):
                generator.seed([seed >> 32, seed & 0xFFFFFFFF])
            elif isinstance(generator, random.Random):
                generator.seed(seed)
            else:
                generator.manual_seed(seed)

    def search(self) -> bool:
        """Returns whether there is a generator in a place that had none."""
        known, twins = len(self._ways), dict[int, int]()
        seen: dict[int, object] = {id(rng): rng for rng in library_generators().values()}
        queue: deque[tuple[Any, int]] = deque([(self.function, 0)])
        self._found = []
        while queue and len(seen) < _MOST_OBJECTS:
            value, way = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if (state := _state_of(value)) is None:
                for name, member in _members(value):
                    if not issubclass(type(member), _WITHOUT_GENERATORS):
                        queue.append((member, zlib.crc32(ascii(name).encode(), way)))
            else:
                # Generators that began alike are meant to draw alike, as for an image and its mask.
                first = _first_states.setdefault(id(value), (value, zlib.crc32(state)))[1]
                self._found.append((value, twins.setdefault(first, way)))
                self._ways.add(way)
        return len(self._ways) > known


def _state_of(value: Any) -> bytes | None:
    """None for anything but a generator that can be seeded."""
    kind = type(value)
    if issubclass(kind, np.random.BitGenerator):
        return pickle.dumps(value.state)
    if issubclass(kind, np.random.RandomState):
        return pickle.dumps(value.get_state(legacy=False))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return pickle.dumps(value.getstate())
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return bytes(value.get_state().numpy())
    return None


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    """Libraries' modules and classes are left alone, but not the objects that they have made."""
    kind = type(value)
    if kind is ModuleType:
        return list(vars(value).items()) if _is_users(vars(value)) else ()
    if issubclass(kind, type):
        module = sys.modules.get(value.__module__)
        is_users_class = value.__module__ == "__main__" or (module and _is_users(vars(module)))
        return [*vars(value).items(), *enumerate(value.__bases__)] if is_users_class else ()
    if kind is FunctionType:
        return _members_of_function(value)
    if kind is np.random.Generator:
        return [("bit_generator", value.bit_generator)]
    if issubclass(kind, dict):
        entries = itertools.islice(enumerate(dict.items(value)), _MOST_ENTRIES)
        return [(key if type(key) is str else at, member) for at, (key, member) in entries]
    if issubclass(kind, list | tuple):
        return enumerate(value[:_MOST_ENTRIES])
    if kind.__dictoffset__ and not issubclass(kind, _HIDING_MEMBERS):
        return [*object.__getattribute__(value, "__dict__").items(), ("__class__", kind)]
    return enumerate(gc.get_referents(value)[:_MOST_ENTRIES])


def _members_of_function(function: FunctionType) -> Iterable[tuple[object, Any]]:
    yield from enumerate([function.__defaults__, function.__kwdefaults__, function.__closure__])
    yield from vars(function).items()
    if _is_users(function.__globals__):
        yield from (item for item in function.__globals__.items() if item[0][:2] != "__")
        package = function.__globals__.get("__package__") or ""
        yield from (
            (name, sys.modules.get(name)) for name in imports_of(function.__code__, package)
        )


def _is_users(namespace: dict[str, Any]) -> bool:
    name, path = namespace.get("__name__") or "", namespace.get("__file__") or ""
    return is_users(name, path) if path else name == "__main__" or "__path__" in namespace
