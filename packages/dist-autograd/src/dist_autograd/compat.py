"""The gather layers of common `utils/distributed.py` files, with their wrong results corrected.

Without a process group, each acts as a world of one whatever the launcher says.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

import dist_world
from dist_collectives.lowlevel import Group

from . import _collectives

__all__ = [
    "AllGatherGrad",
    "FullGatherLayer",
    "GatherLayer",
    "all_gather",
    "all_gather_ddp_if_available",
    "all_reduce",
]


class GatherLayer:
    """Cellarium's gather."""

    @staticmethod
    def apply(x: Tensor) -> tuple[Tensor, ...]:
        """One tensor per rank. Backward sums the ranks' gradients.

        Examples:
            >>> GatherLayer.apply(torch.tensor([rank]))  # on 2 ranks
            (tensor([0]), tensor([1]))
        """
        return all_gather(x)


class AllGatherGrad:
    """Lightning's gather."""

    @staticmethod
    def apply(tensor: Tensor, group: Group = None) -> Tensor:
        """The ranks' tensors, stacked. Backward sums the ranks' gradients.

        Examples:
            >>> AllGatherGrad.apply(torch.tensor([rank])).tolist()  # on 2 ranks
            [[0], [1]]
        """
        if not dist_world.is_initialized():
            return tensor[None].clone()
        return _collectives.all_gather(tensor, stack=True, group=group)


class FullGatherLayer:
    """stable-pretraining's gather."""

    @staticmethod
    def apply(x: Tensor) -> Tensor:
        """The ranks' tensors, stacked. Backward **averages** the ranks' gradients.

        Under DDP, parameters before it get 1/world_size of the gradient that one process gives.

        Examples:
            >>> FullGatherLayer.apply(torch.tensor([rank])).tolist()  # on 2 ranks
            [[0], [1]]
        """
        gathered = AllGatherGrad.apply(x)
        size = len(gathered)
        if gathered.requires_grad:
            gathered.register_hook(lambda grad: None if grad is None else grad / size)  # type: ignore[no-untyped-call]
        return gathered


def all_gather_ddp_if_available(
    tensor: Tensor, group: Group = None, sync_grads: bool = False
) -> Tensor:
    """The ranks' tensors, stacked, with gradients only if asked; `tensor` without a group.

    Examples:
        >>> all_gather_ddp_if_available(torch.ones(3)).shape  # on 2 ranks
        torch.Size([2, 3])
    """
    if not dist_world.is_initialized():
        return tensor
    with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
        return AllGatherGrad.apply(tensor, group)


def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    """One differentiable tensor per rank; `(tensor,)` without a group. Lengths may differ.

    Examples:
        >>> all_gather(torch.arange(rank + 1))  # on 2 ranks
        (tensor([0]), tensor([0, 1]))
    """
    if not dist_world.is_initialized():
        return (tensor,)
    mine: Any = (tensor, len(tensor) if tensor.ndim else 1)
    rows, lengths = _collectives.all_gather(mine, group=group)
    # Slices, unlike the views from split or unbind, may be edited in place.
    if not tensor.ndim:
        return tuple(rows[rank] for rank in range(len(lengths)))
    stops = itertools.accumulate(lengths)
    return tuple(rows[stop - n : stop] for stop, n in zip(stops, lengths, strict=True))


def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: Group = None) -> Tensor:
    """The differentiable sum, mean, min or max over the ranks; `tensor` without a group.

    Examples:
        >>> all_reduce(torch.tensor(1.0 + rank), ReduceOp.AVG)  # on 2 ranks
        tensor(1.5000)
    """
    if not dist_world.is_initialized():
        return tensor
    if op == ReduceOp.PRODUCT:
        return AllGatherGrad.apply(tensor, group).prod(0, dtype=tensor.dtype)
    return _collectives.all_reduce(tensor, op, group=group)
