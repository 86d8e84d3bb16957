"""Where a tensor's data lies: its raw bytes, who shares them, and what their device can do.

Backends refuse many dtypes, but bytes always travel.
"""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._internals import constant_when_compiled

CPU = torch.device("cpu")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def carrier(dtype: torch.dtype) -> torch.dtype:
    """A dtype of the same size that every copying kernel supports and autocast leaves alone."""
    return _INTEGERS.get(dtype.itemsize, dtype)


def flat(tensor: Tensor) -> Tensor:
    """The elements in row-major order with stride 1, which `reshape(-1)` does not promise."""
    if not tensor.is_contiguous():
        tensor = tensor.view(carrier(tensor.dtype)).contiguous().view(tensor.dtype)
    return tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes, without a copy if it is contiguous."""
    return flat(tensor).view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """The reverse of `as_bytes`; it copies only bytes that are not aligned for the dtype."""
    if data.storage_offset() % dtype.itemsize:
        data = data.clone()
    return data.view(dtype).view(tuple(shape))


def empty_bytes(count: int, device: torch.device = CPU) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which is slow even when there is nothing to do."""
    return tensor if tensor.device == device else tensor.to(device)


def join(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Their bytes end to end on `device`, without a copy if there is only one."""
    if len(tensors) == 1:
        return move(as_bytes(tensors[0]), device)
    if not tensors:
        return empty_bytes(0, device)
    return torch.cat([move(as_bytes(tensor), device) for tensor in tensors])


def read(tensor: Tensor) -> bytes:
    """The bytes of a CPU tensor, without NumPy."""
    if not tensor.is_contiguous():
        tensor = flat(tensor)
    return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def wrap(data: bytes | bytearray) -> Tensor:
    """A byte tensor that holds a copy of `data`."""
    tensor = torch.empty(len(data), dtype=torch.uint8, device=CPU)
    ctypes.memmove(tensor.data_ptr(), bytes(data), len(data))
    return tensor


def _reach(tensor: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = [(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return (sum(steps) + 1) * tensor.itemsize


def is_allocated(tensor: Tensor) -> bool:
    """FSDP and its like free a tensor's storage, and keep its shape."""
    reach = tensor.nbytes if tensor.is_contiguous() else _reach(tensor)
    start = int(tensor.storage_offset()) * tensor.itemsize
    return not reach or start + reach <= tensor.untyped_storage().nbytes()


def are_allocated(tensors: Sequence[Tensor]) -> bool:
    """`is_allocated` of all. In the usual case the loops run in C."""
    if any(map(Tensor.storage_offset, tensors)) or not all(map(Tensor.is_contiguous, tensors)):
        return all(map(is_allocated, tensors))
    sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    return all(map(operator.le, map(operator.attrgetter("nbytes"), tensors), sizes))


def _may_repeat_elements(tensor: Tensor) -> bool:
    covered = 1
    for step, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and step < covered:
            return True
        covered += (length - 1) * step
    return False


def _interleave(a: Tensor, b: Tensor) -> bool:
    """Whether the two take turns at one stride, as different columns of a matrix do."""
    period = math.gcd(*[t.stride(0) * t.itemsize if t.ndim else 0 for t in (a, b)])
    if not (a.ndim and b.ndim and period):
        return False
    gap = (b.data_ptr() - a.data_ptr()) % period
    return _reach(a[0]) <= gap <= period - _reach(b[0])


def overlapping(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The pairs that may have elements in common. A tensor can be such a pair with itself."""
    pairs = []
    spans = [(str(t.device), t.data_ptr(), i) for i, t in enumerate(tensors) if t.numel()]
    reaching: list[tuple[str, int, int]] = []
    for device, start, index in sorted(spans):
        tensor = tensors[index]
        reaching = [span for span in reaching if span[0] == device and span[1] > start]
        pairs += [(i, index) for _, _, i in reaching if not _interleave(tensors[i], tensor)]
        if not tensor.is_contiguous() and _may_repeat_elements(tensor):
            pairs.append((index, index))
        reaching.append((device, start + _reach(tensor), index))
    return pairs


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
