"""A private server gets all of the job's cores, however the trainer itself is bound."""

import ctypes.util
import json
import os
import sys

import pytest

from tests.client.data import write_rows
from tests.client.trainers import run_script

CORES = sorted(os.sched_getaffinity(0))
FIRST, LAST = CORES[0], CORES[-1]
OPENMP = ctypes.util.find_library("gomp")

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="binding shows only with two cores")
needs_openmp = pytest.mark.skipif(not OPENMP, reason="libgomp is not installed")

LOAD_OPENMP = f"import ctypes; ctypes.CDLL({OPENMP!r})\n"  # `import torch` does the same.
REPORT = """
import json
from h5feed._net.cores import job_cores
print(json.dumps([sorted(os.sched_getaffinity(0)), sorted(job_cores())]))
"""


def taskset(core):
    return ["taskset", "-c", str(core)]


def launcher(variable="NO_RANK", first=""):
    """Runs the command that follows as a child process, which alone has the variable."""
    run = f"subprocess.call(sys.argv[1:], env=os.environ | {{{variable!r}: '0'}})"
    return [sys.executable, "-c", f"{first}import os, subprocess, sys; sys.exit({run})"]


def own_and_jobs(prefix=(), first="", **env):
    return json.loads(run_script(first + REPORT, prefix=prefix, env=env))


@pytest.mark.slow
@needs_openmp
def test_the_server_and_workers_that_load_openmp_are_not_bound_with_the_trainer(tmp_path):
    code = f"""
import json, psutil
from h5feed._net.connection import daemon_status

def cores(sample, rng):
    {LOAD_OPENMP}
    return {{"cores": np.array(sorted(os.sched_getaffinity(0)))}}

with h5feed.open(sys.argv[1], workers=1, transform=cores) as dataset:
    address = dataset._parts[0].served.connector.target.addresses[0]
    server = psutil.Process(daemon_status(str(address))["pid"])
    threads = {{tuple(sorted(os.sched_getaffinity(one.id))) for one in server.threads()}}
    print(json.dumps([[*os.sched_getaffinity(0)], [*threads], dataset[0]["cores"].tolist()]))
"""
    path, env = write_rows(tmp_path / "rows.h5", 2), {"OMP_PROC_BIND": "true"}
    trainer, server, worker = json.loads(run_script(LOAD_OPENMP + code, path, env=env))
    assert (trainer, server, worker) == ([FIRST], [CORES], CORES)


@pytest.mark.quick_cases(1)
@needs_openmp
@pytest.mark.parametrize(
    "env",
    [{"OMP_PLACES": "threads"}, {"OMP_PLACES": f"{{{FIRST}}}"}, {"GOMP_CPU_AFFINITY": str(FIRST)}],
    ids=str,
)
def test_every_way_to_have_openmp_bind_is_undone(env):
    assert own_and_jobs(first=LOAD_OPENMP, **env) == [[FIRST], CORES]


@pytest.mark.quick_cases(1)
@needs_openmp
@pytest.mark.parametrize("variable", ["NO_RANK", "TORCHELASTIC_RUN_ID"])
def test_a_binding_that_came_from_a_parents_openmp_is_undone(variable):
    prefix = launcher(variable, first=LOAD_OPENMP)
    assert own_and_jobs(prefix, LOAD_OPENMP, OMP_PROC_BIND="true") == [[FIRST], CORES]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("first", ["", pytest.param(LOAD_OPENMP, marks=needs_openmp)])
def test_a_plain_taskset_counts(first):
    assert own_and_jobs(taskset(LAST), first, OMP_PROC_BIND="true", RANK="0") == [[LAST], [LAST]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "variable", ["TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"]
)
def test_a_bound_rank_has_its_launchers_cores(variable):
    through_a_wrapper = [*launcher(variable), *taskset(LAST), *launcher()]
    assert own_and_jobs(through_a_wrapper) == [[LAST], CORES]
    assert own_and_jobs([*taskset(LAST), *launcher(variable)]) == [[LAST], [LAST]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("kind", "tasks", "expected"),
    [
        ("mask_cpu:", f"{1 << FIRST:#06x},{1 << LAST:#06x}*2", [FIRST, LAST]),
        ("map_cpu:", f"{FIRST},{LAST}", [FIRST, LAST]),
        ("mask_cpu:", f"{1 << FIRST | 1 << LAST:#x}", [LAST]),  # A taskset within the task.
        ("none", "", [LAST]),
    ],
)
def test_a_task_that_slurm_has_bound_has_the_cores_of_all_tasks(kind, tasks, expected):
    env = {"SLURM_CPU_BIND_TYPE": kind, "SLURM_CPU_BIND_LIST": tasks}
    assert own_and_jobs(taskset(LAST), **env) == [[LAST], expected]


@needs_openmp
def test_a_writer_compresses_on_all_cores_under_openmp(tmp_path):
    code = """
import threading
with h5feed.Writer(sys.argv[1], compression="gzip") as writer:
    writer.extend({"x": np.zeros((4, 1 << 19), "u1")})
    others = set(threading.enumerate()) - {threading.current_thread()}
    print(len(others) > 1, *{len(os.sched_getaffinity(one.native_id)) for one in others})
"""
    output = run_script(LOAD_OPENMP + code, tmp_path / "out.h5", env={"OMP_PROC_BIND": "true"})
    assert output == f"True {len(CORES)}\n"
