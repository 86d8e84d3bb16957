"""Which device and which backend each rank gets."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypedDict

from dist_world import WorldInfo

from .._errors import LaunchError, LaunchTimeout
from . import accelerators
from .rendezvous import Poller

if TYPE_CHECKING:
    import torch

_FIRST_RANK_TIMEOUT = 10.0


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
            kinds += accelerators.kinds_of(name)
        elif kind != "cpu" and (gloo_too or name != "gloo"):
            kinds.append(kind)
    return kinds


def needs_own_devices(backend: str) -> bool:
    """Whether it includes NCCL, or another accelerator's equivalent."""
    return any(accelerators.kinds_of(part.rpartition(":")[2]) for part in backend.split(","))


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
        kind = next(iter(named), "cpu") if backend else accelerators.default_kind()
    elif (kind := device.type) not in named and backend and needs_own_devices(backend):
        raise ValueError(
            f"backend={backend!r} does not go with device={str(device)!r}. Leave out one of them."
        )
    return RankInfo(
        host=socket.gethostname(),
        local_rank=world.local_rank,
        master=master,
        kind=kind,
        gpus=accelerators.identities(kind),
        own_backend=accelerators.usable_backend(kind),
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
            f"Cannot use {accelerators.own_backends().get(kind, backend).upper()}: {obstacle}. "
            f"Start one rank per GPU on a {kind.upper()} build of torch, or leave out the backend "
            "to fall back on Gloo."
        )
    keeps_device = infos[rank]["demanded"] or accelerators.gloo_serves(kind)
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
        kind = next(filter(accelerators.identities, kinds), "cpu")
    else:
        kind = wanted.type
    if kind == "cpu":
        return torch.device("cpu")
    index, count = None if wanted is None else wanted.index, accelerators.count(kind)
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
    accelerators.select(kind, index or 0)
    return torch.device(kind, index or 0)


def _find_index(kind: str, count: int, world: WorldInfo) -> int:
    """The current device if the program has chosen one, else that of the local rank."""
    devices = accelerators.module(kind)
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
