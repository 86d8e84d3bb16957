"""Compare runs to the precision that they used, and list what differs."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import dist_collectives

from .runs import Run, Runner, Vectors, distance, norm, vector

_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
_LOOSEST = max(_TOLERANCES.values())
# A value that is zero in theory is rounding noise, so each is allowed a share of the total.
_GRADIENT_SHARE, _BUFFER_SHARE = 0.01, 0.1
# Scaling a loss by these changes nothing but how its backward rounds.
_ODD_WEIGHTS = (0.7, 1.3)
_NOISE_MARGIN, _MEASURED_MARGIN = 4, 1.5
_MOST_ROWS = 20
_MOST_FITTED = 2**16


class Gradient(NamedTuple):
    """The multiple of the right gradient that fits best, and if nothing is left over."""

    name: str
    factor: float
    is_multiple: bool


class Buffer(NamedTuple):
    name: str
    ranks: list[int]  # where it is wrong


class Comparison:
    """Each method gives the same answer on every rank."""

    def __init__(self, runner: Runner, spread: Run, alone: Run, rtol: float | None) -> None:
        self._runner, self._noise = runner, dict.fromkeys(alone.grads, 0.0)
        used = {name for seen in spread.seen + alone.seen for name in seen.precisions}
        tolerances = {name: _TOLERANCES.get(name, _LOOSEST) for name in sorted(used)}
        for parameter in runner.parameters.values():
            if (info := torch.finfo(parameter.dtype)).bits < 32:  # its gradient is summed in that
                tolerances[str(info.dtype)] = _LOOSEST
        precision = max(tolerances, key=tolerances.__getitem__, default="float32")
        self.rtol = tolerances.get(precision, _TOLERANCES["float32"]) if rtol is None else rtol
        self._origin = f"for {precision}" if rtol is None else "as given"
        self._is_measured = False
        self.is_coarse = rtol is None and self.rtol > _TOLERANCES["float32"]
        if rtol is None and precision != "float64" and self.gradients(spread.grads, alone.grads):
            with runner.experiment():
                self._measure_noise(spread, alone)

    def tighten(self, spread: Run, alone: Run) -> None:
        """Replace the most that this precision may need by what this loss does need."""
        with self._runner.experiment():
            share = self._runner.share(self._measure_noise(spread, alone))[0]
            measured = max(_MEASURED_MARGIN * share, _TOLERANCES["float32"])
            self.rtol, self._origin = min(self.rtol, measured), "as measured"
            self._is_measured = True

    def _measure_noise(self, spread: Run, alone: Run) -> float:
        """A gradient that is a small sum of large terms needs more than a relative tolerance.

        It gives the noise of the whole gradient, as a share of its norm.
        """
        total, largest = norm(alone.grads), 0.0
        for first, again in ((spread, self._runner.on_ranks), (alone, self._runner.on_one_process)):
            for weight in _ODD_WEIGHTS:
                grads = again(weight=weight).grads
                noise = {name: grads[name] / weight - first.grads[name] for name in grads}
                # More is not rounding: the loss does not repeat, or has run its own backward.
                if norm(noise) <= self.rtol * total:
                    largest = max(largest, norm(noise))
                    for name, x in noise.items():
                        self._noise[name] = max(self._noise[name], float(x.norm()))
        return largest / total

    def agree(self, got: Run, right: Run) -> bool:
        return not (self.gradients(got.grads, right.grads) or self.buffers(got, right))

    def same_loss(self, got: float, right: float) -> bool:
        return math.isclose(got, right, rel_tol=max(self.rtol, 1e-6) / 5, abs_tol=1e-12)

    def gradients(self, got: Vectors, right: Vectors) -> list[Gradient]:
        first: list[Gradient] = self._runner.share(self.own_gradients(got, right))[0]
        return first

    def own_gradients(self, got: Vectors, right: Vectors) -> list[Gradient]:
        """The one method whose answer is this rank's alone."""
        found, total = [], norm(right)
        for name, wanted in right.items():
            allowed = self.rtol * (float(wanted.norm()) + _GRADIENT_SHARE * total)
            if self._is_measured:  # the noise is in rtol already
                allowed = max(allowed, _MEASURED_MARGIN * self._noise[name])
            else:
                allowed += min(_NOISE_MARGIN * self._noise[name], self.rtol * total)
            if not (got[name] - wanted).norm() <= allowed < math.inf:  # also true of NaN
                factor = float(got[name] @ wanted / (wanted @ wanted))
                rest = (got[name] - factor * wanted).norm()
                found.append(Gradient(name, factor, bool(rest <= allowed * max(abs(factor), 1))))
        return found

    def buffers(self, got: Run, right: Run) -> list[Buffer]:
        wrong = self._runner.share(list(self._wrong_buffers(got.buffers, right.buffers)))
        names = sorted({name for names in wrong for name in names})
        return [Buffer(name, [r for r, own in enumerate(wrong) if name in own]) for name in names]

    def _wrong_buffers(self, got: Vectors, right: Vectors) -> Iterator[str]:
        start = self._runner.start
        changes = {name: _change(x, start.get(name)) for name, x in right.items()}
        for name in {*got, *right}:
            a, b = got.get(name, start.get(name)), right.get(name, start.get(name))
            if a is None or b is None or a.shape != b.shape:
                yield name
            elif b.is_floating_point() or b.is_complex():
                # The error counts against the update, which a high momentum makes small.
                module = name.rpartition(".")[0]
                beside = [x for other, x in changes.items() if other.rpartition(".")[0] == module]
                allowed = self.rtol * (changes.get(name, 0) + _BUFFER_SHARE * math.hypot(*beside))
                allowed += 2 * torch.finfo(b.dtype).eps * _change(b, None)
                x, y = vector(a), vector(b)
                if not (x - y)[(x != y) & ~(x.isnan() & y.isnan())].norm() <= allowed:
                    yield name
            elif not torch.equal(a.cpu(), b.cpu()):
                yield name

    def table(self, spread: Run, alone: Run) -> list[str]:
        """The lines that say what differs."""
        size, lines = self._runner.size, []
        if gradients := self.gradients(spread.grads, alone.grads):
            lines.append(
                f"Gradients on {size} ranks, averaged as DDP does, differ from one process's "
                f"for {len(gradients)} of {len(alone.grads)} parameters:"
            )
            lines += _rows([(g.name, _remark(g, spread.grads[g.name])) for g in gradients])
        if buffers := self.buffers(spread, alone):
            lines.append(f"After the step, buffers on {size} ranks differ from one process's:")
            lines += _rows([(name, f"on {list_ranks(ranks)}") for name, ranks in buffers])
        return [
            *lines,
            f"Loss: {spread.loss:.6g} averaged over the ranks, {alone.losses[0]:.6g} on one "
            f"process. Tolerance: {self.rtol:.3g}, {self._origin}.",
        ]


