"""The gather layers of common `utils/distributed.py` files, with their wrong results corrected.

Without a process group, each acts as a world of one whatever the launcher says.

The layers are still `autograd.Function`s, whose `forward` or `backward` a subclass may replace.
Unlike the originals:

- stable-pretraining's `all_gather` and `all_reduce` return the result, not the local tensor. They
  refuse a sparse one.
- Ranks that disagree raise `MismatchError`, but lengths may differ in `GatherLayer` and
  `all_gather`, and `()` may meet `(1,)`. `AllGatherGrad` works on a subgroup, and raises outside
  it.
- If any rank's tensor requires gradients, every rank's result does, which takes one more small
  exchange. A rank under `no_grad` is then a mismatch.
- Second derivatives and strided gradients are right.
- A result is never a view of the input, and its `grad_fn` is not named after the layer.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed import GroupMember, ReduceOp

import dist_collectives
import dist_world
from dist_collectives.compat import gather_all_tensors, sync_ddp
from dist_collectives.operations import Group, eager

from ._collectives import functions
from ._internals import transforms_active

__all__ = [
    "AllGatherGrad",
    "FullGatherLayer",
    "GatherLayer",
    "all_gather",
    "all_gather_ddp_if_available",
    "all_reduce",
]


class _Layer(Function):
    """`apply` uses this package's own node, which has every kind of derivative and is checked.

    `forward` and `backward` say the same for torch.compile, and for a subclass that changes one.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "apply" not in vars(cls) and vars(cls).keys() & {"forward", "backward"}:
            cls.apply = vars(Function)["apply"]  # type: ignore[method-assign]


class GatherLayer(_Layer):
    """Cellarium's gather."""

    @staticmethod
    def apply(x: Tensor) -> tuple[Tensor, ...]:
        """One tensor per rank. Backward sums the ranks' gradients.

        Args:
            x: This rank's tensor.

        Examples:
            >>> GatherLayer.apply(torch.tensor([rank]))
            rank 0: (tensor([0]), tensor([1]))
            rank 1: (tensor([0]), tensor([1]))
        """
        return all_gather(x)

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> tuple[Tensor, ...]:
        return all_gather(input) if dist_world.is_initialized() else (input.clone(),)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        if not dist_world.is_initialized():
            return grads[0]
        return torch.stack(functions.all_to_all(grads)).sum(0)


class AllGatherGrad(_Layer):
    """Lightning's gather."""

    @staticmethod
    def apply(tensor: Tensor, group: Group = None) -> Tensor:
        """The ranks' tensors, stacked. Backward sums the ranks' gradients.

        Args:
            tensor: This rank's tensor.
            group: The ranks that take part; by default all.

        Examples:
            >>> AllGatherGrad.apply(torch.tensor([rank])).tolist()
            rank 0: [[0], [1]]
            rank 1: [[0], [1]]
        """
        return _stacked(tensor, group)

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group = None) -> Tensor:
        ctx.group = group
        return _stacked(tensor, group)

    @staticmethod
    def backward(ctx: Any, *grad_output: Tensor) -> tuple[Tensor, None]:
        return _own_row_of_sum(grad_output[0], ctx.group), None


