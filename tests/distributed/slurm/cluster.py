"""A real two-node SLURM cluster, in a network namespace that has only a loopback interface."""

import os
import shutil
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.commands import ROOT

# There is no accounting database, and submitit asks sacct whether a job has ended.
SACCT = "#!/bin/sh\necho 'JobID|State|NodeList'\nsqueue -h -r -t all -o '%i|%T|%N'\n"


def wait_until(condition, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s"
        time.sleep(0.5)
    return result


class Cluster:
    def __init__(self, directory, namespace_pid, cleanup):
        self.cleanup, self.nsenter_command = (
            cleanup,
            ["nsenter", f"--target={namespace_pid}", "--net"],
        )
        self.env = os.environ | {
            "SLURM_CONF": str(directory / "slurm.conf"),
            "PATH": f"{directory}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "MASTER_ADDR": "127.0.0.1",  # the nodes' names do not resolve
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start(self, *command, cwd=None, **env):
        """Start `command` in the namespace. It is terminated when the cluster stops."""
        process = subprocess.Popen(
            [*self.nsenter_command, *map(str, command)],
            env=self.env | env,
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.cleanup.callback(_terminate_process, process)
        return process

    def run(self, *command, cwd=None, **env):
        process = self.start(*command, cwd=cwd, **env)
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0, output
        return output.strip()

    def list_jobs(self):
        return self.run("squeue", "-h", "-o", "%i").split()

    def cancel_all_jobs(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.list_jobs())


@contextmanager
def start_cluster():
    tools = "unshare", "nsenter", "ip", "munged", "slurmctld", "slurmd", "sbatch"
    assert os.geteuid() == 0, "the test cluster needs root"
    assert all(map(shutil.which, tools)), "install slurmctld slurmd slurm-client munge iproute2"
    with ExitStack() as cleanup:
        # munged requires a world-accessible path, which pytest's directory is not.
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        _write_configuration(directory)
        network = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo up && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        namespace_process = subprocess.Popen(["unshare", "--net", "sh", "-c", network], **pipes)
        cleanup.callback(_terminate_process, namespace_process)
        assert namespace_process.stdout.readline() == b"up\n", "no network namespace"

        cluster = Cluster(directory, namespace_process.pid, cleanup)
        cluster.run("mungekey", "--create", f"--keyfile={directory}/munge.key")
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        cluster.start("munged", "--foreground", f"--socket={directory}/munge.sock", *files)
        wait_until((directory / "munge.sock").exists, 30)
        for daemon in ("slurmctld -c", "slurmd -N n1", "slurmd -N n2"):
            cluster.start("sh", "-c", f"exec {daemon} -D 2>/dev/null")  # each has its own log
        wait_until(lambda: cluster.run("sinfo", "-h", "-p", "low", "-o", "%D %t") == "2 idle", 60)
        yield cluster


def _write_configuration(directory):
    directory.chmod(0o755)
    for name in ("state", "n1", "n2"):
        (directory / name).mkdir()
    for name in ("gpu0", "gpu1"):  # dummy devices, so that jobs can request GPUs
        os.mknod(directory / name, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    template = Path(__file__).with_name("slurm.conf").read_text()
    (directory / "slurm.conf").write_text(template.replace("$D", str(directory)))
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-1]\n")
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "sacct").write_text(SACCT)
    (directory / "sacct").chmod(0o755)


def _terminate_process(process):
    if process.returncode is None:
        process.terminate()
        process.wait(60)
