"""What this process may use of its host. Affinity, cgroups and a Slurm allocation count."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import size

_CGROUP_MEMORY = ("", "memory.max"), ("", "memory.high"), ("memory", "memory.limit_in_bytes")
_SLURM_MEMORY = (
    ("SLURM_MEM_PER_NODE",),
    ("SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"),
    ("SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"),
)
"""The variables whose product is a job's memory on this node, in MiB."""
_ALWAYS_FITS = 16 << 20
"""Looking up the allowance takes as long as fetching a small batch."""


class MemoryAllowance(NamedTuple):
    """The bytes that a cgroup or Slurm allows all of a job's processes together."""

    size: int
    name: str


def usable_cores(root: Path = Path("/")) -> int:
    cores = [len(os.sched_getaffinity(0))]
    quotas = [text.split() for text in _settings(root, "", "cpu.max")]
    older = (_settings(root, "cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += map(list, zip(*older, strict=False))
    cores += [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min(cores)


def usable_memory(root: Path = Path("/")) -> int:
    allowance = memory_allowance(root)
    return allowance.size if allowance else _installed_memory()


def check_room(task: str, needed: int, remedy: str) -> None:
    """Refuses work whose arrays could never fit, before any of them is made."""
    if needed > _ALWAYS_FITS and needed > (memory := usable_memory()):
        raise ConfigError(
            f"{task} takes about {size(needed)}, and the limit is this job's {size(memory)} of "
            f"memory; {remedy}"
        )


def memory_allowance(root: Path = Path("/")) -> MemoryAllowance | None:
    """The tightest allowance, if any is below the installed memory."""
    found = [
        MemoryAllowance(int(text), f"the cgroup's {name}")
        for controller, name in _CGROUP_MEMORY
        for text in _settings(root, controller, name)
        if text.isdecimal()
    ]
    for names in _SLURM_MEMORY:
        factors = [os.environ.get(name, "") for name in names]
        if all(map(str.isdecimal, factors)):
            allowed = math.prod(map(int, factors)) << 20
            found.append(MemoryAllowance(allowed, f"Slurm's {' times '.join(names)}"))
    # `sbatch --mem=0` stands for all of a node's memory.
    return min((limit for limit in found if 0 < limit.size < _installed_memory()), default=None)


def _installed_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _settings(root: Path, controller: str, name: str) -> Iterator[str]:
    """A setting of this process's cgroup and of each one above it. Version 2 has no controller."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            inside = Path(group.lstrip("/"))
            for folder in (inside, *inside.parents):
                file = root / "sys/fs/cgroup" / controller / folder / name
                if file.exists():
                    yield file.read_text().strip()
