"""The table of launchers: how to recognise each, and where it keeps each fact."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from . import _slurm
from ._environment import Env, host_in_file, number, text

_T = TypeVar("_T")

FORCE = "DIST_WORLD_LAUNCHER"


class Derived(Generic[_T]):
    """A fact that is worked out from variables instead of being the value of one."""

    def __init__(self, read: Callable[[Env], _T | None], *variables: str) -> None:
        self.read = read
        self.variables = variables


class Launcher:
    """Each field's source is a `Derived`, or names of variables of which the first set one counts.

    Unless ``present`` says otherwise, a launcher is recognised by its rank variable.
    """

    def __init__(
        self,
        name: str,
        *,
        present: Callable[[Env], object] | None = None,
        master_addr: Derived[str] | None = None,
        **numbers: str | Derived[int],
    ) -> None:
        self.name = name
        self.master_addr = master_addr
        self.numbers = {
            field: tuple(source.split()) if isinstance(source, str) else source
            for field, source in numbers.items()
        }
        self.present = present or _any_set(*self.variables("rank"))

    def variables(self, field: str) -> tuple[str, ...]:
        source = self.master_addr if field == "master_addr" else self.numbers.get(field)
        return source.variables if isinstance(source, Derived) else source or ()

    def filled_in(self, other: Launcher, fields: Iterable[str]) -> Launcher:
        """This launcher, with the other's variables for those of these fields that it lacks."""
        both = Launcher(self.name, present=self.present, master_addr=self.master_addr)
        both.numbers = dict(self.numbers)
        for field in fields:
            own = self.numbers.get(field, ())
            if not isinstance(own, Derived):
                both.numbers[field] = own + other.variables(field)
        return both


def _any_set(*names: str) -> Callable[[Env], bool]:
    def present(env: Env) -> bool:
        for name in names:  # noqa: SIM110 - any() doubles the cost of a skipped rank-zero call
            if text(env, name):
                return True
        return False

    return present


def _unless_from_the_prompt(name: str) -> Callable[[Env], bool]:
    """For a rank variable that srun's MPI plugins set too, in a terminal's task as in any other."""

    def present(env: Env) -> bool:
        if not text(env, name):
            return False
        same_rank = text(env, name) == text(env, "SLURM_PROCID")
        same_size = text(env, "PMI_SIZE") in ("", text(env, "SLURM_STEP_NUM_TASKS"))
        return not (same_rank and same_size and _slurm.at_a_prompt(env))

    return present


def _submitit_present(env: Env) -> bool:
    # A SLURM job that a local task has submitted inherits the task's variables.
    return bool(text(env, "SUBMITIT_LOCAL_GLOBALID")) and text(env, "SUBMITIT_EXECUTOR") != "slurm"


def _lightning_rank(env: Env) -> int | None:
    node = number(env, "NODE_RANK" if text(env, "NODE_RANK") else "GROUP_RANK")
    local_rank = number(env, "LOCAL_RANK")
    if node:
        return None  # nothing says how many ranks the earlier nodes hold
    if local_rank is None and node == 0:
        return 0  # the script that the user started, before it has started the other ranks
    return local_rank


# These two read bare variables, which a job script, a pod or the program may have set instead.
TORCHRUN = Launcher(
    "torchrun",  # Ray Train, Azure ML, Kubeflow and DeepSpeed use its variables too
    rank="RANK",
    world_size="WORLD_SIZE",
    local_rank="LOCAL_RANK",
    local_world_size="LOCAL_WORLD_SIZE LOCAL_SIZE",
    node_rank="GROUP_RANK NODE_RANK CROSS_RANK",
    num_nodes="GROUP_WORLD_SIZE CROSS_SIZE",
)
LIGHTNING = Launcher(
    "lightning",
    present=_any_set("LOCAL_RANK", "WORLD_SIZE"),
    rank=Derived(_lightning_rank, "LOCAL_RANK", "NODE_RANK", "GROUP_RANK"),
    world_size="WORLD_SIZE",
    local_rank="LOCAL_RANK",
    node_rank="NODE_RANK GROUP_RANK",
)

# torchrun, dist-launch or DeepSpeed sets one of these, and job scripts have no use for them.
_LAUNCHER_ONLY = ("TORCHELASTIC_RUN_ID", "CROSS_SIZE")
set_by_a_launcher = _any_set(*_LAUNCHER_ONLY)

