"""Collectives for a group that computes one loss together, as tensor-parallel layers do.

A tensor is either replicated, with the same value on every rank, or sharded. The loss is
replicated, every rank calls `backward()` on it, and there is no DDP over this group. Each shard and
each copy of a parameter then gets the gradient that one process would give it.

| function | from | to | backward |
|---|---|---|---|
| `replicate` | replicated | each rank's own use | sums |
| `all_reduce` | each rank's term of a sum | replicated | the identity |
| `split` | replicated | sharded | gathers |
| `all_gather` | sharded | replicated | takes this rank's part |
| `reshard` | sharded along one dim | sharded along another | the reverse |

`x` is a tensor or a nesting of tensors. The keywords are as in `dist_autograd`.
"""

import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor

from dist_collectives import ArgumentError
from dist_collectives.operations import (
    AllGather,
    AllReduce,
    AllToAll,
    Axis,
    Group,
    ReduceScatter,
    Scope,
    Term,
    Timeout,
    flatten,
    leaf_paths,
    pin,
    run,
    unflatten,
)

from ._graph.node import Tag, add_node, apply, run_together
from ._graph.step import SAME_LEAVES, Derive, Step, may_have_derivative
from ._nestings import tensors_in, with_tensors, without_dtensors

__all__ = ["all_gather", "all_reduce", "replicate", "reshard", "split"]

T = TypeVar("T")

_Name = Literal["replicate", "all_reduce", "split", "all_gather"]
# Each map's backward is its partner.
_PARTNERS: dict[_Name, _Name] = {
    "replicate": "all_reduce",
    "all_reduce": "replicate",
    "split": "all_gather",
    "all_gather": "split",
}
_TERM = Term("model_parallel", None, "Use dist_autograd.model_parallel on every rank, or on none.")
# For each group, its latest call from here and how many maps without a call have followed that.
# Ranks that run the same code agree on this, which keeps two backwards from being confused.
_positions: "weakref.WeakKeyDictionary[object, tuple[int, int]]" = weakref.WeakKeyDictionary()


def replicate(
    x: T, *, group: Group = None, timeout: Timeout = None, check: bool = True, tag: Tag = None
) -> T:
    """A copy of the replicated `x`, for this rank's own share of the work. Backward sums.

    Args:
        x: The same on every rank, such as the input of a column-parallel layer.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.tensor(1.0, requires_grad=True)
        >>> all_reduce(replicate(x) * [3, 4][rank]).backward()
        >>> x.grad
        rank 0: tensor(7.)
        rank 1: tensor(7.)
    """
    scope = Scope(group, timeout, check, tag)
    return _call("replicate", scope, x, lambda x: _Map("replicate", scope, x).apply())


def all_reduce(
    x: T, *, group: Group = None, timeout: Timeout = None, check: bool = True, tag: Tag = None
) -> T:
    """The sum over the ranks, replicated. Backward is the identity.

    Args:
        x: This rank's term, such as the output of a row-parallel layer.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> x = torch.tensor(1.0 + rank, requires_grad=True)
        >>> all_reduce(x).square().backward()
        >>> x.grad
        rank 0: tensor(6.)
        rank 1: tensor(6.)
    """
    scope = Scope(group, timeout, check, tag)
    return _call("all_reduce", scope, x, lambda x: _Map("all_reduce", scope, x).apply())


