"""The `h5feed` command, and those of its subcommands that need no module of their own."""

import contextlib
import logging
import math
import os
import secrets
import shlex
from collections.abc import Generator
from pathlib import Path
from typing import Annotated

import typer

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.limits import MAX_BATCH
from h5feed_protocol.text import listing, printable
from h5feed_server.tools.commands.cache import cache
from h5feed_server.tools.commands.options import (
    CacheDir,
    CacheSize,
    Memory,
    PlainHelpCommand,
    PlainHelpGroup,
    Workers,
)
from h5feed_server.tools.commands.pack import pack
from h5feed_server.tools.commands.signals import exit_on_signals
from h5feed_server.tools.commands.status import status

app = typer.Typer(
    cls=PlainHelpGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"h5feed {version('h5feed')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Shuffled, resumable batches from HDF5 files, for any number of trainers."""


def demo() -> None:
    """Time a full shuffle of a badly chunked file, beside h5py."""
    from h5feed_server.tools.bench.demo import run

    # A cache on disk would keep the blocks of a file that is about to be removed.
    os.environ.pop("H5FEED_CACHE_DIR", None)
    with exit_on_signals():
        _print_each(run())


def inspect(
    paths: Annotated[
        list[str], typer.Argument(metavar="FILE.h5... | FOLDER | URL... | CONFIG.toml")
    ],
    json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Explain files or a config: the layout, the cost of a shuffled read, and the plan.

    For HDF5 files it proposes a config. A config it checks as the daemon would.
    """
    from h5feed_server.tools.inspection.as_text import as_text
    from h5feed_server.tools.inspection.report import as_json, report_on

    report = report_on(paths)
    if text := as_json(report) if json else as_text(report):
        print(text, flush=True)
    if report.errors:
        raise ConfigError("\n".join(report.errors))


def serve(
    context: typer.Context,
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
    workers: Workers = None,
    memory: Memory = None,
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
    cache_dir: CacheDir = None,
    cache_size: CacheSize = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also log each trainer that comes and goes.")
    ] = False,
) -> None:
    """Run the daemon in the foreground.

    It serves a config, whose server table the flags override, or files named by their stems.
    """
    from h5feed_server.config.load import load
    from h5feed_server.config.model import ServerConfig
    from h5feed_server.daemon import public

    flags = {key: context.params[key] for key in ServerConfig.__struct_fields__}
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%F %T")
    logging.getLogger("h5feed").setLevel(logging.DEBUG if verbose else logging.INFO)
    public.run(lambda: load(paths, flags))


@exit_on_signals()
def bench(
    paths: Annotated[list[str], typer.Argument(metavar="FILE.h5... | URL... | CONFIG.toml")],
    dataset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Which dataset.", show_default="the first"),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_BATCH, metavar="N", help="Samples in a batch.", show_default="up to 64"
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, metavar="S", help="The most time for each of the four rates.")
    ] = 20,
    workers: Workers = None,
    memory: Memory = None,
) -> None:
    """Time shuffled batches of your own data, beside plain h5py in as many processes."""
    from h5feed_server.config.load import is_config, load, server_settings
    from h5feed_server.tools.bench.dataset import bench_dataset
    from h5feed_server.tools.inspection.proposals import proposed_datasets
    from h5feed_server.tools.opening import dataset_named

    if math.isnan(seconds):
        raise typer.BadParameter("it is not a number", param_hint="--seconds")
    # The private server holds these against the host's limits, and says so once.
    flags = {"workers": workers, "memory": memory}
    if any(map(is_config, paths)):
        config = load(paths, flags, serving=False)
        server, datasets = config.server, config.datasets
    else:
        server = server_settings(flags, serving=False)
        datasets = {proposed.name: proposed for proposed in proposed_datasets(paths)}
    chosen = dataset_named(datasets, dataset)
    _print_each(bench_dataset(chosen, server, batch_size, seconds))
    if dataset is None and (others := [name for name in datasets if name != chosen.name]):
        print(f"With --dataset, this also times {listing(others)}.")


def token(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
) -> None:
    """Write a new secret for TCP clients, readable by its owner only.

    FILE must not exist yet.
    """
    path = Path(os.path.expanduser(file))
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise ConfigError(
            f"{printable(path)} exists, and trainers may rely on it; remove it first, or name "
            "another file"
        ) from None
    except OSError as error:
        raise ConfigError(
            f"cannot create {printable(path)}: {error.strerror}; check the folder and its "
            "permissions"
        ) from None
    try:
        with open(descriptor, "w") as stream:
            print(secrets.token_hex(32), file=stream)
    except BaseException:
        path.unlink()  # An empty file would block the next attempt.
        raise
    name = printable(shlex.quote(str(path)))
    print(f"Wrote a new token to {name}.")
    print(f"  daemon:    h5feed serve CONFIG.toml --token-file {name}")
    print(f'  trainers:  export H5FEED_TOKEN="$(cat {name})"')


def _print_each(lines: Generator[str, None, None]) -> None:
    """Closes the generator however this ends, since it holds processes and files."""
    with contextlib.closing(lines):
        for line in lines:
            print(line, flush=True)


for command in (demo, inspect, serve, status, bench, pack, token):
    app.command(cls=PlainHelpCommand)(command)
app.add_typer(cache, name="cache")
