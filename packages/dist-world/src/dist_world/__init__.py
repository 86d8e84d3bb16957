"""Rank, node, launcher and DataLoader worker of this process, without importing torch."""

from ._detect import detect
from ._errors import DistributedError, WorldError
from ._info import WorldInfo
from ._launchers import launcher_variables
from ._queries import (
    get_local_rank,
    get_local_world_size,
    get_rank,
    get_world_info,
    get_world_size,
    is_initialized,
    is_local_rank_zero,
    is_rank_zero,
)
from ._scopes import active_ranks, is_standalone, only_ranks, standalone
from ._sharding import Shard, WorkerInfo, get_shard, get_worker_info, shard
from ._timeouts import timeout_seconds

__all__ = [
    "DistributedError",
    "Shard",
    "WorkerInfo",
    "WorldError",
    "WorldInfo",
    "active_ranks",
    "detect",
    "get_local_rank",
    "get_local_world_size",
    "get_rank",
    "get_shard",
    "get_worker_info",
    "get_world_info",
    "get_world_size",
    "is_initialized",
    "is_local_rank_zero",
    "is_rank_zero",
    "is_standalone",
    "launcher_variables",
    "only_ranks",
    "shard",
    "standalone",
    "timeout_seconds",
]
