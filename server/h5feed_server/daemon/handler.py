"""Takes clients' messages, holds each to the protocol's order, and passes it on."""

import functools
import logging
import traceback
from collections.abc import Callable
from typing import Any

from h5feed_protocol import codec, limits, messages
from h5feed_protocol.errors import ConfigError, Error, ProtocolError
from h5feed_protocol.messages import Failure, Request
from h5feed_protocol.text import printable
from h5feed_server.daemon.endpoints import RouterSocket, SlotSockets
from h5feed_server.daemon.engine import Admitted, Engine
from h5feed_server.daemon.launches import Launches
from h5feed_server.daemon.limited_log import LimitedLog
from h5feed_server.daemon.registry import DatasetRegistry, Outcome
from h5feed_server.daemon.session import Session
from h5feed_server.daemon.statistics import Summarizer
from h5feed_server.daemon.versions import DatasetVersion
from h5feed_server.daemon.views import ViewRegistry, check_field
from h5feed_server.plan.sample_facts import sample_facts
from h5feed_server.schedule.streams import Stream

log = logging.getLogger("h5feed")

_PROBE_AFTER = frozenset((4, 8, 16))
_PROBE_EVERY = 32
"""Ticks of silence. Only a send tells whether a client without a slot socket is still there."""
_decode_read = codec.quick_decoder(messages.Read | messages.Release)


