"""The `h5feed` command's entry: turns what it raises into a message and an exit status.

Signals are settled first, so this module imports nothing slow at its top.
"""

import io
import os
import signal
import sys


def main() -> None:
    _handle_early_signals(serving=sys.argv[1:2] == ["serve"])
    # Nothing here multiplies matrices, and each of BLAS's threads counts against `ulimit -v`.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a name's letters.
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(130)


def _handle_early_signals(serving: bool) -> None:
    """Covers the time until a command installs its own handlers, with nothing to clean up yet."""
    if serving:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    elif os.getpid() == 1:  # The kernel drops the signals for which PID 1 has no handler.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    # The image's entry point blocks SIGTERM, so that one which came while Python started is kept.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _run() -> None:
    from h5feed_protocol.errors import Error
    from h5feed_protocol.text import printable
    from h5feed_server.config.limits import limit_behind

    try:
        from h5feed_server.commands.app import app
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
