"""Compiles the kernels when h5feed is built or installed from source.

After changing a C file, run `python hatch_build.py`, which compiles them in place. `CC` and
`CFLAGS` are respected. It takes hatchling only where that runs it.
"""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

PACKAGE = "h5feed_server/kernels"
SOURCES = Path(__file__).parent / "server" / PACKAGE
# The casts vectorise only where no float traps, and round as NumPy's do only where none is fused.
FLAGS = "-std=gnu11 -O3 -fno-trapping-math -ffp-contract=off -fno-strict-aliasing -Wall -Wextra"
LINKING = "-shared -fPIC -fvisibility=hidden"


@functools.cache
def system_compiler() -> list[str] | None:
    """The first that can build a library. One may be installed without the C library's headers."""
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    for name in filter(shutil.which, ("cc", "gcc", "clang")):
        with tempfile.TemporaryDirectory() as folder:
            trial = [name, *LINKING.split(), SOURCES / "processor.c", "-o", f"{folder}/trial.so"]
            if not subprocess.run(trial, capture_output=True).returncode:
                return [name]
    return None


def zig(machine: str) -> list[str]:
    libc = "gnu.2.17" if platform.libc_ver()[0] == "glibc" else "musl"
    return [sys.executable, "-m", "ziglang", "cc", "-s", "-target", f"{machine}-linux-{libc}"]


def compile_kernels(folder: Path, compiler: list[str], machine: str) -> list[Path]:
    """Builds a library for each instruction set. `library.py` chooses one when it is imported."""
    builds = {"baseline": [], "avx2": ["-mavx2"]} if machine == "x86_64" else {"baseline": []}
    flags = [*FLAGS.split(), *LINKING.split(), *shlex.split(os.environ.get("CFLAGS", ""))]
    checksum = zlib.crc32(b"".join(map(Path.read_bytes, sorted(SOURCES.glob("*.[ch]")))))
    flags.append(f"-DSTAMP=built_from_{checksum}")

    def build(name: str) -> Path:
        # A running daemon has the old file mapped, so the new one takes its place by a rename.
        draft = folder / f"draft-{name}.so"
        sources = sorted(SOURCES.glob("*.c"))
        subprocess.run([*compiler, *flags, *builds[name], *sources, "-o", draft], check=True)
        return draft.replace(folder / f"kernels-{name}.so")

    with ThreadPoolExecutor() as threads:
        return list(threads.map(build, builds))


def compile_for_this_host(folder: Path) -> list[Path]:
    machine = platform.machine()
    return compile_kernels(folder, system_compiler() or zig(machine), machine)


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class KernelsHook(BuildHookInterface):
        """Adds the libraries to a wheel. Other systems than Linux get the client alone."""

        def dependencies(self) -> list[str]:
            return ["ziglang>=0.13"] if sys.platform == "linux" and not system_compiler() else []

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if sys.platform != "linux":
                return
            if version == "editable":
                compile_for_this_host(SOURCES)
                return
            self.scratch = tempfile.TemporaryDirectory()
            for library in compile_for_this_host(Path(self.scratch.name)):
                build_data["force_include"][str(library)] = f"{PACKAGE}/{library.name}"
            build_data.update(pure_python=False, tag=f"py3-none-linux_{platform.machine()}")

    return KernelsHook


if __name__ == "__main__":
    compile_for_this_host(SOURCES)