def _change(x: Tensor, start: Tensor | None) -> float:
    """How far a float buffer has moved, apart from entries that are not finite."""
    if not (x.is_floating_point() or x.is_complex()):
        return 0.0
    moved = vector(x) - (0 if start is None or start.shape != x.shape else vector(start))
    return float(moved.nan_to_num(0, 0, 0).norm())


def _remark(gradient: Gradient, got: Tensor) -> str:
    if not math.isfinite(gradient.factor):
        return "should be zero" if got.isfinite().all() else "not finite"
    digits = 7 if 0 < abs(gradient.factor - 1) < 1e-3 else 4
    rest = "" if gradient.is_multiple else ", and in another direction"
    return f"factor {gradient.factor:.{digits}g}{rest}"


def _rows(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = max(len(name) for name, _ in rows[:_MOST_ROWS])
    lines = [f"  {name:{width}}  {remark}" for name, remark in rows[:_MOST_ROWS]]
    return lines + [f"  and {len(rows) - _MOST_ROWS} more"] * (len(rows) > _MOST_ROWS)


def list_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:_MOST_ROWS])) + ", ..." * (len(ranks) > _MOST_ROWS)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


class SingleRankRuns:
    """Compares runs with what each rank gets by itself. All ranks get the same answers."""

    def __init__(self, runner: Runner, compare: Comparison) -> None:
        self._runner, self._compare, self._lengths = runner, compare, runner.batches.lengths

    @functools.cached_property
    def run(self) -> Run:
        """What each rank gets by itself. A mean over nothing counts as zero."""
        run = self._runner.each_rank_alone()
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
