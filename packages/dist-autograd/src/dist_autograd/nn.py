"""Batch normalisation over all ranks' rows, and the module inside torch's wrappers."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from dist_collectives import ArgumentError, MismatchError
from dist_collectives.operations import AllGather, Group, Scope, Term, Timeout

from ._graph.node import apply, run_together
from ._internals import compiled_module
from ._nestings import without_dtensors

__all__ = ["SyncBatchNorm", "convert_sync_batchnorm", "revert_sync_batchnorm", "unwrap"]

M = TypeVar("M", bound=nn.Module)

_SAME_SETTINGS = "Give the layer the same eps and momentum on every rank."
_UNPAIRED = -1
_layer_numbers = itertools.count()
_latest_layer = -1


class _Peers(NamedTuple):
    group: Group
    timeout: Timeout

    def __deepcopy__(self, memo: object) -> "_Peers":
        return self  # a group cannot be copied, and a copy of the model has the same peers


class _LayerIdentity:
    """Tells whether the ranks run the same layer, when layers have no name and look alike.

    Layers that have run together take one name. Before that, only their order can tell. The order
    counts only if all ranks have made as many layers. A rank may have made more for a model of its
    own, and then the layers that meet first are taken to belong together.
    """

    def __init__(self) -> None:
        global _latest_layer
        self._number = _latest_layer = next(_layer_numbers)
        self._name = _UNPAIRED

    def facts(self) -> tuple[int, int, int]:
        return self._name, self._number, _latest_layer

    def compare(self, names: Sequence[int], numbers: Sequence[int], made: Sequence[int]) -> None:
        """With every rank's `facts`, so that all decide alike."""
        if len(names) == 1:
            return
        is_paired = _UNPAIRED not in names
        marks = names if is_paired else numbers
        if len(set(marks)) > 1 and (is_paired or len(set(made)) == 1):
            raise MismatchError(
                f"The ranks run different SyncBatchNorm layers: by rank, those that were made as "
                f"number {list(marks[:16])}. Make every rank run the same layers in the same "
                "order, and draw any choice among layers with one seed on all ranks."
            )
        self._name = marks[0]


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d`, `2d` or `3d` of all ranks' rows together, on any device.

    It has their arguments, state dict and results. A rank may have few rows or none. Whenever it
    uses the batch's statistics it makes one collective, and one more in backward, so every rank
    must call it. With running statistics it communicates nothing in evaluation.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The latest batch's share in the running statistics; None weighs all alike.
        affine: Whether it learns a weight and a bias.
        track_running_stats: Whether it keeps statistics for evaluation.
        group: The ranks that share statistics; by default all.
        device: Where its parameters and buffers are.
        dtype: Their dtype.
        bias: False leaves the bias out, and keeps the weight.
        timeout: How long a call waits for them; by default the group's own.

    Examples:
        >>> norm = SyncBatchNorm(1, eps=0.0, momentum=None)
        >>> norm(torch.tensor([[2.0 + 4 * rank]])).item(), norm.running_mean.item()
        rank 0: (-1.0, 4.0)
        rank 1: (1.0, 4.0)
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        group: Group = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        timeout: Timeout = None,
    ) -> None:
        flags = {"affine": affine, "track_running_stats": track_running_stats, "bias": bias}
        for name, flag in flags.items():
            if isinstance(flag, str):
                raise ArgumentError(f"{name}={flag!r} is text. Pass True or False.")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self._peers, self._identity = _Peers(group, timeout), _LayerIdentity()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_identity"]  # a copy is another layer
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_identity": _LayerIdentity()})  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        """Start afresh, as after construction."""
        self.reset_running_stats()
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise `input`, of shape `(rows, num_features, ...)`."""
        if not self.training and self.running_mean is not None:
            return self._with_running_statistics(input, self.running_mean)
        scope = Scope(*self._peers, tag="SyncBatchNorm")
        return run_together("SyncBatchNorm", scope, self._normalise, input, scope)

    def _with_running_statistics(self, x: Tensor, mean: Tensor) -> Tensor:
        """Mixed precision narrows the parameters and not the statistics, which torch refuses."""
        self._check_input_dim(x := without_dtensors("input", x))
        weight, bias = (p if p is None else p.to(mean.dtype) for p in (self.weight, self.bias))
        return nn.functional.batch_norm(x, mean, self.running_var, weight, bias, eps=self.eps)

    def _check_input_dim(self, input: Any) -> None:
        if not (isinstance(input, Tensor) and input.is_floating_point()):
            kind = input.dtype if isinstance(input, Tensor) else type(input).__name__
            raise ArgumentError(f"SyncBatchNorm got {kind}. Pass a floating-point tensor.")
        has_state = self.weight is not None or self.running_mean is not None
        if input.ndim < 2 or (has_state and input.shape[1] != self.num_features):
            raise ArgumentError(
                f"SyncBatchNorm got the shape {list(input.shape)}. "
                f"Pass (rows, {self.num_features}, ...)."
            )

    def _normalise(self, x: Tensor, scope: Scope) -> Tensor:
        self._check_input_dim(x := without_dtensors("input", x))
        dims, per_channel = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
        wide, count = torch.promote_types(x.dtype, torch.float32), x.numel() // (x.shape[1] or 1)
        # Sums around a point near the mean lose no digits. The result does not depend on which
        # point that is, so it needs no derivative.
        centre = x.detach().sum(dims, dtype=wide) / max(count, 1)
        centred = x - centre.view(per_channel)
        own = [
            torch.full_like(centre, count),
            centre,
            centred.sum(dims),
            centred.square().sum(dims),
        ]
        # The count also goes as a number, which the host can read without waiting for a device.
        mine = torch.stack(own), count, *self._identity.facts()
        terms = [Term(name, getattr(self, name), _SAME_SETTINGS) for name in ("eps", "momentum")]
        table, counts, *identities = apply(AllGather(stack=True), mine, scope, terms).result
        self._identity.compare(*identities)
        total = sum(counts)
        if total == 1:
            raise ArgumentError(
                "Expected more than 1 value per channel, on all ranks together. "
                "Use a larger batch, or drop the last one."
            )
        common, offset, variance = _combine(table, max(total, 1))
        if self.training and self.track_running_stats:
            self._track(common + offset.detach(), variance.detach(), total)

        # Without any rows, a variance of 0 and eps=0 would make the gradients NaN.
        scale = (variance + (self.eps if total else 1)).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        shift = (centre - common - offset) * scale
        if self.bias is not None:
            shift = shift + self.bias
        return torch.addcmul(shift.view(per_channel), centred, scale.view(per_channel)).to(x.dtype)

    def _track(self, mean: Tensor, variance: Tensor, total: int) -> None:
        share: float | Tensor = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                share = 1 / self.num_batches_tracked.to(mean.dtype)
        if total and self.running_mean is not None and self.running_var is not None:
            unbiased = variance * (total / (total - 1))
            for running, latest in (self.running_mean, mean), (self.running_var, unbiased):
                running.copy_(running.to(latest.dtype) * (1 - share) + latest * share)


def _combine(table: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """A point near the mean, the mean's offset from it, and the variance.

    For each rank, `table` has its count, its centre, and its sum and sum of squares around that.
    """
    (counts, centres), (sums, squares) = table[:, :2].detach().unbind(1), table[:, 2:].unbind(1)
    common = (counts / total * centres).sum(0)
    gaps = centres - common
    moved = sums + counts * gaps
    offset = moved.sum(0) / total
    variance = (squares + gaps * (sums + moved)).sum(0) / total - offset.square()
    return common, offset, variance.clamp_min(0)


class _BatchNormNd(_BatchNorm):
    """Plain batch norm for any number of dims. Users' pickles name it."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ArgumentError(f"Batch norm got the shape {list(input.shape)}. Pass (rows, ...).")


_PLAIN = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_CONVERTED = *_PLAIN, nn.SyncBatchNorm, SyncBatchNorm
# Methods that a subclass has no more use for once it has been constructed.
_DISPENSABLE = {"__init__", "__repr__", "extra_repr", "_check_input_dim"}


def convert_sync_batchnorm(module: M, group: Group = None, *, timeout: Timeout = None) -> M:
    """Turn every batch norm in `module` into a `SyncBatchNorm`, in place. Returns `module`.

    The layers keep their parameters, buffers and hooks, so an optimizer that holds them stays
    valid. A subclass that would lose behaviour of its own is refused, and nothing is changed.

    Args:
        module: A model, or one batch norm.
        group: The ranks that share statistics. By default, a layer that has a group keeps it.
        timeout: How long a call waits for them; by default the group's own.

    Examples:
        >>> type(convert_sync_batchnorm(torch.nn.Sequential(torch.nn.BatchNorm2d(3)))[0])
        rank 0: <class 'dist_autograd.nn.SyncBatchNorm'>
        rank 1: <class 'dist_autograd.nn.SyncBatchNorm'>
    """
    found = _module(module).named_modules(prefix="module")
    layers = {name: layer for name, layer in found if isinstance(layer, _BatchNorm)}
    for name, layer in layers.items():
        _require_convertible(name, layer)
    for layer in layers.values():
        had = getattr(layer, "_peers", _Peers(vars(layer).pop("process_group", None), None))
        vars(layer)["_peers"] = _Peers(
            had.group if group is None else group, had.timeout if timeout is None else timeout
        )
        vars(layer)["_identity"] = _LayerIdentity()
        if not isinstance(layer, SyncBatchNorm):
            vars(layer)["_plain"] = next((k for k in _PLAIN if isinstance(layer, k)), _BatchNormNd)
            layer.__class__ = SyncBatchNorm
    return module


def revert_sync_batchnorm(module: M) -> M:
    """Turn every `SyncBatchNorm` in `module`, ours or torch's, into plain batch norm, in place.

    A layer that `convert_sync_batchnorm` made is a `BatchNorm1d`, `2d` or `3d` again. Any other
    takes inputs of any number of dims, as before, so its class is ours, and a pickle of it needs
    this package. The layers keep their parameters, buffers and hooks. A subclass that would lose
    behaviour of its own is refused, and nothing is changed.

    Args:
        module: A model, or one batch norm. It is returned.

    Examples:
        >>> type(revert_sync_batchnorm(convert_sync_batchnorm(torch.nn.BatchNorm2d(3))))
        rank 0: <class 'torch.nn.modules.batchnorm.BatchNorm2d'>
        rank 1: <class 'torch.nn.modules.batchnorm.BatchNorm2d'>
    """
    found = _module(module).named_modules(prefix="module")
    layers = {name: m for name, m in found if isinstance(m, (SyncBatchNorm, nn.SyncBatchNorm))}
    for name, layer in layers.items():
        _require_no_own_behaviour(name, layer, "Replace that layer yourself")
    for layer in layers.values():
        layer.__class__ = vars(layer).pop("_plain", _BatchNormNd)
        for attribute in ("_peers", "_identity", "process_group"):
            vars(layer).pop(attribute, None)
    return module


def _require_convertible(name: str, layer: nn.Module) -> None:
    if any(map(is_lazy, [*layer.parameters(), *layer.buffers()])):
        raise ArgumentError(f"{name} is lazy and has not run yet. Call the module first.")
    if not isinstance(layer, SyncBatchNorm):
        _require_no_own_behaviour(
            name, layer, "Derive that class from dist_autograd.nn.SyncBatchNorm"
        )


def _require_no_own_behaviour(name: str, layer: nn.Module, fix: str) -> None:
    kind = type(layer)
    known = {base for converted in _CONVERTED for base in converted.__mro__}
    own = {
        attribute
        for base in set(kind.__mro__) - known
        for attribute, value in vars(base).items()
        if inspect.isfunction(value) or isinstance(value, property)
    }
    if lost := sorted(own - _DISPENSABLE):
        raise ArgumentError(
            f"{name} is a {kind.__name__}, which would lose its own {', '.join(lost)}. "
            f"{fix}, or pass only the other layers."
        )


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DDP, DataParallel and torch.compile, in any order.

    Args:
        module: A module, wrapped or not. Wrappers around its children stay.

    Examples:
        >>> unwrap(torch.nn.parallel.DistributedDataParallel(torch.nn.PReLU()))
        rank 0: PReLU(num_parameters=1)
        rank 1: PReLU(num_parameters=1)
    """
    if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
        return unwrap(module.module)
    inner = compiled_module(_module(module))
    return module if inner is None else unwrap(inner)


def _module(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"module is a {type(module).__name__}. Pass a torch.nn.Module.")
    return module
