"""The examples, run unchanged as their docstrings say."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import h5py
import pytest

from tests.daemons import free_port
from tests.namespaces import INTERFACE, linked_hosts

EXAMPLES = Path(__file__).parents[1]
TRAIN, TEST = range(2000), range(2000, 2501)
STEPS = 32


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=lambda *_: ["tests"])
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    return folder


class Launch:
    """A command in the examples' folder, and the batches that its ranks get."""

    def __init__(self, folder, command, **env):
        self._folder, self._notes = folder, Path(tempfile.mkdtemp(dir=folder))
        # Each launch is on its own, even beside one that shares its file system.
        sockets = tempfile.mkdtemp(dir=os.environ["H5FEED_RUNTIME_DIR"])
        env |= {"H5FEED_RUNTIME_DIR": sockets}
        env = {name: value for name, value in os.environ.items() if "H5FEED" not in name} | env
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        paths = filter(None, [str(EXAMPLES / "tests" / "spy"), env.get("PYTHONPATH")])
        env |= {"PYTHONPATH": os.pathsep.join(paths), "SPY_NOTES": str(self._notes)}
        self._log = self._notes.with_suffix(".log")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks.
        self._process.wait()
        print(self.output)

    @property
    def output(self):
        return self._log.read_text()

    def finish(self):
        assert self._process.wait() == 0
        return self

    def ranks(self, split=range(TEST.stop)):
        """For each rank, its batches of a split, as lists of numbers from TRAIN and TEST."""
        with h5py.File(self._folder / "patterns.h5") as file:
            images = [*file["train/images"][:], *file["test/images"][:]]
        number = {zlib.crc32(image): at for at, image in enumerate(images)}
        ranks = [
            [
                [number[image] for image in json.loads(line)]
                for line in notes.read_text().splitlines()
            ]
            for notes in sorted(self._notes.glob("*.batches"))
        ]
        return [[batch for batch in batches if batch[0] in split] for batches in ranks]

    def ranks_that_met(self):
        """Those whose check has heard from the server that another rank takes its share."""
        return sorted(int(notes.stem) for notes in self._notes.glob("*.met"))

    def private_servers(self):
        """How many each rank saw running, when its last pass began."""
        return [int(notes.read_text()) for notes in self._notes.glob("*.servers")]


def run(folder, command, **env):
    with Launch(folder, command.split(), **env) as launch:
        return launch.finish()


def torchrun():
    return f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"


def samples(ranks, start, stop=None):
    return [sample for batches in ranks for batch in batches[start:stop] for sample in batch]


def assert_three_whole_epochs(ranks):
    epochs = [samples(ranks, epoch * STEPS, (epoch + 1) * STEPS) for epoch in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(TRAIN)] * 3
    assert len(set(map(tuple, epochs))) == 3


def losses(launch):
    return [float(loss) for loss in re.findall(r" loss: (\S+)", launch.output)]


def assert_learns(launch):
    first, _, last = losses(launch)
    assert last < first
    assert last < 0.5  # Guessing gives 2.3.


def assert_scores_each_test_image_once(launch):
    right, count = re.search(r"(\d+) of (\d+) test images", launch.output).groups()
    assert int(count) == len(TEST)
    assert int(right) > 450


def test_plain_torch_learns_from_every_sample(folder):
    launch = run(folder, "python train_torch.py")
    assert_learns(launch)
    assert_three_whole_epochs(launch.ranks())


def test_a_classifier_learns_from_packed_jpegs(folder):
    for command in re.findall(r"(?m)^(?:python|h5feed) .*", (folder / "train_jpeg.py").read_text()):
        launch = run(folder, command)
    assert_learns(launch)
    right, count = map(int, re.search(r"(\d+) of (\d+) test images", launch.output).groups())
    assert count == 200
    assert right > 170
    [notes] = folder.glob("*/0.batches")
    seen = [image for line in notes.read_text().splitlines() for image in json.loads(line)]
    assert len(seen) == 3 * 1200 + count
    assert len(set(seen)) > 0.95 * len(seen), "the epochs repeat their crops"


