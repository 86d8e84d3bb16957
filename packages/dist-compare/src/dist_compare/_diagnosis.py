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


def is_clipped_by_hand(record: Record) -> bool:
    """Whether two steps have gradients of one norm, without a clipping function that we know."""
    norms = sorted(size(step.gradients) for step in record.steps if not step.unclipped)
    return any(a > 0 and math.isclose(a, b, rel_tol=1e-4) for a, b in itertools.pairwise(norms))


class Diagnosis:
    def __init__(self, ranks: Sequence[Record], alone: Record, tolerance: Tolerance) -> None:
        self._ranks, self._alone, self._tolerance = ranks, alone, tolerance

    def clips_before_reducing(self, step: int) -> bool:
        first, *others = (record.steps[step - 1].unclipped for record in self._ranks)
        return any(self._tolerance.exceeded(other, first) for other in others)

    def causes(self, step: int) -> list[Finding]:
        """There are two if the first leaves a wrong factor unexplained."""
        pair = pairs_of(self._ranks[0], self._alone, step)[0]
        odd = list(self._tolerance.exceeded(pair.got, pair.due))
        names = [self._ranks[0].names[at] for at in odd]
        if self.clips_before_reducing(step):
            found = {"clipping": "Each rank clips its own gradient before the reduction."}
        elif self._ranks[0].steps[step - 1].is_clipped_midway:
            found = {"clipping": "The gradients are clipped before the step's last backward."}
        elif not odd:
            found = {"clipping": "The gradients are right before clipping, but not after it."}
        else:
            found = self._a_factor(pair, odd, names) or self._a_weighting(pair) or self._a_forward()
        return [Finding(cause, evidence, step, names) for cause, evidence in found.items()]

    def _a_factor(self, pair: Pair, odd: list[int], names: list[str]) -> dict[str, str]:
        """Of the whole gradient, or of each parameter's that differs."""
        factor = factor_between(pair.got, pair.due)
        if not self._tolerance.exceeded(scaled(pair.due, factor), pair.got):
            evidence = f"Every gradient is {self._times(factor)} that of one process."
            if is_clipped_by_hand(self._alone):
                return {"clipping": f"{evidence} One process clips to one norm at each step."}
        else:
            due = {at: pair.due[at] for at in odd if at in pair.due}
            factors = {at: factor_between({at: pair.got.get(at, 0 * due[at])}, due) for at in due}
            mended = pair.due | {at: due[at] * factors[at] for at in due}
            if self._tolerance.exceeded(pair.got, mended) or not due:
                return {}
            longest = max(due, key=lambda at: len(due[at]))
            factor, sizes = factors[longest], (len(self._ranks), 1 / len(self._ranks))
            if len(due[longest]) < 2 and not any(
                math.isclose(factor, n, rel_tol=0.01) for n in sizes
            ):
                return {}  # any two numbers differ by a factor
            times = self._times(factor)
            evidence = f"The gradients of {listed(names)} are {times} those of one process."
        return {"gather" if self._ranks[0].has_gather and factor < 1 else "scale": evidence}

    def _a_weighting(self, pair: Pair) -> dict[str, str]:
        labels, (got, due) = self._weights(pair)
        right = "The ranks' own gradients are right, but"
        if due is None:
            return {}
        if got is None:
            return {"clipping": f"{right} their parts are scaled unequally after the backward."}
        rows = list(zip(labels, got.tolist(), due.tolist(), strict=True))
        if any(abs(b) < 0.02 * abs(a) for _, a, b in rows):  # one process has had other inputs
            return {}
        if lost := [label for label, a, b in rows if abs(a) < 0.02 * abs(b)]:
            return {"unreduced": f"The step lacks the gradient of {listed(lost)}."}
        ratios = [a / b for _, a, b in rows if abs(b) > 1e-3 * due.abs().max()]
        span = f"{min(ratios):.3g} to {max(ratios):.3g}"
        found = {"mean-of-means": f"{right} they count {span} times as much as on one process."}
        factor = float(got.sum() / due.sum())
        if abs(math.log(abs(factor) or 1)) > 0.3 and not is_clipped_by_hand(self._alone):
            found["scale"] = f"Together they count {self._times(factor)} as much."
        return found

    def _a_forward(self) -> dict[str, str]:
        if self._ranks[0].has_batch_norm:
            return {"batch-norm": "Batch norm uses the statistics of each rank's own rows."}
        if self._ranks[0].has_gather:
            return {"gather": "The loss gathers rows, which get no gradient or the wrong labels."}
        return {
            "statistics": "No weighting of the ranks' own gradients gives one process's, so a "
            "row's loss depends on the other rows or on the rank."
        }

    def _times(self, factor: float) -> str:
        count = len(self._ranks)
        if math.isclose(factor, count, rel_tol=0.01):
            return f"{count} (the world size) times"
        if math.isclose(factor, 1 / count, rel_tol=0.01):
            return f"1/{count} (one over the world size) times"
        return f"{factor:.3g} times"

    def _weights(self, pair: Pair) -> tuple[list[str], list[Tensor | None]]:
        """Of each rank's backwards in `got` and in `due`; None if no weights give it."""
        terms: dict[str, Sketches] = {}
        for rank, record in enumerate(self._ranks):
            backwards = record.steps[pair.step - 1].backwards.values()
            own = [each for each in backwards if each.keys() & pair.due.keys()]
            for number, each in enumerate(own, start=1):
                terms[f"rank {rank}" + f"'s backward {number}" * (len(own) > 1)] = each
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
        allowed = min(0.1 * difference, self._tolerance.floor + 0.01 * difference)
        found: list[Tensor | None] = []
        for target in (got, due):
            weights = torch.linalg.pinv(columns, rtol=1e-9) @ target
            left = (columns @ weights - target).norm() / target.norm()
            found.append(weights if left < allowed else None)
        return list(terms), found
