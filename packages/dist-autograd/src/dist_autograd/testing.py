"""Check that a distributed loss has the gradients and buffers of one process."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from dist_collectives.lowlevel import Group

from ._checker.batch import Batches
from ._checker.comparison import Comparison
from ._checker.diagnosis import Diagnosis
from ._checker.runs import Run, Runner, norm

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
    dim: int | Mapping[Any, int] = 0,
    pad: float | Mapping[Any, float] | None = None,
) -> None:
    """Raise AssertionError on every rank unless DDP would train as one process does.

    It runs `loss_fn(model, batch)` on each rank's own batch and averages the gradients, as DDP
    does. Then it runs the loss under `standalone()` on all ranks' batches, joined, and compares
    the gradients and every rank's buffers. If they differ, it runs the loss again in experiments,
    and names a cause only if one of them shows it.

    Args:
        model: All ranks use the first rank's parameters and buffers. It is left as it was.
        loss_fn: Gives this rank's loss, a single number.
        batch: This rank's rows, as a nesting of tensors and lists, such as of strings. A single
            number or string is a setting, which the ranks share.
        reference: The loss for one process, if that is not `loss_fn`. A `loss_fn` that calls
            torch.distributed itself needs one.
        rtol: Bounds each parameter's error relative to its gradient's norm. By default it follows
            the lowest precision that the loss uses: 1e-6 for float64, 1e-3 for float32, 1e-2 for
            TF32 and float16 autocast, and 5e-2 for bfloat16 and for float16 parameters.
        group: The ranks that DDP averages over.
        dim: The dim of the rows, or a dict with one for each named field. A vector has only one.
        pad: What fills the ends of the other dims where the ranks' shapes differ, or a dict with a
            value for each named field. By default it is 0, or -100 for integers that hold a -100.

    Examples:
        >>> from dist_autograd import all_gather
        >>> def loss_fn(model, batch):
        ...     return all_gather(model(batch)).var()
        >>> assert_same_as_one_process(nn.Linear(3, 1), loss_fn, torch.randn(2 + rank, 3))
    """
    runner = Runner(model, loss_fn, reference or loss_fn, Batches(batch, dim, pad, group), group)
    spread, alone = runner.on_ranks(), runner.on_one_process()
    if report := _nothing_to_compare(alone):
        raise AssertionError(report)
    compare = Comparison(runner, spread, alone, rtol)
    if not compare.agree(spread, alone):
        lines = [*compare.table(spread, alone), Diagnosis(runner, compare, spread, alone).cause()]
        raise AssertionError(runner.share("\n".join(lines))[0])


def _nothing_to_compare(alone: Run) -> str | None:
    if not alone.has_graph:
        return (
            "No parameter gets a gradient even on one process, so there is nothing to compare.\n"
            "Cause: the loss is detached from the model. Compute it from parameters that require "
            "gradients, and use dist_autograd for whatever crosses ranks."
        )
    if 0 < (total := norm(alone.grads)) < math.inf:
        return None
    return (
        f"The gradient is {'zero' if total == 0 else 'not finite'} even on one process, so there "
        "is nothing to compare. Make the loss work there first."
    )
