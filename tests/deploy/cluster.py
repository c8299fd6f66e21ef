"""A real Slurm cluster on one machine: a controller, two GPU nodes and two CPU nodes.

Each host has its own network, name, mounts and process ids. The hosts share a bridge in the
controller's namespace and have no route, so no packet can leave them. Killing a host's first
process ends all that runs there, and the namespaces with it.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.daemons import wait_for

GPU_NODES, CPU_NODES = ["gpu1", "gpu2"], ["cpu1", "cpu2"]
ADDRESSES = {
    name: f"10.78.0.{number}" for number, name in enumerate(["head", *GPU_NODES, *CPU_NODES], 1)
}
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"]
PATIENCE = 150

# The nodes claim the cores and memory that the shipped scripts ask for. A requeued job waits for
# `cred_expire`, and only the backfill scheduler starts a job in two parts.
SLURM_CONF = """
ClusterName=h5feed
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={local}/slurmctld.pid
SlurmdPidFile={local}/slurmd.pid
SlurmdSpoolDir={local}/spool
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
ReturnToService=2
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=gpu[1-2] CPUs=32 RealMemory=131072 Gres=gpu:2
NodeName=cpu[1-2] CPUs=32 RealMemory=131072
PartitionName=gpu Nodes=gpu[1-2] Default=YES
PartitionName=cpu Nodes=cpu[1-2]
"""
# Slurm wants a device for each GPU, and takes any.
GRES_CONF = """
NodeName=gpu[1-2] Name=gpu File=/dev/null
NodeName=gpu[1-2] Name=gpu File=/dev/zero
"""


def unavailable(reason):
    """Skips the test, unless the caller has installed all that it needs and so expects a run."""
    (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)


class Cluster:
    """The hosts, which share `folder`. Each has a disk of its own at `local`."""

    def __init__(self, folder):
        self.folder, self.local = folder, folder / "local"
        self._hosts = {}
        self._env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.local),
            "TMPDIR": str(self.local),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        }

    def disk(self, host):
        """Where the test finds what that host has at `local`."""
        return self.folder / host

    def start(self):
        self.local.mkdir()
        conf = SLURM_CONF.format(folder=self.folder, local=self.local)
        (self.folder / "slurm.conf").write_text(conf)
        (self.folder / "gres.conf").write_text(GRES_CONF)
        names = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        (self.folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (self.folder / "munge.key").chmod(0o600)

        self._boot("head", "ip link add cable type bridge")
        self._spawn(
            "head",
            "munged --foreground --force --socket munge --key-file munge.key "
            "--pid-file munge.pid --seed-file munge.seed",
        )
        wait_for((self.folder / "munge").exists, PATIENCE)
        self._spawn("head", "slurmctld -D")
        for node in GPU_NODES + CPU_NODES:
            self._boot(node)
            self._spawn(node, "slurmd -D")
        self.wait_until_idle()

    def stop(self):
        for process in self._hosts.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                for first in psutil.Process(process.pid).children():
                    first.kill()
            process.communicate(timeout=PATIENCE)

    def _boot(self, host, setup=""):
        """Starts a shell as the host's first process, which runs the lines that it is sent."""
        self.disk(host).mkdir()
        namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
        with (self.disk(host) / "log").open("w") as log:
            self._hosts[host] = subprocess.Popen(
                ["unshare", *namespaces, "bash"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=self._env,
                text=True,
            )
        first = self._first_process(host)
        if host != "head":
            cable = f"{host} master cable up type veth peer name cable netns {first}"
            head = ["nsenter", f"--target={self._first_process('head')}", "--net"]
            subprocess.run([*head, "ip", "link", "add", *cable.split()], check=True)
        script = f"""
            {setup}
            echo {host} > /proc/sys/kernel/hostname
            mount --bind hosts /etc/hosts
            mount --bind {host} local
            ip address add {ADDRESSES[host]}/24 dev cable
            ip link set cable up
            ip link set lo up
        """
        self.run("sh", "-ec", script, host=host)

    def _first_process(self, host):
        [first] = wait_for(psutil.Process(self._hosts[host].pid).children, PATIENCE)
        # The host's /proc is mounted only by the time that the shell runs.
        wait_for(lambda: first.name() == "bash", PATIENCE)
        return first.pid

    def _spawn(self, host, line):
        print(line, "&", file=self._hosts[host].stdin, flush=True)

    def run(self, *command, host="head", cwd=None):
        """The output of a command on that host."""
        enter = ["nsenter", f"--target={self._first_process(host)}", "--net", "--uts", "--mount"]
        command = [*enter, "--pid", "env", f"--chdir={cwd or self.folder}", *map(str, command)]
        done = subprocess.run(
            command, env=self._env, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, f"{shlex.join(command)}: {done.stderr}"
        return done.stdout.strip()

    def job(self, number):
        """The keys that `scontrol` shows for a job, or for the first part of one."""
        line = self.run("scontrol", "--oneliner", "show", "job", number).splitlines()[0]
        return dict(word.split("=", 1) for word in line.split() if "=" in word)

    def programs(self, host):
        """The names of the processes that run on that host."""
        processes = psutil.Process(self._first_process(host)).children(recursive=True)
        names = set()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                names.add(process.name())
        return names

    def wait_until_idle(self):
        wait_for(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle", PATIENCE)


@contextlib.contextmanager
def slurm_cluster(folder):
    """A running `Cluster`. Skips the test where there can be none."""
    if os.geteuid():
        unavailable("a Slurm cluster in namespaces needs root")
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        unavailable(f"a Slurm cluster needs {', '.join(missing)}")
    probe = "unshare --net --uts --mount --pid --fork --mount-proc ip link add cable type bridge"
    if refusal := subprocess.run(probe.split(), capture_output=True, text=True).stderr:
        unavailable(f"namespaces with a bridge cannot be made here: {refusal.strip()}")
    cluster = Cluster(folder)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
