"""Lets a command clean up after SIGTERM and SIGHUP, as it does after Ctrl-C."""

import os
import signal
import sys
import threading

_RETRY = 0.05


def exit_on_signals() -> None:
    """By default they end a process on the spot. One that is ignored, as under nohup, stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    sys.unraisablehook = _signal_again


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
