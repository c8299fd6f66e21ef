"""`h5feed cache`: its three subcommands, and the folders that they work on."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from h5feed_protocol.errors import ConfigError, Error
from h5feed_protocol.text import printable, size
from h5feed_server.tools.commands.options import (
    CacheDir,
    CacheSize,
    PlainHelpCommand,
    PlainHelpGroup,
    Workers,
)
from h5feed_server.tools.commands.progress import progress_bar

if TYPE_CHECKING:
    from h5feed_server.store.cache_folder import CacheFolder

cache = typer.Typer(cls=PlainHelpGroup, no_args_is_help=True, help="Show, empty or fill the cache.")


@cache.command("list", cls=PlainHelpCommand)
def show(cache_dir: CacheDir = None) -> None:
    """Show which files' blocks and indexes are kept."""
    from h5feed_server.tools.caching import contents

    for folder in _folders(cache_dir):
        print(*contents(folder), sep="\n")


@cache.command(cls=PlainHelpCommand)
def clear(cache_dir: CacheDir = None) -> None:
    """Remove your blocks and indexes, and nothing else. Running servers make them anew."""
    for folder in _folders(cache_dir):
        print(f"{printable(folder.path)}: removed {size(folder.clear())}")


@cache.command(cls=PlainHelpCommand)
def fill(
    config: Annotated[str, typer.Argument(metavar="CONFIG.toml")],
    cache_dir: CacheDir = None,
    cache_size: CacheSize = None,
    workers: Workers = None,
) -> None:
    """Make the blocks and indexes of a config's datasets now, so that training finds them."""
    from h5feed_server.config.load import load
    from h5feed_server.tools.caching import fill

    flags = {"cache_dir": cache_dir, "cache_size": cache_size, "workers": workers}
    loaded = load([config], flags)
    with progress_bar() as progress:
        lines, errors = fill(loaded, functools.partial(progress, "cached"))
    for line in lines:
        print(line, flush=True)
    if errors:
        raise Error("\n".join(errors))


def _folders(cache_dir: str | None) -> Iterator["CacheFolder"]:
    """This user's part of the `cache_dir`, if there is one, and where indexes go without one."""
    from h5feed_server.config.load import server_settings
    from h5feed_server.store.cache_folder import CacheFolder

    named = server_settings({"cache_dir": cache_dir}, serving=False).cache_dir
    folders = [*([CacheFolder(named)] if named else []), CacheFolder.of_user()]
    for folder in {folder.path: folder for folder in folders}.values():
        try:
            folder.check()
        except FileNotFoundError:
            pass  # It holds nothing, which is what the command will say.
        except OSError as error:
            raise ConfigError(
                f"the cache in {printable(folder.path.parent)} cannot be used: {error.strerror}; "
                "check the folder"
            ) from None
        yield folder
