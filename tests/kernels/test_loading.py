"""Who loads the library, which build that is, and what happens where it is missing or stale."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from h5feed_server.kernels import library
from tests.daemons import run
from tests.data.files import counting, write

TRAINER = """
import sys, h5feed

list(h5feed.Loader(h5feed.connect("rows", sys.argv[1]), 64, shuffle=True))
print(open("/proc/self/maps").read())
"""


def test_the_vector_build_is_chosen_where_the_processor_has_its_instructions():
    vector = "avx2" in Path("/proc/cpuinfo").read_text().split()
    names = ["kernels-baseline.so", *["kernels-avx2.so"] * vector]
    assert [path.name for path in library.builds()] == names
    assert Path(library._library._name).name == names[-1]


@pytest.mark.slow
def test_workers_load_the_library_and_a_trainer_does_not(serve, tmp_path):
    daemon = serve({"rows": {"files": write(tmp_path / "rows.h5", x=counting(5000))}}, workers=1)
    maps = subprocess.check_output([sys.executable, "-c", TRAINER, daemon.ipc], text=True)
    assert "numpy" in maps and "kernels-" not in maps
    workers = (Path(f"/proc/{worker.pid}/maps").read_text() for worker in daemon.workers())
    assert any("kernels-" in maps for maps in workers)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("rm *.so", "is missing; run `python hatch_build.py` in {}\n"),
        ("echo >>bytes.h", "was built from other C sources; run `python hatch_build.py` in {}\n"),
        ("rm *.so *.c *.h", "is missing; install h5feed again, on Linux\n"),
    ],
    ids=["unbuilt checkout", "changed checkout", "broken installation"],
)
def test_a_library_that_is_missing_or_stale_names_its_remedy(tmp_path, change, words):
    package = shutil.copytree(Path(library.__file__).parents[1], tmp_path / "server/h5feed_server")
    subprocess.run(change, shell=True, check=True, cwd=package / "kernels")
    path = os.pathsep.join([str(package.parent), *sys.path])
    done = run("bench", write(tmp_path / "x.h5", x=[0]), env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 1
    assert done.stderr == f"h5feed: {package}/kernels/kernels-baseline.so {words.format(tmp_path)}"
