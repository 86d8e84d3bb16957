"""Variables that cannot all be true, and bare variables beside a launcher's own."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import dist_world
from dist_world import WorldError, WorldInfo, detect

# Five tasks, three on the first node and two on the second.
TASKS = {
    "slurm": "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID={local} SLURM_NODEID={node} "
    "SLURM_STEP_TASKS_PER_NODE=3,2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[1-2] "
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0",
    "openmpi": "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=5 "
    "OMPI_COMM_WORLD_LOCAL_RANK={local}",
    "mpich": "PMI_RANK={rank} PMI_SIZE=5 MPI_LOCALRANKID={local}",
    "flux": "FLUX_TASK_RANK={rank} FLUX_JOB_SIZE=5 FLUX_TASK_LOCAL_ID={local}",
    "pals": "PALS_RANKID={rank} PALS_LOCAL_RANKID={local}",  # which gives no size
}


def env(text, rank=0):
    text = text.format(rank=rank, node=rank // 3, local=rank % 3)
    return dict(pair.split("=") for pair in text.split())


def ask(variables):
    """What `detect` says, once the queries, which have a short cut, have said the same."""
    with mock.patch.dict(os.environ, variables, clear=True):
        place = dist_world.get_rank(), dist_world.get_world_size(), dist_world.is_rank_zero()
    info = detect(variables)
    assert place == (info.rank, info.world_size, info.rank == 0)
    return info


@pytest.mark.parametrize("launcher", TASKS)
@pytest.mark.parametrize(
    "exported",
    [
        "RANK=0",
        "RANK=2",
        "RANK=0 LOCAL_RANK=0 GROUP_RANK=0 GROUP_WORLD_SIZE=2",
        "RANK=0 LOCAL_RANK={local}",
        "RANK={rank}",
        "RANK={rank} LOCAL_RANK=0",
        "LOCAL_RANK={local}",
    ],
)
def test_a_job_scripts_copies_leave_each_task_its_rank(launcher, exported):
    for rank in range(5):
        info = ask(env(f"{TASKS[launcher]} {exported} WORLD_SIZE=5", rank))
        assert (info.launcher, info.rank, info.world_size) == (launcher, rank, 5)
        assert info.local_rank == rank % 3


def test_variables_that_agree_fill_each_other_in():
    copies = "RANK={rank} WORLD_SIZE=5"
    port = detect(env(TASKS["slurm"])).master_port
    assert ask(env(f"{TASKS['slurm']} {copies}", 4)) == WorldInfo(
        4, 5, 1, 2, 1, 2, "n1", port, "slurm"
    )
    assert ask(env(f"{TASKS['mpich']} {copies} NODE_RANK=1 LOCAL_WORLD_SIZE=2", 4)) == WorldInfo(
        4, 5, 1, 2, 1, launcher="mpich"
    )
    assert ask(env(f"{TASKS['mpich']} RANK=0 WORLD_SIZE=5 NODE_RANK=0", 4)).node_rank is None


@pytest.mark.parametrize(
    ("inner", "rank"),
    [
        ("RANK=0 WORLD_SIZE=5 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none", 0),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none", 0),
        ("RANK=1 WORLD_SIZE=5 LOCAL_RANK=0 CROSS_SIZE=5", 1),
        ("RANK=9 WORLD_SIZE=10 LOCAL_RANK=1", 9),
        ("RANK=2 WORLD_SIZE=5 LOCAL_RANK=2", 2),
    ],
)
def test_a_launcher_inside_the_step_wins(inner, rank):
    info = ask(env(f"{TASKS['slurm']} {inner}", 4))
    assert (info.launcher, info.rank, info.master_addr) == ("torchrun", rank, None)


@pytest.mark.parametrize(
    "exported", ["RANK=0 WORLD_SIZE=1", "RANK=0 WORLD_SIZE=16", "LOCAL_RANK=0 WORLD_SIZE=16"]
)
def test_a_second_rank_zero_of_another_size_is_refused(exported):
    variables = env(f"{TASKS['slurm']} {exported}", 1)
    for query in (ask, detect):
        with pytest.raises(WorldError, match=r"as rank 1 .* DIST_WORLD_LAUNCHER=slurm"):
            query(variables)
    assert ask(variables | {"DIST_WORLD_LAUNCHER": "slurm"}).rank == 1


OWN_JOB = """
import os, subprocess, sys
os.environ.update(RANK="0", WORLD_SIZE="2")
code = "import dist_world; assert dist_world.get_rank() == 0"
exec(code)
subprocess.run([sys.executable, "-c", code], check=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_task_may_start_a_job_of_its_own(launched):
    launched(**env(TASKS["slurm"], 1))
    subprocess.run([sys.executable, "-c", OWN_JOB], check=True, timeout=60)
    launched(RANK=0, WORLD_SIZE=2)
    done = subprocess.run([sys.executable, "-c", OWN_JOB], capture_output=True, timeout=60)
    assert b"would make this process rank 0" in done.stderr


@pytest.mark.parametrize("more", ["", "NODE_RANK=0"])
def test_lightning_in_a_pod_that_sets_rank(more):
    for rank in range(3):
        assert ask(env(f"RANK=0 LOCAL_RANK={rank} WORLD_SIZE=3 {more}")).rank == rank


@pytest.mark.parametrize("pod", ["RANK=1 LOCAL_RANK=1", "RANK=0 LOCAL_RANK=0"])
def test_lightning_in_a_later_pod_has_no_rank(launched, pod):
    launched(**env(f"{pod} NODE_RANK=1 WORLD_SIZE=4"))
    assert not dist_world.is_rank_zero()
    with pytest.raises(WorldError, match="rank is not given"):
        dist_world.get_rank()


@pytest.mark.parametrize(
    "given",
    [
        "RANK=1 LOCAL_RANK=2 WORLD_SIZE=4",
        "RANK=0 LOCAL_RANK=1 WORLD_SIZE=1",
        "RANK=0 LOCAL_RANK=1 WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none",
    ],
)
def test_a_local_rank_that_no_launcher_explains(launched, given):
    launched(**env(given))
    with pytest.raises(WorldError, match=r"^LOCAL_RANK=.* Correct one"):
        dist_world.is_rank_zero()


SIZE = f"{sys.executable} -m dist_world --json >report"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("task", "typed", "size"),
    [
        (["sh"], SIZE, 1),
        (["bash", "--rcfile", os.devnull, "-i"], f"sh -c '{SIZE}; true'", 1),
        (["sh", "-c", "sh; true"], SIZE, 1),
        ([sys.executable, "-q"], f"import os; os._exit(os.system({SIZE!r}))", 1),
        (["sh", "-ec", f"{SIZE}; true"], "", 5),
        (["sh", "script"], "", 5),
        (["sh"], f"SLURM_STEP_ID=1 {SIZE}", 5),
        (["sh"], f"PMI_SIZE=2 {SIZE}", 2),
    ],
)
def test_a_command_typed_into_a_terminal_step_runs_alone(launched, tmp_path, task, typed, size):
    launched(**env(TASKS["slurm"]), SLURM_PTY_PORT=1, PMI_RANK=0, PMI_SIZE=5, HISTFILE=os.devnull)
    (tmp_path / "script").write_text(f"{SIZE}; true")
    ours, terminal = os.openpty()
    try:
        os.write(ours, f"{typed}\nexit\n".encode())
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        subprocess.run(task, cwd=tmp_path, start_new_session=True, timeout=60, **streams)
    finally:
        os.close(ours)
        os.close(terminal)
    assert f'"world_size": {size},' in (tmp_path / "report").read_text()
