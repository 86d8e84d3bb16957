"""How far apart two sets of gradients are, and how far rounding may put them."""

import math
from collections.abc import Sequence

import torch

from ._records import Sketches, Step
from ._report import Difference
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
