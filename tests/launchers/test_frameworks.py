"""Our calls on groups that Lightning and Accelerate made."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.launchers

CHECK = """
import torch, dist_autograd, dist_collectives, dist_world
assert (dist_world.get_rank(), dist_world.get_world_size()) == (rank, 2)
x = torch.ones(rank + 1, requires_grad=True)
dist_autograd.all_gather(x).sum().backward()
assert dist_collectives.all_gather(x.grad).tolist() == [2, 2, 2]
assert theirs(torch.tensor(rank + 1.0)) == dist_collectives.all_reduce(rank + 1.0, "mean") == 1.5
print(f"rank {rank} agrees", flush=True)
"""
FABRIC = """
from lightning_fabric import Fabric
fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
rank, theirs = fabric.global_rank, fabric.all_reduce
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
rank, theirs = accelerator.process_index, lambda x: accelerator.reduce(x, "mean")
"""


@pytest.mark.parametrize(
    ("launcher", "set_up"),
    [([], FABRIC), (["-m", "dist_launch", "--nproc-per-node=2"], ACCELERATE)],
    ids=["lightning", "accelerate"],
)
def test_a_frameworks_group(launcher, set_up, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(set_up + CHECK)
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, script]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees") == 2
