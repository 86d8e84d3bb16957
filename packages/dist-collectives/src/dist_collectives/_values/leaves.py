"""Turn each kind of leaf into a tensor, and a result back into that kind."""

import importlib
import json
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._errors import ArgumentError
from .._internals import is_functional, is_transformed, is_zero_tensor
from .memory import CPU, are_allocated, is_allocated, read, wrap

# A leaf's kind ("tensor", "array", "numpy", "python", "int" or in TEXT), dtype and device type.
Spec = tuple[str, torch.dtype, str]
STRINGS = "array of strings"
TEXT = ("str", "bytes", "bytearray", STRINGS)

# Python ints span both int64 and uint64, so they travel as two exact halves of a complex128.
INT_RADIX = 2**32
_INT: Spec = ("int", torch.complex128, "cpu")
_NUMBERS: dict[type, Spec] = {
    float: ("python", torch.float64, "cpu"),
    bool: ("python", torch.bool, "cpu"),
    int: _INT,
    complex: ("python", torch.complex128, "cpu"),
}
# Plain CPU tensors of these dtypes need few checks, and a call may have thousands of leaves.
_COMMON: dict[torch.dtype, Spec] = {
    dtype: ("tensor", dtype, "cpu")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)
}
_DTYPE, _IS_CPU, _NDIM, _SHAPE = map(operator.attrgetter, ("dtype", "is_cpu", "ndim", "shape"))
_USE_OBJECTS = "Use all_gather_object or broadcast_object for it."


FREED = (
    "has lost its memory, as a parameter does while FSDP has it sharded. "
    "Use it while it holds data."
)


class Refused(Exception):
    """Why a leaf cannot travel, worded to follow the leaf's path."""


class LeafRefused(Exception):
    """A `Refused`, with the leaf's position in its nesting."""

    def __init__(self, leaf: int, reason: str) -> None:
        super().__init__(reason)
        self.leaf = leaf


def is_dtensor(x: object) -> bool:
    """A program that has not imported DTensor has none, and importing it takes long."""
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def whole_value(dtensor: Any) -> Tensor:
    """A DTensor is a value only if it is replicated on every dim of its mesh."""
    is_member = dtensor.device_mesh.get_coordinate() is not None
    if not (is_member and all(each.is_replicate() for each in dtensor.placements)):
        raise Refused(
            "is a DTensor of which this rank has only a part. Call .full_tensor() on every rank "
            "of its mesh, and pass that, or move a model's state with torch.distributed.checkpoint."
        )
    local: Tensor = dtensor.to_local()
    return local


def plain_argument(name: str, argument: Any) -> Any:
    """The argument, or its value if it is a DTensor."""
    if type(argument) is Tensor or not is_dtensor(argument):
        return argument
    try:
        return whole_value(argument)
    except Refused as reason:
        raise ArgumentError(f"{name} {reason}") from None


def to_tensor(leaf: object) -> Tensor:
    """A plain, detached tensor with the leaf's values, which may share its memory."""
    return as_tensor(*inspect_leaf(leaf)[:2])


def inspect_leaf(leaf: Any) -> tuple[Any, Spec, Sequence[int]]:
    """The leaf's data, spec and shape. The data is a Python number or a tensor in memory."""
    if type(leaf) is Tensor and (spec := _COMMON.get(leaf.dtype)) and leaf.is_cpu:
        try:  # a sparse or transformed tensor has no address, and a nested one no shape
            shape, address = leaf.shape, leaf.data_ptr()
        except RuntimeError:
            address = 0
        # One element at the start of a storage that has an address is there.
        if address and (not (shape or leaf.storage_offset()) or is_allocated(leaf)):
            return leaf, spec, shape
    if isinstance(leaf, Tensor):
        tensor = _plain(leaf)
        place = "cpu" if tensor.is_cpu else tensor.device.type
        return tensor, ("tensor", tensor.dtype, place), tensor.shape
    if (numpy := sys.modules.get("numpy")) and isinstance(leaf, (numpy.ndarray, numpy.generic)):
        if isinstance(leaf, (numpy.str_, numpy.bytes_)):
            return inspect_leaf(leaf.item())
        if type(leaf) is numpy.ndarray and (text := _strings_as_text(leaf)):
            return wrap(text), (STRINGS, torch.uint8, "cpu"), ()
        tensor = _from_numpy(numpy, leaf)
        kind = "array" if isinstance(leaf, numpy.ndarray) else "numpy"
        return tensor, (kind, tensor.dtype, "cpu"), tensor.shape
    for cls, spec in _NUMBERS.items():
        if isinstance(leaf, cls):
            number: Any = leaf
            if spec is _INT and not -(2**63) <= number < 2**64:
                raise Refused(f"is an integer of more than 64 bits. {_USE_OBJECTS}")
            return number, spec, ()
    name = type(leaf).__name__
    if isinstance(leaf, (str, bytes, bytearray)) and name in TEXT:  # a subclass would lose its type
        data = leaf.encode(errors="surrogatepass") if isinstance(leaf, str) else leaf
        return wrap(data), (name, torch.uint8, "cpu"), ()
    raise Refused(f"is a {name}, not a tensor, a number, an array or text. {_USE_OBJECTS}")


