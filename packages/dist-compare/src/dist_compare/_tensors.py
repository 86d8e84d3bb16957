"""Small stand-ins for tensors and samples: sketches, digests and compact pickles."""

import ctypes
import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
_BUCKETS, _CHUNK = 1024, 1 << 18


def is_dtensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def whole(tensor: Any) -> Tensor:
    """Dense and detached. For a DTensor this communicates."""
    with torch.no_grad():
        plain: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor.detach()
    return plain.to_dense() if plain.is_sparse else plain


def sketch(tensor: Tensor) -> Tensor:
    """At most 1,024 sums of the elements, each with a random sign that is the same in every run.

    That is linear, and keeps any norm to within a few percent. So the difference of two sketches
    measures that of their tensors, however small it is.
    """
    flat = whole(tensor)
    flat = (torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat).flatten()
    if len(flat) <= _BUCKETS:
        return flat.to(CPU).to(torch.float64, copy=True)
    generator = torch.Generator().manual_seed(1)
    sums = torch.zeros(_BUCKETS, dtype=torch.float64, device=CPU)
    for start in range(0, len(flat), _CHUNK):
        part = flat[start : start + _CHUNK].to(CPU).double()
        rows = torch.nn.functional.pad(part, (0, -len(part) % _BUCKETS)).view(-1, _BUCKETS)
        sums += (rows * _chunk_signs()[: len(rows)]).sum(0) * _signs(_BUCKETS, generator)
    return sums


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return 2 * torch.randint(2, (count,), generator=generator, dtype=torch.float64, device=CPU) - 1


@functools.cache
def _chunk_signs() -> Tensor:
    """Drawing new ones for each chunk would take most of the time."""
    return _signs(_CHUNK, torch.Generator().manual_seed(0)).view(-1, _BUCKETS)


def norm(sketches: Iterable[Tensor]) -> float:
    return float(sum(each.square().sum().item() for each in sketches) ** 0.5)


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def to_bytes(tensor: Tensor) -> bytes:
    dense = tensor.detach().to(CPU).resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def generator_state(device: torch.device, generator: torch.Generator | None = None) -> bytes:
    """A digest. Without a generator, that of the device's default one."""
    if generator is not None:
        return digest(to_bytes(generator.get_state()))
    module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    return digest(to_bytes(module.get_rng_state()))


def from_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], kind: str) -> Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.view(shape).to(kind)


class _Pickler(pickle.Pickler):
    """torch's own way would write all of a dataset for each row that is a view of it."""

    def reducer_override(self, x: Any) -> Any:
        if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested:
            return NotImplemented
        return from_bytes, (to_bytes(x), x.dtype, tuple(x.shape), x.device.type)


def dumps(x: object) -> bytes:
    """Equal samples give equal bytes."""
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(x)
    return buffer.getvalue()
