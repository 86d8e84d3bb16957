"""What this build of torch knows about accelerators. "GPU" stands for any kind of them."""

import os
from typing import Any

# Variables that hide devices from a process.
MASKS = ("_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")


def module(kind: str) -> Any:
    """Such as ``torch.cuda``, or None."""
    import torch

    return getattr(torch, kind, None) if kind != "cpu" else None


def count(kind: str) -> int:
    """Unlike ``is_available``, this leaves CUDA usable in a fork."""
    return int(getattr(module(kind), "device_count", int)())


def own_backends() -> dict[str, str]:
    """By device type, the backend that is made for it, whether or not this build has that."""
    import torch.distributed as dist

    known = dist.Backend.default_device_backend_map if dist.is_available() else {"cuda": "nccl"}
    return {kind: name for kind, name in known.items() if name not in ("gloo", "fake")}


def is_known(backend: str) -> bool:
    """Asking also registers a backend that torch loads on first use, such as "nccl-lazy"."""
    import torch.distributed as dist

    return backend in dist.Backend.backend_list or dist.is_backend_available(backend)


def kinds_of(backend: str) -> list[str]:
    """The accelerators that a backend is made for: none if it also serves the CPU, as Gloo does."""
    import torch.distributed as dist

    kinds = [kind for kind, own in own_backends().items() if own == backend]
    if not kinds and dist.is_available() and is_known(backend):
        kinds = dist.Backend.backend_capability.get(backend, [])
    return [] if "cpu" in kinds else kinds


def usable_backend(kind: str) -> str | None:
    import torch.distributed as dist

    name = own_backends().get(kind)
    return name if name and dist.is_available() and dist.is_backend_available(name) else None


def gloo_serves(kind: str) -> bool:
    """Whether torch's own collectives, and so DDP, take such tensors on a Gloo group."""
    import torch.distributed as dist

    return not dist.is_available() or kind in dist.Backend.backend_capability["gloo"]


def default_kind() -> str:
    """The type of this machine's accelerator if torch has a backend for it, else "cpu"."""
    served = (kind for kind in own_backends() if usable_backend(kind) or gloo_serves(kind))
    return next((kind for kind in served if count(kind)), "cpu")


def count_gpus() -> int:
    return count(default_kind())


def identities(kind: str) -> list[str]:
    """A name for each visible device, which is the same in every process of this host."""
    devices = module(kind)
    if not (count(kind) and devices.is_available()):
        return []
    describe = getattr(devices, "get_device_properties", lambda index: None)
    masks = sorted(item for item in os.environ.items() if item[0].endswith(MASKS))
    return [str(getattr(describe(i), "uuid", (masks, i))) for i in range(count(kind))]


def select(kind: str, index: int) -> None:
    """Make it the current device. MPS has only one, and no such function."""
    import torch

    if hasattr(module(kind), "set_device"):
        module(kind).set_device(torch.device(kind, index))


def any_initialised() -> bool:
    """Whether this process has used an accelerator, which its forks then cannot."""
    return any(getattr(module(kind), "is_initialized", bool)() for kind in own_backends())


def in_use() -> list[tuple[Any, int]]:
    """The module and index of each device on which this process has memory."""
    modules = [module(kind) for kind in own_backends()]
    return [
        (each, index)
        for each in modules
        if getattr(each, "is_initialized", bool)() and hasattr(each, "memory_reserved")
        for index in range(each.device_count())
        if each.memory_reserved(index)
    ]
