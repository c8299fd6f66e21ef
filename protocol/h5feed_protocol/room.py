"""Refuses work whose arrays could never fit this host, before any of them is made."""

import os

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import size


def check_room(task: str, needed: int, remedy: str) -> None:
    if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise ConfigError(
            f"{task} takes about {size(needed)}, and the limit is this host's {size(memory)} of "
            f"memory; {remedy}"
        )
