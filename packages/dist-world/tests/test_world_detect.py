"""Reading launchers' variables."""

import dataclasses
import itertools
import pickle

import pytest

from dist_world import DistributedError, WorldError, WorldInfo, detect, launcher_variables


def env(text):
    return dict(pair.split("=", 1) for pair in text.split())


SLURM = (
    "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x2),3 "
    "SLURM_NODEID=2 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=c[042-044] SLURM_STEP_ID=0"
)

# In order of precedence. Each has a rank and a size of its own, so that a mix-up shows.
LAUNCHERS = {
    "torchrun": (
        "RANK=7 WORLD_SIZE=15 LOCAL_RANK=2 LOCAL_WORLD_SIZE=5 GROUP_RANK=1 GROUP_WORLD_SIZE=3",
        (7, 15, 2, 5, 1, 3),
    ),
    "lightning": ("WORLD_SIZE=16 LOCAL_RANK=3 NODE_RANK=0", (3, 16, 3, None, 0, None)),
    "horovod": (
        "HOROVOD_RANK=8 HOROVOD_SIZE=17 HOROVOD_LOCAL_RANK=2 HOROVOD_LOCAL_SIZE=6",
        (8, 17, 2, 6, None, None),
    ),
    "openmpi": (
        "OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=18 OMPI_COMM_WORLD_LOCAL_RANK=1 "
        "OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_NODE_RANK=1",
        (9, 18, 1, 4, None, None),
    ),
    "mvapich": (
        "MV2_COMM_WORLD_RANK=10 MV2_COMM_WORLD_SIZE=19 MV2_COMM_WORLD_LOCAL_RANK=3 "
        "MV2_COMM_WORLD_LOCAL_SIZE=7",
        (10, 19, 3, 7, None, None),
    ),
    "mpich": (
        "PMI_RANK=11 PMI_SIZE=20 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=9",
        (11, 20, 2, 9, None, None),
    ),
    "jsrun": (
        "JSM_NAMESPACE_RANK=12 JSM_NAMESPACE_SIZE=21 JSM_NAMESPACE_LOCAL_RANK=4 "
        "JSM_NAMESPACE_LOCAL_SIZE=8",
        (12, 21, 4, 8, None, None),
    ),
    "submitit": (
        "SUBMITIT_LOCAL_GLOBALID=4 SUBMITIT_LOCAL_NTASKS=25 SUBMITIT_LOCAL_LOCALID=4 "
        "SUBMITIT_LOCAL_NODEID=0 SUBMITIT_LOCAL_JOB_NUM_NODES=1 SUBMITIT_EXECUTOR=local",
        (4, 25, 4, 25, 0, 1),
    ),
    "flux": (
        "FLUX_TASK_RANK=13 FLUX_JOB_SIZE=22 FLUX_TASK_LOCAL_ID=5 FLUX_JOB_NNODES=3",
        (13, 22, 5, None, None, 3),
    ),
    "slurm": (SLURM, (5, 7, 1, 3, 2, 3, "c042")),
    "pals": (
        "PALS_RANKID=14 PMI_SIZE=23 PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=6 PALS_NODEID=3",
        (14, 23, 2, 6, 3, None),
    ),
    "pmi": ("PMI_RANK=15 PMI_SIZE=24", (15, 24)),
}
ALONE = WorldInfo(0, 1, 0, 1, 0, 1)
HYDRA_ON_A_PORT = "PMI_ID=2 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3 WORLD_SIZE=3"


def variables(name):
    return env(LAUNCHERS[name][0])


def expected(name):
    return WorldInfo(*LAUNCHERS[name][1], launcher=name)


@pytest.mark.parametrize("name", LAUNCHERS)
@pytest.mark.parametrize("form", ["{}", " {} ", "{}\r", "\t{}\r\n"])
def test_each_launcher_among_empty_variables(name, form):
    empty = dict.fromkeys(launcher_variables(), form.format(""))
    given = {key: form.format(value) for key, value in variables(name).items()}
    assert detect(given) == detect(empty | given) == expected(name)
    assert detect(empty) == detect({}) == ALONE


def test_the_earlier_launcher_gives_every_field():
    for inner, outer in itertools.combinations(LAUNCHERS, 2):
        if (inner, outer) != ("torchrun", "lightning"):  # they share their variables
            assert detect(variables(outer) | variables(inner)) == expected(inner), outer


@pytest.mark.parametrize("name", ["horovod", "openmpi", "flux", "slurm", "pals", "pmi"])
def test_a_launcher_can_be_forced(name):
    given = variables("torchrun") | variables(name)
    assert detect(given | {"DIST_WORLD_LAUNCHER": f" {name.upper()}"}) == expected(name)


