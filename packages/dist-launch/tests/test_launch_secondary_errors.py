"""The first failure is the one reported, whatever carries its echo to the other ranks."""

import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from launch_helpers import (
    command_going_by,
    free_port,
    note_reports,
    run,
    wait_for_reports,
    wait_until,
    write,
)

import dist_collectives
import dist_rankzero
from dist_launch import spawn
from dist_launch._join.teardown import destroy_groups


def ours():
    dist_collectives.all_reduce(1)


def ours_twice():
    try:
        dist_collectives.all_reduce(1)
    finally:
        dist_collectives.barrier()


def wrapped():
    try:
        dist_collectives.all_reduce(1)
    except dist_collectives.GroupError as error:
        raise ValueError("the step failed") from error


def exits():
    try:
        dist_collectives.all_reduce(1)
    except dist_collectives.GroupError:
        sys.exit(1)


def our_timeout():
    dist_collectives.all_reduce(1, timeout=0.2)


def torchs_timeout():
    dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=0.2))


def going_first():
    with dist_rankzero.rank_zero_first(timeout=0.2):
        pass


def echo_first(wait, culprit, folder, clock):
    """The culprit's cleanup lasts until the supervisor has the other ranks' errors."""
    note_reports(folder)
    dist_collectives.barrier()
    dist.barrier()
    try:
        if dist.get_rank() == culprit:
            raise KeyError("the cause")
        wait()
    except KeyError:
        if wait in (ours, ours_twice, wrapped, exits):
            destroy_groups(failed=False, on_devices=False)
        wait_for_reports(folder, 2, clock)
        raise


@pytest.mark.versions
@pytest.mark.parametrize(
    "wait", [ours, ours_twice, wrapped, exits, our_timeout, torchs_timeout, going_first]
)
def test_an_echo_that_comes_first_is_passed_over(wait, tmp_path, clock):
    culprit = 0 if wait is going_first else 1
    with pytest.raises(KeyError, match="the cause") as caught:
        spawn(echo_first, (wait, culprit, tmp_path, clock), nprocs=3)
    assert caught.value.__cause__.rank == culprit


def bad_argument():
    dist_collectives.all_reduce(1, op="nonsense" if dist.get_rank() == 1 else "sum")


def barrier_in_finally():
    try:
        if dist.get_rank() == 1:
            raise KeyError("the cause")
        dist_collectives.all_reduce(1)
    finally:
        if dist.get_rank() == 1:
            dist_collectives.barrier()


def raises_while_first():
    with dist_rankzero.rank_zero_first():
        raise KeyError("the cause")


@pytest.mark.parametrize(
    ("body", "culprit", "text"),
    [
        (bad_argument, 1, "nonsense"),
        (barrier_in_finally, 1, "the cause"),
        (raises_while_first, 0, "the cause"),
    ],
)
def test_when_all_raise_together_the_rank_at_fault_is_named(body, culprit, text, tmp_path, clock):
    def culprit_last():
        note_reports(tmp_path)
        try:
            body()
        finally:
            if dist.get_rank() == culprit:
                wait_for_reports(tmp_path, 2, clock)

    with pytest.raises(Exception, match=r".") as caught:
        spawn(culprit_last, nprocs=3)
    assert caught.value.__cause__.rank == culprit
    assert text in str(caught.value.__cause__)


def test_a_timeout_is_reported_if_the_absent_rank_only_hangs(tmp_path, clock):
    def body():
        note_reports(tmp_path)
        dist_collectives.barrier()
        if dist.get_rank() == 1:
            wait_for_reports(tmp_path, 1, clock)
            clock.let_pass(4, os.getppid())
            threading.Event().wait()
        our_timeout()

    with pytest.raises(dist_collectives.CollectiveTimeout, match="waiting for rank 1") as caught:
        spawn(body, nprocs=2)
    stacks = str(caught.value.__cause__).partition("rank 1 had this stack")[2]
    assert "in body" in stacks
    assert "watcher.py" not in stacks


def test_a_node_reports_its_own_error_after_another_has_reported_the_echo(tmp_path):
    def body():
        dist_collectives.barrier()
        if dist.get_rank() == 0:
            our_timeout()
        try:
            raise KeyError("the cause")
        finally:
            wait_until((tmp_path / "node 0 has ended").exists)

    options = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port(), "timeout": 90}
    with ThreadPoolExecutor() as pool:
        nodes = [pool.submit(spawn, body, nprocs=1, node_rank=n, **options) for n in range(2)]
        assert isinstance(nodes[0].exception(), dist_collectives.CollectiveTimeout)
        (tmp_path / "node 0 has ended").touch()
        assert isinstance(nodes[1].exception(), KeyError)


@pytest.mark.slow
def test_the_command_waits_for_a_long_cleanup(tmp_path, clock):
    source = """
        import os, dist_collectives, dist_launch
        from dist_launch._clock import current as clock
        from launch_helpers import note_reports, wait_for_reports
        note_reports(".")
        try:
            with dist_launch.init() as job:
                dist_collectives.barrier()
                if job.world.rank == 1:
                    raise KeyError("the cause")
                dist_collectives.all_reduce(1)
        except KeyError:
            wait_for_reports(".", 2, clock)
            clock.let_pass(20, os.getppid())  # a rank that shows no sign of an error gets 3
            raise
    """
    command = [*command_going_by(clock), "--nproc-per-node=3", write(tmp_path, "a.py", source)]
    _, err = run(command, expected=1, cwd=tmp_path)
    assert re.search(r"(?s)the job failed\. Rank 1 raised.*KeyError: 'the cause'\n$", err)


def test_a_cleanup_that_never_ends_is_shown_beside_the_echo(tmp_path, clock):
    def body():
        note_reports(tmp_path)
        dist_collectives.barrier()
        if dist.get_rank() == 0:
            our_timeout()
        try:
            raise KeyError("the cause")
        finally:
            wait_for_reports(tmp_path, 1, clock)
            clock.let_pass(31, os.getppid())
            threading.Event().wait()

    with pytest.raises(dist_collectives.CollectiveTimeout) as caught:
        spawn(body, nprocs=2)
    assert re.search("(?s)Rank 1 was still handling this.*the cause", str(caught.value.__cause__))


def in_a_worker(_):
    raise RuntimeError("download failed: Connection reset by peer")


def loading():
    batches = iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_a_worker))
    try:
        next(batches)
    finally:
        batches._shutdown_workers()  # which hold this rank's connections too


def with_torchs_very_words():
    raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer: timed out")


@pytest.mark.parametrize("fail", [lambda: in_a_worker(0), loading, with_torchs_very_words])
def test_an_error_of_the_programs_own_is_the_cause_whatever_it_says(fail, tmp_path, clock):
    def body():
        note_reports(tmp_path)
        dist.barrier()
        if dist.get_rank() != 1:
            dist.all_reduce(torch.ones(1))
        try:
            fail()
        finally:
            destroy_groups(failed=False, on_devices=False)
            wait_for_reports(tmp_path, 1, clock)

    with pytest.raises(RuntimeError) as caught:
        spawn(body, nprocs=2)
    assert caught.value.__cause__.rank == 1
