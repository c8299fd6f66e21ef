"""What the frameworks get on two ranks that share a server. two_ranks.py runs the cases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.daemons import free_port

pytestmark = pytest.mark.timeout(600)
FRAMEWORKS = ["under_keras", "under_lightning", "under_accelerate", "under_the_trainer"]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with h5py.File(folder / "numbered.h5", "w") as file:
        file["index"] = np.arange(50)
        file["x"] = file["y"] = np.arange(50, dtype="f4")[:, None]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {free_port()}"
    command = [sys.executable, *launcher.split(), "--master-addr", "127.0.0.1"]
    command += [Path(__file__).with_name("two_ranks.py"), folder / "numbered.h5", folder]
    env = os.environ | {"KERAS_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": ""}
    env.pop("H5FEED_LAUNCH", None)
    with subprocess.Popen(command, cwd=folder, env=env) as launch:
        try:
            assert launch.wait() == 0
        finally:
            launch.terminate()  # torchrun passes it on to its ranks.
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("stage", "count"), [("trained", 50), ("validated", 49)])
def test_two_epochs_give_each_sample_twice_and_raise_no_alarm(reports, framework, stage, count):
    seen = [sample for report in reports for sample in report[framework][stage]]
    assert sorted(seen) == sorted([*range(count)] * 2)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_seed_for_each_rank_is_refused_on_both(reports, framework):
    for rank, report in enumerate(reports):
        assert f"rank {rank} shuffles with seed {42 + rank}" in report[framework]["error"]


@pytest.mark.parametrize("case", ["50", "49", "48", "47", "1", "49 singly", "49 with meta"])
def test_gathering_gives_each_sample_once_and_in_order(reports, case):
    samples = list(range(int(case.split()[0])))
    wanted = dict.fromkeys(["gather_for_metrics", "evaluate", "predict"], samples)
    assert [report["evaluations"][case] for report in reports] == [wanted] * 2


def test_gathering_drops_nothing_where_each_rank_has_a_whole_pass(reports):
    assert sorted(reports[0]["unsplit"]) == sorted([*range(50)] * 2)


def test_an_evaluation_that_ends_or_is_left_does_not_disturb_accumulation(reports):
    for report in reports:
        assert report["shuffled"] == [[3, 6]] * 4
        assert report["unshuffled"] == [[3, 6, 7]] * 4
