"""`h5feed serve`: its flags and its log."""

import logging
from typing import Annotated

import typer


def serve(
    paths: Annotated[list[str], typer.Argument(metavar="CONFIG.toml | FILE.h5...")],
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="ipc://PATH or tcp://HOST:PORT. May be repeated.",
            show_default="a per-user socket",
        ),
    ] = None,
    socket_mode: Annotated[
        str | None,
        typer.Option(metavar="OCTAL", help="Who may use local sockets.", show_default="600"),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Reader processes.", show_default="the usable cores"),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="For the cache and batches.",
            show_default="half of what the host allows",
        ),
    ] = None,
    token_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Holds the secret for TCP clients.")
    ] = None,
    encrypt: Annotated[
        bool | None, typer.Option(help="Encrypt TCP with the token.", show_default="on")
    ] = None,
    insecure: Annotated[
        bool | None, typer.Option(help="Allow listening beyond loopback without a token.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For Prometheus and health checks.")
    ] = None,
    max_clients: Annotated[
        int | None,
        typer.Option(metavar="N", help="Open datasets and loaders.", show_default="1024"),
    ] = None,
    task_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="When a silent worker is replaced.", show_default="600"
        ),
    ] = None,
    cache_dir: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="A local folder that keeps blocks and indexes across restarts.",
            show_default="H5FEED_CACHE_DIR",
        ),
    ] = None,
    cache_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The most that it holds.", show_default="4/5 of the free space"
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also log each trainer that comes and goes.")
    ] = False,
) -> None:
    """Run the daemon in the foreground.

    It serves a config, whose server table the flags override, or files named by their stems.
    """
    from h5feed_server.config.load import load
    from h5feed_server.daemon import public

    flags = {
        "listen": listen,
        "socket_mode": socket_mode,
        "workers": workers,
        "memory": memory,
        "token_file": token_file,
        "encrypt": encrypt,
        "insecure": insecure,
        "metrics": metrics,
        "max_clients": max_clients,
        "task_timeout": task_timeout,
        "cache_dir": cache_dir,
        "cache_size": cache_size,
    }
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%F %T")
    logging.getLogger("h5feed").setLevel(logging.DEBUG if verbose else logging.INFO)
    public.run(lambda: load(paths, flags))
