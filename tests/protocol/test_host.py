import os

import pytest

from h5feed_protocol.host import memory_allowance, usable_cores, usable_memory

INSTALLED = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
VERSION_1 = "4:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/job\n"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A host of 64 cores with these cgroup files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def root(membership, settings):
        files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in settings.items()}
        for name, text in {"proc/self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return root


@pytest.mark.parametrize(
    ("membership", "settings", "cores", "memory"),
    [
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": 1 << 28}, 3, 1 << 28),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, INSTALLED),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1, INSTALLED),
        ("0::/\n", {"cpu.max": "99900000 100000", "memory.max": 1 << 60}, 64, INSTALLED),
        ("0::/\n", {"memory.max": 1 << 28, "memory.high": 1 << 27}, 64, 1 << 27),
        (
            "0::/job/step\n",
            {
                "job/cpu.max": "400000 100000",
                "job/memory.max": 1 << 27,
                "job/step/cpu.max": "max 100000",
                "job/step/memory.max": 1 << 28,
                "other/memory.max": 1 << 20,
            },
            4,
            1 << 27,
        ),
        (
            VERSION_1,
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.cfs_quota_us": 100000,
                "cpu/job/cpu.cfs_period_us": 50000,
                "memory/job/memory.limit_in_bytes": 1 << 28,
            },
            2,
            1 << 28,
        ),
        (VERSION_1, {"memory/memory.limit_in_bytes": 1 << 28}, 64, 1 << 28),
    ],
    ids=[
        "container",
        "unlimited",
        "fraction",
        "above-host",
        "high",
        "parent",
        "v1",
        "v1-container",
    ],
)
def test_the_tightest_limit_counts(root, membership, settings, cores, memory):
    folder = root(membership, settings)
    assert (usable_cores(folder), usable_memory(folder)) == (cores, memory)


def test_without_cgroups_the_affinity_and_the_installed_memory_count(root, tmp_path):
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (64, INSTALLED)


@pytest.mark.parametrize(
    ("variables", "mebibytes", "name"),
    [
        ({"MEM_PER_NODE": "100"}, 100, "SLURM_MEM_PER_NODE"),
        ({"MEM_PER_CPU": "30", "CPUS_ON_NODE": "4"}, 120, "SLURM_MEM_PER_CPU"),
        ({"MEM_PER_GPU": "70", "GPUS_ON_NODE": "2"}, 140, "SLURM_MEM_PER_GPU"),
        ({"MEM_PER_NODE": "300"}, 256, "memory.high"),
        ({"MEM_PER_NODE": "0"}, 256, "memory.high"),
        ({"MEM_PER_CPU": "30", "CPUS_ON_NODE": "4(x2)"}, 256, "memory.high"),
    ],
)
def test_slurms_memory_counts_beside_a_cgroups(root, monkeypatch, variables, mebibytes, name):
    for key, value in variables.items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    folder = root("0::/\n", {"memory.high": 256 << 20})
    assert usable_memory(folder) == mebibytes << 20
    assert name in memory_allowance(folder).name
