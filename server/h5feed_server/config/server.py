"""Resolves the server's table and flags: their paths, addresses and defaults for this host."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from h5feed_protocol import addresses, host
from h5feed_protocol.text import quoted, size
from h5feed_protocol.urls import is_url
from h5feed_server.config import limits
from h5feed_server.config.model import (
    MAX_WORKERS,
    Server,
    ServerConfig,
)
from h5feed_server.config.schema import InvalidKey, as_table, convert

T = TypeVar("T")

log = logging.getLogger("h5feed.config")
log.setLevel(logging.WARNING)  # A private server, which logs only errors, must show these too.

_LEAST_DEFAULT_MEMORY = 1 << 20


def resolved_server(table: object, folder: Path, flags: Mapping[str, Any], serving: bool) -> Server:
    """Flags override the table. Only the table's paths are relative to `folder`."""
    given = {key: value for key, value in flags.items() if value not in (None, [], ())}
    convert(given, ServerConfig, ())
    config = convert({**as_table(table, ("server",)), **given}, ServerConfig, ("server",))

    def resolved(key: str, resolve: Callable[[Path], T]) -> T:
        try:
            return resolve(Path.cwd() if key in given else folder)
        except ValueError as error:
            raise InvalidKey((key,) if key in given else ("server", key), error) from None

    listen = resolved("listen", lambda base: [addresses.parse(a, base) for a in config.listen])
    token_file = resolved(
        "token_file", lambda base: base / os.path.expanduser(config.token_file or "")
    )
    cache_dir = None
    if named := config.cache_dir or os.environ.get("H5FEED_CACHE_DIR", "").strip():
        base = folder if config.cache_dir and "cache_dir" not in given else Path.cwd()
        cache_dir = resolved("cache_dir", lambda _: _local_folder(base, named))
    if config.encrypt and config.insecure and not config.token_file:
        raise InvalidKey(
            ("server", "encrypt"), "it needs a token_file; make one with `h5feed token FILE`"
        )
    memory = config.memory or _default_memory()
    if serving:
        resolved("memory", lambda _: _check_memory(memory))
    return Server(
        listen=tuple(dict.fromkeys(listen)) or (addresses.default(),),
        socket_mode=resolved("socket_mode", lambda _: _mode(config.socket_mode)),
        workers=config.workers or min(host.usable_cores(), MAX_WORKERS),
        memory=memory,
        token_file=token_file if config.token_file else None,
        encrypt=config.encrypt is not False,
        insecure=config.insecure,
        metrics=resolved("metrics", lambda _: _host_and_port(config.metrics)),
        max_clients=config.max_clients,
        task_timeout=config.task_timeout,
        cache_dir=cache_dir,
        cache_size=config.cache_size,
    )


def _local_folder(base: Path, name: str) -> Path:
    if is_url(name):
        raise ValueError("it must be a folder on a local disk, and not a URL")
    return base / os.path.expanduser(name)


def _default_memory() -> int:
    allowed = (limit.default_memory for limit in limits.process_limits())
    return max(min([host.usable_memory() // 2, *allowed]), _LEAST_DEFAULT_MEMORY)


def _check_memory(memory: int) -> None:
    """An allowance gets only a warning, since memory is taken as needed and the data may fit."""
    limits.check_memory(memory)
    if (allowance := host.memory_allowance()) and memory > allowance.size:
        log.warning(
            "memory is %s, but %s is %s, so the job may be slowed or killed once the cache "
            "fills; lower memory, leave it out to get half of that limit, or raise the limit",
            size(memory),
            allowance.name,
            size(allowance.size),
        )


def _mode(text: str) -> int:
    # The owner's digit also catches TOML's 0o660, which arrives as 432: writable by everyone.
    if not re.fullmatch(r"0?[67][0-7]{2}", text):
        raise ValueError(
            f'{quoted(text)} is not a mode that lets the owner in; write "600", "660" or "666", '
            "with the quotes"
        )
    return int(text, 8)


def _host_and_port(text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    name, _, port = text.rpartition(":")
    if not (name and port.isdecimal() and int(port) < 65536):
        raise ValueError(f'{quoted(text)} is not host:port; write for example "127.0.0.1:9555"')
    return name.strip("[]"), int(port)
