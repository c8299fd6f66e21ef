"""Finds the cores that a job may use, where the calling thread is bound to fewer.

Threads and child processes inherit a thread's CPU affinity. OpenMP and launchers narrow that to
place the trainer, and do not mean it as a limit on the job. What `taskset` gives is such a limit.
"""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
"""With any of these set, an OpenMP runtime may bind the main thread, as at `import torch`."""

_RANK_VARIABLES = b"TORCHELASTIC_RUN_ID", b"OMPI_COMM_WORLD_RANK", b"MPI_LOCALRANKID"
"""torchrun, Open MPI and MPICH each set one of these for their ranks, and lack it themselves."""
_OPENMP_RUNTIME = re.compile(rb" (/(?:.*/)?lib(?:gomp|iomp5|omp)\b[^/\n]*)$", re.MULTILINE)


def process_cores() -> set[int]:
    """The cores that this process had before OpenMP bound its threads."""
    if sys.platform != "linux":
        return set(range(os.cpu_count() or 1))
    cores = os.sched_getaffinity(0)
    for path in _binding_runtimes(os.getpid()):
        with contextlib.suppress(OSError, AttributeError):
            cores |= _cores_before_binding(ctypes.CDLL(path, os.RTLD_NOLOAD))
    return cores


def job_cores() -> set[int]:
    """The cores of this process, and those of the other ranks that were launched with it here."""
    cores = process_cores()
    if sys.platform != "linux":
        return cores
    # The walk up the ancestors ends at the first one that has gone, or that is another user's.
    with contextlib.suppress(OSError):
        pid = os.getpid()
        while parent := _parent_of(pid):
            parents_cores = os.sched_getaffinity(parent)
            # An ancestor that OpenMP has bound shows only that binding, and so do its children.
            bound = pid != os.getpid() and _binding_runtimes(pid)
            if not (
                _is_rank(pid) or bound or (parents_cores == cores and _binding_runtimes(parent))
            ):
                break
            cores, pid = cores | parents_cores, parent
    # Cores that match no task's binding were narrowed further, by `taskset` within the task.
    tasks = _slurm_bindings()
    return cores.union(*tasks) if cores in tasks else cores


@contextlib.contextmanager
def running_on(cores: set[int]) -> Iterator[None]:
    """Moves the calling thread to these cores, for the threads and processes that it starts."""
    if sys.platform != "linux":
        yield
        return
    own = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cores)  # The kernel leaves out whatever a cpuset forbids.
        yield
    finally:
        os.sched_setaffinity(0, own)


def _binding_runtimes(pid: int) -> set[str]:
    """The OpenMP libraries that a process has loaded, if the environment has them bind threads."""
    if all(os.environ.get(name, "").lower() in ("", "false") for name in BINDING_VARIABLES):
        return set()
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return set()
    return set(map(os.fsdecode, _OPENMP_RUNTIME.findall(maps)))


def _cores_before_binding(runtime: ctypes.CDLL) -> set[int]:
    """A runtime makes its places from the affinity that it found when it was loaded."""
    cores: set[int] = set()
    for place in range(runtime.omp_get_num_places()):
        ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, ids)
        cores.update(ids)
    # Places that the user has listed may leave cores out. The runtime then still knows how many
    # it found, which tells whether this process began with its parent's cores.
    if len(cores) < (found := runtime.omp_get_num_procs()):
        parents_cores = os.sched_getaffinity(os.getppid())
        if len(parents_cores) == found:
            cores |= parents_cores
    return cores


def _parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _is_rank(pid: int) -> bool:
    """Whether a launcher has started this process, or one of its ancestors, as a rank."""
    entries = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return any(entry.partition(b"=")[0] in _RANK_VARIABLES for entry in entries)


def _slurm_bindings() -> list[set[int]]:
    """The cores of each task that `srun` has bound on this node."""
    kind, bindings = os.environ.get("SLURM_CPU_BIND_TYPE", ""), []
    with contextlib.suppress(ValueError):
        for entry in os.environ.get("SLURM_CPU_BIND_LIST", "").split(","):
            value = entry.partition("*")[0]  # A count of repeats may follow.
            if kind.startswith("mask_cpu"):
                mask = int(value, 16)
                bindings.append({core for core in range(mask.bit_length()) if mask >> core & 1})
            elif kind.startswith("map_cpu"):
                bindings.append({int(value, 16 if value.startswith("0x") else 10)})
    return bindings
