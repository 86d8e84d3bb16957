"""`init`, given the variables of each launcher. tests/launchers has the real launchers."""

import os
import pickle
import socket
import sys
import tempfile
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from launch_helpers import finish, free_port, listening, run, started, total, write

import dist_world
from dist_launch import LaunchError, LaunchTimeout, init, spawn
from dist_launch._join.rendezvous import host_store
from dist_launch._join.teardown import destroy_groups
from dist_launch._torch_private import default_timeout
from leaving import destroy_all_groups


def forget_the_launch():
    """Leave this rank with no group and no launcher. Returns the rank that it had."""
    rank = dist.get_rank()
    dist.barrier()
    destroy_all_groups()
    for name in [*dist_world.launcher_variables(), *os.environ]:
        if name in dist_world.launcher_variables() or "ELASTIC" in name or "IFNAME" in name:
            os.environ.pop(name, None)
    return rank


def pretend(**variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def open_mpi(rank, size, job):
    pretend(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_SIZE=size, PMIX_NAMESPACE=job)
    pretend(OMPI_COMM_WORLD_LOCAL_RANK=rank, OMPI_COMM_WORLD_LOCAL_SIZE=size)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("left_over", [{}, {"RANK": 0, "MASTER_ADDR": "elsewhere.invalid"}])
def test_torchruns_variables_last_as_long_as_the_group(left_over, tmp_path):
    rank = forget_the_launch()
    open_mpi(rank, 3, tmp_path)
    pretend(**left_over)
    before = dict(os.environ)
    init("gloo")
    dist.barrier()
    destroy_groups(failed=False, on_devices=False)  # behind init's back
    with init("gloo") as job:
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE"
        assert [int(os.environ[name]) for name in names.split()] == [rank, 3, rank, 3, 0, 1]
        port = int(os.environ["MASTER_PORT"])
        world = dist_world.WorldInfo(rank, 3, rank, 3, 0, 1, "127.0.0.1", port, "openmpi")
        assert job.world == dist_world.get_world_info() == dist_world.detect(os.environ) == world
        store, *place = next(dist.rendezvous("env://", timeout=timedelta(seconds=60)))
        store.set(f"from {rank}", str(rank))
        assert (place, int(store.get(f"from {(rank + 1) % 3}"))) == ([rank, 3], (rank + 1) % 3)
        dist.barrier()
    assert os.environ == before


@pytest.mark.ranks(1)
def test_a_plain_process_is_a_world_of_one():
    forget_the_launch()
    before = dict(os.environ)
    with init("gloo") as job:
        assert (job.world, job.device) == (dist_world.detect({}), torch.device("cpu"))
        with init() as again:
            assert again == job
        assert total(5) == 5
    assert not dist.is_initialized()
    assert os.environ == before


@pytest.mark.ranks(3)
def test_somebody_elses_group_is_left_alone():
    dist.barrier()
    destroy_all_groups()
    with init():
        dist.barrier()
        destroy_all_groups()
        dist.init_process_group("gloo")
    with init("gloo") as job:
        assert (job.world.rank, job.world.world_size) == (dist.get_rank(), 3)
    with pytest.raises(KeyError), init():
        raise KeyError
    with pytest.raises(LaunchError, match="found a live group"):
        init("nccl")
    assert total(job.world.rank) == 3


@pytest.mark.ranks(5)
def test_two_jobs_on_one_host_need_no_settings(tmp_path):
    pretend(TMPDIR=tmp_path)
    rank = forget_the_launch()
    member, size = (rank, 2) if rank < 2 else (rank - 2, 3)
    open_mpi(member, size, f"job{size}")
    for _ in range(2):
        with init("gloo") as job:
            assert (job.world.rank, job.world.launcher) == (member, "openmpi")
            assert total(2**rank) == {2: 3, 3: 28}[size]
            assert listening(psutil.Process()) == {"127.0.0.1"}


def test_the_port_file_is_removed(tmp_path):
    def body():
        rank = forget_the_launch()
        pretend(PMI_RANK=rank, PMI_SIZE=3, MPI_LOCALRANKID=rank, MPI_LOCALNRANKS=3)
        with init() as job:
            return job.world.launcher, total(rank)

    assert spawn(body, nprocs=3, env={"TMPDIR": str(tmp_path)}) == [("mpich", 3)] * 3
    (folder,) = tmp_path.iterdir()
    assert (folder.stat().st_mode & 0o777, list(folder.iterdir())) == (0o700, [])


@pytest.mark.ranks(1)
def test_a_directory_that_others_can_write_to_is_refused(tmp_path):
    forget_the_launch()
    open_mpi(0, 2, "job")
    pretend(TMPDIR=tmp_path)
    folder = tmp_path / f"dist-launch-{os.getuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.raises(LaunchError, match="only you can write to"):
        init()


@pytest.mark.ranks(3)
def test_an_explicit_master_serves_a_launcher_that_names_none():
    chosen = torch.tensor(free_port())
    dist.broadcast(chosen, 0)
    rank = forget_the_launch()
    pretend(PMI_RANK=rank, PMI_SIZE=3)
    with pytest.raises(LaunchError, match="Set MASTER_ADDR"):
        init()
    pretend(MASTER_ADDR="localhost", MASTER_PORT=chosen.item())
    with init():
        assert total(rank) == 3
        assert listening(psutil.Process()) == {"127.0.0.1"}


@pytest.mark.versions
@pytest.mark.ranks(2)
def test_a_store_that_torch_has_opened_on_the_port_is_shared():
    port = torch.tensor(free_port())
    dist.broadcast(port, 0)
    rank = forget_the_launch()
    pretend(RANK=rank, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port.item())
    listener = None if rank else socket.create_server(("127.0.0.1", port.item()))
    store = host_store(listener, "127.0.0.1") if listener else None
    with init():
        assert total(rank + 1) == 3
    del store


@pytest.mark.versions
@pytest.mark.ranks(1)
@pytest.mark.parametrize(("rank", "awaited"), [(0, "rank 1, 2 of 3"), (1, "the master")])
def test_a_timeout_says_who_is_missing(rank, awaited):
    forget_the_launch()
    pretend(RANK=rank, WORLD_SIZE=3, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    with pytest.raises(LaunchTimeout, match=f"waiting for {awaited}"):
        init(timeout=0.2)
    assert not dist.is_initialized()


@pytest.mark.versions
@pytest.mark.ranks(2)
def test_a_timeout_of_torchs_is_a_timeout_error_and_keeps_its_class():
    rank = dist.get_rank()
    dist.barrier()
    destroy_all_groups()
    if rank == 1:  # meets rank 0, and then makes no group
        broken = mock.patch.object(dist, "init_process_group", side_effect=KeyError)
        with broken, pytest.raises(KeyError):
            init("gloo")
        return
    make_group = dist.init_process_group

    def hastily(*arguments, store, **options):  # init's own timeout would bound the meeting too
        store.set_timeout(brief := timedelta(seconds=0.2))
        make_group(*arguments, store=store, **options | {"timeout": brief})

    hasty = mock.patch.object(dist, "init_process_group", hastily)
    with hasty, pytest.raises(TimeoutError) as caught:
        init("gloo")
    original = caught.value.__cause__
    assert not isinstance(original, LaunchError)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, LaunchTimeout)
        assert isinstance(error, type(original))
        assert str(error) == str(original)


@pytest.mark.parametrize(
    ("kind", "message", "is_timeout"),
    [
        (dist.DistNetworkError, "The client socket has timed out after 300000ms", True),
        (RuntimeError, "Socket Timeout", True),
        (dist.DistNetworkError, "Connection reset by peer\nframe #0: wait(timeout)", False),
    ],
)
def test_torchs_errors_at_the_rendezvous_reach_the_caller_of_spawn(kind, message, is_timeout):
    def body():
        destroy_all_groups()
        with mock.patch.object(dist, "PrefixStore", side_effect=kind(message)):
            init()

    with pytest.raises(kind) as caught:
        spawn(body, nprocs=1)
    assert (str(caught.value), isinstance(caught.value, TimeoutError)) == (message, is_timeout)


@pytest.mark.versions
@pytest.mark.ranks(2)
def test_the_timeout_binds_collectives():
    dist.barrier()
    destroy_all_groups()
    init(timeout=timedelta(seconds=77))
    assert default_timeout() == 77


@pytest.mark.parametrize(("timeout", "kind"), [(0, ValueError), (-1, ValueError), ("1", TypeError)])
def test_a_bad_timeout_is_refused(timeout, kind):
    with pytest.raises(kind, match="timeout="):
        init(timeout=timeout)


@pytest.mark.versions
@pytest.mark.ranks(2)
def test_leaving_closes_the_connections_and_frees_the_threads():
    dist.barrier()
    destroy_all_groups()
    counts = []
    for _ in range(4):
        with init("gloo"):
            dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1]))
        counts.append(psutil.Process().num_fds())
    assert counts[3] == counts[1]


