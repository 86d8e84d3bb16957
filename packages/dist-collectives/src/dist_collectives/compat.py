"""The names of common `utils/distributed.py` files, with their wrong results corrected.

Without a process group, each acts as a world of one whatever the launcher says.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp, group

import dist_world

from ._api import gather as _gather
from ._api import reduce as _reduce
from ._protocol.group import Group, pin

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "gather_all_tensors",
    "group",
    "sync_ddp",
    "sync_ddp_if_available",
]


def _alone_if_uninitialised() -> Any:
    return dist_world.standalone(not dist_world.is_initialized())


def gather_all_tensors(result: Tensor, group: Group = None) -> list[Tensor]:
    """One tensor per rank, of any shapes. This rank's entry is `result` itself, with its graph.

    Examples:
        >>> gather_all_tensors(torch.arange(rank + 1))  # on 2 ranks
        [tensor([0]), tensor([0, 1])]
    """
    with _alone_if_uninitialised(), torch.no_grad():
        tensors = _gather.all_gather_list(result, group=group)
        tensors[pin(group).rank] = result
    return tensors


def sync_ddp(result: Tensor, group: Group = None, reduce_op: Any = None) -> Tensor:
    """Reduce `result`, by default to its sum, and write that into it if its dtype can hold it.

    `reduce_op` is a ReduceOp or a name in any case, "avg" included.

    Examples:
        >>> sync_ddp(torch.tensor(1 + rank), reduce_op="AVG").item()  # on 2 ranks
        1.5
    """
    op: Any = "sum" if reduce_op is None else reduce_op
    if isinstance(op, str):
        op = {"avg": "mean", "product": "prod"}.get(op.lower(), op.lower())
    with _alone_if_uninitialised():
        reduced: Tensor = _reduce.all_reduce(result, op, group=group)
    if not isinstance(result, Tensor) or reduced.dtype != result.dtype:
        return reduced
    # Through .data, as the original's in-place collective does not disturb autograd either.
    result.data.copy_(reduced)
    return result


def sync_ddp_if_available(result: Tensor, group: Group = None, reduce_op: Any = None) -> Tensor:
    """`sync_ddp`, or `result` untouched when there is no process group.

    Examples:
        >>> sync_ddp_if_available(torch.tensor(1 + rank), reduce_op="max")  # on 2 ranks
        tensor(2)
    """
    return sync_ddp(result, group, reduce_op) if dist_world.is_initialized() else result


def all_gather(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each of `tensors` concatenated over the ranks on dim 0, without gradients.

    Examples:
        >>> all_gather([torch.arange(rank + 1)])  # on 2 ranks
        [tensor([0, 0, 1])]
    """
    with _alone_if_uninitialised(), torch.no_grad():
        return _gather.all_gather(list(tensors))


def all_reduce(tensors: list[Tensor], average: bool = True) -> list[Tensor]:
    """Average or sum each of `tensors` in place, and return the list.

    An integer tensor cannot hold its average, so a float64 one takes its place in the list.

    Examples:
        >>> all_reduce([torch.tensor(1.0 + rank)])  # on 2 ranks
        [tensor(1.5000)]
    """
    with _alone_if_uninitialised():
        reduced = _reduce.all_reduce(list(tensors), "mean" if average else "sum")
    tensors = tensors if isinstance(tensors, list) else list(tensors)
    for index, value in enumerate(reduced):
        if value.dtype == tensors[index].dtype:
            tensors[index].data.copy_(value)
        else:
            tensors[index] = value
    return tensors
