"""The errors that users see. Each message says what happened, where, and what to do."""


class Error(Exception):
    """The base of h5feed's own errors."""


class ConfigError(Error):
    """An unknown key, dataset, file or path; no samples; something that cannot fit."""


class DataError(Error):
    """Unreadable or changed data, or a transform's exception."""


class ServerUnavailable(Error):
    """No daemon answered within the timeout."""


class AuthError(Error):
    """The daemon did not admit this client."""


class StateError(Error):
    """A saved state does not belong to this loader."""


class ProtocolError(Error):
    """The other side sent something that this version of h5feed does not understand."""
