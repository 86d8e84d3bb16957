"""Decide whether the ranks train as one process does, or that the checker cannot judge."""

import logging
import math

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._internals import ddp_left_out, is_under_fsdp
from .._nestings import dtensor_type
from .comparison import Comparison
from .diagnosis import Diagnosis
from .runs import Run, Runner, distance, norm

SHARDED = (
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


def is_sharded(model: nn.Module) -> bool:
    dtensor = dtensor_type()
    return is_under_fsdp(model.modules()) or any(isinstance(p, dtensor) for p in model.parameters())


def report_on(runner: Runner, rtol: float | None) -> str | None:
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
