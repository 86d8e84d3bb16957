"""What ``python -m dist_world`` says when real launchers start it."""

import json
import shlex
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.launchers

REPORT = [sys.executable, str(Path(__file__).with_name("short_report.py"))]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PLACE = ("rank", "world_size", "local_rank", "local_world_size", "node_rank", "num_nodes")


def reports(output, launcher):
    found = [json.loads(line) for line in output.splitlines()]
    assert {report["launcher"] for report in found} == {launcher}
    return sorted(found, key=lambda report: report["rank"])


def places(found):
    return [tuple(report[field] for field in PLACE) for report in found]


def test_torchrun(network):
    command = [*TORCHRUN, "--nproc-per-node=3", "--master-port=29611", "--no-python", *REPORT]
    found = reports(network.run(command).stdout, "torchrun")
    assert places(found) == [(rank, 3, rank, 3, 0, 1) for rank in range(3)]
    assert {report["master_port"] for report in found} == {29611}
    assert [report["remarks"] for report in found] == [[]] * 3


@pytest.mark.parametrize(("method", "launcher"), [("mpirun", "openmpi"), ("hydra", "mpich")])
def test_mpi(network, method, launcher):
    found = reports(getattr(network, method)(3, REPORT).stdout, launcher)
    assert places(found) == [(rank, 3, rank, 3, None, None) for rank in range(3)]
    assert all("Set MASTER_ADDR" in report["remarks"][0] for report in found)


def test_hydra_on_two_hosts(network):
    output = network.hydra(3, ["-launcher", "fork", "-hosts", "n1:2,n2:1", *REPORT]).stdout
    assert [place[:4] for place in places(reports(output, "mpich"))] == [
        (0, 3, 0, 2),
        (1, 3, 1, 2),
        (2, 3, 0, 1),
    ]


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun_with_uneven_nodes(slurm, mpi):
    found = reports(slurm.srun(f"-N2 -n3 --mpi={mpi}", REPORT).stdout, "slurm")
    assert places(found) == [(0, 3, 0, 2, 0, 2), (1, 3, 1, 2, 0, 2), (2, 3, 0, 1, 1, 2)]
    assert {report["master_addr"] for report in found} == {"n1"}
    assert len({report["master_port"] for report in found}) == 1
    assert [report["remarks"] for report in found] == [[]] * 3


def test_srun_with_cyclic_placement(slurm):
    found = reports(slurm.srun("-N2 -n3 --distribution=cyclic", REPORT).stdout, "slurm")
    assert places(found) == [(0, 3, 0, 2, 0, 2), (1, 3, 0, 1, 1, 2), (2, 3, 1, 2, 0, 2)]


def test_sbatch_without_srun_is_a_world_of_one(slurm):
    [report] = reports(slurm.sbatch("-N2 -n3", shlex.join(REPORT)), None)
    assert report["variables"]["SLURM_NTASKS"] == "3"
    assert places([report]) == [(0, 1, 0, 1, 0, 1)]
    assert "without srun" in report["remarks"][0]


def test_each_step_and_job_has_its_own_master(slurm):
    step = f"srun -N1 -n1 --nodelist=%s {shlex.join(REPORT)}\n"
    output = slurm.sbatch("-N2 -n3", step % "n1" + step % "n2")
    output += slurm.srun("-n1 --nodelist=n2", REPORT).stdout
    found = reports(output, "slurm")
    assert places(found) == [(0, 1, 0, 1, 0, 1)] * 3
    assert [report["master_addr"] for report in found] == ["n1", "n2", "n2"]
    assert len({report["master_port"] for report in found}) == 3


def test_variables_exported_by_the_batch_script_do_not_hide_the_step(slurm):
    script = "export WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID\n"
    output = slurm.sbatch("-N2 -n3", f"{script}srun {shlex.join(REPORT)}")
    assert [report["rank"] for report in reports(output, "slurm")] == [0, 1, 2]


def test_one_rank_exported_for_all_tasks(slurm):
    script = "export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS\n"
    found = reports(slurm.sbatch("-N2 -n4", f"{script}srun {shlex.join(REPORT)}"), "slurm")
    assert [place[:2] for place in places(found)] == [(rank, 4) for rank in range(4)]


def test_one_rank_and_another_size_exported_for_all_tasks(slurm):
    done = slurm.srun("-N2 -n3", REPORT, env={"RANK": "0", "WORLD_SIZE": "8"}, check=False)
    assert done.stdout.count("would make this process rank 0") == 2


