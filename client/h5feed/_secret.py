"""Keeps tokens and signed URLs out of pickles, which end up in checkpoints.

A pickle holds only a random name for a secret. That finds it again in the same process and in its
forks. What `multiprocessing` sends to its own processes, such as a DataLoader's, has the value too.
"""

import functools
import secrets
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_values: dict[str, Any] = {}


class Secret(Generic[T]):
    """A value that no pickle and no `repr` shows."""

    def __init__(self, value: T | None, name: str = "") -> None:
        self._name = name or _name_of(value)
        self.value: T | None = _values.get(name) if value is None else value
        """None where it was unpickled in a process that does not know it."""
        if value is not None:
            _values[self._name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, (None if self.value else self.value, self._name)

    def _reduce_for_child(self) -> tuple[Any, ...]:
        return Secret, (self.value, self._name)


@functools.cache
def _name_of(_value: object) -> str:
    return secrets.token_hex(16)


ForkingPickler.register(Secret, Secret._reduce_for_child)
