"""Check that a distributed loss has the gradients of one process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import dist_collectives
import dist_world
from dist_collectives import ArgumentError
from dist_collectives.lowlevel import Group, flatten, unflatten

from ._diagnosis import Run, diagnose

__all__ = ["assert_same_as_one_process"]

Model = TypeVar("Model", bound=nn.Module)
Batch = TypeVar("Batch")


def assert_same_as_one_process(
    model: Model,
    loss_fn: Callable[[Model, Batch], Tensor],
    batch: Batch,
    *,
    reference: Callable[[Model, Batch], Tensor] | None = None,
    rtol: float | None = None,
    group: Group = None,
) -> None:
    """Raise AssertionError on every rank unless DDP would get the gradients of one process.

    It runs `loss_fn(model, batch)` on each rank's own batch and averages the gradients, as DDP
    does. Then it runs `reference`, or else `loss_fn`, under `standalone()` on all ranks' batches,
    concatenated on dim 0. A `loss_fn` that calls torch.distributed itself needs a `reference`.

    All ranks use the first rank's parameters, and the model is left as it was. `rtol` bounds each
    parameter's error relative to its gradient's norm: by default 1e-6 in float64, 1e-3 in float32
    and 5e-2 below that. Turn dropout and batch statistics off with `model.eval()`.

    Examples:
        >>> from dist_autograd import all_gather
        >>> def loss_fn(model, batch):
        ...     return all_gather(model(batch)).var()
        >>> assert_same_as_one_process(nn.Linear(3, 1), loss_fn, torch.randn(2 + rank, 3))
    """
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    whole, lengths = _gather_batch(batch, group)
    with _first_ranks_state(model, group):
        mine = _run(model, loss_fn, batch, parameters)
    spread = Run(*dist_collectives.all_reduce(tuple(mine), "mean", group=group))
    with _first_ranks_state(model, group), dist_world.standalone():
        alone = _run(model, reference or loss_fn, whole, parameters)
    problem = diagnose(spread, alone, lengths, rtol)
    for report in dist_collectives.all_gather_object(problem, group=group):
        if report:
            raise AssertionError(report)


def _gather_batch(batch: Any, group: Group) -> tuple[Any, list[int]]:
    """All ranks' rows, and how many each has. Single numbers are taken to be settings."""
    leaves = flatten(batch)
    if any(isinstance(leaf, (str, bytes, bytearray)) for leaf in leaves):
        raise ArgumentError("batch holds text, which has no rows to join. Tokenise it first.")
    rows = [
        None if isinstance(x, (int, float)) or getattr(x, "ndim", 1) == 0 else x for x in leaves
    ]
    with torch.no_grad():
        gathered = iter(flatten(dist_collectives.all_gather(unflatten(batch, rows), group=group)))
    whole = [
        leaf if row is None else next(gathered) for leaf, row in zip(leaves, rows, strict=True)
    ]
    length = next((len(row) for row in rows if row is not None), 0)
    return unflatten(batch, whole), dist_collectives.all_gather(length, group=group)


@contextlib.contextmanager
def _first_ranks_state(model: nn.Module, group: Group) -> Iterator[None]:
    """Lend the model the first rank's state, as DDP would, and undo whatever a run changes."""
    state = [*model.parameters(), *model.buffers()]
    saved = [(tensor.detach().clone(), tensor.grad) for tensor in state]
    devices = {tensor.device for tensor in state if not tensor.is_cpu}
    kind = next((device.type for device in devices), "cpu")
    try:
        for tensor, first in zip(
            state, dist_collectives.broadcast(state, group=group), strict=True
        ):
            tensor.data.copy_(first)
            tensor.grad = None
        with (
            torch.random.fork_rng(devices, device_type=kind),
            getattr(model, "no_sync", contextlib.nullcontext)(),
        ):
            yield
    finally:
        for tensor, (data, grad) in zip(state, saved, strict=True):
            tensor.data.copy_(data)
            tensor.grad = grad


def _run(
    model: Model,
    loss_fn: Callable[[Model, Batch], Tensor],
    batch: Batch,
    parameters: dict[str, nn.Parameter],
) -> Run:
    with torch.enable_grad():
        loss = loss_fn(model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ArgumentError("The loss is not a single number. Return a 0-d tensor.")
        if loss.requires_grad:
            loss.backward()  # type: ignore[no-untyped-call]
    grads = {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        for name, p in parameters.items()
    }
    return Run(float(loss.detach()), grads)
