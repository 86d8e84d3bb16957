"""Where a tensor's elements lie: whether they are there at all, and whether others share them."""

import math
import operator
from collections.abc import Sequence

from torch import Tensor, UntypedStorage


def _reach(tensor: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = [(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return (sum(steps) + 1) * tensor.itemsize


def is_allocated(tensor: Tensor) -> bool:
    """FSDP and its like free a tensor's storage, and keep its shape."""
    reach, start = _reach(tensor), int(tensor.storage_offset()) * tensor.itemsize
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