def test_the_step_fills_in_what_each_task_exports(slurm):
    script = f"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS {shlex.join(REPORT)}"
    found = reports(slurm.srun("-N2 -n3", ["sh", "-c", script]).stdout, "slurm")
    assert places(found) == [(0, 3, 0, 2, 0, 2), (1, 3, 1, 2, 0, 2), (2, 3, 0, 1, 1, 2)]
    assert {report["master_addr"] for report in found} == {"n1"}


@pytest.mark.parametrize("method", ["mpirun", "hydra"])
def test_one_rank_exported_for_all_of_mpis_ranks(network, method):
    output = getattr(network, method)(3, REPORT, env={"RANK": "0", "WORLD_SIZE": "3"}).stdout
    assert sorted(json.loads(line)["rank"] for line in output.splitlines()) == [0, 1, 2]


def test_hydra_on_a_port_gives_ranks_but_no_size(network):
    found = reports(network.hydra(3, ["-pmi-port", *REPORT], check=False).stdout, "mpich")
    assert [place[:2] for place in places(found)] == [(rank, None) for rank in range(3)]


# Runs a command in a terminal, and types the first argument into it once it has shown something.
TERMINAL = """
import contextlib, os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp(sys.argv[2], sys.argv[2:])
with contextlib.suppress(OSError):
    os.read(terminal, 4096)
    os.write(terminal, sys.argv[1].encode())
    while os.read(terminal, 4096):
        pass
os.waitpid(pid, 0)
"""


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun_with_a_terminal(slurm, tmp_path, mpi):
    def sizes(name):
        lines = (tmp_path / name).read_text().splitlines()
        return [json.loads(line)["world_size"] for line in lines]

    def in_a_terminal(typed, *task):
        srun = ["srun", "-N1", "-n3", f"--mpi={mpi}", "--pty", *task]
        slurm.run([sys.executable, "-c", TERMINAL, typed, *srun], env={"HISTFILE": "/dev/null"})

    report = f"{shlex.join(REPORT)} >>{tmp_path}"
    in_a_terminal(f"{report}/typed; srun --overlap -n3 {report}/step; exit\n", "bash", "--norc")
    assert (sizes("typed"), sizes("step")) == ([1], [3] * 3)
    # The step ends with its terminal, so each task stays until all have reported.
    wait = f"until [ $(wc -l <{tmp_path}/task) = 3 ]; do sleep 0.05; done"
    in_a_terminal("", "sh", "-c", f"{report}/task; {wait}")
    assert sizes("task") == [3] * 3


def test_torchrun_inside_srun(slurm):
    script = (
        f"exec {shlex.join(TORCHRUN)} --nnodes=2 --node-rank=$SLURM_NODEID --nproc-per-node=2 "
        f"--master-addr=n1 --master-port=29612 --no-python {shlex.join(REPORT)}"
    )
    found = reports(slurm.srun("-N2 -n2", ["sh", "-c", script]).stdout, "torchrun")
    assert places(found) == [(rank, 4, rank % 2, 2, rank // 2, 2) for rank in range(4)]
    assert "torchrun says rank 3 of 4, but slurm says rank 1 of 2" in found[3]["remarks"][0]


def test_mpirun_inside_a_step(slurm):
    # Left to itself, mpirun would wait for a second step, which the first has left no CPU for.
    mpirun = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3"
    mpirun += " --mca ras ^slurm --mca plm ^slurm --mca plm_rsh_agent false"
    found = reports(slurm.srun("-N1 -n1", [*mpirun.split(), *REPORT]).stdout, "openmpi")
    assert [place[:2] for place in places(found)] == [(0, 3), (1, 3), (2, 3)]


FIRST_ON_EACH_NODE = """
import pathlib, sys
import torch.distributed as dist
import dist_world
from dist_rankzero import rank_zero_first

world = dist_world.get_world_info()
address = f"tcp://{world.master_addr}:{world.master_port}"
dist.init_process_group("gloo", address, rank=world.rank, world_size=world.world_size)
cache = pathlib.Path(sys.argv[1], f"node{world.node_rank}")
with rank_zero_first(local=True):
    if not cache.exists():
        cache.write_text(str(world.rank))
    sys.stdout.write(f"{world.rank} {cache.read_text()} {sorted(dist_world.active_ranks())}\\n")
dist.barrier()
dist.destroy_process_group()
"""


def test_each_node_goes_first_under_cyclic_placement(slurm, tmp_path):
    command = [sys.executable, "-c", FIRST_ON_EACH_NODE, tmp_path]
    lines = slurm.srun("-N2 -n3 --distribution=cyclic", command).stdout.splitlines()
    lines = sorted(line for line in lines if not line.startswith("[Gloo]"))
    assert lines == ["0 0 [0, 1]", "1 1 [0, 1]", "2 0 [2]"]
