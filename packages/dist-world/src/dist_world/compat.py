"""The names of Cellarium, stable-pretraining and TorchOpt, for projects that are moving over.

Unlike the originals:

- The values are read at each call, under any launcher. An empty variable is unset, and variables
  that contradict each other raise `WorldError`. Before Lightning's group exists, the rank is
  `LOCAL_RANK` on node 0, and an error on other nodes.
- Write `get_world_info().rank` for TorchOpt's `get_world_info.rank`. Each call makes a new tuple,
  and `get_worker_info()` returns a named one.
- The warning of `get_rank_and_num_replicas()` has other text, and points at your line. Like the
  original, that function looks only at the process group, which a spawned worker lacks.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

from . import _info, _queries
from ._detect import choose
from ._scopes import is_standalone
from ._sharding import get_worker_info

__all__ = [
    "WorldInfo",
    "default_worker_name_format",
    "get_local_rank",
    "get_local_world_size",
    "get_rank",
    "get_rank_and_num_replicas",
    "get_worker_info",
    "get_world_info",
    "get_world_rank",
    "get_world_size",
    "is_dist_avail_and_initialized",
    "set_worker_name_format",
]


def is_dist_avail_and_initialized() -> bool:
    """Whether a process group is live.

    Examples:
        >>> is_dist_avail_and_initialized()  # after init_process_group
        True
    """
    return _queries.is_initialized()


def get_rank_and_num_replicas() -> tuple[int, int]:
    """The process group's ``(rank, size)``; without one, ``(0, 1)`` and a ``UserWarning``.

    Examples:
        >>> get_rank_and_num_replicas()
        rank 0: (0, 2)
        rank 1: (1, 2)
    """
    if _queries.is_initialized() or is_standalone():
        return _queries.get_rank(), _queries.get_world_size()
    warnings.warn(
        "The default process group has not been initialized, so this process counts as rank 0 "
        "of 1. Use dist_world.get_rank() and get_world_size() to follow the launcher instead.",
        UserWarning,
        stacklevel=2,
    )
    return 0, 1


def default_worker_name_format(
    world_rank: int,
    world_size: int,
    local_rank: int | None = None,
    local_world_size: int | None = None,
) -> str:
    """``worker`` and the rank, padded with zeros to as many digits as the world size has.

    Args:
        world_rank: The worker's global rank.
        world_size: The number of workers.
        local_rank: Not used.
        local_world_size: Not used.

    Examples:
        >>> default_worker_name_format(3, 12)
        'worker03'
    """
    return f"worker{world_rank:0{len(str(world_size))}}"


_worker_name_format: Callable[..., str] = default_worker_name_format


def set_worker_name_format(fn: Callable[..., str]) -> None:
    """Choose the function that makes `WorldInfo.worker_name`.

    Args:
        fn: Gets the four fields of `WorldInfo` by keyword, and returns the name.

    Examples:
        >>> set_worker_name_format("w{world_rank}of{world_size}".format)
        >>> get_world_info().worker_name
        rank 0: 'w0of2'
        rank 1: 'w1of2'
        >>> set_worker_name_format(default_worker_name_format)
    """
    if not callable(fn):
        raise TypeError(
            f"{fn!r} is not callable. Pass a function, such as 'w{{world_rank}}'.format."
        )
    global _worker_name_format
    _worker_name_format = fn


class WorldInfo(NamedTuple):
    """TorchOpt's record of a process's place.

    Attributes:
        world_rank: This process's number, from 0.
        world_size: The number of processes.
        local_rank: This process's number on its node.
        local_world_size: The number of processes on this node.
    """

    world_rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @property
    def rank(self) -> int:
        """Another name for ``world_rank``."""
        return self.world_rank

    @property
    def worker_name(self) -> str:
        """This process's name for RPC."""
        return _worker_name_format(**self._asdict())


def get_world_info() -> WorldInfo:
    """This process's place. An unknown rank is given as 0, and an unknown size as 1.

    Examples:
        >>> get_world_info()
        rank 0: WorldInfo(world_rank=0, world_size=2, local_rank=0, local_world_size=2)
        rank 1: WorldInfo(world_rank=1, world_size=2, local_rank=1, local_world_size=2)
    """
    if _queries.is_initialized() or is_standalone():
        fields = vars(_info.get_world_info())
    else:
        reading = choose(os.environ)
        fields = reading.fields()
        if fields["node_rank"]:  # here a default of 0 would be known to be wrong
            reading.require("rank")
    return WorldInfo(
        fields["rank"] or 0,
        fields["world_size"] or 1,
        fields["local_rank"] or 0,
        fields["local_world_size"] or 1,
    )


def get_world_rank() -> int:
    """This process's global rank. ``get_rank`` is another name for this function.

    Examples:
        >>> get_world_rank()
        rank 0: 0
        rank 1: 1
    """
    return get_world_info().world_rank


get_rank = get_world_rank


def get_world_size() -> int:
    """The number of processes.

    Examples:
        >>> get_world_size()
        2
    """
    return get_world_info().world_size


def get_local_rank() -> int:
    """This process's rank on its node, or 0 if that is unknown.

    Examples:
        >>> get_local_rank()  # two ranks on one node
        rank 0: 0
        rank 1: 1
    """
    return get_world_info().local_rank


def get_local_world_size() -> int:
    """The number of processes on this node, or 1 if that is unknown.

    Examples:
        >>> get_local_world_size()  # two ranks on one node
        2
    """
    return get_world_info().local_world_size
