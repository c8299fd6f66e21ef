"""What this process may use of its host. Affinity and container limits count."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    linux = hasattr(os, "sched_getaffinity")
    cores = [len(os.sched_getaffinity(0)) if linux else os.cpu_count() or 1]
    quotas = [text.split() for text in _settings(root, "", "cpu.max")]
    older = (_settings(root, "cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += map(list, zip(*older, strict=False))
    cores += [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min(cores)


def usable_memory(root: Path = Path("/")) -> int:
    limits = [
        *_settings(root, "", "memory.max"),
        *_settings(root, "memory", "memory.limit_in_bytes"),
    ]
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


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
