"""The Slurm scripts as they are shipped, under real Slurm, torchrun and gloo."""

import importlib.util
import json
import re
import shutil
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from tests.daemons import wait_for
from tests.deploy.cluster import CPU_NODES, GPU_NODES, PATIENCE, slurm_cluster, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DOCKER = Path(__file__).resolve().parents[2] / "docker"
SAMPLES, BATCH_SIZE, STEPS_BEFORE_REQUEUE = 1024, 16, 5
VALUES = np.arange(SAMPLES * 4096, dtype=np.int32).reshape(SAMPLES, 4096)
DATASET = {"files": "train.h5", "shuffle_plan": "blocks"}
# Without the colon, the pool would ask for GPUs too.
POOL_OPTIONS = "--gpus-per-node=1 : --nodes=2"

PRELUDE = f"""
import json, os, signal, socket, subprocess, sys, time
from pathlib import Path
import numpy as np, torch.distributed as dist
import h5feed

BATCH_SIZE, STEPS_BEFORE_REQUEUE = {BATCH_SIZE}, {STEPS_BEFORE_REQUEUE}
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ.get("SLURM_RESTART_COUNT", 0))

def record(name, **values):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, dict(values, node=socket.gethostname(), attempt=attempt))
    if rank == 0:
        with open(name, "a") as file:
            print(json.dumps(everyone), file=file)

def step(batch, **values):
    assert (batch["x"] == batch["_index"][:, None] * 4096 + np.arange(4096)).all()
    record("steps", indices=batch["_index"].tolist(), **values)

def status(*arguments):
    command = ["h5feed", "status", "--json", *arguments]
    return json.loads(subprocess.check_output(command))
"""
RESUMING_TRAINER = """
train = h5feed.connect("train")
loader = h5feed.Loader(train, BATCH_SIZE, shuffle=True, seed=3, meta=True, partitions=2)
checkpoint = Path("checkpoint")
if checkpoint.exists():
    loader.load_state_dict(json.loads(checkpoint.read_text()))
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
for number, batch in enumerate(loader, 1):
    step(batch)
    if attempt == 0 and number == STEPS_BEFORE_REQUEUE:
        dist.barrier()
        Path("waiting").touch()
        while not signals:
            time.sleep(0.05)
        time.sleep(3)  # A model takes a while to save, and the job must allow for that.
        if rank == 0:
            checkpoint.write_text(json.dumps(loader.state_dict()))
        dist.barrier()
        sys.exit()

deadline = time.monotonic() + 30  # The status may lag behind the batches.
while not (disk_hits := status()["cache"]["disk_hits"]) and time.monotonic() < deadline:
    pass
record("daemons", disk_hits=disk_hits)
dist.destroy_process_group()
"""
POOL_TRAINER = """
addresses = os.environ["H5FEED_ADDRESS"].split(",")
for address in addresses:
    h5feed.connect("train", address).close()  # The job waits for only one of the daemons.
train = h5feed.connect("train", spread=True)
# With a deep prefetch, the last batch could be here before its daemon is killed.
loader = h5feed.Loader(train, BATCH_SIZE, shuffle=True, seed=3, meta=True, prefetch=4)
for number, batch in enumerate(loader, 1):
    step(batch, daemons=batch["daemon"].tolist())
    if number == len(loader) // 2:
        record("daemons", pid=status("--address", addresses[0])["pid"])
        Path("waiting").touch()
        while not Path("killed").exists():
            time.sleep(0.05)

token = os.environ.pop("H5FEED_TOKEN")
try:
    h5feed.connect("train", addresses[1])
except h5feed.AuthError:
    record("refusals", token=token)
dist.destroy_process_group()
"""
TRANSFORM = """
import socket, time

def sign(sample, rng):
    time.sleep(0.002)
    return {"x": sample["x"], "daemon": int(socket.gethostname().removeprefix("cpu"))}
"""


@pytest.fixture(scope="module")
def cluster(runtime_folder):
    if not importlib.util.find_spec("torch"):
        unavailable("the Slurm scripts need torchrun")
    with slurm_cluster(Path(tempfile.mkdtemp(dir=runtime_folder))) as cluster:
        yield cluster


class Job:
    """A shipped script, submitted from a folder with the data, a config and a trainer."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.number = cluster, folder, None
        with h5py.File(folder / "train.h5", "w") as file:
            file.create_dataset("x", data=VALUES, chunks=(64, 4096), compression="gzip")

    def submit(self, script, trainer, options, **dataset):
        table = "".join(f'{key} = "{value}"\n' for key, value in (DATASET | dataset).items())
        server = 'server = { workers = 1, memory = "512MiB" }'
        (self.folder / "feed.toml").write_text(f"{server}\n[datasets.train]\n{table}")
        (self.folder / "train.py").write_text(PRELUDE + trainer)
        self.number = self.cluster.run(
            f"H5FEED_CACHE_DIR={self.cluster.local}/cache",
            *("sbatch", "--parsable", *options.split(), DOCKER / script),
            *("feed.toml", "train.py"),
            cwd=self.folder,
        )

    @property
    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("slurm-*.out"))

    def wait(self, until=lambda: False):
        """The job's state, once it has ended or `until` holds."""

        def settled():
            time.sleep(0.3)  # Each question starts a process.
            state = self.cluster.job(self.number)["JobState"]
            return (until() or state in ("COMPLETED", "FAILED", "CANCELLED")) and state

        return wait_for(settled, PATIENCE)

    def records(self, name):
        """For each time that the trainers wrote to that file, what each rank gave."""
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def assert_nothing_runs(self):
        for node in GPU_NODES + CPU_NODES:
            wait_for(lambda node=node: self.cluster.programs(node) == {"slurmd"}, PATIENCE)


