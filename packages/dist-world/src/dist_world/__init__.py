"""Rank, node, launcher and DataLoader worker of this process, without importing torch."""

import typing as _typing

from ._errors import DistributedError, WorldError
from ._launchers import launcher_variables
from ._queries import (
    get_local_rank,
    get_local_world_size,
    get_rank,
    get_world_size,
    is_initialized,
    is_local_rank_zero,
    is_rank_zero,
)
from ._scopes import active_ranks, is_standalone, only_ranks, standalone
from ._sharding import Shard, WorkerInfo, get_shard, get_worker_info, shard
from ._timeouts import timeout_seconds

if _typing.TYPE_CHECKING:
    from ._info import WorldInfo, detect, get_world_info
else:

    def __getattr__(name):
        # These need dataclasses, which takes longer to import than the rest of the package.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _info

        return globals().setdefault(name, getattr(_info, name))

    def __dir__():
        return sorted({*globals(), *__all__})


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