def test_none_ignores_everything():
    assert detect(env("DIST_WORLD_LAUNCHER=none RANK=abc MASTER_PORT=1234 " + SLURM)) == ALONE


@pytest.mark.parametrize(
    "given",
    [
        "LOCAL_RANK=-1",
        "RANK=-1",
        "RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=-1 LOCAL_WORLD_SIZE=-1 NODE_RANK=-1 GROUP_RANK=-1",
    ],
)
def test_minus_one_is_unset(given):
    assert detect(env(given)) == ALONE
    assert detect(env(f"{SLURM} {given}")) == expected("slurm")


def test_a_slurm_job_that_a_local_task_submitted():
    given = variables("submitit") | env(f"{SLURM} SUBMITIT_EXECUTOR=slurm")
    assert detect(given) == expected("slurm")


@pytest.mark.parametrize("more", ["PMI_RANK=5", "PALS_RANKID=5"])
def test_crays_pmi_gives_the_place_on_the_node(more):
    info = detect(env(f"{more} PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4"))
    assert (info.rank, info.local_rank, info.local_world_size) == (5, 1, 4)


def test_deepspeed_and_node_rank():
    base = "RANK=7 WORLD_SIZE=15 LOCAL_RANK=2 "
    assert detect(env(base + "LOCAL_SIZE=5 CROSS_RANK=1 CROSS_SIZE=3")) == expected("torchrun")
    assert detect(env(base + "NODE_RANK=2")).node_rank == 2
    assert detect(env(base + "NODE_RANK=2 GROUP_RANK=1")).node_rank == 1


@pytest.mark.parametrize(
    "given",
    [
        "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_JOB_ID=9",
        SLURM + " SLURM_STEP_ID=4294967290",
        SLURM + " SLURM_STEP_ID=4294967280",
        SLURM + " SLURM_STEP_ID=-6",
    ],
)
def test_slurm_without_a_real_step_is_a_world_of_one(given):
    assert detect(env(given)) == ALONE


@pytest.mark.parametrize(
    "copied",
    [
        "WORLD_SIZE=7",
        "WORLD_SIZE=7 NODE_RANK=0",
        "RANK=0",
        "LOCAL_RANK=1",
        "LOCAL_RANK=0 WORLD_SIZE=7",
        "LOCAL_RANK=1 WORLD_SIZE=7 NODE_RANK=2",
    ],
)
def test_a_job_scripts_partial_copies_do_not_hide_the_step(copied):
    assert detect(env(f"{SLURM} {copied}")) == expected("slurm")


def test_lightning_before_it_has_started_the_other_ranks():
    info = detect(env("WORLD_SIZE=4 NODE_RANK=0"))
    assert (info.rank, info.world_size, info.local_rank) == (0, 4, None)


def test_a_world_of_one_knows_its_node():
    assert detect(env("RANK=0 WORLD_SIZE=1")) == dataclasses.replace(ALONE, launcher="torchrun")
    assert detect(env("WORLD_SIZE=1")).rank == 0


@pytest.mark.parametrize("name", LAUNCHERS)
@pytest.mark.parametrize("addr", ["gpu-7.example", "10.0.0.3", "::1", "[fe80::1%eth0]"])
def test_an_explicit_master_wins(name, addr):
    info = detect(variables(name) | {"MASTER_ADDR": addr + "\r", "MASTER_PORT": "1234"})
    assert (info.master_addr, info.master_port) == (addr, 1234)


@pytest.mark.parametrize(
    ("name", "variable", "host"),
    [("jsrun", "LSB_DJOB_RANKFILE", "second"), ("pals", "PBS_NODEFILE", "first")],
)
def test_the_master_from_a_host_file(tmp_path, name, variable, host):
    path = tmp_path / "hosts"
    given = variables(name) | {variable: str(path)}
    assert detect(given).master_addr is None
    path.write_bytes(b"first\r\n\nsecond slots=2\nthird\n")
    assert detect(given).master_addr == host
    for content in (b"", b"\xff\xfe"):
        path.write_bytes(content)
        with pytest.raises(WorldError, match=f"{variable}=.*Set MASTER_ADDR"):
            detect(given)
    assert detect(given | {"MASTER_ADDR": "mine"}).master_addr == "mine"


