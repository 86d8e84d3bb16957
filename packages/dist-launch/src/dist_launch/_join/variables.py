"""The variables that `init` sets for the life of its group."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from dist_world import WorldError, WorldInfo, detect

from . import rendezvous
from .devices import RankInfo
from .init_method import InitMethod

Undo = dict[str, tuple[str | None, str]]  # each variable's value before, and the one that we set


def export(variables: Mapping[str, str]) -> Undo:
    undo = {name: (os.environ.get(name), value) for name, value in variables.items()}
    os.environ.update(variables)
    return undo


def restore(undo: Undo) -> None:
    """Put back those that the program has not changed since."""
    while undo:
        name, (before, ours) = undo.popitem()
        if os.environ.get(name) != ours:
            continue
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def for_this_torch() -> dict[str, str]:
    """On torch 2.7.0, `device_id` turns on a mode of NCCL that hangs at random."""
    import torch

    name = "TORCH_NCCL_USE_COMM_NONBLOCKING"
    return {name: "0"} if torch.__version__.startswith("2.7.0") and name not in os.environ else {}


def as_torchrun(world: WorldInfo, infos: Sequence[RankInfo], method: InitMethod) -> dict[str, str]:
    """torchrun's variables for a rank that SLURM, MPI or the like has started.

    Its TORCHELASTIC_ variables are left out: they tell other libraries that it is there.
    """
    if world.launcher in (None, "torchrun", "lightning"):
        return {}
    node_rank, num_nodes = world.node_rank, world.num_nodes
    if node_rank is None or num_nodes is None:
        node_rank, num_nodes = _count_nodes(world, infos)
    address, port = rendezvous.master_of(world, method)
    facts = {
        "RANK": world.rank,
        "WORLD_SIZE": world.world_size,
        "LOCAL_RANK": world.local_rank,
        "LOCAL_WORLD_SIZE": world.local_world_size,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": num_nodes,
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.world_size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    variables = {name: str(value) for name, value in facts.items() if value is not None}
    # Beside what a job script has exported, they could read as another launcher's.
    with suppress(WorldError):
        then = detect({**os.environ, **variables})
        if (then.rank, then.world_size) == (world.rank, world.world_size):
            return variables
    return {}


def _count_nodes(world: WorldInfo, infos: Sequence[RankInfo]) -> tuple[int | None, int | None]:
    """This node's number and that of all, if the hosts' names agree with the local ranks."""
    hosts = list(dict.fromkeys(info["host"] for info in infos))
    if hosts != [info["host"] for info in infos if info["local_rank"] == 0]:
        return world.node_rank, world.num_nodes
    node_rank = hosts.index(infos[world.rank]["host"])
    return node_rank if world.node_rank is None else world.node_rank, world.num_nodes or len(hosts)
