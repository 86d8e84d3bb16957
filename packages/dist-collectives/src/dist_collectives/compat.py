"""The names of common `utils/distributed.py` files, with their wrong results corrected.

Without a process group, each acts as a world of one whatever the launcher says.

Unlike the originals:

- Ranks that disagree raise `MismatchError`, but a gather takes any shapes, and a reduction takes
  `()` beside `(1,)`. Strided tensors and generators are reduced rightly.
- `"max"`, `"min"` and `"product"` do what they say, and do not sum. An unknown op is refused, and
  so is `PREMUL_SUM`: multiply first.
- A mean of floats is left in the input. One of integers or bools is a new float64 tensor. Half
  precision is summed in float32, and a sum may differ in its last bits.
- A backward that needs an overwritten value raises, unless that is a leaf or a view. Pass a clone.
- `all_reduce` reduces a tensor once if it is given twice.

As in the originals, a sum of bools is their OR, a product their AND, and bitwise ops and sparse
sums work. A rank outside `group` gets a warning, and its input or an empty list.
"""

import functools
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard, overload

import torch
from torch import Tensor
from torch.distributed import GroupMember, ReduceOp, group

import dist_world

from ._api import gather as _gather
from ._api import reduce as _reduce
from ._errors import ArgumentError
from ._internals import is_view
from .lowlevel import Group, eager, pin

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "gather_all_tensors",
    "group",
    "sync_ddp",
    "sync_ddp_if_available",
]

_OP_NAMES = (
    (ReduceOp.SUM, "sum"),
    (ReduceOp.AVG, "mean"),
    (ReduceOp.PRODUCT, "prod"),
    (ReduceOp.BAND, "bitwise and"),
    (ReduceOp.BOR, "bitwise or"),
    (ReduceOp.BXOR, "bitwise xor"),
)
_BITWISE = {"bitwise and": operator.and_, "bitwise or": operator.or_, "bitwise xor": operator.xor}


def gather_all_tensors(result: Tensor, group: Group = None) -> list[Tensor]:
    """One contiguous tensor per rank, of any shapes. This rank's is `result`, with its graph.

    Args:
        result: This rank's tensor.
        group: The ranks that take part; by default all.

    Examples:
        >>> gather_all_tensors(torch.arange(rank + 1))
        rank 0: [tensor([0]), tensor([0, 1])]
        rank 1: [tensor([0]), tensor([0, 1])]
    """
    if _warn_if_outside(group):
        return []
    with _communicating():
        tensors = _gather.all_gather_list(result, group=group)
        rank = pin(group).rank
    tensors[rank] = result.contiguous() if _is_dense(result) else result
    return tensors


def sync_ddp(result: Tensor, group: Group = None, reduce_op: Any = None) -> Tensor:
    """Reduce `result`, by default to its sum, and write that into it if its dtype can hold it.

    `reduce_op` is a ReduceOp or a name in any case, "avg" included. Backward communicates nothing:
    `result` gets the gradient of what is returned, divided by the number of ranks for a mean.

    Args:
        result: This rank's tensor.
        group: The ranks that take part; by default all.
        reduce_op: The reduction; by default the sum.

    Examples:
        >>> sync_ddp(torch.tensor(1 + rank), reduce_op="AVG").item()
        rank 0: 1.5
        rank 1: 1.5
    """
    if _warn_if_outside(group):
        return result
    # A mean by name leaves the graph of `result` alone: a loss is often averaged only to log it.
    in_graph = not isinstance(reduce_op, str)
    reduced: Tensor = _reduce_into([result], _op_name(reduce_op), group, in_graph)[0]
    return reduced


def sync_ddp_if_available(result: Tensor, group: Group = None, reduce_op: Any = None) -> Tensor:
    """`sync_ddp`, or `result` untouched when there is no process group.

    Args:
        result: This rank's tensor.
        group: The ranks that take part; by default all.
        reduce_op: The reduction; by default the sum.

    Examples:
        >>> sync_ddp_if_available(torch.tensor(1 + rank), reduce_op="max")
        rank 0: tensor(2)
        rank 1: tensor(2)
    """
    return sync_ddp(result, group, reduce_op) if dist_world.is_initialized() else result


