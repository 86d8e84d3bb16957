"""Name the cause of a gradient that all ranks share, and that one process does not get.

Each rank has recorded its own gradient of each backward. If one process's gradient is a weighted
sum of those, the forwards were right, and the weights say what the ranks did instead.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._gradients import Tolerance, factor_between, scaled, size
from ._records import Record, Sketches
from ._report import Finding, listed


class Pair(NamedTuple):
    """The ranks' gradients and one process's, at a step that counts from 1."""

    step: int
    got: Sketches
    due: Sketches


def pairs_of(ranks: Record, alone: Record, step: int) -> list[Pair]:
    """Before any clipping, and as the optimizer got them."""
    got, due = ranks.steps[step - 1], alone.steps[step - 1]
    final = Pair(step, got.gradients, due.gradients)
    if got.unclipped and due.unclipped:
        return [Pair(step, got.gradients | got.unclipped, due.gradients | due.unclipped), final]
    return [final]


class Diagnosis:
    def __init__(self, ranks: Sequence[Record], alone: Record, tolerance: Tolerance) -> None:
        self._ranks, self._alone, self._tolerance = ranks, alone, tolerance

    def clips_before_reducing(self, step: int) -> bool:
        first, *others = (record.steps[step - 1].unclipped for record in self._ranks)
        return any(self._tolerance.exceeded(other, first) for other in others)

    def causes(self, step: int) -> list[Finding]:
        """There are two if the first leaves a wrong factor unexplained."""
        pair, tolerance = pairs_of(self._ranks[0], self._alone, step)[0], self._tolerance
        odd = tolerance.exceeded(pair.got, pair.due)
        names = [self._ranks[0].names[at] for at in odd]

        def finding(cause: str, evidence: str) -> list[Finding]:
            return [Finding(cause, evidence, step, names)]

        if self.clips_before_reducing(step):
            return finding("clipping", "Each rank clips its own gradient before the reduction.")
        if not odd:
            return finding("clipping", "The gradients are right before clipping, but not after it.")
        factor = factor_between(pair.got, pair.due)
        if not tolerance.exceeded(scaled(pair.due, factor), pair.got):
            evidence = f"Every gradient is {self._times(factor)} that of one process."
            if self._is_clipped_by_hand():
                return finding(
                    "clipping", f"{evidence} One process clips to one norm at each step."
                )
            return finding("gather" if self._has_gather() and factor < 1 else "scale", evidence)
        factors = {
            at: factor_between({at: pair.got.get(at, 0 * pair.due[at])}, {at: pair.due[at]})
            for at in odd
            if at in pair.due
        }
        mended = pair.due | {at: pair.due[at] * factors[at] for at in factors}
        if not tolerance.exceeded(pair.got, mended) and any(
            len(pair.due[at]) > 1 for at in factors
        ):
            factor = factors[max(factors, key=lambda at: len(pair.due[at]))]
            evidence = (
                f"The gradients of {listed(names)} are {self._times(factor)} those of one process."
            )
            return finding("gather" if self._has_gather() and factor < 1 else "scale", evidence)

        labels, (got, due) = self._weights(pair)
        if due is not None and got is not None:
            if lost := [
                each for each, a, b in zip(labels, got, due, strict=True) if abs(a) < 0.02 * abs(b)
            ]:
                return finding("unreduced", f"The step lacks the gradient of {listed(lost)}.")
            ratios = [
                float(a / b)
                for a, b in zip(got, due, strict=True)
                if abs(b) > 1e-3 * due.abs().max()
            ]
            found = finding(
                "mean-of-means",
                f"The ranks' own gradients are right, but they count {min(ratios):.3g} to {max(ratios):.3g} times as much as on one process.",
            )
            factor = float(got.sum() / due.sum())
            if abs(math.log(abs(factor) or 1)) > 0.3 and not self._is_clipped_by_hand():
                found += finding("scale", f"Together they count {self._times(factor)} as much.")
            return found
        if due is not None:
            return finding(
                "clipping",
                "The ranks' own gradients are right, but their parts are scaled unequally after the backward.",
            )
        if self._ranks[0].has_batch_norm:
            return finding("batch-norm", "Batch norm uses the statistics of each rank's own rows.")
        if self._has_gather():
            return finding(
                "gather",
                "The loss gathers from other ranks, but their rows do not get its gradient.",
            )
        return finding(
            "statistics",
            "No weighting of the ranks' own gradients gives one process's, so a row's loss depends on the other rows or on the rank.",
        )

    def _has_gather(self) -> bool:
        return self._ranks[0].has_gather

    def _times(self, factor: float) -> str:
        count = len(self._ranks)
        for text, value in (f"{count}", count), (f"1/{count}", 1 / count):
            if math.isclose(factor, value, rel_tol=0.01):
                return (
                    f"{text} (the world size) times"
                    if value > 1
                    else f"{text} (one over the world size) times"
                )
        return f"{factor:.3g} times"

    def _is_clipped_by_hand(self) -> bool:
        norms = sorted(size(step.gradients) for step in self._alone.steps if not step.unclipped)
        return any(a > 0 and math.isclose(a, b, rel_tol=1e-4) for a, b in itertools.pairwise(norms))

    def _weights(self, pair: Pair) -> tuple[list[str], list[Tensor | None]]:
        """Of each rank's backwards in `got` and in `due`; None if no weights give it."""
        terms = {
            f"rank {rank}" + f"'s backward {number}" * (len(own) > 1): each
            for rank, record in enumerate(self._ranks)
            for own in [
                [
                    b
                    for b in record.steps[pair.step - 1].backwards.values()
                    if b.keys() & pair.due.keys()
                ]
            ]
            for number, each in enumerate(own, start=1)
        }
        keys = [at for at in pair.due if any(at in each for each in terms.values())]
        if not keys:
            return [], [None, None]

        def vector(sketches: Sketches) -> Tensor:
            parts = [sketches.get(at, torch.zeros_like(pair.due[at])) for at in keys]
            return torch.cat(parts).nan_to_num(0, 0, 0)

        columns = torch.stack([vector(each) for each in terms.values()], 1)
        got, due = vector(pair.got), vector(pair.due)
        # What is left must be small beside the difference, once a plain factor is taken out of it.
        difference = (got * (got @ due) / (got @ got).clamp_min(1e-300) - due).norm() / due.norm()
        found: list[Tensor | None] = []
        for target in (got, due):
            weights = torch.linalg.pinv(columns, rtol=1e-9) @ target
            left = (columns @ weights - target).norm() / target.norm()
            found.append(
                weights
                if left < min(0.1 * difference, self._tolerance.floor + 0.01 * difference)
                else None
            )
        return list(terms), found