class RequestHandler:
    """The sessions of all clients, and what each of their messages leads to."""

    def __init__(
        self,
        engine: Engine,
        registry: DatasetRegistry,
        views: ViewRegistry,
        summarizer: Summarizer,
        slot_sockets: SlotSockets,
        max_clients: int,
        remedy: str,
        client_log: LimitedLog,
        status: Callable[[], dict[str, Any]],
    ) -> None:
        """`remedy` says how to allow more clients."""
        self._remedy, self._views, self._summarizer = remedy, views, summarizer
        self.sessions: dict[tuple[RouterSocket, bytes], Session] = {}
        self._engine, self._registry, self._slot_sockets = engine, registry, slot_sockets
        self._max_clients, self._client_log, self._status = max_clients, client_log, status
        self._swept, self._launches = False, Launches()

    def receive(self, router: RouterSocket) -> None:
        peer, data = router.receive()
        session, request = self.sessions.get((router, peer)), None
        try:
            request = _decode_read(data) or messages.decode_request(data)
            if isinstance(request, messages.Hello):
                self._greet(router, peer, request)
            elif session and not session.gone:
                session.quiet = 0
                self._serve(session, request)
            else:
                router.send(peer, messages.Unknown())
        except (Error, ValueError, IndexError) as error:
            if isinstance(error, ProtocolError):
                self._client_log.log(f"a client's message was refused: {error}")
            failure = Failure.of(error, request.id if isinstance(request, messages.Read) else 0)
            if not router.send(peer, failure) and session:
                session.gone = True
        except Exception:
            self._client_log.log(f"a request failed: {traceback.format_exc(-1)}")
            router.send(peer, Failure.of(Error("the daemon failed at a request; see its log")))
            if session:
                session.gone = True

    def tick(self) -> None:
        self._swept = False
        for session in list(self.sessions.values()):
            session.quiet += 1
            if session.gone or session.quiet in _PROBE_AFTER or not session.quiet % _PROBE_EVERY:
                self._end_if_gone(session)

    def _end_if_gone(self, session: Session) -> None:
        if not session.slot_socket:
            session.send(messages.Pong())
        if session.gone:
            self._end(session)

    def _greet(self, router: RouterSocket, peer: bytes, hello: messages.Hello) -> None:
        if hello.version != messages.VERSION:
            raise messages.version_mismatch(hello.version, messages.VERSION)
        if (router, peer) in self.sessions:
            raise ProtocolError("a connection has one hello")
        if len(self.sessions) >= self._max_clients and not self._swept:
            self._swept = True  # Looking for clients that have left is costly, so once a tick.
            for session in list(self.sessions.values()):
                self._end_if_gone(session)
        if len(self.sessions) >= self._max_clients:
            raise ConfigError(
                f"the daemon has {self._max_clients} clients, which is its limit; close datasets "
                f"and loaders that are done, or {self._remedy}"
            )
        slot_socket = None
        if hello.nonce:
            slot_socket = self._slot_sockets.by_nonce.get(hello.nonce)
            if router.remote or not slot_socket or slot_socket.on_end:
                router.send(peer, messages.Unknown())
                return
        self.sessions[router, peer] = session = Session(router, peer, slot_socket, hello.trainer)
        self._launches.join(session)
        if slot_socket:
            slot_socket.on_end = functools.partial(self._end, session)
        session.send(messages.Welcome(messages.VERSION))

    def _serve(self, session: Session, request: Request) -> None:
        stream, scheduler = None if session.divert else session.stream, self._engine.scheduler
        match request:
            case messages.Read() if stream:
                session.note(request, stream.prefetch)
                if request.free:
                    scheduler.release(stream, request.free)
                scheduler.read(stream, request)
            case messages.Release() if stream:
                scheduler.release(stream, request.free, request.retired)
            case messages.Lease() if stream:
                scheduler.announce(stream, request)
            case messages.Cancel() if stream:
                scheduler.cancel(stream)
            case messages.Ping():
                session.waited += request.waited / 1e6
                session.send(messages.Pong(self._progress(session)))
            case messages.Open() if session.opening is None or (stream and not stream.arrivals):
                if stream:
                    _make_guest(session, stream)
                session.opening = request.definition or request.name
                self._registry.find(request, functools.partial(self._opened, session))
            case messages.View() if session.version and not (session.starting or session.viewing):
                # Whatever becomes of the view, this session can no longer read the whole dataset.
                base, session.version, session.viewing = session.version, None, True
                held = {other.version for other in self.sessions.values() if other.version}
                self._views.find(base, request, held, functools.partial(self._opened, session))
            case messages.Start() if session.version and not session.starting:
                if session.guests and _form_as_started(session.version, request) != session.form:
                    raise ProtocolError("the datasets of a session must have one form")
                if request.as_samples:
                    session.version.check_exposed(request.fields)
                session.starting = True
                admit = functools.partial(_admitted, self._engine, session.version, request)
                started = functools.partial(self._started, session)
                self._registry.loader.submit(admit, started, brief=True)
            case messages.Summarize() if session.version and not (
                session.starting or session.guests
            ):
                self._summarizer.take(session, request)
            case messages.ListItems() if session.version:
                session.send(session.version.items_from(request.start))
            case messages.ListSamples() if session.version:
                if request.fact == "shape":
                    check_field(session.version, request.field)
                session.send(sample_facts(session.version.plan.catalog, request))
            case messages.Pass():
                session.send(self._launches.note(session, request))
            case messages.Status():
                session.send(messages.Report(self._status()))
            case messages.Bye():
                self._end(session)
            case _:
                raise ProtocolError("messages go in the order hello, open, view, start, each once")

    def _progress(self, session: Session) -> str:
        """In words, how far what the client waits for has come, where that is a long job."""
        if session in self._summarizer.progress:
            return self._summarizer.progress[session]
        if session.stream:
            name, share = session.stream.spec.catalog.name, session.stream.progress
            return f"{name}: reading a shuffle window: {int(100 * share)}%" if share < 1 else ""
        return self._registry.loader.progress.get(session.opening or "", "")

    def _opened(self, session: Session, outcome: Outcome) -> None:
        if isinstance(outcome, Error):
            session.send(Failure.of(outcome))
        elif not session.gone:
            session.version = outcome
            session.send(outcome.opened)

    def _started(self, session: Session, admitted: Admitted | Exception) -> None:
        if isinstance(admitted, Exception):
            session.starting = False
            session.send(Failure.of(admitted))
        elif session.version and not session.gone:
            session.stream = self._engine.start(session, session.version, admitted)
            session.stream.guests = session.guests
            for guest in session.guests:
                guest.host = session.stream
            prefetch = session.stream.prefetch
            session.send(messages.Started(prefetch.batches, prefetch.reads))
            log.debug("%s reads %s", *map(printable, _names(session)))

    def _end(self, session: Session) -> None:
        if not self.sessions.pop((session.router, session.peer), None):
            return
        session.gone = True
        self._launches.leave(session)
        for guest in session.guests:
            self._engine.stop(guest)
        if session.stream:
            self._engine.stop(session.stream)
            log.debug("%s has left %s", *map(printable, _names(session)))
        if session.slot_socket:
            self._slot_sockets.close(session.slot_socket)
        # A session and its slot socket refer to each other, which must not keep a catalog mapped.
        session.version = session.stream = None


def _form_as_started(version: DatasetVersion, start: messages.Start) -> str:
    """Empty where the dataset cannot share a slot."""
    return version.opened.form and ascii([version.opened.form, start.fields, start.meta])


def _make_guest(session: Session, stream: Stream) -> None:
    """Readies a session for one more dataset."""
    assert session.version
    session.form = _form_as_started(session.version, stream.spec.start)
    if not session.form or len(session.guests) + 1 >= limits.MAX_JOINED:
        raise ProtocolError(f"a session may open {limits.MAX_JOINED} datasets, if they have a form")
    session.guests, stream.guests = [*session.guests, stream], []
    session.version = session.stream = None
    session.viewing = session.starting = False


def _admitted(
    engine: Engine, version: DatasetVersion, start: messages.Start
) -> Admitted | ValueError:
    try:
        return engine.admit(version, start)
    except ValueError as error:
        return error


def _names(session: Session) -> tuple[str, str]:
    assert session.stream
    return session.stream.spec.start.trainer, session.stream.spec.catalog.name