def split(
    x: T,
    dim: int,
    *,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """This rank's part of the replicated `x`. Backward gathers.

    Args:
        x: The same on every rank.
        dim: The dim to cut along.
        sizes: The length of each rank's part; by default those of torch.tensor_split.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> split(torch.arange(3), 0)
        rank 0: tensor([0, 1])
        rank 1: tensor([2])
    """
    scope = Scope(group, timeout, check, tag)
    return _call(
        "split", scope, x, lambda x: _Map("split", scope, x, _cuts(x, dim, sizes, scope)).apply()
    )


def all_gather(
    x: T,
    dim: int,
    *,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """The ranks' parts concatenated, replicated. Backward takes this rank's part.

    Args:
        x: This rank's part, whose length may differ and may be 0.
        dim: The dim to join along.
        sizes: With `check=False`, each rank's length if they differ.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> all_gather(torch.full((2 - rank,), rank), 0)
        rank 0: tensor([0, 0, 1])
        rank 1: tensor([0, 0, 1])
    """
    scope = Scope(group, timeout, check, tag)

    def gather(x: Any) -> Any:
        _dims(x, "dim", dim)
        return _Map("all_gather", scope, x, gather=AllGather(dim=dim, sizes=sizes)).apply()

    return _call("all_gather", scope, x, gather)


def reshard(
    x: T,
    *,
    split_dim: int,
    gather_dim: int,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    timeout: Timeout = None,
    check: bool = True,
    tag: Tag = None,
) -> T:
    """`split(all_gather(x, gather_dim), split_dim)` in one all-to-all, without the whole tensor.

    Args:
        x: This rank's part along `gather_dim`, whose length may differ and may be 0.
        split_dim: The dim along which the result is sharded.
        gather_dim: The dim along which `x` is sharded.
        sizes: The length of each rank's part of `split_dim`; by default those of
            torch.tensor_split.
        group: The ranks that take part; by default all.
        timeout: How long to wait for them; by default the group's own timeout.
        check: False promises equal shapes on all ranks, and skips the handshake.
        tag: A label that must be the same on every rank.

    Examples:
        >>> reshard(torch.tensor([[1, 2]]) + 10 * rank, split_dim=1, gather_dim=0).tolist()
        rank 0: [[1], [11]]
        rank 1: [[2], [12]]
    """
    scope = Scope(group, timeout, check, tag)
    return _call("reshard", scope, x, lambda x: _reshard(x, split_dim, gather_dim, sizes, scope))


def _reshard(x: Any, split_dim: int, gather_dim: int, sizes: Any, scope: Scope) -> Any:
    _dims(x, "split_dim", split_dim)
    cuts, joins = _cuts(x, split_dim, sizes, scope), _dims(x, "gather_dim", gather_dim)
    parts, layouts = [], []
    for tensor, cut, join in zip(flatten(x), cuts, joins, strict=True):
        if cut.dim == join:
            raise ArgumentError(
                f"split_dim and gather_dim are both dim {join}. "
                "Pass two dims, or use dist_autograd.all_to_all to move rows between ranks."
            )
        parts.append(tensor.split_with_sizes(cut.sizes, cut.dim))
        shape = [tuple(cut.sizes) if i == cut.dim else n for i, n in enumerate(tensor.shape)]
        layouts.append((*shape[:join], "any", *shape[join + 1 :]))
    chunks = [unflatten(x, [each[rank] for each in parts]) for rank in range(pin(scope.group).size)]
    fix = "Pass the same dims and sizes, and tensors that differ only along gather_dim."
    term = Term("shapes", tuple(layouts), fix)
    received = map(flatten, apply(AllToAll(), chunks, scope, (term,)).result)
    columns = zip(joins, *received, strict=True)
    return unflatten(x, [torch.cat(column, join) for join, *column in columns])


def _call(name: str, scope: Scope, x: T, body: Callable[[Any], Any]) -> T:
    def checked() -> Any:
        for index, leaf in enumerate(flatten(x)):
            if not isinstance(leaf, Tensor):
                raise ArgumentError(
                    f"{leaf_paths(x)[index]} is a {type(leaf).__name__}. Pass tensors."
                )
        if pin(scope.group).group is None:
            run(AllReduce(), None, scope)  # it raises if a launcher's ranks have made no group
        return body(without_dtensors("x", x))

    result: T = run_together(f"model_parallel.{name}", scope, checked)
    return result


def _dims(x: Any, name: str, dim: Any) -> list[int]:
    """For each tensor, `dim` counted from the front."""
    dim = without_dtensors(name, dim)
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise ArgumentError(f"{name}={dim!r} is a {type(dim).__name__}. Pass an integer.")
    tensors = flatten(x)
    for index, tensor in enumerate(tensors):
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ArgumentError(
                f"{leaf_paths(x)[index]} has {tensor.ndim} dims, so {name}={dim} is none of them. "
                "Pass one that it has."
            )
    return [operator.index(dim) % tensor.ndim for tensor in tensors]


def _cuts(x: Any, dim: int, sizes: Any, scope: Scope) -> Sequence[Axis]:
    """Where `reduce_scatter` would cut each tensor."""
    _dims(x, "dim", dim)
    group, shapes = pin(scope.group), [tensor.shape for tensor in flatten(x)]
    return ReduceScatter(dim=dim, sizes=sizes).batched(shapes, group.rank, group.size).axes or ()


class _Map(Step):
    """One use of a map on the tensors of `x`. A gather's `axes` are known once it has run.

    A replicated tensor stands for one tensor, so each copy gets that tensor's whole gradient.
    """

    is_anchored = False  # the ranks share one loss, so their gradients are constants alike

    def __init__(
        self,
        name: _Name,
        scope: Scope,
        x: Any,
        axes: Sequence[Axis] = (),
        gather: AllGather | None = None,
        terms: Sequence[Term] = (),
    ) -> None:
        if name == "all_gather":
            super().__init__(gather or AllGather(axes=axes), scope)
        else:
            super().__init__(AllReduce(op="sum"), scope)
        self._name, self._x, self._axes, self._position = name, x, axes, (0, 0)
        self._is_local = name in ("replicate", "split")
        followed = [i for i, tensor in enumerate(tensors_in(x)) if may_have_derivative(tensor)]
        self.active_columns = dict.fromkeys(followed)  # a set that keeps their order
        active = Term("requires_grad", tuple(followed), SAME_LEAVES["requires_grad"], True)
        self.terms += _TERM, active, *terms

    def apply(self) -> Any:
        return with_tensors(self._x, add_node(self, None, tensors_in(self._x))[:-1])

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        key = self.group.group
        if self._is_local:
            if key is not None and self.active_columns:
                number, since = _positions.get(key, (0, 0))
                self._position = _positions[key] = number, since + 1
            if self._name == "replicate":
                return [tensor.clone() for tensor in tensors]
            pairs = zip(tensors, self._axes, strict=True)
            return [_part(tensor, axis, self.group.rank) for tensor, axis in pairs]
        outcome = run(self.operation, with_tensors(self._x, tensors), self.scope, self.terms)
        self._axes, self._position = outcome.axes, (outcome.number, 0)
        if key is not None:
            _positions[key] = self._position
        return tensors_in(outcome.result)

    def derivative(self) -> tuple[str, int | str, Derive]:
        name, axes = self._name, [self._axes[i] for i in self.active_columns] if self._axes else ()
        terms = []
        if self._is_local:  # so its backward has to compare what it was given
            terms = [] if self.scope.tag is None else [Term("forward_tag", self.scope.tag)]
            terms += [Term("sizes", tuple(axis.sizes)) for axis in self._axes]

        def derive(is_backward: bool, scope: Scope, tensors: Sequence[Tensor], _: object) -> Step:
            return _Map(_PARTNERS[name] if is_backward else name, scope, tensors, axes, terms=terms)

        return f"model_parallel.{name}", "{}.{}".format(*self._position), derive

    def batch(self, length: int, columns: Collection[int]) -> NoReturn:
        raise ArgumentError(
            f"model_parallel.{self._name} does not work under vmap. Give x a batch dim instead."
        )


def _part(tensor: Tensor, axis: Axis, rank: int) -> Tensor:
    part = tensor.narrow(axis.dim, sum(axis.sizes[:rank]), axis.sizes[rank])
    return part.clone(memory_format=torch.contiguous_format)
