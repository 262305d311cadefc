"""Real launchers and hosts on this machine: Open MPI, a small Slurm cluster, and two network namespaces."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest

import commlayer
from commlayer.jobs.mpiexec import DEFAULT_VARIABLES
from commlayer.testing import RankPool
from commlayer.testing.pool import _serve
from tests.support.programs import COMMLAYER, ROOT, eventually, finished, free_port, is_running, run, started

OPEN_MPI = ROOT / ".venv-openmpi"

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ReturnToService=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
AuthInfo=cred_expire=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=30
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def require_root(*tools, packages):
    if os.geteuid() != 0:
        pytest.skip(f"{tools[0]} needs root here")
    if not all(map(shutil.which, tools)):
        pytest.skip(f"{tools[0]} is not installed. To add it: apt-get install {packages}")


def open_mpi_variables(*, its_library=True):
    """Without ``its_library``, mpi4py stays on MPICH."""
    if not (OPEN_MPI / ".ready").exists():
        pytest.skip("Open MPI is not set up. To add it: make openmpi")
    variables = DEFAULT_VARIABLES | {"PRTE_MCA_if_include": "lo", "OMPI_MCA_btl": "self,sm"}
    if its_library:
        variables |= {"MPI4PY_LIBMPI": f"{OPEN_MPI}/lib/libmpi.so.40", "LD_LIBRARY_PATH": f"{OPEN_MPI}/lib"}
    return variables


def open_mpi(nprocs, *, its_library=True):
    """Return the words that go before a script."""
    words = [f"{name}={value}" for name, value in open_mpi_variables(its_library=its_library).items()]
    return ["env", *words, OPEN_MPI / "bin" / "mpiexec", "-n", nprocs, sys.executable]


@contextlib.contextmanager
def slurm(nodes=1):
    """Yield the variables under which Slurm's commands find the cluster. Without them they would search the DNS."""
    require_root("slurmd", "slurmctld", "srun", packages="slurmctld slurmd slurm-client")
    with tempfile.TemporaryDirectory() as folder:
        env = {"SLURM_CONF": f"{folder}/slurm.conf"}
        # The ranks meet at the name that sorts first. Slurm takes a "localhost" that is listed first for any node.
        names = ["second", "localhost"][-nodes:]
        lines = [f"NodeName={name} NodeAddr=127.0.0.1 Port={free_port()} CPUs=4" for name in names]
        Path(env["SLURM_CONF"]).write_text(SLURM_CONF.format(folder=folder, port=free_port(), nodes="\n".join(lines)))
        quiet = ("sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh")
        with contextlib.ExitStack() as daemons:
            daemons.enter_context(started(*quiet, "slurmctld", "-D", env=env))
            for name in names:
                Path(folder, name).mkdir()
                daemons.enter_context(started(*quiet, "slurmd", "-D", "-N", name, env=env))
            assert eventually(lambda: run("sinfo", "-h", "-o", "%t", env=env).stdout.strip() == "idle")
            yield env


