"""Check that a distributed loss has the gradients and buffers of one process."""

import contextlib
import logging
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_collectives import ArgumentError
from dist_collectives.operations import AllGather, Group, Scope, Term, run, together

from ._checker.batch import Batches
from ._checker.comparison import Comparison
from ._checker.diagnosis import Diagnosis
from ._checker.runs import Run, Runner, distance, norm
from ._internals import ddp_left_out, is_under_fsdp
from ._nestings import dtensor_type, without_dtensors

__all__ = ["assert_same_as_one_process"]

Model = TypeVar("Model", bound=nn.Module)
Batch = TypeVar("Batch")

_NAME = "assert_same_as_one_process"
_SHARDED = (
    "The checker cannot judge a sharded model, such as one under FSDP, since it needs all of it on "
    "one process. Check the model before it is sharded."
)
_ALIKE = (
    "The checker cannot judge this batch: every rank has the same rows, so a loss that ignores "
    "the other ranks would pass too. Give each rank its own rows, best of different numbers."
)
_ONE_SEQUENCE = (
    "One process got the ranks' vectors end to end. If each is one sequence, give it the shape "
    "[1, length], and pass what the loss ignores as pad=."
)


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
    if _is_sharded(model):
        raise AssertionError(_SHARDED)
    runner = Runner(model, loss_fn, reference or loss_fn, Batches(batch, dim, pad, group), group)
    if report := _report_on(runner, rtol):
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


def _is_sharded(model: nn.Module) -> bool:
    dtensor = dtensor_type()
    return is_under_fsdp(model.modules()) or any(isinstance(p, dtensor) for p in model.parameters())


def _report_on(runner: Runner, rtol: float | None) -> str | None:
    """None if all is well. Every rank gets the same."""
    spread, alone = runner.on_ranks(), runner.on_one_process()
    if report := _nothing_to_compare(alone):
        return report
    compare = Comparison(runner, spread, alone, rtol)
    if not compare.agree(spread, alone):
        return _needs_pad(runner, compare, alone) or _explained(runner, compare, spread, alone)
    if report := _left_out_by_ddp(runner, compare, alone):
        return report
    if compare.is_coarse and (report := _look_closer(runner, compare, spread, alone)):
        return report
    return _ALIKE if runner.size > 1 and runner.batches.are_alike else None


def _explained(
    runner: Runner, compare: Comparison, spread: Run, alone: Run, cause: str = ""
) -> str:
    cause = cause or Diagnosis(runner, compare, spread, alone).cause()
    hints = [_ONE_SEQUENCE] * runner.batches.may_be_sequences
    report: str = runner.share("\n".join([*compare.table(spread, alone), *hints, cause]))[0]
    return report


def _needs_pad(runner: Runner, compare: Comparison, alone: Run) -> str | None:
    """The loss may be right if the whole difference comes from the checker's own padding."""
    if fields := runner.batches.unnamed_pads:
        with runner.experiment():
            if compare.agree(runner.on_ranks(batch=runner.batches.own_padded()), alone):
                return (
                    "The checker cannot judge this batch, which it had to pad for one process.\n"
                    f"Cause: the loss depends on the padding of {', '.join(fields)}. Pass the "
                    'values that it ignores, such as pad={"labels": -100}, or mask the padding.'
                )
    return None


def _look_closer(runner: Runner, compare: Comparison, spread: Run, alone: Run) -> str | None:
    """In low precision, a fault can hide below what some right losses need as a tolerance."""
    with runner.experiment():
        runner.without_autocast = True
        wide = runner.on_ranks(), runner.on_one_process()
        finely = Comparison(runner, *wide, None)
        if not finely.is_coarse:
            note = "These figures are without autocast, whose rounding would hide the difference."
            return None if finely.agree(*wide) else f"{note}\n{_explained(runner, finely, *wide)}"
    runner.without_autocast = False
    loose = compare.rtol
    compare.tighten(spread, alone)
    if not compare.gradients(spread.grads, alone.grads):
        return None
    # The measured noise leaves out how forward rounds on another number of rows. So a difference
    # above it counts only if an experiment confirms it.
    with runner.experiment():
        if cause := Diagnosis(runner, compare, spread, alone).ragged_counts():
            return _explained(runner, compare, spread, alone, f"Cause: {cause}")
    if runner.rank == 0:
        logging.getLogger("dist_autograd").warning(
            "The checker cannot judge differences under %g in this precision. It found %.2g, which "
            "may be rounding. Check the model in float32 too.",
            loose,
            distance(spread.grads, alone.grads) / norm(alone.grads),
        )
    return None


def _left_out_by_ddp(runner: Runner, compare: Comparison, alone: Run) -> str | None:
    """The checker averages every gradient, but DDP only those that it knew of from the start."""
    wrappers = [m for m in runner.model.modules() if isinstance(m, DistributedDataParallel)]
    left_out = {parameter for wrapper in wrappers for parameter in ddp_left_out(wrapper)}
    names = [name for name, parameter in runner.parameters.items() if parameter in left_out]
    if not any(runner.share(names)):
        return None
    own = runner.on_own_rank().grads
    found = compare.own_gradients(alone.grads | {name: own[name] for name in names}, alone.grads)
    wrong = sorted({gradient.name for each in runner.share(found) for gradient in each})
    if not wrong:
        return None
    return (
        f"DDP does not average the gradients of {', '.join(wrong)}, so the ranks drift apart.\n"
        "Cause: a parameter that was added, replaced or unfrozen after the model was wrapped. "
        "Wrap the model in DDP last."
    )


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