def test_slurm_ports_differ_between_jobs_and_steps():
    def port(job, step, rank=5):
        given = f"{SLURM} SLURM_JOB_ID={job} SLURM_STEP_ID={step} SLURM_PROCID={rank}"
        return detect(env(given)).master_port

    ports = [port(job, step) for job in range(67_000_000, 67_000_040) for step in range(40)]
    assert len(set(ports)) == len(ports)
    assert all(1024 <= port < 29500 for port in ports)
    assert port(12, 3, rank=4) == port(12, 3, rank=6)


@pytest.mark.parametrize(
    ("launcher", "name", "value"),
    [
        *(
            ("torchrun", "RANK", value)
            for value in ("abc", "15", "-2", "1.0", "1_0", "\u0663", '"1"', "$SLURM_PROCID", "1 2")
        ),
        ("torchrun", "WORLD_SIZE", "0"),
        ("torchrun", "WORLD_SIZE", "7"),
        ("torchrun", "LOCAL_RANK", "5"),
        ("torchrun", "LOCAL_WORLD_SIZE", "0"),
        ("torchrun", "LOCAL_WORLD_SIZE", "16"),
        ("torchrun", "GROUP_RANK", "3"),
        ("torchrun", "MASTER_PORT", "0"),
        ("torchrun", "MASTER_PORT", "65536"),
        ("torchrun", "MASTER_PORT", "tcp://10.0.0.1:80"),
        ("torchrun", "MASTER_ADDR", "$(hostname)"),
        ("torchrun", "MASTER_ADDR", "n1 n2"),
        ("torchrun", "MASTER_ADDR", "n[1-2]"),
        ("torchrun", "MASTER_ADDR", "n1:29500"),
        ("torchrun", "DIST_WORLD_LAUNCHER", "slrum"),
        ("lightning", "LOCAL_RANK", "16"),
        ("openmpi", "OMPI_COMM_WORLD_SIZE", "many"),
        ("slurm", "SLURM_STEP_ID", "batch"),
        ("slurm", "SLURM_STEP_NODELIST", "n[3-1]"),
        ("slurm", "SLURM_STEP_NODELIST", "n[1-99999999999]"),
        ("slurm", "SLURM_STEP_TASKS_PER_NODE", "2,2"),
        ("slurm", "SLURM_STEP_TASKS_PER_NODE", "2,2,1"),
        ("slurm", "SLURM_STEP_TASKS_PER_NODE", "2(x3"),
    ],
)
def test_an_error_names_the_variable_and_its_value(launcher, name, value):
    with pytest.raises(WorldError) as caught:
        detect(variables(launcher) | {name: value})
    assert f"{name}={value!r}" in str(caught.value)


@pytest.mark.parametrize("value", ["9" * 5000, 1, None])
def test_values_that_no_launcher_would_set(value):
    with pytest.raises(WorldError, match=r"^RANK=") as caught:
        detect({"RANK": value, "WORLD_SIZE": "2"})
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ("RANK=1", "WORLD_SIZE"),
        ("WORLD_SIZE=4", "RANK"),
        ("LOCAL_RANK=1", "WORLD_SIZE"),
        ("WORLD_SIZE=4 LOCAL_RANK=0 NODE_RANK=1", "RANK"),
        ("WORLD_SIZE=4 LOCAL_RANK=0 GROUP_RANK=1", "RANK"),
        ("PALS_RANKID=3", "PMI_SIZE"),
        ("PMI_ID=0 MPI_LOCALRANKID=0", "PMI_SIZE"),
        ("RANK=-1 WORLD_SIZE=4", "RANK"),
        ("DIST_WORLD_LAUNCHER=slurm", "SLURM_PROCID"),
    ],
)
def test_a_missing_rank_or_size_is_never_guessed(given, fix):
    with pytest.raises(WorldError, match=f"Export {fix} "):
        detect(env(given))


def test_launcher_variables_holds_every_name_that_is_read():
    read = set()

    class Watched(dict):
        def get(self, name, default=None):
            read.add(name)
            return super().get(name, default)

    for name in LAUNCHERS:
        detect(Watched(variables(name)))
    for more in ("RANK=0 WORLD_SIZE=2", f"{SLURM} SLURM_PTY_PORT=1", HYDRA_ON_A_PORT):
        detect(Watched(env(more)))
    assert read - {"SUBMITIT_EXECUTOR"} == launcher_variables()


def test_records_and_errors_pickle():
    info = expected("slurm")
    assert pickle.loads(pickle.dumps(info)) == info
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.rank = 0
    with pytest.raises(ValueError, match="no rank 2 in a world of 2"):
        WorldInfo(2, 2)
    error = pickle.loads(pickle.dumps(WorldError("text")))
    assert (type(error), str(error)) == (WorldError, "text")
    assert isinstance(error, DistributedError)
    assert isinstance(error, RuntimeError)
