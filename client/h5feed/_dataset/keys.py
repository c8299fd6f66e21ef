"""Turns the keys that a user gives to `open` or to `view` into what is sent."""

import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from h5feed._dataset.statistics import as_sent
from h5feed._values import as_text, plain
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import ROLES, Role


class SentKeys(NamedTuple):
    """Keys as a config would give them. Of a function they have the name and an outline."""

    keys: dict[str, Any]
    functions: dict[Role, bytes]
    variables: set[str]
    """The environment variables that the functions' code names."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Raises TypeError for a value that no config could hold."""
        sent = cls(dict(given), {}, set())
        for role in ROLES:
            if given.get(role) is not None:
                sent._pickle(role)
        normalize = sent.keys.pop("normalize") if given.get("normalize") is not None else None
        sent.keys.update(plain(sent.keys))
        if normalize is not None:
            sent.keys["normalize"] = as_sent(normalize)
        return sent

    @property
    def search_path(self) -> tuple[str, ...]:
        return tuple(map(os.path.abspath, sys.path)) if self.functions else ()

    def _pickle(self, role: Role) -> None:
        from h5feed._dataset.functions import FunctionCapture, outline_of

        function, arguments = as_text(self.keys[role]), self.keys.get(f"{role}_args") or {}
        if callable(function):
            self.keys[role] = getattr(function, "__qualname__", type(function).__name__)
        elif not (isinstance(function, str) and ":" in function):
            raise ConfigError(f'{role} must be a function, or its name as "module:function"')
        try:
            capture = FunctionCapture(function, dict(arguments))
            self.variables.update(capture.variables)
            self.keys[f"{role}_args"] = {"outline": outline_of(function, dict(arguments))}
            self.functions[role] = capture.pickled()
        except Exception as error:
            raise ConfigError(
                f"the {role} or its {role}_args cannot be sent to the workers: {error}; let it "
                "open files and locks itself, and give its arguments as a dict"
            ) from None
