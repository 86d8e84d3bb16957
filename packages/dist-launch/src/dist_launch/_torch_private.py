"""Everything that needs a private name of torch."""

import pickle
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


def _timeouts(group: Any) -> list[float]:
    """In seconds. Third-party backends may not tell."""
    seconds = []
    for device in group._device_types:
        with suppress(RuntimeError, AttributeError):
            seconds.append(float(group._get_backend(device).options._timeout.total_seconds()))
    return seconds or [dist.default_pg_timeout.total_seconds()]


def default_timeout() -> float:
    return min(_timeouts(dist.group.WORLD))


def longest_timeout() -> float:
    return max(max(_timeouts(group)) for group in list(dist.distributed_c10d._world.pg_map))


def _group_key(group: Any) -> str:
    """Its name and first rank. Before torch 2.10, the groups of a mesh dim share one name."""
    return f"{group.group_name} {dist.get_global_rank(group, 0)}"


def collective_counts() -> tuple[int, dict[str, int]]:
    """How many calls this rank has issued on Gloo in all; and on NCCL and its like, by group.

    Only the second can be compared between ranks, since Gloo counts sends and receives too.
    """
    on_gloo, by_group = 0, {}
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        for device in group._device_types:
            with suppress(RuntimeError, AttributeError, ValueError, KeyError):  # or just destroyed
                backend = group._get_backend(device)
                count = backend._get_sequence_number_for_group()
                if "ccl" in backend.name().lower():  # also "nccl2", "nccl-lazy" and the like
                    by_group[_group_key(group)] = count
                else:
                    on_gloo += count
    return on_gloo, by_group


def recorded_calls() -> list[dict[str, Any]]:
    """The flight recorder's collectives on live groups, oldest first, with `group` and `ranks`.

    torch 2.6 records only NCCL's, and only on request. Later versions also record Gloo's, and 2.16
    has a recorder for each backend.
    """
    c10d: Any = torch._C._distributed_c10d
    groups: dict[str, Any] = {g.group_name: g for g in dist.distributed_c10d._world.pg_map}
    configs = ",".join(map(dist.get_backend_config, groups.values()))
    dumps = [c10d._dump_nccl_trace()] if hasattr(c10d, "_dump_nccl_trace") else []
    if hasattr(c10d, "_dump_fr_trace"):
        dumps.append(c10d._dump_fr_trace())
        for name in {pair.rpartition(":")[2] for pair in configs.split(",")} - {"gloo"}:
            with suppress(TypeError, ValueError, RuntimeError):
                dumps.append(c10d._dump_fr_trace(backend=name))
    facts = {
        name: {"group": _group_key(group), "ranks": dist.get_process_group_ranks(group)}
        for name, group in groups.items()
    }
    return [
        {**entry, **facts[entry["process_group"][0]]}
        for dump in dumps
        for entry in pickle.loads(dump).get("entries", ())
        if entry["process_group"][0] in groups and not entry["is_p2p"]
    ]


def has_queued_gloo_calls() -> bool | None:
    """None if there have been calls, but this torch has not recorded them."""
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    entries = pickle.loads(dump(includeStackTraces=False)).get("entries") if dump else None
    if not entries:
        return None if collective_counts()[0] else False
    names = {group.group_name for group in list(dist.distributed_c10d._world.pg_map)}
    return any(
        not (entry["retired"] or entry["is_p2p"]) and entry["process_group"][0] in names
        for entry in entries
    )


def is_loader_iterator(obj: object) -> bool:
    """Whether it is what iterates over a DataLoader, torch's own or one derived from that."""
    return isinstance(obj, torch.utils.data.dataloader._BaseDataLoaderIter)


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


def without_prefixes(store: dist.distributed_c10d.Store) -> dist.distributed_c10d.Store:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def rpc_barrier(names: set[str] | None) -> None:
    """Torch's own RPC barrier logs a failure and carries on; the gather beneath it raises."""
    from torch.distributed.rpc import api

    api._all_gather(None, names)