def common_forms(
    leaves: Sequence[Any],
) -> tuple[tuple[Spec, ...], tuple[Sequence[int], ...]] | None:
    """The specs and shapes of common tensors of one dtype, from loops that run in C."""
    if len(leaves) < 4 or set(map(type, leaves)) != {Tensor}:
        return None
    dtype, *others = set(map(_DTYPE, leaves))
    if others or dtype not in _COMMON or not all(map(_IS_CPU, leaves)):
        return None
    try:
        if not all(map(Tensor.data_ptr, leaves)):
            return None
        has_dims = any(map(_NDIM, leaves))
        shapes = tuple(map(_SHAPE, leaves)) if has_dims else ((),) * len(leaves)
    except RuntimeError:
        return None
    if (has_dims or any(map(Tensor.storage_offset, leaves))) and not are_allocated(leaves):
        return None
    return (_COMMON[dtype],) * len(leaves), shapes


def as_tensor(data: Any, spec: Spec) -> Tensor:
    """What `inspect_leaf` gave, as a tensor whose bytes are its values."""
    if not isinstance(data, Tensor):
        number = complex(*divmod(data, INT_RADIX)) if spec is _INT else data
        return torch.tensor(number, dtype=spec[1], device=CPU)
    if data.requires_grad:
        data = data.detach()
    tensor: Tensor = data.resolve_neg() if data.is_neg() else data
    return tensor


def _plain(tensor: Tensor) -> Tensor:
    if is_transformed(tensor):
        raise Refused("is inside a torch.func transform. Use dist_autograd, which works there.")
    if is_lazy(tensor):
        raise Refused("belongs to a lazy module that has not run yet. Call the module first.")
    if type(tensor) is not Tensor:
        tensor = _without_subclass(tensor)
    if tensor.is_nested:
        raise Refused("is a nested tensor. Call .unbind() first, or use all_gather_object.")
    if tensor.layout is not torch.strided:
        raise Refused(
            f"is a sparse tensor ({tensor.layout}). "
            "Call .to_dense() first, or use all_gather_object or broadcast_object."
        )
    if tensor.is_quantized:
        raise Refused("is quantized. Call .dequantize() first, or use all_gather_object.")
    if tensor.is_meta:
        raise Refused("is on the meta device and holds no data. Move it to a real device.")
    if is_functional(tensor) or tensor.device.type in ("lazy", "xla"):
        raise Refused("is lazy or functionalised, and has no memory to send. Pass a plain tensor.")
    if is_zero_tensor(tensor):  # autograd makes these, without memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not is_allocated(tensor):
        raise Refused(FREED)
    # Such a view keeps its sign in a flag, which raw bytes would lose.
    return tensor.detach().resolve_conj() if tensor.is_conj() else tensor


def _without_subclass(tensor: Any) -> Tensor:
    if is_dtensor(tensor):
        return _plain(whole_value(tensor))
    name = type(tensor).__name__
    if name == "AsyncCollectiveTensor":
        return _plain(tensor.wait())
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not tensor.is_nested:
        raise Refused(f"is a {name}, which has no memory of its own. Pass a plain tensor.")
    plain: Tensor = tensor.detach()
    return plain if type(plain) is Tensor or plain.is_nested else plain.as_subclass(Tensor)


def _from_numpy(numpy: Any, leaf: Any) -> Tensor:
    if hasattr(leaf, "mask"):
        raise Refused("is a masked array. Call .filled() first, or use all_gather_object.")
    array = numpy.asarray(leaf)
    dtype = array.dtype
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise Refused(f"has the NumPy dtype {dtype}, which torch lacks. {_USE_OBJECTS}")
    # torch shares only writable, aligned memory with native byte order and plain strides.
    shareable = array.flags.writeable and array.flags.aligned and dtype.isnative
    if not shareable or any(step < 0 or step % dtype.itemsize for step in array.strides):
        array = array.astype(dtype.newbyteorder("="), order="C")
    # The same width can have two type codes, and torch knows only one of them.
    return torch.from_numpy(array.view(f"{dtype.kind}{dtype.itemsize}"))


def _strings_as_text(array: Any) -> bytes | None:
    kind = array.dtype.kind
    if kind not in "USTO":
        return None
    items = [x.decode("latin-1") if kind == "S" else x for x in array.ravel().tolist()]
    is_text = all(type(item) is str for item in items)
    return json.dumps([kind, array.shape, items]).encode() if is_text else None


def _strings_from_text(text: bytes) -> Any:
    kind, shape, items = json.loads(text)
    items = [item.encode("latin-1") for item in items] if kind == "S" else items
    return importlib.import_module("numpy").array(items, dtype=kind).reshape(shape)


def _to_int(halves: complex) -> int:
    return int(halves.real) * INT_RADIX + int(halves.imag)


def restore(tensor: Tensor, kind: str) -> Any:
    """A result as the kind of leaf that was passed. Gathered numbers become a list."""
    if kind in TEXT:
        data = read(tensor)
        if kind == STRINGS:
            return _strings_from_text(data)
        if kind == "str":
            return data.decode(errors="surrogatepass")
        return data if kind == "bytes" else bytearray(data)
    if kind == "array":
        return tensor.numpy()
    if kind == "numpy":
        return list(tensor.numpy()) if tensor.ndim else tensor.numpy()[()]
    values: Any = tensor.tolist()
    if kind == "int" and tensor.is_complex():
        return [_to_int(halves) for halves in values] if tensor.ndim else _to_int(values)
    return values


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(spec: Spec, shape: object) -> str:
    """A leaf as error messages show it, such as `float32[2, 4]`."""
    kind, dtype, device = spec
    if kind == "int" or kind in TEXT:
        return kind
    if kind == "python":
        return dtype_name(dtype).rstrip("0123456789")
    if kind == "numpy":
        return f"numpy.{dtype_name(dtype)}"
    prefix = "numpy " if kind == "array" else ""
    return f"{prefix}{dtype_name(dtype)}{shape}" + ("" if device == "cpu" else f" on {device}")
