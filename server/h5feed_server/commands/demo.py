"""`h5feed demo`."""

import contextlib

from h5feed_server.commands.signals import exit_on_signals


def demo() -> None:
    """Serve a small file to two trainers, and show the rate beside plain h5py."""
    from h5feed_server.bench.demo import run

    with exit_on_signals(), contextlib.closing(run()) as lines:
        for line in lines:
            print(line, flush=True)
