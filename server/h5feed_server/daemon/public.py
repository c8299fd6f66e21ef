"""The daemon of `h5feed serve`: its start, what it says, its reloads and its end."""

import contextlib
import functools
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from h5feed_protocol import addresses
from h5feed_protocol.addresses import Local, Remote
from h5feed_protocol.errors import Error
from h5feed_protocol.text import counted, listing, printable, size
from h5feed_server.config.model import Config
from h5feed_server.daemon.access import check_access
from h5feed_server.daemon.claim import claim
from h5feed_server.workers.process import spawn_all

if TYPE_CHECKING:
    from h5feed_server.daemon.dispatcher import Dispatcher
    from h5feed_server.daemon.registry import NamedDataset

log = logging.getLogger("h5feed")


def run(read_config: Callable[[], Config]) -> None:
    """Until the config is read, signals are as `settle_early_signals` has left them."""
    config = read_config()
    server, token = config.server, check_access(config.server)
    stops: list[object] = []
    _on_stop(lambda number, _: stops.append(number))
    with contextlib.ExitStack() as stack:
        local = [address for address in server.listen if isinstance(address, Local)]
        claims = [stack.enter_context(claim(address, server.socket_mode)) for address in local]
        workers = spawn_all(server.workers)  # They boot while the rest is imported.
        from h5feed_server.daemon.dispatcher import Dispatcher

        dispatcher = Dispatcher(stack, server, claims, workers, token)
        if server.metrics:
            from h5feed_server.daemon.metrics import serve_metrics

            stack.enter_context(serve_metrics(server.metrics, lambda: dispatcher.status))
        dispatcher.registry.load(
            config.datasets, _report, functools.partial(_ready, dispatcher, config)
        )
        reload = functools.partial(_reload, dispatcher, config, read_config)
        dispatcher.on_signal(signal.SIGHUP, reload)
        dispatcher.run(lambda: dispatcher.stop() if stops else None)
        # Python gives up its handlers as it exits, and a second signal would then set the status.
        _on_stop(signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        _notify("STOPPING=1")
    log.info("stopped")


def _on_stop(handler: Callable[[int, Any], object] | signal.Handlers) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _ready(dispatcher: "Dispatcher", config: Config) -> None:
    named = dispatcher.registry.named
    if not dispatcher.registry.ready:
        raise next(dataset.error for dataset in named.values() if dataset.error)
    server = config.server
    dispatcher.observe()
    log.info("%s, and up to %s of memory", counted(server.workers, "worker"), size(server.memory))
    for address in dispatcher.addresses:
        guard = "token" if server.token_file else "open" if server.insecure else "this user only"
        guard += ", encrypted" if server.encrypt and guard != "open" else ""
        guard = guard if isinstance(address, Remote) else f"mode {server.socket_mode:03o}"
        log.info("listening at %s (%s)", printable(address), guard)
    if server.metrics:
        log.info("metrics at %s/metrics", str(Remote(*server.metrics)).replace("tcp", "http", 1))
    first = dispatcher.addresses[0]
    if isinstance(first, Remote) and first.host in ("*", "0.0.0.0", "::"):
        first = Remote(socket.gethostname(), first.port)
    arguments = [next(name for name in named if named[name].version)]
    arguments += [] if first == addresses.default() else [str(first)]
    _notify("READY=1")
    log.info("ready; in Python: h5feed.connect(%s)", ", ".join(map(_literal, arguments)))


def _literal(text: str) -> str:
    return repr(text) if "'" in text or '"' in text else f'"{repr(text)[1:-1]}"'


def _report(name: str, named: "NamedDataset") -> None:
    """Logs how the loading of one dataset has ended."""
    from h5feed_server.daemon.observer import plan_in_words

    if named.error:
        state = "served as it was" if named.version else "not served"
        log.error("%s: %s", state, printable(named.error))
    elif named.version:
        opened = named.version.opened
        fields, length = listing(field.name for field in opened.fields), f"{opened.plan.samples:,}"
        log.info(
            "%s: %s samples of %s; %s", printable(name), length, fields, plan_in_words(opened.plan)
        )
        for warning in filter(None, (*opened.warnings, opened.mixing)):
            log.warning("%s", printable(warning))


def _reload(dispatcher: "Dispatcher", first: Config, read_config: Callable[[], Config]) -> None:
    registry = dispatcher.registry

    def load(config: Config | Error) -> None:
        if isinstance(config, Error):
            end(f"the datasets stay as they were: {config}")
            return
        if config.server != first.server:
            log.warning("[server] has changed, which takes a restart")
        registry.load(config.datasets, _report, settled)

    def settled() -> None:
        errors = [dataset.error for dataset in registry.named.values() if dataset.error]
        end(f"{len(errors)} of {len(registry.named)} datasets: {errors[0]}" if errors else "")

    def end(failure: str) -> None:
        dispatcher.observe()
        if announced:
            _notify("READY=1")
        if failure:
            log.error("reload failed; %s", printable(failure))
        else:
            log.info("reload done")

    # Before the daemon is ready for the first time, systemd waits for that and for nothing else.
    if announced := registry.ready:
        _notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
    registry.loader.submit(read_config, load)


def _notify(state: str) -> None:
    """Tells systemd, where that has asked."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out, contextlib.suppress(OSError):
            name = "\0" + path[1:] if path.startswith("@") else path
            out.sendto(state.encode(), socket.MSG_DONTWAIT, name)
