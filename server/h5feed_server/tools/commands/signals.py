"""Turns a signal into a command's exit: at once, or after the command has cleaned up.

It is imported before any signal is settled, so it imports nothing slow.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

_RETRY = 0.05
_SIGNALLED = 128


def exit_status(number: int) -> int:
    """What a shell reports of a process that this signal has ended."""
    return _SIGNALLED + number


def settle_early_signals(serving: bool) -> None:
    """Covers the time until a command installs its own handlers, with nothing to clean up yet.

    These handlers raise nothing, since an import may swallow an exception or turn it into another.
    """
    if serving:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    elif os.getpid() == 1:  # The kernel drops the signals for which PID 1 has no handler.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(exit_status(number)))
    # The image's entry point blocks SIGTERM, so that one which came while Python started is kept.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into `SystemExit`, unless one is ignored, as under nohup."""
    with contextlib.ExitStack() as restore:
        restore.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = _signal_again
        for number in (signal.SIGTERM, signal.SIGHUP):
            if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                restore.callback(signal.signal, number, previous)
                signal.signal(number, lambda caught, _: sys.exit(exit_status(caught)))
        yield


def _signal_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Sends a signal again if its exception was raised in a finaliser, where Python drops it."""
    error = dropped.exc_value
    if isinstance(error, KeyboardInterrupt):
        number = int(signal.SIGINT)
    elif isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > _SIGNALLED:
        number = error.code - _SIGNALLED
    else:
        sys.__unraisablehook__(dropped)
        return
    # The signal is sent after a pause, since its exception would be dropped in this hook too.
    timer = threading.Timer(_RETRY, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()
