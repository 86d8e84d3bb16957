"""Compare gradients and parameters: between the ranks, and with one process."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ._records import Record, Sketches, Step
from ._report import Difference, Finding, listed
from ._tensors import norm

# What rounding may do without showing as noise, for each precision: as shares of the parameter's
# own gradient, and of the whole gradient.
_FLOORS = {torch.float32: (1e-4, 2e-6), torch.float16: (5e-3, 1e-3), torch.bfloat16: (3e-2, 8e-3)}
_NOISE_FACTOR = 8
_HUGE = 1e30  # stands for infinity, which JSON lacks


def gap(a: Sketches, b: Sketches, at: int) -> float:
    """A missing gradient is one of zeros. Two that are both not finite count as equal."""
    parts = [each[at] for each in (a, b) if at in each]
    if not all(part.isfinite().all() for part in parts):
        return 0 if len(parts) == 2 and not any(p.isfinite().all() for p in parts) else math.inf
    if len(parts) == 2 and parts[0].shape != parts[1].shape:
        return math.inf
    return norm([parts[0] - parts[1]] if len(parts) == 2 else parts)


def size(sketches: Sketches) -> float:
    return norm(each.nan_to_num(0, 0, 0) for each in sketches.values())


def share_apart(got: Sketches, due: Sketches) -> float:
    whole = math.hypot(*[gap(got, due, at) for at in {*got, *due}])
    return min(whole / (size(due) or 1), _HUGE)


class Tolerance:
    """For each parameter, from the precision and from a second replay that rounds another way."""

    def __init__(self, precision: torch.dtype) -> None:
        self.floor, self._whole = _FLOORS[precision]
        self._noise: dict[int, float] = {}  # as a share of the whole gradient

    def measure(self, plain: Sequence[Step], perturbed: Sequence[Step]) -> None:
        for first, second in zip(plain, perturbed, strict=False):
            whole = size(first.gradients) or 1
            for at in first.gradients:
                share = gap(first.gradients, second.gradients, at) / whole
                self._noise[at] = max(self._noise.get(at, 0), share)

    @property
    def noise(self) -> float:
        return math.hypot(*self._noise.values())

    def exceeded(self, got: Sketches, due: Sketches) -> dict[int, tuple[float, float, float]]:
        """For each parameter that differs: the difference, the noise and the tolerance."""
        found, whole = {}, size(due)
        for at in sorted({*got, *due}):
            own = norm([due[at].nan_to_num(0, 0, 0)]) if at in due else 0
            noise = self._noise.get(at, 0) * whole
            allowed = max(self.floor * own + self._whole * whole, _NOISE_FACTOR * noise)
            if (difference := gap(got, due, at)) > allowed:
                unit = own or min(difference, _HUGE)
                found[at] = min(difference / unit, _HUGE), min(noise / unit, _HUGE), allowed / unit
        return found


def scaled(sketches: Sketches, factor: float) -> Sketches:
    return {at: each * factor for at, each in sketches.items()}


def factor_between(got: Sketches, due: Sketches) -> float:
    """The number by which `due` comes closest to `got`."""
    common = [at for at in due if at in got and got[at].shape == due[at].shape]
    square = norm(due[at] for at in common) ** 2
    factor = sum(float(got[at] @ due[at]) for at in common) / square if square else 1
    return factor if math.isfinite(factor) else 1


def differences(
    got: Sketches, due: Sketches, tolerance: Tolerance, names: Sequence[str], step: int
) -> list[Difference]:
    found = [
        Difference(names[at], step, *each) for at, each in tolerance.exceeded(got, due).items()
    ]
    return sorted(found, key=lambda each: -each.difference)


def between_ranks(ranks: Sequence[Record], tolerance: Tolerance) -> list[Finding]:
    """The first way in which the replicas part. Whatever comes later follows from it."""
    found = sorted(_partings(ranks, tolerance), key=lambda each: each.step or 0)
    return list({each.cause: each for each in found[::-1] if each.step == found[0].step}.values())[
        ::-1
    ]


def _partings(ranks: Sequence[Record], tolerance: Tolerance) -> Iterator[Finding]:
    first, names = ranks[0], ranks[0].names
    for rank, other in list(enumerate(ranks))[1:]:
        if frozen := [k for k, v in first.frozen.items() if _differ(v, other.frozen.get(k, v))]:
            yield Finding(
                "replicas", f"Rank {rank} has another {listed(frozen)} than rank 0.", 1, frozen
            )
        pairs = list(zip(first.steps, other.steps, strict=False))
        for number, (ours, theirs) in enumerate(pairs, start=1):
            if odd := _differing(ours.parameters, theirs.parameters, names):
                yield Finding(
                    "replicas",
                    f"Before step {number}, rank {rank} has another {listed(odd)} than rank 0.",
                    number,
                    odd,
                )
            if ours.learning_rates != theirs.learning_rates:
                yield Finding(
                    "replicas",
                    f"At step {number}, rank {rank} has the learning rate {listed(theirs.learning_rates)}, and rank 0 has {listed(ours.learning_rates)}.",
                    number,
                )
            if odd := [names[at] for at in tolerance.exceeded(theirs.gradients, ours.gradients)]:
                factor = factor_between(theirs.gradients, ours.gradients)
                is_clipped = ours.unclipped and not tolerance.exceeded(
                    theirs.unclipped, ours.unclipped
                )
                is_parallel = sum(map(len, ours.gradients.values())) > 2 and not tolerance.exceeded(
                    theirs.gradients, scaled(ours.gradients, factor)
                )
                if is_clipped or (is_parallel and factor):
                    yield Finding(
                        "clipping",
                        f"At step {number}, rank {rank} scales its reduced gradients by another factor than rank 0.",
                        number,
                        odd,
                    )
                else:
                    yield Finding(
                        "unreduced",
                        f"At step {number}, rank {rank} has other gradients than rank 0 for {listed(odd)}.",
                        number,
                        odd,
                    )
            masks = zip(ours.dropouts, theirs.dropouts, strict=False)
            if rank in first.peers and any(a[0] == b[0] and a[1] != b[1] for a, b in masks):
                yield Finding(
                    "replicas",
                    f"Ranks 0 and {rank} share their layers, but would drop out different parts of the same tensor.",
                    number,
                )
        if len(first.steps) != len(other.steps):
            if first.is_finished and other.is_finished:
                yield Finding(
                    "replicas",
                    f"Rank {rank} takes {len(other.steps)} optimizer steps, and rank 0 takes {len(first.steps)}.",
                    len(pairs) + 1,
                )
        elif odd := _differing(first.last_parameters, other.last_parameters, names):
            yield Finding(
                "replicas",
                f"After step {len(pairs)}, rank {rank} has another {listed(odd)} than rank 0.",
                len(pairs) + 1,
                odd,
            )


def _differ(a: Tensor, b: Tensor) -> bool:
    return gap({0: a}, {0: b}, 0) > 1e-5 * size({0: a}) + 1e-9


def _differing(ours: Sketches, theirs: Sketches, names: Sequence[str]) -> list[str]:
    return [
        names[at]
        for at in ours
        if at in theirs and at < len(names) and _differ(ours[at], theirs[at])
    ]


def other_start(ranks: Record, alone: Record, steps: int) -> list[str]:
    """The parameters that one process did not have as the ranks had them."""
    pairs = zip(ranks.steps[:steps], alone.steps, strict=False)
    odd = [name for a, b in pairs for name in _differing(a.parameters, b.parameters, ranks.names)]
    odd += [name for name, v in ranks.frozen.items() if _differ(v, alone.frozen.get(name, v))]
    return list(dict.fromkeys(odd))
