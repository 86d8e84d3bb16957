"""Going first before any group exists, under real launchers."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from clusters import two_jobs_at_once
from hosts import ADDRESSES, two_hosts

pytestmark = pytest.mark.launchers

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
DIST_LAUNCH = [sys.executable, "-m", "dist_launch"]

FIRST = """
import os, pathlib, sys, tempfile
import dist_world
from dist_rankzero import rank_zero_broadcast, rank_zero_first

folder = pathlib.Path(rank_zero_broadcast(tempfile.mkdtemp)(dir=os.path.dirname(__file__)))
with rank_zero_first():
    if not (folder / "cache").exists():
        (folder / "cache").write_text(str(dist_world.get_rank()))
    os.write(1, f"> {folder.name} {(folder / 'cache').read_text()}\\n".encode())
"""


@pytest.fixture
def script(tmp_path):
    def write(source=FIRST):
        (tmp_path / "job.py").write_text(source)
        return str(tmp_path / "job.py")

    return write


def ranks_by_folder(output):
    """How many ranks used each run's folder, where all of them must have found rank 0's file."""
    lines = [line.split() for line in output.splitlines() if line.startswith("> ")]
    assert {writer for _, _, writer in lines} == {"0"}
    return [lines.count([">", name, "0"]) for name in {name for _, name, _ in lines}]


@pytest.mark.parametrize("launcher", ["mpirun", "hydra", "srun"])
def test_two_jobs_of_two_programs_on_one_host(slurm, script, launcher):
    program = shlex.join([sys.executable, script()])
    command = ["sh", "-ec", f"{program}; {program}; true"]
    output = two_jobs_at_once(slurm, launcher, 3, command, allocated=3)
    assert ranks_by_folder(output) == [3] * 4


def test_two_nodes_of_slurm_need_a_group(slurm, script):
    done = slurm.srun("-N2 -n3", [sys.executable, script()], check=False)
    assert done.stderr.count("Call dist_launch.init()") == 3


THEN_A_GROUP = """
assert "torch" not in sys.modules or "dist_launch" in sys.modules  # whose ranks are forked with it
with rank_zero_first(local=True):
    assert (dist_world.get_rank() in (0, 2)) == (dist_world.active_ranks() == {0, 2})
import dist_launch
with dist_launch.init():
    assert rank_zero_broadcast(dist_world.get_rank)() == 0
"""


@pytest.mark.parametrize("launcher", [TORCHRUN, DIST_LAUNCH], ids=["torchrun", "dist-launch"])
def test_two_hosts(launcher, script, tmp_path_factory):
    path = script(FIRST + THEN_A_GROUP)

    def node(host, number):
        flags = f"--nnodes=2 --node-rank={number} --nproc-per-node={2 - number}"
        flags += f" --master-addr={ADDRESSES['alpha']}"
        return host.run([*launcher, *flags.split(), path]).stdout

    with two_hosts(tmp_path_factory.mktemp("hosts")) as hosts, ThreadPoolExecutor() as pool:
        assert ranks_by_folder("".join(pool.map(node, hosts, (0, 1)))) == [3]


RESTART = """
import os, pathlib, sys, time
from dist_rankzero import rank_zero_broadcast

attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
read = pathlib.Path(__file__).with_name(f"read{attempt}")
# Rank 2 fails once rank 1 has the first attempt's message. In the second, rank 0 comes last.
if (attempt, rank) in ((0, 2), (1, 0)):
    while not read.exists():
        time.sleep(0.01)
    assert attempt
if (attempt, rank) == (1, 2):
    read.touch()
value = rank_zero_broadcast(lambda: attempt)()
read.touch()
os.write(1, f"{attempt} {value}\\n".encode() * attempt)
"""


def test_a_restart_reads_nothing_of_the_failed_attempt(network, script):
    flags = ["--nproc-per-node=3", "--max-restarts=1", "--monitor-interval=0.1"]
    assert network.run([*TORCHRUN, *flags, script(RESTART)]).stdout == "1 1\n" * 3


THEN_LIGHTNING = """
fabric = Fabric(accelerator="cpu", strategy="ddp", devices=3)
before = dist_world.get_rank()
fabric.launch()
assert (before, dist_world.get_local_rank()) == (fabric.global_rank,) * 2
assert rank_zero_broadcast(dist_world.get_world_size)() == 3
fabric.barrier()
"""


@pytest.mark.parametrize("pod", [{}, {"RANK": "0", "WORLD_SIZE": "1"}], ids=["plain", "pod"])
def test_lightnings_own_launcher(network, script, pod):
    path = script(f"from lightning_fabric import Fabric\n{FIRST}{THEN_LIGHTNING}")
    assert ranks_by_folder(network.run([sys.executable, path], env=pod).stdout) == [3]
