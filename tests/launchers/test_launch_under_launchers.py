"""dist_launch on two hosts, and under real SLURM and MPI."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import clusters
from clusters import two_jobs_at_once
from hosts import two_hosts

pytestmark = pytest.mark.launchers

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"
TRAIN = [EXAMPLE, "--steps=20", "--float64", "--out"]

SPAWN_EXAMPLE = f"""
import pathlib, sys, torch, dist_launch
sys.path.insert(0, {str(EXAMPLE.parent)!r})
from train_digits import train

node, out = int(sys.argv[1]), pathlib.Path(sys.argv[2])
place = dict(nnodes=2, node_rank=node, master_addr="alpha")
dist_launch.spawn(train, (20, out, torch.float64), nprocs=1 + node, **place)
"""

SUM = """
import os, torch, dist_launch
with dist_launch.init() as job:
    total = torch.tensor(2 ** job.world.rank)
    torch.distributed.all_reduce(total, group=torch.distributed.new_group())
    os.write(1, f"{total}\\n".encode())
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def assert_same_as_one_process(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    network.run([sys.executable, *TRAIN, folder, "--nprocs=1"])

    def check(out):
        trained, alone = (torch.load(path / "checkpoint.pt")["model"] for path in (out, folder))
        assert alone
        torch.testing.assert_close(trained, alone, rtol=0, atol=1e-9)

    return check


def on_both(hosts, command, env=lambda node: None):
    """Run ``command(node)`` on each host at once, and return what each printed."""
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(host.run, command(n), env=env(n)) for n, host in enumerate(hosts)]
    return [run.result().stdout for run in runs]


def dist_launch(node, nprocs):
    flags = f"--nnodes=2 --node-rank={node} --master-addr=alpha --nproc-per-node={nprocs}"
    return [sys.executable, "-m", "dist_launch", *flags.split()]


def test_spawn_trains_the_example_on_two_hosts(hosts, assert_same_as_one_process, tmp_path):
    on_both(hosts, lambda node: [sys.executable, "-c", SPAWN_EXAMPLE, str(node), tmp_path])
    assert_same_as_one_process(tmp_path)


def test_the_command_trains_the_example_on_two_hosts(hosts, assert_same_as_one_process, tmp_path):
    on_both(hosts, lambda node: [*dist_launch(node, 2 - node), *TRAIN, tmp_path])
    assert_same_as_one_process(tmp_path)


def test_init_finds_the_interface_without_our_launcher(hosts):
    def env(node):
        return {"RANK": str(node), "WORLD_SIZE": "2", "MASTER_ADDR": "alpha"}

    assert on_both(hosts, lambda _: [sys.executable, "-c", SUM], env) == ["3\n", "3\n"]


WAIT = """
import os, pathlib, sys, time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
pathlib.Path(sys.argv[1], f"{dist.get_rank()} {os.getpid()}").touch()
time.sleep(600)
"""


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_one_hosts_rank_ends_both_hosts(victim, hosts, tmp_path):
    script = tmp_path / "wait.py"
    script.write_text(WAIT)
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(host.running([*dist_launch(node, 1), script, tmp_path]))
            for node, host in enumerate(hosts)
        ]
        deadline = time.monotonic() + clusters.DEADLINE
        while len(marks := sorted(tmp_path.glob("? *"))) < 2:
            assert time.monotonic() < deadline
            assert [node.poll() for node in nodes] == [None, None], nodes[0].stdout.read()
            time.sleep(0.05)
        pids = [int(mark.name.split()[1]) for mark in marks]
        os.kill(pids[victim], signal.SIGKILL)
        for node in nodes:
            output, _ = node.communicate(timeout=clusters.DEADLINE)
            assert f"Rank {victim} was killed by SIGKILL" in output
            assert node.returncode == 137
    assert [pid for pid in pids if Path(f"/proc/{pid}").exists()] == []


def test_the_example_under_srun(slurm, assert_same_as_one_process, tmp_path):
    slurm.srun("-N2 -n3", [sys.executable, *TRAIN, tmp_path])
    assert_same_as_one_process(tmp_path)


def test_the_example_under_mpirun(network, assert_same_as_one_process, tmp_path):
    network.mpirun(3, [sys.executable, *TRAIN, tmp_path])
    assert_same_as_one_process(tmp_path)


@pytest.mark.parametrize("rank", ["$PMI_RANK", "0"])
def test_init_behind_a_wrapper_that_exports_torchruns_variables(network, rank):
    wrapper = f'export RANK={rank} WORLD_SIZE=3 NODE_RANK=0 MASTER_ADDR=n1; "$@"; exit $?'
    assert (
        network.hydra(3, ["sh", "-c", wrapper, "-", sys.executable, "-c", SUM]).stdout == "7\n" * 3
    )


EXPORTS = """
import os, subprocess, sys, torch.distributed as dist, dist_launch, dist_world

def place():
    return dist_world.get_rank(), dist_world.get_world_size(), dist_world.get_local_rank()

before, outside = dict(os.environ), dist_world.get_world_info()
with dist_launch.init() as job:
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE".split()
    line = " ".join(os.environ[name] for name in names)
    inside = dist_world.get_world_info()
    assert inside == job.world
    assert all(value in (None, vars(inside)[name]) for name, value in vars(outside).items())
    child = [sys.executable, "-c", "import dist_world; print(dist_world.get_world_info())"]
    assert subprocess.check_output(child, text=True).strip() == str(inside)
    store = next(dist.rendezvous("env://"))[0]  # as another library would meet
    store.set(str(inside.rank), "here")
    store.wait(["0", "1", "2"])
    if inside.rank == 1:
        assert dist_launch.spawn(place, nprocs=2) == [(0, 2, 0), (1, 2, 1)]
    dist.barrier()
assert os.environ == before
os.write(1, f"{line}\\n".encode())
"""


@pytest.mark.parametrize("launcher", ["mpirun", "hydra", "srun"])
def test_init_exports_torchruns_variables(launcher, slurm):
    job = getattr(slurm, launcher)(
        "-N2 -n3" if launcher == "srun" else 3, [sys.executable, "-c", EXPORTS]
    )
    on_one = [f"{rank} 3 {rank} 3 0 1" for rank in range(3)]
    on_two = ["0 3 0 2 0 2", "1 3 1 2 0 2", "2 3 0 1 1 2"]
    assert sorted(job.stdout.splitlines()) == (on_two if launcher == "srun" else on_one)


@pytest.mark.parametrize("launcher", ["mpirun", "hydra", "srun"])
def test_two_jobs_at_once_on_one_host(launcher, slurm, tmp_path):
    # Each rank sits in a shell of its own, and waits until both jobs have started.
    gate = f"touch {tmp_path}/$$; until [ $(ls {tmp_path} | wc -l) = 4 ]; do sleep 0.05; done"
    command = ["sh", "-c", f'{gate}; "$@"; exit $?', "-", sys.executable, "-c", SUM]

    output = two_jobs_at_once(slurm, launcher, 2, command, allocated=4)
    assert output == "3\n" * 4
