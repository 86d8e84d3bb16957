"""Tensors as raw bytes and back. Backends refuse many dtypes, but bytes always travel."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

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


def join(pieces: Sequence[Tensor], device: torch.device) -> Tensor:
    """Byte tensors end to end on `device`, without a copy if there is only one."""
    if len(pieces) == 1:
        return move(pieces[0], device)
    if not pieces:
        return empty_bytes(0, device)
    return torch.cat([piece.to(device) for piece in pieces])


def read(tensor: Tensor) -> bytes:
    """The bytes of a contiguous CPU tensor, without NumPy."""
    return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def wrap(data: bytes | bytearray) -> Tensor:
    """A byte tensor that holds a copy of `data`."""
    tensor = empty_bytes(len(data))
    ctypes.memmove(tensor.data_ptr(), bytes(data), len(data))
    return tensor
