"""Experiments that take the ranks' rows apart, to see how a loss combines them."""

import functools
import math

import torch
from torch import Tensor

import dist_collectives

from .comparison import Comparison
from .runs import Run, Runner, Vectors, distance, norm

_MOST_FITTED = 2**16


class Apart:
    """Each method gives the same answer on every rank."""

    def __init__(self, runner: Runner, compare: Comparison) -> None:
        self._runner, self._compare, self._lengths = runner, compare, runner.batches.lengths

    @functools.cached_property
    def run(self) -> Run:
        """What each rank gets by itself. A mean over nothing counts as zero."""
        run = self._runner.apart()
        return run._replace(grads={name: x.nan_to_num(0, 0, 0) for name, x in run.grads.items()})

    @property
    def row_shares(self) -> list[float]:
        return [length / sum(self._lengths) for length in self._lengths]

    def is_mix(self, run: Run, weights: list[float]) -> bool:
        """Whether its gradient is this weighted sum of those that the ranks get by themselves."""
        own = {name: x * weights[self._runner.rank] for name, x in self.run.grads.items()}
        mix = dist_collectives.all_reduce(own, group=self._runner.group)
        return not self._compare.gradients(mix, run.grads)

    def fitted_weights(self, run: Run) -> list[float]:
        """The weights for `is_mix` that come closest."""
        wanted = _sample(run.grads).nan_to_num(0, 0, 0)
        if wanted.count_nonzero() < 2 * self._runner.size:  # so few numbers fit any weights
            return self.row_shares
        parts = torch.stack(self._runner.share(_sample(self.run.grads)))
        weights: list[float] = self._runner.share((wanted @ parts.pinverse()).tolist())[0]
        return weights

    def is_all_that_happens(self, spread: Run) -> bool:
        """Whether the ranks, run together, use nothing of one another but perhaps the losses."""
        pairs = zip(spread.losses, self.run.losses, self._lengths, strict=True)
        if all(self._compare.same_loss(a, b) or not n or math.isnan(a + b) for a, b, n in pairs):
            return any(map(math.isfinite, spread.losses))
        return self.is_mix(spread, self.fitted_weights(spread))

    def rows_interact(self, alone: Run) -> bool:
        """Whether the effect of changing one rank's rows depends on the rows of the others."""
        runner, one = self._runner, {self._lengths.index(max(self._lengths))}
        others = set(range(runner.size)) - one
        a, b, both = (
            runner.on_one_process(batch=runner.batches.whole(scrambled)).grads
            for scrambled in (one, others, one | others)
        )
        error = distance({name: a[name] + b[name] - both[name] for name in a}, alone.grads)
        return bool(runner.share(error > self._compare.rtol * norm(alone.grads))[0])


def _sample(grads: Vectors) -> Tensor:
    flat = torch.cat([grads[name] for name in sorted(grads)])
    return flat[:: 1 + len(flat) // _MOST_FITTED].clone()
