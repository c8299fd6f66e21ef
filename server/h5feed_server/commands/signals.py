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
    """By default they end a process on the spot. One that is ignored, as under nohup, stays so."""
    with contextlib.ExitStack() as restore:
        restore.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = _signal_again
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda caught, _: sys.exit(128 + caught))
        yield


def _signal_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that strikes a finaliser, and every import runs some."""
    error = dropped.exc_value
    if isinstance(error, KeyboardInterrupt):
        number = int(signal.SIGINT)
    elif isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
        number = error.code - 128
    else:
        sys.__unraisablehook__(dropped)
        return
    # Later, since it would be dropped in this hook too.
    timer = threading.Timer(_RETRY, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()
