"""Real launchers on one machine, each inside a network namespace that nothing else can reach.

They need root and these Debian packages: slurmctld slurmd slurm-client openmpi-bin mpich iproute2.
"""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dist_world
from clocks import wait_until

Command = Sequence[str | os.PathLike[str]]

PACKAGES = "slurmctld slurmd slurm-client openmpi-bin mpich iproute2"
DEADLINE = 90.0

# SLURM's name look-ups fail unless some interface besides loopback has an IPv4 address.
_NETWORK = """
ip link set lo up
ip link add near type veth peer name far
ip address add 192.0.2.1/24 dev near
ip link set near up
ip link set far up
echo ready
exec cat
"""

_SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=16817
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16818 CPUs=4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=16819 CPUs=4
PartitionName=p Nodes=ALL Default=YES State=UP
"""


def require(*programs: str) -> None:
    """Fail, rather than skip, if a program is missing: a skipped launcher would look tested."""
    missing = [program for program in programs if shutil.which(program) is None]
    if missing:
        raise RuntimeError(
            f"{', '.join(missing)} not found. "
            f"Run: apt-get install --no-install-recommends {PACKAGES}"
        )


class Network:
    """Runs commands in a network namespace where the names n1 and n2 mean this machine."""

    def __init__(self, pid: int, env: Mapping[str, str]) -> None:
        self.pid = pid
        self.env = dict(env)

    def start(self, command: Command, env: Mapping[str, str] | None = None, **options):
        """A ``Popen`` in the namespace, leading a process group of its own."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wd={Path.cwd()}"]
        return subprocess.Popen(
            [*enter, *command],
            env={**self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
            **options,
        )

    def run(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        timeout: float = DEADLINE,
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Run to the end, with ``env`` added to an environment that no launcher has touched."""
        with self.start(command, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            finally:
                _stop(process)
        if check and process.returncode:
            raise AssertionError(f"{command} exited with {process.returncode}:\n{stdout}{stderr}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def mpirun(self, ranks: int, command: Command, **options) -> subprocess.CompletedProcess[str]:
        """Run under Open MPI."""
        require("mpirun.openmpi")
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        flags += ["--mca", "oob_tcp_if_include", "lo"]
        return self.run(["mpirun.openmpi", *flags, "-n", str(ranks), *command], **options)

    def hydra(self, ranks: int, command: Command, **options) -> subprocess.CompletedProcess[str]:
        """Run under MPICH's launcher."""
        require("mpiexec.hydra")
        return self.run(["mpiexec.hydra", "-n", str(ranks), *command], **options)


_FINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"}


class Slurm(Network):
    """A cluster of the nodes n1 and n2, with four CPUs each."""

    def __init__(self, network: Network, folder: Path) -> None:
        super().__init__(network.pid, {**network.env, "SLURM_CONF": str(folder / "slurm.conf")})
        self.folder = folder

    def srun(self, flags: str, command: Command, **options) -> subprocess.CompletedProcess[str]:
        """Run one step, as in ``srun("-N2 -n3", [...])``."""
        return self.run(["srun", *flags.split(), *command], **options)

    def sbatch(self, flags: str, script: str, timeout: float = DEADLINE) -> str:
        """Run a shell script as a batch job, and return its standard output."""
        out, err = self.folder / "batch.out", self.folder / "batch.err"
        files = [f"--output={out}", f"--error={err}", "--open-mode=truncate"]
        command = ["sbatch", "--parsable", *files, *flags.split(), "--wrap", f"set -e\n{script}"]
        if self.final_state(self.run(command).stdout.strip(), timeout) != "COMPLETED":
            raise AssertionError(f"The batch job failed:\n{err.read_text()}")
        return out.read_text()

    def final_state(self, job: str, timeout: float = DEADLINE) -> str:
        """Wait for a job to end. sbatch --wait would look only after 2, 10 and 42 s."""
        query = ["squeue", "--noheader", "--states=all", "--format=%T", "--job", job]

        def ended() -> str | None:
            time.sleep(0.2)
            state = self.run(query).stdout.strip()
            # A live job has more states than RUNNING, such as SIGNALING while it gets a signal.
            return state if state in _FINAL_STATES else None

        return wait_until(ended, timeout)


@contextmanager
def private_network(folder: Path) -> Iterator[Network]:
    """A new network namespace, with its own /etc/hosts kept in ``folder``."""
    require("unshare", "nsenter", "ip")
    hosts = folder / "hosts"
    hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()} {_short_name()} n1 n2\n")
    script = f'mount --bind "$0" /etc/hosts{_NETWORK}'
    # The namespace lasts as long as its holder, which ends when its input does.
    holder = ["unshare", "--net", "--mount", "sh", "-ec", script, hosts]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if process.stdout.readline() != b"ready\n":
            raise RuntimeError("No network namespace could be made. Run these tests as root.")
        outer = dist_world.launcher_variables()
        env = {
            name: value
            for name, value in os.environ.items()
            if name not in outer and not name.startswith("SLURM_")
        }
        yield Network(process.pid, {**env, "OMP_NUM_THREADS": "1"})


@contextmanager
def slurm_cluster(network: Network, folder: Path) -> Iterator[Slurm]:
    """Start SLURM's daemons. They have no authentication, hence the private network."""
    require("slurmctld", "slurmd", "srun", "sbatch", "sinfo", "scancel")
    for name in ("state", "n1", "n2"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(_SLURM_CONF.format(host=_short_name(), folder=folder))
    slurm, log = Slurm(network, folder), folder / "daemons.log"
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        for daemon in ("slurmctld -D", "slurmd -D -N n1", "slurmd -D -N n2"):
            stack.callback(_stop, slurm.start(daemon.split(), stdout=output, stderr=output))
        if not _eventually(slurm, "sinfo --noheader --Node --format=%t", ["idle", "idle"]):
            raise RuntimeError(f"SLURM's nodes did not come up:\n{log.read_text()}")
        try:
            yield slurm
        finally:  # a failed test's tasks would outlive the daemons
            slurm.run(["scancel", "--user=root", "--signal=KILL", "--full"], check=False)
            _eventually(slurm, "squeue --noheader", [])


def _eventually(slurm: Slurm, query: str, answer: list[str]) -> bool:
    deadline = time.monotonic() + 45
    while slurm.run(query.split(), check=False).stdout.split() != answer:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _short_name() -> str:
    return socket.gethostname().partition(".")[0]


def _stop(process: subprocess.Popen[str]) -> None:
    """SIGTERM comes first, since only the launcher knows where its ranks are."""
    for signum in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signum)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)


def two_jobs_at_once(slurm, launcher, ranks, command, allocated):
    """Their output. Under srun they are two steps of one job, which has `allocated` tasks."""
    if launcher == "srun":
        step = shlex.join(["srun", "--overlap", f"-n{ranks}", *command])
        return slurm.sbatch(f"-N1 -n{allocated}", f"{step} &\n{step}\nwait $!")
    with ThreadPoolExecutor() as pool:
        jobs = pool.map(getattr(slurm, launcher), (ranks, ranks), (command, command))
    return "".join(job.stdout for job in jobs)
