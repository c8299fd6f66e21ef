"""Lets a command clean up after SIGTERM and SIGHUP, as it does after Ctrl-C."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

_RETRY = 0.05


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turns both signals into `SystemExit`. One that is ignored, as under nohup, stays ignored."""
    with contextlib.ExitStack() as restore:
        restore.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = _signal_again
        for number in (signal.SIGTERM, signal.SIGHUP):
            if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                restore.callback(signal.signal, number, previous)
                signal.signal(number, lambda caught, _: sys.exit(128 + caught))
        yield


def _signal_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Sends a signal again if its exception was raised in a finaliser, where Python drops it."""
    error = dropped.exc_value
    if isinstance(error, KeyboardInterrupt):
        number = int(signal.SIGINT)
    elif isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
        number = error.code - 128
    else:
        sys.__unraisablehook__(dropped)
        return
    # The signal is sent after a pause, since its exception would be dropped in this hook too.
    timer = threading.Timer(_RETRY, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()
