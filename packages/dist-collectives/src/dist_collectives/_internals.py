"""Every private or version-dependent torch name that this package needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup, distributed_c10d


def registered_store(group: ProcessGroup) -> Store | None:
    """The group's store, or None once it is destroyed: torch drops this object at that moment."""
    entry = distributed_c10d._world.pg_map.get(group)
    return None if entry is None else entry[1]


def own_timeout(group: ProcessGroup, device_type: str) -> float:
    """The group's timeout in seconds. Third-party backends may not tell."""
    try:
        backend: Any = group._get_backend(torch.device(device_type))
        return float(backend.options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout.total_seconds()


def group_named(name: Any) -> ProcessGroup:
    return _resolve_process_group(name)


def renamed(name: str, before_2_13: str) -> Callable[..., Any]:
    """A function of torch.distributed whose old name warns on new versions."""
    function: Callable[..., Any] = getattr(dist, name, None) or getattr(dist, before_2_13)
    return function
