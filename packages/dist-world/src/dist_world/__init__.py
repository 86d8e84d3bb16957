"""This process's rank, node, launcher, share of the data and seed, without importing torch."""

import sys as _sys
import typing as _typing

from ._arguments import timeout_seconds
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

_sys.modules[f"{__name__}._timeouts"] = _sys.modules[__name__]  # where pickles of 0.2 look

if _typing.TYPE_CHECKING:
    from ._batch_sampler import BatchSampler
    from ._info import WorldInfo, detect, get_world_info
    from ._sampler import Sampler
    from ._seeding import seed_everything
else:

    def __getattr__(name):
        # These load on first use: with dataclasses, they take longer than the rest of the package.
        if name == "BatchSampler":
            from . import _batch_sampler as module
        elif name == "Sampler":
            from . import _sampler as module
        elif name == "seed_everything":
            from . import _seeding as module
        elif name in __all__:
            from . import _info as module
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "BatchSampler",
    "DistributedError",
    "Sampler",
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
    "seed_everything",
    "shard",
    "standalone",
    "timeout_seconds",
]
