"""Compare the gradients of several ranks with those of one process, and say why they differ."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_ROWS = 20
# A gradient that is zero in theory is rounding noise, so each is allowed this much of the total.
_NOISE_SHARE = 0.01


class Run(NamedTuple):
    loss: float
    grads: dict[str, Tensor]


class _Finding(NamedTuple):
    """The multiple of the right gradient that fits best, and if nothing is left over."""

    name: str
    factor: float
    is_multiple: bool


def _vector(grad: Tensor) -> Tensor:
    real = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
    return real.flatten().cpu().double()  # not every device has float64


def _tolerance(dtype: torch.dtype) -> float:
    bits = torch.finfo(dtype).bits
    return 1e-6 if bits == 64 else 1e-3 if bits == 32 else 5e-2


def diagnose(spread: Run, alone: Run, lengths: Sequence[int], rtol: float | None) -> str | None:
    """A report, or None if the gradients agree."""
    total = math.hypot(*(float(_vector(grad).norm()) for grad in alone.grads.values()))
    if total == 0:
        return (
            "No parameter gets a gradient even on one process, so there is nothing to compare.\n"
            "Likely cause: a detached gather, which gives a factor of 0. "
            "Use dist_autograd.all_gather, and a loss that depends on the model."
        )
    findings, loosest = [], 0.0
    for name, grad in alone.grads.items():
        right, got = _vector(grad), _vector(spread.grads[name])
        relative = _tolerance(grad.dtype) if rtol is None else rtol
        loosest = max(loosest, relative)
        allowed = relative * (float(right.norm()) + _NOISE_SHARE * total)
        if not (got - right).norm() <= allowed:  # also true of NaN
            factor = float(got @ right / (right @ right))
            findings.append(_Finding(name, factor, bool((got - factor * right).norm() <= allowed)))
    if not findings:
        return None
    width = max(len(finding.name) for finding in findings[:_MOST_ROWS])
    lines = [
        f"Gradients on {len(lengths)} ranks, averaged as DDP does, differ from one process's "
        f"for {len(findings)} of {len(alone.grads)} parameters:"
    ]
    for name, factor, is_multiple in findings[:_MOST_ROWS]:
        remark = "" if is_multiple else ", and in another direction"
        lines.append(f"  {name:{width}}  factor {factor:.4g}{remark}")
    if len(findings) > _MOST_ROWS:
        lines.append(f"  and {len(findings) - _MOST_ROWS} more")
    lines.append(
        f"Loss: {spread.loss:.6g} averaged over the ranks, {alone.loss:.6g} on one process."
    )
    same_loss = math.isclose(
        spread.loss, alone.loss, rel_tol=max(loosest, 1e-6) / 10, abs_tol=1e-12
    )
    lines.append(f"Likely cause: {_cause(findings, same_loss, lengths, spread, alone)}")
    return "\n".join(lines)


def _cause(
    findings: Sequence[_Finding], same_loss: bool, lengths: Sequence[int], spread: Run, alone: Run
) -> str:
    size = len(lengths)

    def scaled_by(factor: float) -> bool:
        return all(
            f.is_multiple and math.isclose(f.factor, factor, rel_tol=0.02, abs_tol=1e-9)
            for f in findings
        )

    if not all(bool(g.isfinite().all()) for run in (spread, alone) for g in run.grads.values()):
        return (
            "a gradient is not finite, as after a mean over a rank without rows. Use "
            'dist_autograd.all_reduce(loss, "mean", weight=len(batch)), which skips such a rank.'
        )
    if scaled_by(0):
        return "a detached gather: no gradient passes through it. Use dist_autograd.all_gather."
    if scaled_by(1 / size) and same_loss:
        return (
            f"the gradient is 1/{size} of the right one: a gather's backward averages, or keeps "
            'only its own part (grad="local", or a detached gather with the own rows put back). '
            "DDP already divides by the world size. Use dist_autograd.all_gather, which sums."
        )
    if scaled_by(1 / size):
        return (
            f"the loss is 1/{size} of the right one, such as a sum over this rank's rows only, "
            "which DDP then averages. Pass it through dist_autograd.all_reduce."
        )
    if scaled_by(size):
        return (
            f"the gradient is {size} times the right one, as when ranks' means are summed or the "
            'loss is multiplied by the world size. Use op="mean", and drop any such factor.'
        )
    if same_loss:
        return (
            "the loss is right, but part of its gradient is lost, as with a detached gather or "
            'grad="local". Use dist_autograd for everything that crosses ranks.'
        )
    if len(set(lengths)) > 1:
        return (
            f"a mean of ragged means: the ranks have {min(lengths)} to {max(lengths)} rows, but "
            "count equally. If the loss compares rows, gather them with dist_autograd.all_gather; "
            'otherwise use dist_autograd.all_reduce(loss, "mean", weight=len(batch)).'
        )
    return (
        "the ranks do not compute the loss of the global batch: it sees only local rows, or the "
        "model uses dropout or batch statistics. Gather with dist_autograd.all_gather, and call "
        "model.eval()."
    )
