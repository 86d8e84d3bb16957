"""Check that a distributed loss has the gradients and buffers of one process."""

import contextlib
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from dist_collectives import ArgumentError
from dist_collectives.operations import AllGather, Group, Scope, Term, run, together

from ._checker.batch import Batches
from ._checker.runs import Runner
from ._checker.verdict import SHARDED, is_sharded, report_on
from ._nestings import without_dtensors

__all__ = ["assert_same_as_one_process"]

Model = TypeVar("Model", bound=nn.Module)
Batch = TypeVar("Batch")

_NAME = "assert_same_as_one_process"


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
    and names a cause only if one of them shows it. It also raises if it cannot judge, as when all
    ranks have the same rows.

    Args:
        model: All ranks use the first rank's parameters and buffers. It is left as it was.
        loss_fn: Gives this rank's loss, a single number.
        batch: This rank's rows, as a nesting of tensors and lists, such as of strings. A single
            number or string is a setting, which the ranks share.
        reference: The loss for one process, if that is not `loss_fn`. A `loss_fn` that calls
            torch.distributed itself needs one.
        rtol: Bounds each parameter's error relative to its gradient's norm. By default it is
            1e-6 in float64 and 1e-3 in float32. In a lower precision it is measured.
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
    scope = Scope(group)
    together(_NAME, scope, _agree, model, loss_fn, reference, rtol, dim, pad, scope)
    if is_sharded(model):
        raise AssertionError(SHARDED)
    runner = Runner(model, loss_fn, reference or loss_fn, Batches(batch, dim, pad, group), group)
    if report := report_on(runner, rtol):
        raise AssertionError(report)


def _agree(
    model: object,
    loss_fn: object,
    reference: object,
    rtol: object,
    dim: object,
    pad: object,
    scope: Scope,
) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not (callable(loss_fn) and (reference is None or callable(reference))):
        raise ArgumentError("loss_fn and reference are called. Pass functions of model and batch.")
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 <= float(rtol) < math.inf):
        raise ArgumentError(f"rtol={rtol!r} is no tolerance. Pass a number such as 1e-3, or None.")
    terms = [Term(_NAME), Term("rtol", None if rtol is None else float(rtol))]
    terms += [_by_field("dim", dim, operator.index), _by_field("pad", pad, complex)]
    run(AllGather(), None, scope, [*terms, Term("has_reference", reference is not None)])


def _by_field(name: str, option: object, number: Callable[[Any], complex]) -> Term:
    option = without_dtensors(name, option)
    values = option if isinstance(option, Mapping) else {"all": option}
    with contextlib.suppress(TypeError, ValueError):
        if not any(isinstance(value, str) for value in values.values()):
            found = [f"{key}: {number(x):g}" for key, x in values.items() if x is not None]
            return Term(name, ", ".join(sorted(found)).replace("+0j", ""))
    raise ArgumentError(f"{name}={option!r} is invalid. Pass a number, or a dict of them by field.")
