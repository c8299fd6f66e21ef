"""Finds out which of how many trainers this one is.

Frameworks initialise late, so the loader asks again at each epoch. Slurm's variables are not read:
a plain script in a four-task job would silently see a quarter of the data.
"""

import contextlib
import multiprocessing
import os
import secrets
import socket
import sys
from typing import NamedTuple

from h5feed_protocol.messages import Trainer
from h5feed_protocol.text import quoted

_LAUNCH = "H5FEED_LAUNCH"
_LAUNCHER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT"), ("SLURM_JOB_ID", "SLURM_STEP_ID")


class Ranks(NamedTuple):
    """This trainer's rank, and the number of trainers that split each epoch."""

    rank: int
    world_size: int


def world_size_of(given: int | None) -> int:
    return given or _look_up()[1] or 1


def ranks_of(rank: int | None, world_size: int | None) -> Ranks:
    """Looks up what is None, and checks that the rank lies within the world."""
    if rank is None and world_size != 1:
        rank, found = _look_up()
        if not (world_size or found):  # RANK without WORLD_SIZE is ignored.
            rank = None
    world_size = world_size_of(world_size)
    if rank is None and world_size == 1:
        rank = 0
    if rank is None:
        raise ValueError(
            f"there are {world_size} trainers, but this one's rank is unknown; initialise "
            "torch.distributed or JAX before iterating, set RANK, or pass rank="
        )
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is outside a world of {world_size}; ranks count from 0")
    return Ranks(rank, world_size)


def launch() -> str:
    """A name that all ranks of a launch have in common, and that this process's children get."""
    if _LAUNCH not in os.environ:
        marks = ([os.environ.get(name) for name in names] for names in _LAUNCHER_VARIABLES)
        parent = multiprocessing.parent_process()
        own = f"child of {parent.pid}" if parent else secrets.token_hex(8)
        os.environ[_LAUNCH] = str(next(filter(all, marks), own))
    return os.environ[_LAUNCH]


def this_trainer() -> Trainer:
    """How this process introduces itself to a server."""
    rank = None
    with contextlib.suppress(ValueError):  # The loader reports a variable that is not valid.
        rank = _look_up()[0]
    return Trainer(f"{socket.gethostname()} {launch()}"[:1024], rank)


def host_count() -> int:
    """The hosts that this job's ranks run on, as far as its launcher says. Otherwise 1."""
    pairs = (
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    )
    for names in pairs:
        everywhere, here = (os.environ.get(name, "") for name in names)
        if everywhere.isdecimal() and here.isdecimal() and int(here):
            return max(-(-int(everywhere) // int(here)), 1)
    nodes = os.environ.get("SLURM_STEP_NUM_NODES", "")
    return max(int(nodes), 1) if nodes.isdecimal() else 1


def _look_up() -> tuple[int | None, int | None]:
    """The rank and world size from a framework, or else from the environment."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    # Other libraries import JAX too, perhaps one from before it had this function.
    if jax and getattr(jax.distributed, "is_initialized", lambda: False)():
        return jax.process_index(), jax.process_count()
    return _variable("RANK", 0), _variable("WORLD_SIZE", 1)


def _variable(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise ValueError(
            f"{name} is {quoted(text)}; set it to a whole number from {least} on, or unset it"
        )
    return int(text) if text else None
