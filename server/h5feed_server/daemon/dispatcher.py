"""Puts the parts of a server together, and turns its loop until it is told to stop."""

import contextlib
import resource
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import zmq

from h5feed_protocol.addresses import Address, Remote
from h5feed_server.config.model import Server
from h5feed_server.daemon.access import Authenticator
from h5feed_server.daemon.claim import Claim
from h5feed_server.daemon.endpoints import RouterSocket, SlotSockets
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.handler import RequestHandler
from h5feed_server.daemon.limited_log import LimitedLog
from h5feed_server.daemon.loading import DatasetLoader
from h5feed_server.daemon.loop import Loop, WatchedSocket
from h5feed_server.daemon.observer import Observer
from h5feed_server.daemon.registry import DatasetRegistry
from h5feed_server.daemon.statistics import Summarizer
from h5feed_server.daemon.views import ViewRegistry
from h5feed_server.workers.pool import Pool
from h5feed_server.workers.process import Process

TICK = 0.25

_DESCRIPTORS_OF_A_CLIENT = 4
_CALLERS = 64
"""Connections beyond the limit that are let in, so that they can be told of it."""
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Dispatcher:
    """A whole server. It runs in the main thread, which owns all of its parts."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        server: Server,
        claims: Sequence[Claim],
        workers: Sequence[Process],
        token: str | None = None,
        private: bool = False,
    ) -> None:
        """`stack` takes what must be closed."""
        self.loop, client_log = Loop(), LimitedLog()
        self._stopping = False
        pool = Pool(workers, self.loop.selector, server.task_timeout)
        stack.callback(pool.close)
        # Half of the descriptors are for borrowed slots and the daemon's own needs.
        half = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        max_clients = min(server.max_clients, half // _DESCRIPTORS_OF_A_CLIENT)
        remedy = "share them" if private else "raise max_clients"
        if max_clients < server.max_clients:
            needed = 2 * _DESCRIPTORS_OF_A_CLIENT * server.max_clients
            remedy = f"raise `ulimit -n` to {needed}, which allows {server.max_clients}"
        self.engine = Engine(pool, server, half // 2, client_log)
        self.registry = DatasetRegistry(
            DatasetLoader(self.loop, self.engine, private), self.engine, private
        )
        self._views = ViewRegistry(self.registry.loader, self.engine)
        self.slot_sockets = SlotSockets(claims, self.loop.selector, max_clients + _CALLERS)
        self._handler = RequestHandler(
            self.engine,
            self.registry,
            self._views,
            Summarizer(self.loop, self.engine, self.registry.loader),
            self.slot_sockets,
            max_clients,
            remedy,
            client_log,
            self._report,
        )
        context = zmq.Context()
        stack.callback(context.destroy, 0)
        self.addresses: list[Address] = [claim.address for claim in claims]
        if claims:
            self._router(context, remote=False).adopt(claims)
        if remote := [address for address in server.listen if isinstance(address, Remote)]:
            authenticator = (
                Authenticator(context, token, server.encrypt, client_log) if token else None
            )
            if authenticator:
                self.loop.watch(WatchedSocket(authenticator.socket, authenticator.answer))
            self.addresses += self._router(context, remote=True).bind(remote, authenticator)
        self._observer = Observer(self.engine, self.registry, list(map(str, self.addresses)))
        self.status = self._observer.observe(())
        """The latest figures. Other threads may read them."""

    def on_signal(self, number: int, call: Callable[[], object]) -> None:
        signal.signal(number, lambda *_: self.loop.post(call))

    def stop(self) -> None:
        self._stopping = True

    def run(self, each_tick: Callable[[], None] = lambda: None) -> None:
        """Serves until `stop` is called, or SIGTERM or SIGINT arrives."""
        for number in _STOP_SIGNALS:
            self.on_signal(number, self.stop)
        self._serve(each_tick)

    def run_job(self) -> None:
        """Serves until `stop` is called. A signal ends the command, as it would anywhere else."""
        caught: list[int] = []

        def interrupt(number: int, _frame: object) -> None:
            caught.append(number)
            self.loop.post(self.stop)

        with contextlib.ExitStack() as restore:
            for number in _STOP_SIGNALS:
                restore.callback(signal.signal, number, signal.signal(number, interrupt))
            self._serve(lambda: None)
        if caught:
            raise KeyboardInterrupt if caught[0] == signal.SIGINT else SystemExit(128 + caught[0])

    def _serve(self, each_tick: Callable[[], None]) -> None:
        turn, dispatch, ticked = self.loop.turn, self.engine.dispatch, time.monotonic()
        while not self._stopping:
            if (elapsed := time.monotonic() - ticked) >= TICK:
                ticked += elapsed
                # A longer gap means that the daemon was suspended, and its workers perhaps too.
                self._tick(min(elapsed, 2 * TICK))
                each_tick()
            turn(TICK - elapsed if elapsed < TICK else 0)
            dispatch()

    def observe(self) -> None:
        self.status = self._observer.observe(self._handler.sessions.values())

    def _router(self, context: zmq.Context[zmq.Socket[bytes]], remote: bool) -> RouterSocket:
        router = RouterSocket(context, remote, self._handler.receive)
        self.loop.watch(router)
        return router

    def _tick(self, seconds: float) -> None:
        self._handler.tick()
        self.engine.tick(seconds)
        sessions, streams = self._handler.sessions.values(), self.engine.scheduler.streams
        opened = [session.version.shared.number for session in sessions if session.version]
        in_use = {*opened, *(stream.dataset for stream in streams.values())}
        self.registry.drop_unused([*in_use, *self._views.drop_unused(in_use)])
        if not 0 <= time.time() - self.status.time < 3 * TICK:
            self.observe()

    def _report(self) -> dict[str, Any]:
        self.observe()
        report: dict[str, Any] = msgspec.to_builtins(self.status)
        return report
