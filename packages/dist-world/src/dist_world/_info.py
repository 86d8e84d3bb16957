"""Everything about one process's place in its job, as one record."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ._detect import NODE_FIELDS, Reading, choose, matching
from ._queries import Group, dist_if_initialized, place_in
from ._scopes import is_standalone


@dataclass(frozen=True)
class WorldInfo:
    """Where a process stands in its job. A fact that the launcher does not give is ``None``.

    Attributes:
        rank: This process's number, from 0.
        world_size: The number of processes.
        local_rank: This process's number on its node. It is not always a device index.
        local_world_size: The number of processes on this node. Nodes may differ.
        node_rank: This node's number, from 0.
        num_nodes: The number of nodes.
        master_addr: The host where the ranks meet.
        master_port: The port where the ranks meet.
        launcher: The launcher's short name, such as ``"torchrun"`` or ``"slurm"``.
    """

    rank: int
    world_size: int
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    num_nodes: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    launcher: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ValueError(
                f"There is no rank {self.rank} in a world of {self.world_size}. "
                "Give a rank from 0 to world_size - 1."
            )


_ALONE = WorldInfo(0, 1, local_rank=0, local_world_size=1, node_rank=0, num_nodes=1)


def detect(env: Mapping[str, str]) -> WorldInfo:
    """The `WorldInfo` that these variables describe. It ignores any live process group.

    Without a launcher's variables, the result is a world of one.

    Args:
        env: Environment variables, such as ``os.environ``.

    Raises:
        WorldError: A variable is unusable, or the launcher gives no rank or no world size.

    Examples:
        >>> world = detect({"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "8"})
        >>> world.launcher, world.rank, world.world_size, world.num_nodes
        ('openmpi', 3, 8, None)
    """
    if not isinstance(env, Mapping):
        raise TypeError(f"env={env!r} is not a mapping. Pass os.environ or a dict of strings.")
    reading = choose(env)
    return _info_from(reading, reading.require("rank"), reading.require("world_size"))


def get_world_info(group: Group | None = None) -> WorldInfo:
    """Everything that is known about this process's place, as a picklable `WorldInfo`.

    The rank and size of a live group win over the environment. The variables of a launcher that
    contradicts the group are ignored.

    Args:
        group: A ``ProcessGroup`` or a ``DeviceMesh`` to take ``rank`` and ``world_size`` from.
            The other fields still describe the whole job.

    Examples:
        >>> world = get_world_info()
        >>> world.rank, world.world_size, world.num_nodes
        rank 0: (0, 2, 1)
        rank 1: (1, 2, 1)
    """
    if is_standalone():
        return _ALONE
    dist = dist_if_initialized()
    if dist is None:
        info = detect(os.environ)
    else:
        rank, size = dist.get_rank(), dist.get_world_size()
        reading = matching(os.environ, rank, size)
        if reading is not None:
            info = _info_from(reading, rank, size)
        else:
            info = _ALONE if size == 1 else WorldInfo(rank, size)
    if group is None:
        return info
    rank, size = place_in(group, dist)
    return replace(info, rank=rank, world_size=size)


def _info_from(reading: Reading, rank: int, world_size: int) -> WorldInfo:
    fields = NODE_FIELDS if world_size == 1 and reading.world_size is None else reading.fields()
    local_rank, local_size, node_rank, num_nodes = (fields[field] for field in NODE_FIELDS)
    addr, port = reading.master()
    return WorldInfo(
        rank, world_size, local_rank, local_size, node_rank, num_nodes, addr, port, reading.name
    )