class FullGatherLayer(_Layer):
    """stable-pretraining's gather."""

    @staticmethod
    def apply(x: Tensor) -> Tensor:
        """The ranks' tensors, stacked. Backward **averages** the ranks' gradients.

        Under DDP, parameters before it get 1/world_size of the gradient that one process gives.

        Args:
            x: This rank's tensor.

        Examples:
            >>> FullGatherLayer.apply(torch.tensor([rank])).tolist()
            rank 0: [[0], [1]]
            rank 1: [[0], [1]]
        """
        gathered = _stacked(x, None)
        size = len(gathered)
        if not gathered.requires_grad:
            return gathered
        gathered.register_hook(lambda grad: None if grad is None else grad / size)  # type: ignore[no-untyped-call]
        return gathered.clone()  # whose own gradient the hook does not touch

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _stacked(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _own_row_of_sum(grad / len(grad), None)


def all_gather_ddp_if_available(
    tensor: Tensor, group: Group = None, sync_grads: bool = False
) -> Tensor:
    """The ranks' tensors, stacked, with gradients only if asked; `tensor` without a group.

    Args:
        tensor: This rank's tensor.
        group: The ranks that take part; by default all.
        sync_grads: Whether the result has gradients.

    Examples:
        >>> all_gather_ddp_if_available(torch.ones(3)).shape
        rank 0: torch.Size([2, 3])
        rank 1: torch.Size([2, 3])
    """
    if not dist_world.is_initialized():
        return tensor
    with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
        return _stacked(tensor, group)


def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    """One differentiable tensor per rank; `(tensor,)` without a group. Lengths may differ.

    Args:
        tensor: This rank's tensor.
        group: The ranks that take part; by default all.

    Examples:
        >>> all_gather(torch.arange(rank + 1))
        rank 0: (tensor([0]), tensor([0, 1]))
        rank 1: (tensor([0]), tensor([0, 1]))
    """
    if not dist_world.is_initialized():
        return (tensor,)
    if _is_outside(group):
        return (tensor, *gather_all_tensors(tensor, group))  # which warns, and gives nothing
    own = _recording_like_the_others(tensor, group)
    own = own if own.ndim else own[None]
    rows_and_length: Any = (own, len(own))
    rows, lengths = functions.all_gather(rows_and_length, group=group)
    parts = rows.split(lengths)
    if not tensor.ndim:
        parts = [part.reshape(()) if len(part) == 1 else part for part in parts]
    return tuple(_copy_laid_out_like(tensor, part) for part in parts)


def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: Group = None) -> Tensor:
    """The differentiable reduction over the ranks; `tensor` without a group.

    Args:
        tensor: This rank's tensor.
        op: The ReduceOp.
        group: The ranks that take part; by default all.

    Examples:
        >>> all_reduce(torch.tensor(1.0 + rank), ReduceOp.AVG)
        rank 0: tensor(1.5000)
        rank 1: tensor(1.5000)
    """
    if not dist_world.is_initialized():
        return tensor
    if _is_outside(group):
        return sync_ddp(tensor, group)  # which warns, and does nothing
    if op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        return sync_ddp(tensor.clone(), group, op)
    if op == ReduceOp.PRODUCT:
        return _stacked(tensor, group).prod(0, dtype=tensor.dtype)
    own = _as_scalar(_recording_like_the_others(tensor, group))
    result = functions.all_reduce(own, op, group=group)
    if _is_dense(tensor) and not tensor.is_contiguous():
        return _copy_laid_out_like(tensor, result)
    return result.reshape(tensor.shape) if _is_one_element(tensor) else result


def _stacked(x: Tensor, group: Group) -> Tensor:
    if not dist_world.is_initialized():
        return x[None].clone()
    own = _as_scalar(_recording_like_the_others(x, group))
    rows = functions.all_gather(own, stack=True, group=group)
    if _is_dense(x) and not x.is_contiguous():
        return torch.stack([_copy_laid_out_like(x, row) for row in rows])
    return rows.reshape(-1, *x.shape).clone() if _is_one_element(x) else rows


def _own_row_of_sum(rows: Tensor, group: Group) -> Tensor:
    if dist_world.is_initialized():
        rows = functions.reduce_scatter(rows, group=group)
    return rows[0]


@eager
def _recording_like_the_others(x: Tensor, group: Group) -> Tensor:
    """If any rank's tensor requires gradients, every rank needs a node to join its backward."""
    is_float = _is_dense(x) and (x.is_floating_point() or x.is_complex())
    can_record = is_float and torch.is_grad_enabled() and not transforms_active()
    any_records = dist_collectives.all_reduce(can_record and x.requires_grad, "any", group=group)
    if any_records and can_record and not x.requires_grad:
        return x.clone().requires_grad_()
    return x


def _is_outside(group: object) -> bool:
    return isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER


def _is_dense(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def _is_one_element(x: object) -> bool:
    return _is_dense(x) and x.numel() == 1


def _as_scalar(x: Tensor) -> Tensor:
    """One rank's `()` may meet another's `(1,)`."""
    return x.reshape(()) if _is_one_element(x) else x


def _copy_laid_out_like(x: Tensor, value: Tensor) -> Tensor:
    """In memory of its own, so that editing one part cannot spoil the backward of another."""
    if x.is_contiguous() or x.shape != value.shape:
        return value.clone()
    return torch.empty_like(x, dtype=value.dtype).copy_(value)