class Hosts:
    """Two namespaces that reach each other and nothing else. Each has a name that resolves nowhere."""

    addresses = ("10.213.0.1", "10.213.0.2")

    def __init__(self, folder):
        self.names = [f"commlayer-{os.getpid()}-{index}" for index in range(2)]
        #: Stands in for ssh.
        self.remote_shell = folder / "ssh"
        self.remote_shell.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
            f'[ "$1" = {self.addresses[0]} ] && host={self.names[0]} || host={self.names[1]}\n'
            'shift\nexec ip netns exec $host unshare --uts --ipc sh -c "hostname $host; $*"\n'
        )
        self.remote_shell.chmod(0o755)
        #: The variables under which MPICH uses that shell and the wire. The two hosts do share memory.
        self.for_mpiexec = {
            "HYDRA_LAUNCHER": "ssh",
            "HYDRA_LAUNCHER_EXEC": str(self.remote_shell),
            "HYDRA_IFACE": "wire",
        }
        self.for_mpiexec |= {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}

    def on(self, index):
        """Return the words that go before a command."""
        named = ("unshare", "--uts", "sh", "-c", f'hostname {self.names[index]}; exec "$@"', "sh")
        return ["ip", "netns", "exec", self.names[index], *named]

    def ip(self, index, *words):
        subprocess.run(["ip", "-n", self.names[index], *words], check=True)

    def limit_to_a_gigabit(self):
        limit = ("tbf", "rate", "1gbit", "burst", "256kb", "latency", "100ms")
        for name in self.names:
            subprocess.run(["tc", "-n", name, "qdisc", "add", "dev", "wire", "root", *limit], check=True)

    @contextlib.contextmanager
    def ranks(self, layout, backend, *command):
        """Run ``python *command`` with rank ``r`` on host ``layout[r]``, and yield the processes."""
        env = {"COMMLAYER_BACKEND": backend, "OMP_NUM_THREADS": "1"}
        with contextlib.ExitStack() as stack:
            if backend.endswith("mpi"):
                hostfile = self.remote_shell.with_name("layout")
                hostfile.write_text("".join(f"{self.addresses[host]}:1\n" for host in layout))
                words = (*self.on(0), *COMMLAYER, "run", "-n", len(layout), "--hostfile", hostfile, *command)
                yield [stack.enter_context(started(*words, env=env | self.for_mpiexec, cwd=ROOT))]
                return
            env |= {"WORLD_SIZE": str(len(layout)), "MASTER_ADDR": self.addresses[layout[0]], "MASTER_PORT": "29500"}
            yield [
                stack.enter_context(
                    started(*self.on(host), sys.executable, *command, env=env | {"RANK": str(rank)}, cwd=ROOT)
                )
                for rank, host in enumerate(layout)
            ]

    @contextlib.contextmanager
    def launchers(self, backend, *arguments, ranks_on_each=1, env=None, **options):
        """Start ``commlayer run *arguments`` for both hosts, and yield the launchers. MPI needs only one."""
        command = (*COMMLAYER, "run", "--backend", backend)
        if backend.endswith("mpi"):
            hostfile = self.remote_shell.with_name("my hosts")
            hostfile.write_text("# Both.\n" + "".join(f"{address}:{ranks_on_each}\n" for address in self.addresses))
            flags = [("-n", 2 * ranks_on_each, "--hostfile", hostfile)]
        else:
            place = ("-n", ranks_on_each, "--nnodes", 2, "--master-addr", self.addresses[0], "--node-rank")
            flags = [(*place, index) for index in range(2)]
        options["env"] = self.for_mpiexec | (env or {})
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(started(*self.on(index), *command, *each, *arguments, **options))
                for index, each in enumerate(flags)
            ]

    def processes(self):
        """Return the command lines of all that run on the two hosts."""
        listed = (run("ip", "netns", "pids", name).stdout.split() for name in self.names)
        return [run("ps", "-o", "args=", "-p", pid).stdout for pids in listed for pid in pids if is_running(pid)]

    def cut(self):
        """Packets vanish, as behind a dead switch."""
        for index in range(2):
            self.ip(index, "neighbour", "replace", self.addresses[1 - index], "lladdr", "02:0:0:0:0:9", "dev", "wire")


@contextlib.contextmanager
def two_hosts(folder):
    require_root("ip", "unshare", packages="iproute2")
    hosts = Hosts(folder)
    with contextlib.ExitStack() as stack:
        for name in hosts.names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        hosts.ip(0, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", hosts.names[1])
        for index, address in enumerate(hosts.addresses):
            hosts.ip(index, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                hosts.ip(index, "link", "set", device, "up")
        yield hosts


def bytes_sent(comm, call):
    """Return what this rank's host sends over the wire, headers included, while all ranks make ``call``."""
    comm.barrier()  # The host's other ranks may still be sending an earlier call's data.
    before = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
    comm.barrier()
    call()
    comm.barrier()
    after = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
    comm.barrier()  # Or they may already be sending a later call's.
    return after - before


class PoolOnHosts(RankPool):
    """Rank ``r`` runs on host ``layout[r]``."""

    def __init__(self, hosts, layout, backend):
        super().__init__(len(layout), backend=backend)
        self._hosts, self._layout, self._processes = hosts, layout, contextlib.ExitStack()

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/pool")
            listener.listen()
            listener.settimeout(120)
            command = ("-m", __name__, f"{folder}/pool")
            self._job = self._processes.enter_context(
                self._hosts.ranks(self._layout, self.settings["backend"], *command)
            )
            for _ in self._layout:
                connection = Connection(listener.accept()[0].detach())
                self._ranks[connection] = connection.recv()

    def _end(self, *, politely):
        processes, self._job = self._job or [], None
        while self._ranks:
            self._ranks.popitem()[0].close()
        with self._processes:
            for done in map(finished, processes if politely else []):
                assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    with commlayer.init() as comm:
        _serve(comm, sys.argv[1])
