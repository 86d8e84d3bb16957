"""Everything that needs a private name of torch."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

# Any optimizer or DDP model imports this, which takes as long as importing torch itself.
SLOW_IMPORT = "torch._dynamo"


def process_groups() -> list[Any]:
    """Every live group, and after them their CPU backends.

    Dropped in this order, a Gloo backend dies last and through its own Python object, which lets
    go of the GIL. Dying with its group, it can deadlock on the GIL with its own worker thread.
    """
    groups = list(dist.distributed_c10d._world.pg_map)
    backends = []
    for group in groups:
        with suppress(RuntimeError):
            backends.append(group._get_backend(torch.device("cpu")))
    return [*groups, *backends]


def abort_groups() -> None:
    """Destroy every group without waiting for its NCCL calls."""
    dist.distributed_c10d._abort_process_group()


def untyped(storage: Any) -> torch.UntypedStorage:
    """A TypedStorage's bytes. The public way warns that the class is deprecated."""
    result: torch.UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return result


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    """What the functions that rebuild a pickled tensor expect."""
    kind: Any = torch.TypedStorage
    return kind(wrap_storage=storage, dtype=dtype, _internal=True)


def default_store() -> dist.distributed_c10d.Store:
    return dist.distributed_c10d._get_default_store()


def rpc_barrier(names: set[str] | None) -> None:
    """Torch's own RPC barrier logs a failure and carries on; the gather beneath it raises."""
    from torch.distributed.rpc import api

    api._all_gather(None, names)
