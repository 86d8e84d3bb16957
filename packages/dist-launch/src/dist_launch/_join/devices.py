"""The devices and backends that torch has here, and which of them each rank gets.

"GPU" stands for any kind of accelerator.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict

from dist_world import WorldInfo

from .._errors import LaunchError, LaunchTimeout
from .rendezvous import Poller

if TYPE_CHECKING:
    import torch

# Variables that hide devices from a process.
MASKS = ("_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")
_FIRST_RANK_TIMEOUT = 10.0


def device_module(kind: str) -> Any:
    """Such as ``torch.cuda``, or None."""
    import torch

    return getattr(torch, kind, None) if kind != "cpu" else None


def count_devices(kind: str) -> int:
    """Unlike ``is_available``, this leaves CUDA usable in a fork."""
    return int(getattr(device_module(kind), "device_count", int)())


def own_backends() -> dict[str, str]:
    """By device type, the backend that is made for it, whether or not this build has that."""
    import torch.distributed as dist

    known = dist.Backend.default_device_backend_map if dist.is_available() else {"cuda": "nccl"}
    return {kind: name for kind, name in known.items() if name not in ("gloo", "fake")}


def is_known_backend(backend: str) -> bool:
    """Asking also registers a backend that torch loads on first use, such as "nccl-lazy"."""
    import torch.distributed as dist

    return backend in dist.Backend.backend_list or dist.is_backend_available(backend)


def _kinds_of(backend: str) -> list[str]:
    """The accelerators that a backend is made for: none if it also serves the CPU, as Gloo does."""
    import torch.distributed as dist

    kinds = [kind for kind, own in own_backends().items() if own == backend]
    if not kinds and dist.is_available() and is_known_backend(backend):
        kinds = dist.Backend.backend_capability.get(backend, [])
    return [] if "cpu" in kinds else kinds


def _usable_backend(kind: str) -> str | None:
    import torch.distributed as dist

    name = own_backends().get(kind)
    return name if name and dist.is_available() and dist.is_backend_available(name) else None


def _gloo_serves(kind: str) -> bool:
    """Whether torch's own collectives, and so DDP, take such tensors on a Gloo group."""
    import torch.distributed as dist

    return not dist.is_available() or kind in dist.Backend.backend_capability["gloo"]


def default_kind() -> str:
    """The type of this machine's accelerator if torch has a backend for it, else "cpu"."""
    served = (kind for kind in own_backends() if _usable_backend(kind) or _gloo_serves(kind))
    return next((kind for kind in served if count_devices(kind)), "cpu")


def count_gpus() -> int:
    return count_devices(default_kind())


def _identities(kind: str) -> list[str]:
    """A name for each visible device, which is the same in every process of this host."""
    devices = device_module(kind)
    if not (count_devices(kind) and devices.is_available()):
        return []
    describe = getattr(devices, "get_device_properties", lambda index: None)
    masks = sorted(item for item in os.environ.items() if item[0].endswith(MASKS))
    return [str(getattr(describe(i), "uuid", (masks, i))) for i in range(count_devices(kind))]


def select(kind: str, index: int) -> None:
    """Make it the current device. MPS has only one, and no such function."""
    import torch

    if hasattr(device_module(kind), "set_device"):
        device_module(kind).set_device(torch.device(kind, index))


def any_initialised() -> bool:
    """Whether this process has used an accelerator, which its forks then cannot."""
    return any(getattr(device_module(kind), "is_initialized", bool)() for kind in own_backends())


def in_use() -> list[tuple[Any, int]]:
    """The module and index of each device on which this process has memory."""
    modules = [device_module(kind) for kind in own_backends()]
    return [
        (each, index)
        for each in modules
        if getattr(each, "is_initialized", bool)() and hasattr(each, "memory_reserved")
        for index in range(each.device_count())
        if each.memory_reserved(index)
    ]


