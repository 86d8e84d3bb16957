"""The record of one process's place in its job."""

from __future__ import annotations

from dataclasses import dataclass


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


ALONE = WorldInfo(0, 1, local_rank=0, local_world_size=1, node_rank=0, num_nodes=1)