# Launchers with variables of their own. Those that run inside a scheduler's job come first.
NAMED = (
    Launcher(
        "horovod",
        rank="HOROVOD_RANK",
        world_size="HOROVOD_SIZE",
        local_rank="HOROVOD_LOCAL_RANK",
        local_world_size="HOROVOD_LOCAL_SIZE",
    ),
    Launcher(
        "openmpi",  # OMPI_COMM_WORLD_NODE_RANK is a rank within the node, not the node's number
        rank="OMPI_COMM_WORLD_RANK",
        world_size="OMPI_COMM_WORLD_SIZE",
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        local_world_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    Launcher(
        "mvapich",
        rank="MV2_COMM_WORLD_RANK",
        world_size="MV2_COMM_WORLD_SIZE",
        local_rank="MV2_COMM_WORLD_LOCAL_RANK",
        local_world_size="MV2_COMM_WORLD_LOCAL_SIZE",
    ),
    Launcher(
        "mpich",  # and Intel MPI. PMI_RANK alone proves nothing: SLURM and Flux set it too
        present=lambda env: text(env, "MPI_LOCALRANKID") and _any_set("PMI_RANK", "PMI_ID")(env),
        rank="PMI_RANK PMI_ID",  # with -pmi-port there is only the second, and no size
        world_size="PMI_SIZE",
        local_rank="MPI_LOCALRANKID",
        local_world_size="MPI_LOCALNRANKS",
    ),
    Launcher(
        "jsrun",
        rank="JSM_NAMESPACE_RANK",
        world_size="JSM_NAMESPACE_SIZE",
        local_rank="JSM_NAMESPACE_LOCAL_RANK",
        local_world_size="JSM_NAMESPACE_LOCAL_SIZE",
        # The first line is the launch node, which runs no rank.
        master_addr=Derived(
            lambda env: host_in_file(env, "LSB_DJOB_RANKFILE", 2), "LSB_DJOB_RANKFILE"
        ),
    ),
    Launcher(
        "submitit",  # its local executor; the other one uses srun
        present=_submitit_present,
        rank="SUBMITIT_LOCAL_GLOBALID",
        world_size="SUBMITIT_LOCAL_NTASKS",
        local_rank="SUBMITIT_LOCAL_LOCALID",
        local_world_size="SUBMITIT_LOCAL_NTASKS",
        node_rank="SUBMITIT_LOCAL_NODEID",
        num_nodes="SUBMITIT_LOCAL_JOB_NUM_NODES",
    ),
    Launcher(
        "flux",
        rank="FLUX_TASK_RANK",
        world_size="FLUX_JOB_SIZE",
        local_rank="FLUX_TASK_LOCAL_ID",
        num_nodes="FLUX_JOB_NNODES",
    ),
    Launcher(
        "slurm",
        present=_slurm.in_step,
        rank="SLURM_PROCID",
        world_size="SLURM_STEP_NUM_TASKS",
        local_rank="SLURM_LOCALID",
        local_world_size=Derived(_slurm.local_world_size, "SLURM_STEP_TASKS_PER_NODE"),
        node_rank="SLURM_NODEID",
        num_nodes="SLURM_STEP_NUM_NODES",
        master_addr=Derived(_slurm.master_addr, "SLURM_STEP_NODELIST"),
        master_port=Derived(_slurm.master_port, "SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
    Launcher(
        "pals",
        present=_unless_from_the_prompt("PALS_RANKID"),
        rank="PALS_RANKID",
        world_size="PMI_SIZE",
        local_rank="PALS_LOCAL_RANKID PMI_LOCAL_RANK",
        local_world_size="PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
        node_rank="PALS_NODEID",
        master_addr=Derived(lambda env: host_in_file(env, "PBS_NODEFILE", 1), "PBS_NODEFILE"),
    ),
    Launcher(
        "pmi",
        present=_unless_from_the_prompt("PMI_RANK"),
        rank="PMI_RANK",
        world_size="PMI_SIZE",
        local_rank="PMI_LOCAL_RANK",
        local_world_size="PMI_LOCAL_SIZE",
    ),
)
LAUNCHERS = (TORCHRUN, LIGHTNING, *NAMED)


def launcher_variables() -> frozenset[str]:
    """The name of every environment variable that `detect` reads.

    A program that starts ranks of its own removes these from their environment, so that they do
    not take an outer launcher's variables for theirs. ``SUBMITIT_EXECUTOR`` is left out, since it
    gives no rank and submitit needs it in those processes.

    Examples:
        >>> env = {"RANK": "3", "SLURM_PROCID": "3", "LANG": "C"}
        >>> env.keys() - launcher_variables()
        {'LANG'}
    """
    names = {FORCE, "MASTER_ADDR", "MASTER_PORT", "SLURM_PTY_PORT", "SLURM_TASK_PID"}
    names.update(_LAUNCHER_ONLY)
    for launcher in LAUNCHERS:
        for field in (*launcher.numbers, "master_addr"):
            names.update(launcher.variables(field))
    return frozenset(names)
