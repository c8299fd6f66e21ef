"""Eight trainers on one daemon, while workers, trainers and the daemon itself are killed.

Each trainer checks every batch against h5py, and keeps a ledger of the epoch's samples in its
checkpoint, so a sample that is lost or repeated across any kill shows at the epoch's end.

A new process has leaked nothing. So two trainers are never killed, the daemon is spared in the
middle half of the run, and growth is measured on those.

Among the datasets are a transform, a `prepare` and views. Two options add faults of storage:
a `cache_dir` that is damaged in every way, and datasets behind an HTTP server that spoils about a
quarter of its answers. Damage that nobody reads proves nothing, so the soak asks the daemon whether
it has met bits that were flipped under it, and has missed entries that were taken from it.
"""

import contextlib
import multiprocessing
import pickle
import random
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

import h5feed
from benchmarks import usage
from benchmarks.daemon import H5FEED, WORKERS, environment, free_port, toml
from benchmarks.damage import CacheFolder
from h5feed._net.connection import daemon_status
from tests.storage.servers import HttpServer

TRAINERS, SPARED = 8, 2
HANG = 60
"""Seconds without a batch."""

_ROWS, _ROW = 2000, (64, 64)
_TRANSFORM = """
def negate(sample, rng):
    return {"x": -sample["x"], "y": sample["y"]}

def double(sample):
    return {"x": 2 * sample["x"], "y": sample["y"]}
"""
_DATASETS = {
    "plain": {"files": "plain.h5"},
    "hostile": {"files": "hostile.h5", "shuffle_buffer": "4MiB"},
    "negated": {"files": "hostile.h5", "shuffle_buffer": "4MiB", "transform": "negation:negate"},
    "columns": {"files": "columns.h5"},
}
_PREPARED = _DATASETS["hostile"] | {"prepare": "negation:double"}
_FACTORS = {"negated": -1, "prepared": 2}
_WITH_A_VIEW = (0, 7)
"""These trainers read only the upper half of each sample."""
_MEMORY = "40MiB"
"""Too little for all of the blocks, so that they are decoded throughout."""
_CACHE_SIZE = "48MiB"
"""Too little for all datasets together, so that the folder is written throughout."""
_LIVE_DAMAGES = ("filled", "deleted", "truncated", "bits flipped in use")
_SIGNS = {
    "deleted": "disk_misses",
    "truncated": "disk_misses",
    "bits flipped in use": "disk_damaged",
}
"""By damage, the figure of the daemon's status that must grow after it."""
_NOTICED_WITHIN = 3.0
_RESTART_DAMAGES = ("bits flipped", "bits flipped in large files", "writer killed")
_HTTP_FAULTS = {"reset": 11, "short": 13, 429: 17, 503: 19, 500: 23, "stall": 41, "stall-body": 43}
"""Each fault, and the period of the requests that it strikes."""
_FORK = multiprocessing.get_context("fork")


@dataclass
class Outcome:
    """What a soak did, and what it found."""

    kills: Counter[str] = field(default_factory=Counter)
    damages: Counter[str] = field(default_factory=Counter)
    """How often the cache folder was damaged in each way while it held files.

    Damage that has a sign counts only where the sign has followed.
    """
    damaged_entries: int = 0
    """Those that failed their checksums right after bits were flipped under a running daemon."""
    spoiled: Counter[str] = field(default_factory=Counter)
    """How many HTTP requests met each fault."""
    faults: list[str] = field(default_factory=list)
    """Whatever was wrong, missing or repeated, hung, or ended by itself."""
    batches: list[int] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)
    """For each trainer, how many were complete and right."""
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """Memory and descriptors over time."""


