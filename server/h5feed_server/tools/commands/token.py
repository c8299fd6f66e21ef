"""`h5feed token`: a new secret, in a file that nobody else could ever read."""

import os
import secrets
import shlex
from pathlib import Path
from typing import Annotated

import typer

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable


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