class RankInfo(TypedDict):
    """What a rank tells the others about itself."""

    host: str
    local_rank: int | None
    master: str | None  # the master's address, as it resolves it
    kind: str  # the type of device that it would use
    gpus: list[str]  # the identities of those that it can see
    own_backend: str | None  # the backend for that type, if its torch has it
    demanded: bool  # the caller named the device, so the CPU will not do instead
    index: int | None  # if the caller named that too


def check_backend(backend: str | None) -> None:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend={backend!r} is not a name. Pass 'gloo', 'nccl' or None.")


def parse(device: object) -> torch.device | None:
    import torch

    fix = "Pass a type such as 'cuda', 'xpu' or 'cpu', a device such as 'cuda:1', or None."
    if not isinstance(device, str | torch.device | None):
        raise TypeError(f"device={device!r} is not a device. {fix}")
    try:
        return None if device is None else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device={device!r} is not a device that torch knows. {fix}") from None


def _kinds_named(backend: str, *, gloo_too: bool) -> list[str]:
    """The accelerators that a backend such as "nccl" or "cpu:gloo,xpu:xccl" is for."""
    kinds = []
    for kind, _, name in (part.rpartition(":") for part in backend.split(",")):
        if not kind:
            kinds += _kinds_of(name)
        elif kind != "cpu" and (gloo_too or name != "gloo"):
            kinds.append(kind)
    return kinds


def needs_own_devices(backend: str) -> bool:
    """Whether it includes NCCL, or another accelerator's equivalent."""
    return any(_kinds_of(part.rpartition(":")[2]) for part in backend.split(","))


def may_bind(backend: str) -> bool:
    """Whether to pass `device_id`, with which a mesh's groups are split from the default one.

    torch 2.8 and 2.9 fail to split a group that has several backends.
    """
    import torch

    cannot_split = "," in backend and torch.__version__.split(".")[:2] in (["2", "8"], ["2", "9"])
    return needs_own_devices(backend) and not cannot_split


def describe_rank(
    backend: str | None, device: torch.device | None, world: WorldInfo, master: str | None
) -> RankInfo:
    named = _kinds_named(backend, gloo_too=True) if backend else []
    if device is None:
        kind = next(iter(named), "cpu") if backend else default_kind()
    elif (kind := device.type) not in named and backend and needs_own_devices(backend):
        raise ValueError(
            f"backend={backend!r} does not go with device={str(device)!r}. Leave out one of them."
        )
    return RankInfo(
        host=socket.gethostname(),
        local_rank=world.local_rank,
        master=master,
        kind=kind,
        gpus=_identities(kind),
        own_backend=_usable_backend(kind),
        demanded=device is not None and kind != "cpu",
        index=None if device is None else device.index,
    )


def choose(
    infos: Sequence[RankInfo], rank: int, backend: str | None, *, may_share: bool = False
) -> tuple[str, int | None]:
    """This rank's backend and GPU index. All ranks get the same list, so their backends agree.

    GPUs are compared by identity, as SLURM may show each task a different GPU as number 0.
    """
    indices = _indices(infos)
    users: dict[tuple[str, str], list[int]] = {}
    for member, (info, index) in enumerate(zip(infos, indices, strict=True)):
        if index is not None:
            users.setdefault((info["host"], info["gpus"][index]), []).append(member)
    shared = next((members for members in users.values() if len(members) > 1), None)

    kind, own_backend = infos[rank]["kind"], infos[rank]["own_backend"]
    if any(info["kind"] != "cpu" and not info["own_backend"] for info in infos):
        obstacle = "this build of torch has none"
    elif None in indices:
        obstacle = f"rank {indices.index(None)} sees no GPU"
    elif any(info["kind"] != kind for info in infos):
        obstacle = "the ranks have different types of device"
    elif shared and not may_share:
        obstacle = f"ranks {shared} would share a GPU"
    else:
        # With Gloo beside it, CPU tensors travel too, and without a wait for the device.
        return backend or f"cpu:gloo,{kind}:{own_backend}", indices[rank]
    if backend and needs_own_devices(backend):
        raise LaunchError(
            f"Cannot use {own_backends().get(kind, backend).upper()}: {obstacle}. "
            f"Start one rank per GPU on a {kind.upper()} build of torch, or leave out the backend "
            "to fall back on Gloo."
        )
    keeps_device = infos[rank]["demanded"] or _gloo_serves(kind)
    return backend or "gloo", indices[rank] if keeps_device else None


