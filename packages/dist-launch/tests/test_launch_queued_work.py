"""A rank that succeeds finishes its queued work before it exits, within the group's timeout."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from launch_helpers import alive, command_going_by, note_pid, noted_pids, run, wait_until, write

import dist_launch
from routes import needs_gpus

pytestmark = pytest.mark.versions


@pytest.fixture(autouse=True)
def only_the_exit_takes_turns(monkeypatch):
    monkeypatch.setenv("DIST_LAUNCH_WATCH", "0")


def rank_0_is_late(folder, device="cpu"):
    """By a minute, all of which rank 1 spends in its exit."""
    total = torch.tensor([1 + dist.get_rank()], device=device)
    if dist.get_rank() == 1:
        dist.all_reduce(total, async_op=True)
        note_pid(folder)
        return None
    dist_launch._clock.current.let_pass(60, *wait_until(lambda: noted_pids(folder)), step=30)
    dist.all_reduce(total)
    return total.item()


def test_under_spawn(tmp_path, clock):
    assert dist_launch.spawn(rank_0_is_late, (tmp_path,), nprocs=2, backend="gloo") == [3, None]


@needs_gpus(2)
def test_on_a_device(tmp_path, clock):
    assert dist_launch.spawn(rank_0_is_late, (tmp_path, "cuda"), nprocs=2) == [3, None]


SCRIPT = """
    import sys, torch, dist_launch
    from test_launch_queued_work import rank_0_is_late
    {}
        if total := rank_0_is_late(sys.argv[1]):
            print(total)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "joining",
    [
        "with dist_launch.init('gloo'):",
        "if dist_launch.init('gloo'):",
        "if not torch.distributed.init_process_group('gloo'):",
    ],
)
def test_under_the_command(joining, tmp_path, clock):
    script = write(tmp_path, "job.py", SCRIPT.format(joining))
    out, _ = run([*command_going_by(clock), "--nproc-per-node=2", script, tmp_path])
    assert out.splitlines()[-1] == "3"


def test_the_wait_ends_at_the_groups_timeout(tmp_path, clock):
    def body():
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1), async_op=True)
            note_pid(tmp_path)
            return
        (pid,) = wait_until(lambda: noted_pids(tmp_path))
        seconds = dist.default_pg_timeout // timedelta(seconds=1)
        clock.let_pass(seconds - 1, pid, step=seconds - 1)
        clock.advance(1)
        wait_until(lambda: not alive([pid]))

    dist_launch.spawn(body, nprocs=2, backend="gloo")
