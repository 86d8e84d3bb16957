"""The environment variables that describe a rank, and those that `init` sets for its group."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dist_world import WorldError, WorldInfo, detect

from . import network, rendezvous
from .devices import RankInfo
from .rendezvous import InitMethod

_exported: dict[str, tuple[str | None, str]] = {}  # each one's value before, and the one we set


def assign(variables: Mapping[str, int | str | None]) -> None:
    """None removes a variable."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)


def export(variables: Mapping[str, str]) -> None:
    """Set these until `restore`."""
    _exported.update({name: (os.environ.get(name), value) for name, value in variables.items()})
    os.environ.update(variables)


def restore() -> None:
    """Put back those that the program has not changed since."""
    while _exported:
        name, (before, ours) = _exported.popitem()
        if os.environ.get(name) == ours:
            assign({name: before})


def for_interfaces(own_ip: str | None, ips: list[str | None]) -> dict[str, str]:
    """The interface variables that the user has not set.

    They must stay set while the job runs, since every new group reads them again.
    """
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        wanted = {"TP_SOCKET_IFNAME": chosen.split(",")[0]}
    else:
        wanted = network.interface_variables(own_ip, ips)
    return {name: value for name, value in wanted.items() if not os.environ.get(name)}


def for_this_torch() -> dict[str, str]:
    """On torch 2.7.0, `device_id` turns on a mode of NCCL that hangs at random."""
    import torch

    name = "TORCH_NCCL_USE_COMM_NONBLOCKING"
    return {name: "0"} if torch.__version__.startswith("2.7.0") and name not in os.environ else {}


def for_world(world: WorldInfo) -> dict[str, str]:
    """Whatever is known of it, under torchrun's names."""
    facts = {
        "RANK": world.rank,
        "WORLD_SIZE": world.world_size,
        "LOCAL_RANK": world.local_rank,
        "LOCAL_WORLD_SIZE": world.local_world_size,
        "GROUP_RANK": world.node_rank,
        "GROUP_WORLD_SIZE": world.num_nodes,
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.world_size,
        "MASTER_ADDR": world.master_addr,
        "MASTER_PORT": world.master_port,
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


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
    variables = for_world(
        replace(
            world, node_rank=node_rank, num_nodes=num_nodes, master_addr=address, master_port=port
        )
    )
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
