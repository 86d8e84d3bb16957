"""Faults in which the ranks' copies of the model part. They show without a replay."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ._gradients import Tolerance, factor_between, gap, scaled, size
from ._records import Record, Sketches, Step
from ._report import Finding, first_of_each, listed


def replica_faults(ranks: Sequence[Record], tolerance: Tolerance) -> list[Finding]:
    """Those of the first step that has any. Whatever comes later follows from them."""
    found = [
        each
        for rank, other in list(enumerate(ranks))[1:]
        for each in _partings(ranks[0], other, rank, tolerance)
    ]
    first = min((each.step or 0 for each in found), default=0)
    found = first_of_each(each for each in found if each.step == first)
    return [each for each in found if each.cause == "replicas"] or found


def _partings(first: Record, other: Record, rank: int, tolerance: Tolerance) -> Iterator[Finding]:
    def has_another(when: str, step: int, odd: list[str]) -> Iterator[Finding]:
        if odd:
            evidence = f"{when}, rank {rank} has another {listed(odd)} than rank 0."
            yield Finding("replicas", evidence, step, odd)

    names, pairs = first.names, list(zip(first.steps, other.steps, strict=False))
    yield from has_another("Before step 1", 1, _other_frozen(first, other))
    for step, (ours, theirs) in enumerate(pairs, start=1):
        odd = _differing(ours.parameters, theirs.parameters, names)
        yield from has_another(f"Before step {step}", step, odd)
        if ours.learning_rates != theirs.learning_rates:
            rates = f"{listed(theirs.learning_rates)}, and rank 0 has {listed(ours.learning_rates)}"
            evidence = f"At step {step}, rank {rank} has the learning rate {rates}."
            yield Finding("replicas", evidence, step)
        if differing := tolerance.exceeded(theirs.gradients, ours.gradients):
            # Clipping spreads one parameter's difference to all.
            odd = [names[at] for at in tolerance.exceeded(theirs.unclipped, ours.unclipped)]
            odd = odd or [names[at] for at in differing]
            cause, what = "unreduced", f"has other gradients than rank 0 for {listed(odd)}"
            if _differ_by_clipping(ours, theirs, tolerance):
                cause, what = "clipping", "scales the reduced gradients unlike rank 0"
            elif rank in first.peers and ours.inputs[:1] != theirs.inputs[:1]:
                cause, what = "replicas", "shares its layers with rank 0, but has other inputs"
            yield Finding(cause, f"At step {step}, rank {rank} {what}.", step, odd)
        masks = zip(ours.dropouts, theirs.dropouts, strict=False)
        if rank in first.peers and any(a[0] == b[0] and a[1] != b[1] for a, b in masks):
            what = "share their layers, but would drop out different parts of the same tensor"
            yield Finding("replicas", f"Ranks 0 and {rank} {what}.", step)
    if len(first.steps) == len(other.steps):
        odd = _differing(first.last_parameters, other.last_parameters, names)
        yield from has_another(f"After step {len(pairs)}", len(pairs) + 1, odd)
    elif first.is_finished and other.is_finished:
        counts = f"{len(other.steps)} optimizer steps, and rank 0 takes {len(first.steps)}"
        yield Finding("replicas", f"Rank {rank} takes {counts}.", len(pairs) + 1)


def _differ_by_clipping(ours: Step, theirs: Step, tolerance: Tolerance) -> bool:
    if ours.unclipped and not tolerance.exceeded(theirs.unclipped, ours.unclipped):
        return True
    factor = factor_between(theirs.gradients, ours.gradients)
    has_direction = factor != 0 and sum(map(len, ours.gradients.values())) > 2
    return has_direction and not tolerance.exceeded(
        theirs.gradients, scaled(ours.gradients, factor)
    )


def reduces_in_the_step(ranks: Sequence[Record]) -> bool:
    """Whether the parameters move alike to the last bit, although the gradients differ."""

    def history(record: Record) -> list[Sketches]:
        return [step.parameters for step in record.steps] + [record.last_parameters]

    def are_equal(a: Sketches, b: Sketches) -> bool:
        return a.keys() == b.keys() and all(a[at].equal(b[at]) for at in a)

    first, *others = map(history, ranks)
    states = [state for state in first if state]
    has_moved = bool(states) and not are_equal(states[0], states[-1])
    return has_moved and all(len(h) == len(first) and all(map(are_equal, first, h)) for h in others)


def other_start(ranks: Record, alone: Record, steps: int) -> list[str]:
    """The parameters that one process did not have as the ranks had them."""
    pairs = zip(ranks.steps[:steps], alone.steps, strict=False)
    odd = [name for a, b in pairs for name in _differing(a.parameters, b.parameters, ranks.names)]
    return list(dict.fromkeys(odd + _other_frozen(ranks, alone)))


def _differ(a: Tensor, b: Tensor) -> bool:
    return gap({0: a}, {0: b}, 0) > 1e-5 * size({0: a}) + 1e-9


def _differing(ours: Sketches, theirs: Sketches, names: Sequence[str]) -> list[str]:
    common = [at for at in ours if at in theirs and at < len(names)]
    return [names[at] for at in common if _differ(ours[at], theirs[at])]


def _other_frozen(ours: Record, theirs: Record) -> list[str]:
    return [name for name, own in ours.frozen.items() if _differ(own, theirs.frozen.get(name, own))]