def growth(curve: list[tuple[float, float]]) -> float:
    """The last quarter's median over the second's. The first is for warming up."""
    values, quarter = [value for _, value in curve], max(len(curve) // 4, 1)
    return statistics.median(values[-quarter:]) / statistics.median(
        values[: 2 * quarter][-quarter:]
    )


def soak(
    folder: Path, seconds: float, pause: float, seed: int, cache: bool = False, urls: bool = False
) -> Outcome:
    """Runs in an empty folder with a short path. `pause` is the mean time between two faults.

    It goes on past `seconds` until every kind of kill and of damage has happened.
    """
    _make_files(folder, seed)
    rng, outcome = random.Random(seed), Outcome()
    with contextlib.ExitStack() as stack:
        disk, server, damages = None, None, []
        if cache:
            disk = stack.enter_context(contextlib.closing(CacheFolder(folder / "disk")))
            damages = [*_LIVE_DAMAGES, *_RESTART_DAMAGES]
            if not disk.can_fill:
                damages.remove("filled")
        if urls:
            server = stack.enter_context(HttpServer(folder, token="signature", process=True))
            for fault, period in _HTTP_FAULTS.items():
                server.inject(fault, times=None, every=period, seconds=1)
        cast = stack.enter_context(contextlib.closing(_Cast(folder, outcome, disk, server)))
        cast.await_batches()
        began = time.monotonic()
        for victim in _victims(rng, damages):
            time.sleep(rng.uniform(0.3, 1.7) * pause)
            now = time.monotonic() - began
            missing = {"worker", "trainer", "daemon", *damages} - {*outcome.kills, *outcome.damages}
            if missing and now > seconds + 2 * HANG:
                outcome.faults.append(f"these never found anything to strike: {sorted(missing)}")
            if outcome.faults or (now > seconds and not missing):
                break
            spare_daemon = 1 / 4 < now / seconds < 3 / 4
            cast.check()
            cast.measure(now, spare_daemon)
            if spare_daemon and victim in ("daemon", *_RESTART_DAMAGES):
                continue
            if victim in damages:
                cast.damage(victim, rng)
            else:
                cast.kill(victim, rng)
        cast.await_epochs()
        if server:
            faults = (request.fault for request in server.requests())
            outcome.spoiled.update(str(fault) for fault in faults if fault)
            if not outcome.spoiled:
                outcome.faults.append("no HTTP request met a fault")
    return outcome


def _victims(rng: random.Random, damages: list[str]) -> Iterator[str]:
    victims = ["worker", "worker", "trainer", "trainer", "daemon", *damages]
    while True:
        yield from rng.sample(victims, len(victims))


def _make_files(folder: Path, seed: int) -> None:
    x = np.random.default_rng(seed).integers(1, 100, (_ROWS, *_ROW), np.int16)
    layouts: dict[str, dict[str, Any]] = {
        "plain": {},
        "hostile": {"chunks": (100, 16, 64), "compression": 1, "shuffle": True},
        "columns": {"chunks": (500, 8, 8), "compression": "lzf"},
    }
    for name, layout in layouts.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("x", data=x, **layout)
            file["y"] = np.arange(_ROWS)
    (folder / "negation.py").write_text(_TRANSFORM)


class _Cast:
    """The processes. Only those that it has started, and the daemon's workers, are ever killed."""

    def __init__(
        self, folder: Path, outcome: Outcome, cache: CacheFolder | None, http: HttpServer | None
    ) -> None:
        self._folder, self._outcome, self._cache = folder, outcome, cache
        self._addresses = [f"ipc://{folder}/feed.sock", f"tcp://127.0.0.1:{free_port()}"]
        server = {
            "listen": self._addresses,
            "workers": WORKERS,
            "memory": _MEMORY,
            "insecure": True,
        }
        # Trainers share a dataset in pairs. Each further dataset takes over one of a pair.
        datasets = dict(_DATASETS)
        self._names = [list(datasets)[(n // 2 + 1) % len(datasets)] for n in range(TRAINERS)]
        datasets["prepared"], self._names[5] = _PREPARED, "prepared"
        if cache:
            server |= {"cache_dir": cache.path, "cache_size": _CACHE_SIZE}
            datasets["full"] = _DATASETS["hostile"] | {"shuffle_plan": "full"}
            self._names[3] = "full"
        if http:
            for number, name in {1: "hostile", 6: "plain"}.items():
                self._names[number] = f"{name}-url"
                datasets[f"{name}-url"] = {
                    "files": http.url(f"{name}.h5"),
                    "shuffle_buffer": "4MiB",
                }
        (folder / "feed.toml").write_text(f"server = {toml(server)}\ndatasets = {toml(datasets)}")
        with h5py.File(folder / "plain.h5") as file:
            self._x = file["x"][()]
        self._batches, self._epochs = (_FORK.RawArray("q", TRAINERS) for _ in range(2))
        self._seen = [(0, time.monotonic())] * TRAINERS
        self._daemon = self._start_daemon()
        self._trainers = [self._start_trainer(number) for number in range(TRAINERS)]

    def kill(self, victim: str, rng: random.Random) -> None:
        if victim == "worker":
            workers = psutil.Process(self._daemon.pid).children()
            if not workers:
                return
            with contextlib.suppress(psutil.NoSuchProcess):
                workers[int(rng.random() * len(workers))].kill()
        elif victim == "trainer":
            number = rng.randrange(SPARED, TRAINERS)
            self._trainers[number].kill()
            self._trainers[number].join()
            self._trainers[number] = self._start_trainer(number)
        else:
            self._daemon.kill()
            self._daemon.wait()
            self._daemon = self._start_daemon()
            self.await_batches()
        self._outcome.kills[victim] += 1

    def damage(self, how: str, rng: random.Random) -> None:
        """A full disk lasts until the next damage."""
        cache = self._cache
        cache.make_room()
        cache.await_files(1)
        sign = _SIGNS.get(how)
        before = self._cache_figure(sign) if sign else 0
        if how == "bits flipped in use":
            files = cache.flip_bits(rng, only_large=False)
        elif how == "filled":
            files = cache.fill(rng)
        elif how == "deleted":
            files = cache.delete()
        elif how == "truncated":
            files = cache.truncate(rng)
        else:
            if how == "writer killed":
                # A new daemon on an empty folder has the most to write.
                self._kill_family()
                cache.delete()
                self._daemon = self._start_daemon()
                files = cache.await_files(10)
                time.sleep(rng.uniform(0, 0.2))
                self._kill_family()
            else:
                self._kill_family()
                files = cache.flip_bits(rng, only_large=how != "bits flipped")
            self._daemon = self._start_daemon()
            self.await_batches()
        if not files:
            return
        if sign:
            if not (grown := self._await_growth(sign, before)):
                return
            self._outcome.damaged_entries += grown if sign == "disk_damaged" else 0
        self._outcome.damages[how] += 1

    def check(self) -> None:
        faults, now = self._outcome.faults, time.monotonic()
        if self._daemon.poll() is not None:
            faults.append(f"the daemon ended:\n{(self._folder / 'log').read_text()[-3000:]}")
        for number, trainer in enumerate(self._trainers):
            if (report := self._folder / f"fault-{number}").exists():
                faults.append(f"trainer {number}: {report.read_text()}")
            elif not trainer.is_alive():
                faults.append(f"trainer {number} ended with status {trainer.exitcode}")
            elif self._batches[number] != self._seen[number][0]:
                self._seen[number] = self._batches[number], now
            elif now - self._seen[number][1] > HANG:
                faults.append(f"trainer {number} has had no batch for {HANG} s")

    def await_batches(self) -> None:
        """Until every trainer has had another."""
        self._await(self._batches, [count + 1 for count in self._batches])

    def await_epochs(self) -> None:
        """Until every trainer has checked the ledger that it is keeping now."""
        self._await(self._epochs, [count + 1 for count in self._epochs])

    def measure(self, now: float, daemon_too: bool) -> None:
        groups = {"trainers": [trainer.pid for trainer in self._trainers[:SPARED]]}
        with contextlib.suppress(psutil.Error):
            if daemon_too:
                groups["daemon"] = usage.family(self._daemon.pid)
            for name, pids in groups.items():
                descriptors = sum(psutil.Process(pid).num_fds() for pid in pids)
                self._outcome.curves[f"{name}, descriptors"].append((now, descriptors))
                self._outcome.curves[f"{name}, memory"].append((now, usage.memory_bytes(*pids)))

    def close(self) -> None:
        for trainer in self._trainers:
            trainer.kill()
            trainer.join()
        self._daemon.kill()
        self._daemon.wait()
        self._outcome.batches, self._outcome.epochs = list(self._batches), list(self._epochs)

    def _await(self, counts: MutableSequence[int], goals: list[int]) -> None:
        while not self._outcome.faults and any(map(int.__lt__, counts, goals)):
            time.sleep(0.02)
            self.check()

    def _cache_figure(self, name: str) -> int:
        return daemon_status(self._addresses[0], timeout=HANG)["cache"][name]

    def _await_growth(self, figure: str, before: int) -> int:
        deadline = time.monotonic() + _NOTICED_WITHIN
        while (now := self._cache_figure(figure)) == before and time.monotonic() < deadline:
            time.sleep(0.05)
        return now - before

    def _kill_family(self) -> None:
        """Kills the daemon and its workers at once, and waits until none can write any more."""
        workers = psutil.Process(self._daemon.pid).children(recursive=True)
        self._daemon.kill()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        self._daemon.wait()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                while worker.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.002)

    def _start_daemon(self) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("w") as log:
            command = [H5FEED, "serve", str(self._folder / "feed.toml")]
            env = environment(self._folder / "user-cache")
            return subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def _start_trainer(self, number: int) -> multiprocessing.process.BaseProcess:
        process = _FORK.Process(target=self._run_trainer, args=(number,))
        process.start()
        return process

    def _run_trainer(self, number: int) -> None:
        warnings.simplefilter("ignore")  # That the small windows mix poorly, and take turns.
        try:
            self._train(number)
        except Exception:
            _replace(self._folder / f"fault-{number}", traceback.format_exc().encode())
            sys.exit(1)

    def _train(self, number: int) -> None:
        name = self._names[number]
        dataset = h5feed.connect(name, self._addresses[number % 2], token="", encrypt=False)
        expected = self._x * _FACTORS.get(name, 1)
        if number in _WITH_A_VIEW:
            dataset = dataset.view(fields={"x": {"select": ":32"}, "y": {}})
            expected = expected[:, :32]
        loader = h5feed.Loader(
            dataset, 24 + number, shuffle=True, seed=number, meta=True, world_size=1
        )
        checkpoint, ledger = self._folder / f"checkpoint-{number}", np.zeros(_ROWS, np.int8)
        if checkpoint.exists():
            state, ledger = pickle.loads(checkpoint.read_bytes())
            loader.load_state_dict(state)
        held: deque[dict[str, Any]] = deque(maxlen=3)
        while True:
            epoch = loader.epoch
            for step, batch in enumerate(loader):
                held.append(batch)
                for checked in (batch, held[0]):  # The oldest must have stayed right.
                    index, x, y = checked["_index"], checked["x"], checked["y"]
                    if not (np.array_equal(x, expected[index]) and np.array_equal(y, index)):
                        raise AssertionError(f"epoch {epoch}: wrong values in {index}")
                np.add.at(ledger, batch["_index"], 1)
                self._batches[number] += 1
                if step % 8 == 0 and loader.epoch == epoch:
                    _replace(checkpoint, pickle.dumps((loader.state_dict(), ledger)))
                time.sleep(0.001)
            if (ledger != 1).any():
                missing, repeated = np.flatnonzero(ledger == 0), np.flatnonzero(ledger > 1)
                raise AssertionError(f"epoch {epoch}: missing {missing}, repeated {repeated}")
            ledger[:] = 0
            self._epochs[number] += 1


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(data)
    draft.replace(path)