def test_jax_learns_from_whole_batches(folder):
    launch = run(folder, "python train_jax.py")
    assert_learns(launch)
    epochs = [samples(launch.ranks(), epoch * 31, (epoch + 1) * 31) for epoch in range(3)]
    assert [len(set(epoch)) for epoch in epochs] == [31 * 64] * 3
    assert set().union(*epochs) == set(TRAIN)


def test_keras_learns_from_every_sample(folder):
    launch = run(folder, "python train_keras.py")
    assert_learns(launch)
    assert_scores_each_test_image_once(launch)
    [training] = launch.ranks(TRAIN)
    assert_three_whole_epochs([training[-3 * STEPS :]])  # What comes before is Keras's peek.


def test_torchrun_splits_every_epoch_between_the_ranks(folder, serve):
    file = folder / "patterns.h5"
    daemon = serve({split: {"files": file, "items": f"/{split}"} for split in ("train", "test")})
    launch = run(folder, f"{torchrun()} train_torchrun.py", H5FEED_ADDRESS=daemon.ipc)
    assert_learns(launch)
    assert_scores_each_test_image_once(launch)
    assert len(launch.ranks()) == 2
    assert_three_whole_epochs(launch.ranks())
    assert sorted(samples(launch.ranks(), 3 * STEPS)) == list(TEST)
    assert launch.ranks_that_met() == [0, 1]


def test_two_nodes_with_a_daemon_each_see_every_sample_once(folder):
    with linked_hosts() as hosts, contextlib.ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            command = f"./multi_node.sh --nnodes 2 --node-rank {rank} --nproc-per-node 1"
            command = [*host.prefix, *command.split(), "--master-addr", hosts[0].address]
            nodes.append(stack.enter_context(Launch(folder, command, GLOO_SOCKET_IFNAME=INTERFACE)))
        ranks = [rank for node in nodes for rank in node.finish().ranks()]
    assert all("h5feed.connect(" in node.output for node in nodes)
    assert_learns(nodes[0])
    assert_scores_each_test_image_once(nodes[0])
    assert len(ranks) == 2
    assert_three_whole_epochs(ranks)


@pytest.mark.timeout(300)
def test_lightning_ranks_share_a_server_and_resume_within_and_between_epochs(folder):
    whole = run(folder, "python train_lightning.py")
    assert_learns(whole)
    assert whole.private_servers() == [1, 1]
    assert whole.ranks_that_met() == [0, 1]
    assert_three_whole_epochs(whole.ranks(TRAIN))
    # The sanity check takes two batches before the three validations.
    assert sorted(samples(whole.ranks(TEST), 2)) == sorted([*TEST] * 3)
    for checkpoint, done in {"step=40": 40, "epoch=1": 2 * STEPS}.items():
        resumed = run(folder, f"python train_lightning.py checkpoints/{checkpoint}.ckpt")
        assert resumed.ranks(TRAIN) == [batches[done:] for batches in whole.ranks(TRAIN)]
        assert resumed.ranks_that_met() == [0, 1]
        assert losses(resumed)[-1] == losses(whole)[-1]


@pytest.mark.timeout(300)
def test_accelerate_ranks_share_a_server_and_resume_within_an_epoch(folder):
    whole = run(folder, f"{torchrun()} train_accelerate.py")
    assert_learns(whole)
    assert whole.private_servers() == [1, 1]
    assert whole.ranks_that_met() == [0, 1]
    assert_three_whole_epochs(whole.ranks())
    assert_scores_each_test_image_once(whole)
    resumed = run(folder, f"{torchrun()} train_accelerate.py checkpoints/step-40")
    assert resumed.ranks() == [batches[40:] for batches in whole.ranks()]
    assert losses(resumed) == losses(whole)[1:]


@pytest.mark.timeout(300)
def test_hugging_faces_trainer_resumes_within_an_epoch(folder):
    whole = run(folder, "python train_transformers.py")
    assert_learns(whole)
    assert_three_whole_epochs(whole.ranks())
    resumed = run(folder, "python train_transformers.py checkpoints/checkpoint-40")
    assert resumed.ranks() == [batches[40:] for batches in whole.ranks()]
    assert losses(resumed)[-1] == losses(whole)[-1]
