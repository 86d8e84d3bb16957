"""Deal the ranks' batches to one process, and check that each of its steps had the same samples."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ._records import Batch, Pass, PassKey, Record, Round


class Deal(NamedTuple):
    """A way to give one process its data. Without `rounds`, the script chooses its own."""

    rounds: dict[PassKey, list[Round]] | None
    width: int = 1  # the batches that a rank reads for one of its forwards
    in_sequence: bool = False


def readers(ranks: Sequence[Record], key: PassKey) -> dict[int, Pass]:
    """The ranks that have read in this pass. Of those with the same samples, only the first."""
    found: dict[int, Pass] = {}
    for rank, record in enumerate(ranks):
        own = record.passes.get(key)
        if own and own.batches and not any(_same(own.batches, o.batches) for o in found.values()):
            found[rank] = own
    return found


def _same(some: list[Batch], others: list[Batch]) -> bool:
    return all(a.digests == b.digests for a, b in zip(some, others, strict=False))


def pass_keys(ranks: Sequence[Record]) -> list[PassKey]:
    keys = dict.fromkeys(key for record in ranks for key in record.passes)
    return [key for key in keys if readers(ranks, key)]


def have_the_same_batches(ranks: Sequence[Record]) -> bool:
    return {len(readers(ranks, key)) for key in pass_keys(ranks)} == {1}


def deals(ranks: Sequence[Record]) -> Iterator[Deal]:
    """The ways to try, the likeliest first."""
    joined: dict[PassKey, list[Round]] = {}
    for key in pass_keys(ranks):
        batches = [[(r, n) for n in range(len(p.batches))] for r, p in readers(ranks, key).items()]
        joined[key] = [[*filter(None, each)] for each in itertools.zip_longest(*batches)]
    # Accelerate and Trainer read a stream on rank 0 alone, a batch for each rank.
    size, others = len(ranks), [record.passes for record in ranks[1:]]
    for_all = [key for key in joined if all(key in p and not p[key].batches for p in others)]
    if for_all:
        flat = {key: list(itertools.chain(*joined[key])) for key in for_all}
        groups = {k: [b[at : at + size] for at in range(0, len(b), size)] for k, b in flat.items()}
        yield Deal(joined | groups, width=size)
    if joined:
        yield Deal(joined)
    # Where the accumulation depends on the world size, one process takes the batches one by one.
    if any(len(each) > 1 for rounds in joined.values() for each in rounds):
        singles = {key: [[b] for each in rounds for b in each] for key, rounds in joined.items()}
        yield Deal(singles, in_sequence=True)
    yield Deal(None)


def _used(record: Record, step: int, key: PassKey, ahead: int) -> int:
    count, has_ended = record.steps[step].positions.get(key, (0, True))
    return count if has_ended else max(count - ahead, 0)


def matching_steps(ranks: Sequence[Record], alone: Record, deal: Deal) -> int:
    """For how many steps both runs had the same samples. A trainer may read one batch ahead."""
    by_key = {key: readers(ranks, key) for key in pass_keys(ranks)}

    def samples(record: Record, step: int, key: PassKey, ahead: int) -> Counter[bytes]:
        batches = record.passes[key].batches if key in record.passes else []
        return Counter(d for b in batches[: _used(record, step, key, ahead)] for d in b.digests)

    def matches(step: int, ahead: int) -> bool:
        theirs, ours = Counter[bytes](), Counter[bytes]()
        for key, reading in by_key.items():
            for rank in reading:
                theirs += samples(ranks[rank], step, key, ahead * deal.width)
        for key in alone.passes:
            ours += samples(alone, step, key, ahead)
        return theirs == ours and (bool(ours) or not ahead)

    steps = range(min(len(record.steps) for record in [*ranks, alone]))
    return max(next((s for s in steps if not matches(s, ahead)), len(steps)) for ahead in (0, 1))


def accumulated(alone: Record, steps: int) -> tuple[tuple[PassKey, int], ...]:
    """The batches of the first step, if it adds up several from one loader."""
    if len(alone.steps) < 2 or len(alone.steps[0].positions) > 1:
        return ()
    fetched = [
        {(key, n) for key, (count, _) in step.positions.items() for n in range(count)}
        for step in alone.steps[:steps]
    ]
    each = len(fetched[1] - fetched[0]) if fetched[1:] else 0
    first = sorted(fetched[0])[:each]  # the rest of those were read ahead
    return tuple(first) if each > 1 and len(fetched[0]) - each in (0, 1) else ()
