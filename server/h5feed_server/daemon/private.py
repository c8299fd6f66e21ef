"""The server that `h5feed.open` starts: `python -m … ADDRESS SETTINGS`.

Its standard input is a socket to whoever started it, who counts as a client while that is open,
and who gets on it the reason for a failed start. The server ends with its last client.
"""

import contextlib
import json
import logging
import selectors
import signal
import socket
import sys
import time
from pathlib import Path

from h5feed_protocol.errors import Error
from h5feed_server.config.limits import limit_behind
from h5feed_server.config.load import private_settings, server_settings
from h5feed_server.daemon.claim import Taken, claim
from h5feed_server.workers.process import spawn_all

_LINGER = 0.5
"""Seconds without a client, which cover the gap between closing a dataset and opening another."""


def run(address: str, settings: str, starter: socket.socket) -> None:
    flags = {**json.loads(settings), "listen": [address]}
    config, *_ = flags.pop("config", [""])
    server = private_settings(Path(config), flags) if config else server_settings(flags)
    with contextlib.ExitStack() as stack:
        claims = [stack.enter_context(claim(server.listen[0], 0o600))]  # type: ignore[arg-type]
        workers = spawn_all(server.workers)  # They boot while the rest is imported.
        from h5feed_server.daemon.dispatcher import Dispatcher

        dispatcher = Dispatcher(stack, server, claims, workers, private=True)
        selector, last_wanted = dispatcher.loop.selector, time.monotonic()
        selector.register(starter, selectors.EVENT_READ, lambda: selector.unregister(starter))

        def end_if_unwanted() -> None:
            nonlocal last_wanted
            if dispatcher.slot_sockets.by_nonce or starter in selector.get_map():
                last_wanted = time.monotonic()
            elif time.monotonic() - last_wanted >= _LINGER:
                dispatcher.stop()

        dispatcher.run(end_if_unwanted)


def _main() -> None:
    logging.basicConfig(format="h5feed: %(message)s", level=logging.ERROR)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    starter = socket.socket(fileno=0)
    try:
        run(sys.argv[1], sys.argv[2], starter)
    except Taken:
        pass  # Another rank was quicker.
    except (Error, OSError, MemoryError, ImportError) as error:
        reason = (
            str(error)
            if isinstance(error, Error)
            else f"the private server cannot start: {error!r}"
        )
        if limit := limit_behind(error):
            reason += f"; {limit}, so raise that"
        with contextlib.suppress(OSError):
            starter.sendall(reason.encode(errors="replace")[:4096])
        sys.exit(1)


if __name__ == "__main__":
    _main()
