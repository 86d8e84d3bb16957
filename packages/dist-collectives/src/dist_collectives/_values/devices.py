"""What an accelerator can do, asked in a way that serves any kind of them."""

from typing import Any

import torch

from .._internals import constant_when_compiled


@constant_when_compiled
def has_float64(device: torch.device) -> bool:
    """MPS refuses to allocate it, some XPUs to compute in it, and NPUs hand out float32."""
    try:
        return torch.ones(1, dtype=torch.float64, device=device).dtype == torch.float64
    except (TypeError, RuntimeError):
        return False


def capturing_module(device_type: str) -> Any:
    """The module of a device that has graphs, such as `torch.cuda`; otherwise None."""
    module = getattr(torch, device_type, None)
    return module if hasattr(module, "is_current_stream_capturing") else None


def is_capturing(device_type: str) -> bool:
    """Whether this thread's work on such a device goes into a graph, to be replayed later."""
    module = capturing_module(device_type)
    # Asking about the stream first would initialise the device.
    return bool(module and module.is_initialized() and module.is_current_stream_capturing())


def current_stream(device: torch.device) -> Any:
    """None on a device without streams, such as the CPU or MPS."""
    ask = getattr(getattr(torch, device.type, None), "current_stream", None)
    return None if ask is None or device.type == "cpu" else ask(device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A CPU tensor on `device`, without waiting for the work that is queued there."""
    # MPS would read the tensor later, when it may have been freed.
    return tensor.to(device, non_blocking=device.type != "mps")
