"""Connects to one daemon in the background, so that one which is absent holds up no batch."""

import atexit
import threading
import time
import weakref
from collections import Counter

from h5feed._connection import Connection
from h5feed._connector import Connector
from h5feed._dialling import try_address
from h5feed._transport import ConnectionLost
from h5feed_protocol.addresses import Address

_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_AFTER_REFUSAL = 0.02, 1.0, 5.0
_WAKE_EVERY = 0.02
_JOIN_WITHIN = 2.0

_diallers: "weakref.WeakSet[Dialler]" = weakref.WeakSet()


class Dialler:
    """A thread that tries one address until it has a connection, or is stopped.

    Only that thread writes `connection` and `failure`. It waits by sleeping and not on a lock,
    which a fork could copy while it is held.
    """

    def __init__(self, connector: Connector, address: Address, delay: float) -> None:
        self.address = address
        self.connection: Connection | None = None
        self.failure: Exception | None = None
        """Why the latest attempt failed. Any but ConnectionLost says that a daemon is unfit."""
        self._stopped = threading.Event()
        self._next_attempt = time.monotonic() + delay
        self._thread = threading.Thread(
            target=self._run, args=(connector,), name="h5feed-dialler", daemon=True
        )
        if not _diallers:
            # The handler that closes all sockets was registered earlier, and so runs later.
            atexit.unregister(_join_all)
            atexit.register(_join_all)
        _diallers.add(self)
        self._thread.start()

    def stop(self) -> None:
        """A connection that it still makes is closed when this object is collected."""
        self._stopped.set()

    def hurry(self) -> None:
        """Ends the delay before the first attempt."""
        self._next_attempt = 0.0

    def _run(self, connector: Connector) -> None:
        target, hang_ups, pause = connector.target, Counter[Address](), _FIRST_PAUSE
        while self._await_attempt():
            try:
                connection, _ = try_address(
                    self.address,
                    target,
                    connector.greet,
                    target.timeout,
                    hang_ups,
                    self._stopped.is_set,
                )
            except Exception as error:
                self.failure = error.with_traceback(None)
                delay = pause if isinstance(error, ConnectionLost) else _PAUSE_AFTER_REFUSAL
                self._next_attempt = time.monotonic() + delay
                pause = min(2 * pause, _LONGEST_PAUSE, target.timeout / 4)
            else:
                self.connection = connection
                return

    def _await_attempt(self) -> bool:
        """Returns False once it has been stopped."""
        while not self._stopped.is_set() and time.monotonic() < self._next_attempt:
            time.sleep(_WAKE_EVERY)
        return not self._stopped.is_set()


def _join_all() -> None:
    """A socket must not be closed at exit while another thread is using it."""
    diallers = list(_diallers)
    for dialler in diallers:
        dialler.stop()
    for dialler in diallers:
        dialler._thread.join(_JOIN_WITHIN)
