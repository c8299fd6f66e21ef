"""What the unit and the manifests must say, for the systems that no test starts."""

import configparser
from pathlib import Path

import pytest
import yaml

DOCKER = Path(__file__).resolve().parents[2] / "docker"
GPU = "nvidia.com/gpu"


def test_the_unit_starts_once_the_network_is_up():
    """`After` only orders the two. Without `Wants`, nothing may start the target at all."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DOCKER / "h5feed.service")
    for key in ("Wants", "After"):
        assert "network-online.target" in unit["Unit"][key].split()


@pytest.mark.parametrize("name", ["daemonset.yaml", "job.yaml", "pool.yaml"])
def test_the_pods_that_belong_on_gpu_nodes_tolerate_their_taint(name):
    objects = yaml.safe_load_all((DOCKER / "kubernetes" / name).read_text())
    [workload] = [found for found in objects if found["kind"] in ("DaemonSet", "Job")]
    tolerations = workload["spec"]["template"]["spec"]["tolerations"]
    assert {"key": GPU, "operator": "Exists", "effect": "NoSchedule"} in tolerations
