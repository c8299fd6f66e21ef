"""The `h5feed` command's entry: turns what it raises into a message and an exit status.

Signals are settled first, so this module imports nothing slow at its top.
"""

import io
import os
import signal
import sys

from h5feed_server.tools.commands.signals import exit_status, settle_early_signals


def main() -> None:
    settle_early_signals(serving=sys.argv[1:2] == ["serve"])
    # Nothing here multiplies matrices, and each of BLAS's threads counts against `ulimit -v`.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a name's letters.
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(exit_status(signal.SIGINT))


def _run() -> None:
    from h5feed_protocol.errors import Error
    from h5feed_protocol.text import printable
    from h5feed_server.config.limits import limit_behind

    try:
        from h5feed_server.tools.commands.app import app
        from h5feed_server.workers.process import raise_open_files

        raise_open_files()  # Every command can then read what a daemon would.
        app(prog_name="h5feed")
    except (Error, OSError, MemoryError, ImportError) as error:
        limit, message = limit_behind(error), str(error) or "there is not enough memory"
        if isinstance(error, ImportError):
            if not limit:
                raise
            message = "a library cannot be loaded"  # NumPy's own text blames the installation.
        if limit:
            message += f"; {limit}, so raise it"
        sys.exit("h5feed: " + "\n".join(map(printable, message.split("\n"))))


if __name__ == "__main__":
    main()