def all_gather(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each of `tensors` concatenated over the ranks on dim 0, without gradients.

    Args:
        tensors: The tensors to gather, each along dim 0.

    Examples:
        >>> all_gather([torch.arange(rank + 1)])
        rank 0: [tensor([0, 0, 1])]
        rank 1: [tensor([0, 0, 1])]
    """
    given = list(tensors)
    with _communicating():
        return list(map(_in_format_of, given, _gather.all_gather(given)))


@overload
def all_reduce(tensors: tuple[Tensor, ...], average: bool = True) -> tuple[Tensor, ...]: ...
@overload
def all_reduce(tensors: list[Tensor] | Iterator[Tensor], average: bool = True) -> list[Tensor]: ...
@overload
def all_reduce(tensors: Iterable[Tensor], average: bool = True) -> Sequence[Tensor]: ...
def all_reduce(tensors: Iterable[Tensor], average: bool = True) -> Any:
    """Average or sum each of `tensors` in place, and return the sequence, or else a list.

    An integer tensor cannot hold its average, so a float64 one takes its place. Gradients are
    those of `sync_ddp`.

    Args:
        tensors: The tensors to reduce.
        average: Whether to divide the sums by the number of ranks.

    Examples:
        >>> all_reduce([torch.tensor(1.0 + rank)])
        rank 0: [tensor(1.5000)]
        rank 1: [tensor(1.5000)]
    """
    given = list(tensors)
    results = _reduce_into(given, "mean" if average else "sum", None, True)
    for index, tensor in enumerate(given):
        if _is_dense(tensor) and tensor.is_leaf and tensor.requires_grad:
            results[index] = tensor  # a parameter holds its mean, and stays a parameter
    if isinstance(tensors, list):
        tensors[:] = results
        return tensors
    if isinstance(tensors, Sequence | Tensor) and all(map(operator.is_, given, results)):
        return tensors
    return tuple(results) if isinstance(tensors, tuple) else results


@contextmanager
def _communicating() -> Iterator[None]:
    with dist_world.standalone(not dist_world.is_initialized()), torch.no_grad():
        yield


def _warn_if_outside(group: object) -> bool:
    """A rank may pass what `new_group` gave it for a group that it is not in."""
    is_marker = isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER
    if is_outside := is_marker and dist_world.is_initialized():
        warnings.warn(
            f"Rank {dist_world.get_rank()} does not belong to the given group, so this call does "
            "nothing here. Make it only on the group's ranks.",
            stacklevel=3,
        )
    return is_outside


def _is_dense(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def _in_format_of(given: object, result: Tensor) -> Tensor:
    if _is_dense(given) and not given.is_contiguous():
        for form in (torch.channels_last, torch.channels_last_3d):
            if given.is_contiguous(memory_format=form):
                return result.contiguous(memory_format=form)
    return result


def _op_name(op: object) -> Any:
    """What is not known here is left to `all_reduce`, which refuses it on all ranks."""
    if isinstance(op, str):
        return {"avg": "mean", "product": "prod"}.get(op.lower(), op.lower())
    if isinstance(op, ReduceOp | ReduceOp.RedOpType):
        return next((name for known, name in _OP_NAMES if op == known), op)
    return "sum" if op is None else op


@eager
def _reduce_into(given: list[Any], op: Any, group: Group, divide_in_place: bool) -> list[Any]:
    """Each reduction: the tensor itself where it can hold the value and the gradient."""
    with _communicating():
        values, size = _reductions(given, op, group), pin(group).size
    divisor = size if isinstance(op, str) and op == "mean" else 1
    results: dict[int, Any] = {}  # a tensor that is listed twice is divided once
    for x, value in zip(given, values, strict=True):
        if not isinstance(x, Tensor) or x.dtype != value.dtype:
            results[id(x)] = value
        elif id(x) not in results:
            results[id(x)] = x if size == 1 else _store(x, value, divisor, divide_in_place)
    return [results[id(x)] for x in given]


def _reductions(given: list[Any], op: Any, group: Group) -> list[Any]:
    name = op if isinstance(op, str) else None
    if name in _BITWISE:
        return [_bitwise(x, name, group) for x in given]
    sparse = {
        index: x
        for index, x in enumerate(given)
        if isinstance(x, Tensor) and x.is_sparse and name in ("sum", "mean")
    }
    # The ranks must agree on the tensors that this call leaves out, too.
    tag = str({index: (x.shape, x.sparse_dim()) for index, x in sparse.items()}) if sparse else None
    rest = [_as_scalar(x) for index, x in enumerate(given) if index not in sparse]
    reduced = iter(_reduce.all_reduce(rest, op, group=group, tag=tag))
    values = []
    for index, x in enumerate(given):
        value = _sparse_sum(x, name == "mean", group) if index in sparse else next(reduced)
        if _is_dense(x):
            is_flag = x.dtype == torch.bool and name in ("sum", "prod")
            value = (value.bool() if is_flag else value).reshape(x.shape)
        values.append(value)
    return values


def _as_scalar(x: Any) -> Any:
    """One rank's `()` may meet another's `(1,)`."""
    return x.reshape(()) if _is_dense(x) and x.numel() == 1 else x


def _bitwise(x: Any, name: str, group: Group) -> Tensor:
    parts = _gather.all_gather(_as_scalar(x), stack=True, group=group, tag=name)
    if not isinstance(parts, Tensor) or parts.is_floating_point() or parts.is_complex():
        raise ArgumentError(f"This value has no {name}. Pass a tensor of integers or bools.")
    value: Tensor = functools.reduce(_BITWISE[name], parts.unbind())
    return value.reshape(x.shape)


def _sparse_sum(x: Tensor, average: bool, group: Group) -> Tensor:
    x = x.coalesce()
    indices, values = _gather.all_gather((x.indices().T, x.values()), group=group)
    if average and not (x.is_floating_point() or x.is_complex()):
        values = values.double()
    total = torch.sparse_coo_tensor(indices.T, values, x.shape, check_invariants=False).coalesce()
    return total / pin(group).size if average else total


def _store(x: Tensor, value: Tensor, divisor: int, divide_in_place: bool) -> Tensor:
    """Write `value` into `x`. The result has that value, and the gradient of `x / divisor`."""
    scales = divisor > 1 and x.requires_grad and torch.is_grad_enabled()
    if scales and divide_in_place and not x.is_leaf and not _expanded_dims(x):
        _overwrite(x.div_(divisor), value)
        return x
    if _overwrite(x, value) and not scales:
        return x
    result = x / divisor if scales else x.clone()
    _overwrite(result, value)
    return result


def _expanded_dims(x: Tensor) -> list[int]:
    return [] if x.is_sparse else [d for d, n in enumerate(x.shape) if n > 1 and not x.stride(d)]


def _overwrite(x: Tensor, value: Tensor) -> bool:
    """False if `x` is expanded along a dim in which `value` varies."""
    # Autograd notices a write through detach(), and raises if backward needed the old value. It
    # would also raise without need: for batch norm's statistics, and for the views of unbind.
    is_unnoticed = x.is_leaf or is_view(x)
    target = x if x.is_sparse else x.data if is_unnoticed else x.detach()
    first = value
    for dim in _expanded_dims(x):
        target, first = target.narrow(dim, 0, 1), first.narrow(dim, 0, 1)
    if first is not value and not ((first == value) | (first.isnan() & value.isnan())).all():
        return False
    with torch.no_grad():
        target.copy_(first)
    return True
