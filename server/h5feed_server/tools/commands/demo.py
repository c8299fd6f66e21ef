"""`h5feed demo`."""

import contextlib
import os

from h5feed_server.tools.commands.signals import exit_on_signals


def demo() -> None:
    """Time a full shuffle of a badly chunked file, beside h5py."""
    from h5feed_server.tools.bench.demo import run

    # A cache on disk would keep the blocks of a file that is about to be removed.
    os.environ.pop("H5FEED_CACHE_DIR", None)
    with exit_on_signals(), contextlib.closing(run()) as lines:
        for line in lines:
            print(line, flush=True)
