"""`h5feed status`: asks a daemon for its figures, once or every second."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from h5feed_protocol.errors import ServerUnavailable
from h5feed_protocol.text import printable

_TIMEOUT = 5
_INTERVAL = 1

Report = dict[str, Any]


def status(
    address: Annotated[
        str | None,
        typer.Option(
            "--address",
            metavar="ADDRESS",
            help="ipc://PATH or tcp://HOST:PORT.",
            show_default="H5FEED_ADDRESS, or the per-user socket",
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Renew it every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="For scripts. With --watch, one object a line.")
    ] = False,
    token_file: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Holds the daemon's token.", show_default="H5FEED_TOKEN"),
    ] = None,
    encrypt: Annotated[
        bool | None,
        typer.Option(help="As the daemon has it.", show_default="H5FEED_ENCRYPT, or on"),
    ] = None,
) -> None:
    """Show a daemon's trainers, cache, memory and workers, and what limits the rate."""
    from h5feed._net.connection import daemon_status

    token = None if token_file is None else _read_token(token_file)

    def ask() -> Report:
        try:
            return daemon_status(address, token=token, encrypt=encrypt, timeout=_TIMEOUT)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    reports = _every_second(ask) if watch else iter([ask()])
    if not as_json:
        from h5feed_server.tools.commands.dashboard import show

        show(reports, live=watch)
        return
    for report in reports:
        if isinstance(report, ServerUnavailable):
            typer.echo(f"h5feed: {printable(report)}", err=True)
        else:
            print(json.dumps(report, indent=None if watch else 2), flush=True)


def _read_token(file: str) -> str | None:
    from h5feed_server.config.load import server_settings
    from h5feed_server.daemon.access import check_access

    return check_access(server_settings({"token_file": file}, serving=False))


def _every_second(ask: Callable[[], Report]) -> Iterator[Report | ServerUnavailable]:
    """Asks for ever. After a first answer, silence is only reported: it may be a restart."""
    yield ask()
    while True:
        time.sleep(_INTERVAL)
        try:
            yield ask()
        except ServerUnavailable as error:
            yield error
