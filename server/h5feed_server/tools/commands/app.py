"""Lists the subcommands."""

from typing import Annotated

import typer

from h5feed_server.tools.commands.bench import bench
from h5feed_server.tools.commands.cache import cache
from h5feed_server.tools.commands.demo import demo
from h5feed_server.tools.commands.help import PlainHelpCommand, PlainHelpGroup
from h5feed_server.tools.commands.inspect import inspect
from h5feed_server.tools.commands.pack import pack
from h5feed_server.tools.commands.serve import serve
from h5feed_server.tools.commands.status import status
from h5feed_server.tools.commands.token import token

app = typer.Typer(
    cls=PlainHelpGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in (demo, inspect, serve, status, bench, pack, token):
    app.command(cls=PlainHelpCommand)(command)
app.add_typer(cache, name="cache")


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