QUEUED = """
import sys, time, torch, dist_launch

def work(job):
    if job.world.rank == 1:
        time.sleep(600)
    torch.distributed.all_reduce(torch.ones(1), async_op=True)
    raise KeyError("with a call queued")

if sys.argv[1] == "bare":
    work(dist_launch.init())
with dist_launch.init() as job:
    work(job)
"""


@pytest.mark.slow
@pytest.mark.parametrize("style", ["bare", "with"])
def test_a_failing_script_with_a_call_queued_exits_before_its_peer(style, tmp_path):
    script = write(tmp_path, "queued.py", QUEUED)
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(started([sys.executable, script, style], {**job, "RANK": rank}))
            for rank in range(2)
        )
        assert "KeyError: 'with a call queued'" in finish(first, 1)[1]
        assert second.poll() is None


@pytest.mark.slow
def test_under_torchrun_with_a_restart_and_a_launch_inside(tmp_path):
    source = """
        import os, dist_launch, dist_world
        from launch_helpers import total

        job = dist_launch.init()
        both = total(job.world.rank + 1)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise SystemExit(1)
        inner = job.world.rank and dist_launch.spawn(dist_world.get_world_size, nprocs=3)
        os.write(1, f"{job.world.rank} {both} {inner}\\n".encode())
    """
    # Restarts make the command hand over to torchrun, which keeps one store for all attempts.
    flags = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    script = write(tmp_path, "restarts.py", source)
    out, _ = run([sys.executable, "-m", "dist_launch", *flags, "--rank-prefix", script])
    assert sorted(out.splitlines()) == ["[rank 0] 0 3 0", "[rank 1] 1 3 [3, 3, 3]"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "own_tmp", [True, False], ids=["a /tmp for each task", "the port is taken"]
)
def test_one_node_of_slurm(own_tmp, tmp_path):
    port = torch.tensor(free_port())
    dist.broadcast(port, 0)
    rank = forget_the_launch()
    (folder := tmp_path / str(rank * own_tmp)).mkdir(exist_ok=True)
    pretend(TMPDIR=folder, SLURM_JOB_ID=7, SLURM_STEP_ID=0, SLURM_STEP_NUM_NODES=1, SLURM_NODEID=0)
    pretend(SLURM_STEP_NUM_TASKS=3, SLURM_PROCID=rank, SLURM_LOCALID=rank)
    tempfile.tempdir = None
    listener = None if own_tmp or rank else socket.create_server(("127.0.0.1", port.item()))
    other_job = listener and host_store(listener, "127.0.0.1")
    first = mock.patch.multiple("dist_world._slurm", _FIRST_PORT=port.item(), _PORTS=1)
    with first, init("gloo"):
        assert total(2**rank) == 7
    del other_job
