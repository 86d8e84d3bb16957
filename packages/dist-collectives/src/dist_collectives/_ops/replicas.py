"""The state that replicas share, and eight bytes for each leaf of it, computed where it is."""

import contextlib
import io
from enum import Enum
from numbers import Number
from os import PathLike
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .._errors import ArgumentError
from .._values.leaves import Refused, is_dtensor, to_tensor
from .._values.memory import as_bytes, from_bytes
from .._values.spelling import NotPlain, digest, spell
from .._values.tree import ByPath, flatten, walk


def state_of(x: Any, path: str = "x", whole: bool = False) -> ByPath:
    """Each leaf and None, with a module's parameters and buffers in the place of the module.

    With `whole`, the rest of its state dict counts too, such as extra state and packed weights.
    """
    flatten(x)  # it refuses a nesting that holds itself
    found = ByPath()
    for name, kind, node in walk(x, path):
        if isinstance(node, Module):
            others = _other_state(node) if whole else {}  # first, since FSDP2 then reshards
            found.update([*node.named_parameters(name), *node.named_buffers(name)])
            for key, rest in others.items():
                found.update(state_of(rest, f"{name}.{key}", whole))
        elif isinstance(node, Optimizer):
            parameters = [each for group in node.param_groups for each in group["params"]]
            states = {
                i: node.state[each] for i, each in enumerate(parameters) if each in node.state
            }
            found.update(state_of(node.param_groups, f"{name}.param_groups"))
            found.update(state_of(states, f"{name}.state"))
        elif kind is None or node is None:
            found[name] = node
    return found


def _other_state(module: Module) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    known = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return {key: value for key, value in state.items() if id(value) not in known}


def holds_optimizer(x: Any) -> bool:
    return any(isinstance(leaf, Optimizer) for leaf in flatten(x))


# A part and its temporaries fit a CPU's cache. On a device, they must outlast a kernel's launch.
_HOST_BYTES, _DEVICE_BYTES = 512 << 10, 16 << 20
# The constants of SplitMix64, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None)
_SPELT = (
    Number,
    str,
    bytes,
    set,
    frozenset,
    Enum,
    PathLike,
    type,
    FunctionType,
    torch.dtype,
    torch.device,
)


def shard_of(leaf: Any) -> tuple[str, str] | None:
    """If the ranks hold different parts of `leaf`: how it is cut, and which part this rank has."""
    if not is_dtensor(leaf) or all(each.is_replicate() for each in leaf.placements):
        return None
    mesh = leaf.device_mesh
    cuts = zip(leaf.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
    kept = [(size, at) if not each.is_replicate() else None for each, size, at in cuts]
    return repr((leaf.dtype, tuple(leaf.shape), leaf.placements, mesh.shape)), repr(kept)


def comparable(leaves: ByPath) -> dict[str, Tensor | str]:
    """Each leaf as a plain tensor, or else as its text."""
    return {path: _comparable(path, leaf) for path, leaf in leaves.items()}


def _comparable(path: str, leaf: Any) -> Tensor | str:
    if isinstance(leaf, io.BytesIO):  # as some modules keep their extra state
        leaf = leaf.getvalue()
    elif isinstance(leaf, Tensor) and leaf.is_quantized:
        leaf = leaf.dequantize()
    try:
        if isinstance(leaf, Tensor) or getattr(leaf, "shape", ()) != ():
            return to_tensor(leaf)
    except Refused as reason:
        raise ArgumentError(f"{path} {reason}") from None
    plain = leaf.item() if getattr(leaf, "shape", None) == () else leaf
    # Other objects may keep state where their text does not show it, as random.Random does.
    if plain is None or isinstance(plain, _SPELT):
        with contextlib.suppress(NotPlain):
            return spell(plain)
    raise ArgumentError(
        f"{path} is a {type(leaf).__name__}, which the ranks cannot compare. "
        "Pass its state, such as its state_dict(), or leave it out."
    )


def digests(leaves: dict[str, Tensor | str]) -> dict[str, str]:
    """They do not depend on a tensor's strides or device. Each device is waited for once."""
    found = {path: digest(leaf).hex() for path, leaf in leaves.items() if isinstance(leaf, str)}
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, Tensor):
            by_device.setdefault(leaf.device, {})[path] = leaf
    for tensors in by_device.values():
        sums = torch.stack([_checksum(tensor) for tensor in tensors.values()]).tolist()
        for (path, tensor), checksum in zip(tensors.items(), sums, strict=True):
            found[path] = digest((tensor.dtype, tuple(tensor.shape), checksum)).hex()
    return found


def _checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of the tensor's 64-bit words, each scrambled together with its position.

    The scrambling is one to one, so a change within one word always shows. Integers add up to the
    same bits in any order, and so on any device.
    """
    step = _HOST_BYTES if tensor.is_cpu else _DEVICE_BYTES
    data, total = as_bytes(tensor), torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(data), step):
        part = data[start : start + step]
        if len(part) % 8:
            part = torch.cat([part, part.new_zeros(-len(part) % 8)])
        first, count = start // 8, len(part) // 8
        words = torch.arange(first, first + count, dtype=torch.int64, device=tensor.device)
        words.mul_(_STEP).add_(from_bytes(part, torch.int64, (count,)))
        for shift, factor in _ROUNDS:
            words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # an unsigned shift
            if factor:
                words *= factor
        total += words.sum()
    return total
