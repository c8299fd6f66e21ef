"""Lets a command clean up after SIGTERM and SIGHUP, as it does after Ctrl-C."""

import signal
import sys


def exit_on_signals() -> None:
    """By default they end a process on the spot. One that is ignored, as under nohup, stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
