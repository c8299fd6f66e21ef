"""The errors that users see. Each message says what happened, where, and what to do."""

from typing import Any


class Error(Exception):
    """The base of h5feed's own errors."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle would look the class up in `h5feed`, which the daemon must not have to import."""
        if _PUBLIC.get(type(self).__name__) is not type(self):
            return super().__reduce__()
        return _unpickled, (type(self).__name__, self.args), self.__dict__


class ConfigError(Error):
    """An unknown key, dataset, file or path; no samples; something that cannot fit."""


class DataError(Error):
    """Unreadable or changed data, or a transform's exception."""

    _sample: int | None = None
    _lasting = False


def bad_sample(message: str, sample: int | None, lasting: bool = False) -> DataError:
    """The error for one sample, which a loader may replace. The rest is as in `Failure`."""
    error = DataError(message)
    error._sample, error._lasting = None if sample is None else int(sample), lasting
    return error


class ServerUnavailable(Error):
    """No daemon answered within the timeout."""


class AuthError(Error):
    """The daemon did not admit this client."""


class StateError(Error):
    """A saved state does not belong to this loader."""


class ProtocolError(Error):
    """The other side sent something that this version of h5feed does not understand."""


def _unpickled(name: str, arguments: tuple[object, ...]) -> Error:
    return _PUBLIC[name](*arguments)


_PUBLIC: dict[str, type[Error]] = {kind.__name__: kind for kind in Error.__subclasses__()}
_PUBLIC["Error"] = Error
# A traceback then shows the name under which users catch the error.
for _kind in _PUBLIC.values():
    _kind.__module__ = "h5feed"