def _indices(infos: Sequence[RankInfo]) -> list[int | None]:
    indices: list[int | None] = []
    seen: dict[str, int] = {}
    for member, info in enumerate(infos):
        host, kind, count, index = info["host"], info["kind"], len(info["gpus"]), info["index"]
        seen[host] = seen.get(host, 0) + 1
        if info["demanded"] and (index or 0) >= count:
            raise _missing(f"Rank {member}", kind, index, count)
        local_rank = seen[host] - 1 if info["local_rank"] is None else info["local_rank"]
        indices.append((local_rank % count if index is None else index) if count else None)
    return indices


def _missing(who: str, kind: str, index: int | None, count: int) -> LaunchError:
    device = kind if index is None else f"{kind}:{index}"
    return LaunchError(
        f"{who} was told to use {device!r}, but sees {count} such devices. Pass one that it has, "
        "or leave out device=."
    )


def of_live_group(backend: str, wanted: torch.device | None, world: WorldInfo) -> torch.device:
    """This rank's device in a group that is up already. It becomes the current device."""
    import torch
    import torch.distributed as dist

    bound: torch.device | None = getattr(dist.group.WORLD, "bound_device_id", None)
    if wanted is None:
        kinds = _kinds_named(backend, gloo_too=False) if needs_own_devices(backend) else []
        kind = next(filter(_identities, kinds), "cpu")
    else:
        kind = wanted.type
    if kind == "cpu":
        return torch.device("cpu")
    index, count = None if wanted is None else wanted.index, count_devices(kind)
    if (index or 0) >= count:
        raise _missing("This rank", kind, index, count)
    if bound is not None and bound.type == kind:
        if index not in (None, bound.index):
            raise LaunchError(
                f"init(device={str(wanted)!r}) found a live group that is bound to {bound}. Leave "
                "out the device to use that one, or destroy the group first."
            )
        index = bound.index
    elif count > 1:
        index = _find_index(kind, count, world) if index is None else index
        _publish_device(kind, index)
    select(kind, index or 0)
    return torch.device(kind, index or 0)


def _find_index(kind: str, count: int, world: WorldInfo) -> int:
    """The current device if the program has chosen one, else that of the local rank."""
    devices = device_module(kind)
    is_used = devices.is_initialized()
    if current := is_used and int(devices.current_device()):
        return current
    knows_local_rank = world.local_rank is not None
    local_rank = world.rank % count if world.local_rank is None else world.local_rank
    if local_rank % count == 0 or (knows_local_rank and not is_used):
        return local_rank % count
    # Device 0 is current both when the program chose it and when it chose none. If the host's
    # first rank has it too, nobody chose.
    first = _published_device(kind, world.rank - local_rank)
    if first is None:
        return local_rank % count if knows_local_rank else 0
    host, index = first
    is_taken = index == 0 and (knows_local_rank or host == socket.gethostname())
    return local_rank % count if is_taken else 0


def _publish_device(kind: str, index: int) -> None:
    import torch.distributed as dist

    from .._torch_private import default_store

    key = f"dist_launch/{kind}/{dist.get_rank()}"
    with suppress(RuntimeError):  # the store goes with rank 0, which may have finished
        default_store().set(key, f"{socket.gethostname()} {index}")


def _published_device(kind: str, rank: int) -> tuple[str, int] | None:
    """The host and device of a rank, if it calls `init` soon. Nothing obliges it to."""
    from .._torch_private import default_store

    store, key, poller = default_store(), f"dist_launch/{kind}/{rank}", Poller(_FIRST_RANK_TIMEOUT)
    with suppress(LaunchTimeout, RuntimeError):
        while not store.check([key]):
            poller.sleep(lambda: f"rank {rank}")
        host, _, index = store.get(key).decode().rpartition(" ")
        return host, int(index)
    return None
