"""Run `h5feed serve` as a user would: a config file, a subprocess, a socket in a private folder."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5feed
from benchmarks import trainer, usage

H5FEED = str(Path(sys.executable).with_name("h5feed"))
WORKERS = 2
NAME = "data"


@dataclass(frozen=True)
class Daemon:
    """A running `h5feed serve`, which belongs to the `with` block of `serve`."""

    pid: int
    address: str
    start_seconds: float
    log: Path

    def connect(self) -> "h5feed.Dataset":
        return h5feed.connect(NAME, self.address)

    @contextlib.contextmanager
    def shuffled(self, batch_size: int | None, **options: Any) -> Iterator["h5feed.Loader"]:
        """A shuffling loader on a connection of its own."""
        with self.connect() as dataset:
            yield h5feed.Loader(dataset, batch_size, shuffle=True, **options)

    def early_rate(self, batch_size: int, seconds: float) -> float:
        """Samples a second at the start of a shuffled epoch, the making of its loader included."""

        def batches() -> trainer.Stream:
            with self.shuffled(batch_size) as loader:
                yield from loader

        with contextlib.closing(batches()) as stream:
            return trainer.early_rate(stream, seconds)

    def status(self) -> dict[str, Any]:
        command = [H5FEED, "status", "--json", "--address", self.address]
        return json.loads(subprocess.check_output(command))

    def cpu_seconds(self) -> float:
        return usage.cpu_seconds(*usage.family(self.pid))

    def memory_bytes(self) -> int:
        return usage.memory_bytes(*usage.family(self.pid))


def toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


def write_config(path: Path, dataset: Mapping[str, Any], server: Mapping[str, Any]) -> None:
    path.write_text(f"server = {toml(server)}\ndatasets = {toml({NAME: dataset})}\n")


def environment(user_cache: Path) -> dict[str, str]:
    """Keeps a daemon away from the user's caches, where an earlier run's work would speed it up."""
    inherited = {name: value for name, value in os.environ.items() if name != "H5FEED_CACHE_DIR"}
    return inherited | {"XDG_CACHE_HOME": str(user_cache)}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serve(
    dataset: Mapping[str, Any],
    *,
    tcp: str = "",
    prefix: Sequence[str] = (),
    program: Sequence[str] = (H5FEED,),
    user_cache: Path | None = None,
    code: Path | None = None,
    **server: Any,
) -> Iterator[Daemon]:
    """A daemon that serves `dataset` as `NAME` and has finished starting.

    `server` holds `[server]` keys, `tcp` is a second address to listen on, and `prefix` is a
    command that execs the daemon, such as `prlimit`. `user_cache` stands for the user's cache
    folder, and is by default a new one. `code` is a module to put beside the config.
    """
    with tempfile.TemporaryDirectory(prefix="h5feed-") as name:
        folder = Path(name)
        address = f"ipc://{folder}/feed.sock"
        listen = [address, tcp] if tcp else [address]
        write_config(folder / "feed.toml", dataset, {"listen": listen, "workers": WORKERS} | server)
        if code:
            shutil.copy(code, folder)
        with (folder / "log").open("w") as log:
            command = [*prefix, *program, "serve", str(folder / "feed.toml")]
            start = time.perf_counter()
            env = environment(user_cache or folder / "cache")
            process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            _await_answer(process, address)
            daemon = Daemon(process.pid, address, time.perf_counter() - start, folder / "log")
            usage.await_idle(process.pid, limit=60)  # Workers may still be importing.
            yield daemon
        except Exception as error:
            error.add_note(f"The daemon's log:\n{(folder / 'log').read_text()[-3000:]}")
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            process.wait()


def _await_answer(process: subprocess.Popen[bytes], address: str) -> None:
    # Short tries, so that a daemon that refuses its config is noticed at once.
    for _ in range(900):
        if process.poll() is not None:
            raise RuntimeError(f"h5feed serve ended with status {process.returncode}")
        with contextlib.suppress(h5feed.ServerUnavailable):
            h5feed.connect(NAME, address, timeout=1).close()
            return
    raise TimeoutError(f"h5feed serve never answered at {address}")