@pytest.fixture
def job(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    yield job
    print(job.log)
    if job.number:
        cluster.run("scancel", "--quiet", job.number)
    cluster.wait_until_idle()
    for node in GPU_NODES + CPU_NODES:
        shutil.rmtree(cluster.disk(node) / "cache", ignore_errors=True)


def undisturbed_steps(daemon, world_size, **options):
    """For each step of the trainers' epoch, each rank's samples."""
    options |= {"shuffle": True, "seed": 3, "meta": True, "world_size": world_size}
    with daemon.connect("train") as dataset:
        loaders = [h5feed.Loader(dataset, BATCH_SIZE, rank=r, **options) for r in range(world_size)]
        ranks = [[batch["_index"].tolist() for batch in loader] for loader in loaders]
    return [list(step) for step in zip(*ranks, strict=True)]


def each(key, records):
    return [[rank[key] for rank in record] for record in records]


def test_a_requeued_job_resumes_in_mid_epoch_from_each_nodes_own_cache(job, cluster, serve):
    job.submit("train.sbatch", RESUMING_TRAINER, "--gpus-per-node=2")
    assert job.wait(until=(job.folder / "waiting").exists) == "RUNNING"
    cluster.run("scontrol", "requeue", job.number)
    assert job.wait() == "COMPLETED"

    steps = job.records("steps")
    attempts = [attempt for attempt, *_ in each("attempt", steps)]
    assert attempts == [0] * STEPS_BEFORE_REQUEUE + [1] * (16 - STEPS_BEFORE_REQUEUE)
    assert each("node", steps) == [["gpu1", "gpu1", "gpu2", "gpu2"]] * 16
    assert sorted(np.ravel(each("indices", steps))) == list(range(SAMPLES))
    daemon = serve({"train": DATASET | {"files": job.folder / "train.h5"}}, workers=1)
    assert each("indices", steps) == undisturbed_steps(daemon, 4, partitions=2)

    [daemons] = job.records("daemons")
    assert all(rank["disk_hits"] for rank in daemons)
    for node in GPU_NODES:
        files = (cluster.disk(node) / "cache").rglob("*")
        assert 0.4 < sum(path.stat().st_blocks * 512 for path in files) / VALUES.nbytes < 0.7

    folders = set(map(Path, re.findall(r"listening at ipc://(.*)/feed.sock", job.log)))
    assert len(folders) == 4, "The log should have both nodes' daemons from both attempts."
    assert not any(folder.exists() for folder in folders)
    job.assert_nothing_runs()


def test_a_pool_on_cpu_nodes_feeds_only_its_job_and_can_lose_a_daemon(job, cluster, serve):
    (job.folder / "signing.py").write_text(TRANSFORM)
    job.submit("pool.sbatch", POOL_TRAINER, POOL_OPTIONS, transform="signing:sign")
    assert job.wait(until=(job.folder / "waiting").exists) == "RUNNING"
    [[pid, _]] = each("pid", job.records("daemons"))
    cluster.run("sh", "-c", f"kill -KILL {pid}", host="cpu1")
    wait_for(lambda: "cpu1: task 0: Killed" in job.log, PATIENCE)
    (job.folder / "killed").touch()
    assert job.wait() == "COMPLETED"

    steps = job.records("steps")
    assert each("node", steps) == [GPU_NODES] * 32
    assert set(np.ravel(each("daemons", steps[:16]))) == {1, 2}
    assert set(np.ravel(each("daemons", steps[-1:]))) == {2}
    daemon = serve({"train": DATASET | {"files": job.folder / "train.h5"}}, workers=1)
    assert each("indices", steps) == undisturbed_steps(daemon, 2)
    cached = [node for node in GPU_NODES + CPU_NODES if (cluster.disk(node) / "cache").exists()]
    assert cached == CPU_NODES

    [[token, _]] = each("token", job.records("refusals"))
    assert token not in job.log
    assert not list(job.folder.glob(".h5feed-job-*"))
    job.assert_nothing_runs()


def test_a_pool_that_cannot_start_fails_the_job_before_training(job):
    job.submit("pool.sbatch", POOL_TRAINER, POOL_OPTIONS, files="absent.h5")

    assert job.wait() == "FAILED"
    assert "absent.h5" in job.log and "torch" not in job.log
    assert not list(job.folder.glob(".h5feed-job-*"))
    job.assert_nothing_runs()
