"""Faults in the ranks' samples and random draws. One process would be given the same faults."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from ._dealing import have_the_same_batches, pass_keys, readers
from ._records import Pass, PassKey, Record
from ._report import Finding, first_of_each


def data_faults(ranks: Sequence[Record], alone: Record | None) -> list[Finding]:
    """The first sign of each cause."""
    found = [*_same_work(ranks, alone), *_same_noise(ranks, alone), *_repeated_shuffle(ranks[0])]
    for key in pass_keys(ranks):
        found += [*_shared_indices(ranks, key), *_shared_samples(ranks, key)]
        found += [*_unsharded_beside_others(ranks, key), *_missing(ranks, alone, key)]
    return first_of_each(found)


def _data_parallel_pairs(ranks: Sequence[Record]) -> Iterator[tuple[int, int]]:
    """Ranks that share their layers rightly share samples and noise."""
    pairs = itertools.combinations(range(len(ranks)), 2)
    return ((a, b) for a, b in pairs if b not in ranks[a].peers)


def _same_work(ranks: Sequence[Record], alone: Record | None) -> Iterator[Finding]:
    """By what the modules got, since ranks may each take their own part of one batch."""
    reading = [readers(ranks, key) for key in pass_keys(ranks)]
    for a, b in _data_parallel_pairs(ranks):
        steps = list(zip(ranks[a].steps, ranks[b].steps, strict=False))
        if not steps or any(a in each and b in each for each in reading):
            continue
        has_batches = any(own.batches for own in ranks[b].passes.values())
        is_same = all(x.inputs == y.inputs for x, y in steps)
        is_same &= has_batches or any(x.inputs for x, _ in steps)
        # Noise makes the inputs differ. But a part of a batch is smaller than one process's.
        is_whole = alone is not None and has_batches and have_the_same_batches(ranks)
        shapes = [[x[:1] for x in r.steps[0].inputs] for r in (ranks[b], alone) if r and r.steps]
        if is_same or (is_whole and shapes[0] and shapes[0] == shapes[-1]):
            yield Finding("repeated-samples", f"Ranks {a} and {b} train on the same samples.", 1)


def _unsharded_beside_others(ranks: Sequence[Record], key: PassKey) -> Iterator[Finding]:
    """A pass that goes on from step to step is no evaluation."""
    if len(readers(ranks, key)) == 1 and not have_the_same_batches(ranks):
        for a, b in _data_parallel_pairs(ranks):
            counts = [{s.positions.get(key, (0,))[0] for s in ranks[r].steps} - {0} for r in (a, b)]
            if min(map(len, counts)) > 1:
                evidence = f"In the loader at {key[0]}, ranks {a} and {b} get the same samples."
                yield Finding("repeated-samples", evidence)


def _shared_indices(ranks: Sequence[Record], key: PassKey) -> Iterator[Finding]:
    reading = readers(ranks, key)
    for a, b in _data_parallel_pairs(ranks):
        if a in reading and b in reading and reading[a].probe == reading[b].probe != b"":
            # A sampler may pad the last batch with samples of other ranks.
            first, second = (
                [p.subset.get(at, at) for at in _flat(p.order[:-1] or p.order)]
                for p in (reading[a], reading[b])
            )
            is_drawn = reading[a].has_replacement or any(
                len({*x}) < len(x) for x in (first, second)
            )
            shared = len({*first} & {*second}) if len(reading[a].order) > 1 and not is_drawn else 0
            padding = len(ranks) - 1 if reading[a].subset != reading[b].subset else 0  # anywhere
            if shared > padding or (len({*first}) > 1 and first == second):
                yield Finding(
                    "repeated-samples",
                    f"In one epoch of the loader at {key[0]}, ranks {a} and {b} both get "
                    f"{shared or len(first)} of the same indices.",
                )


def _shared_samples(ranks: Sequence[Record], key: PassKey) -> Iterator[Finding]:
    """In a stream, which has no indices. A dataset may hold equal rows, so most must repeat."""
    streams: dict[tuple[int, int], list[bytes]] = {}
    for rank, own in readers(ranks, key).items():
        for batch in () if own.is_map else own.batches:
            streams.setdefault((rank, batch.worker), []).extend(batch.digests)
    for (a, first), (b, second) in itertools.combinations(streams.items(), 2):
        count = min(len(first), len(second))
        is_copy = first[:count] == second[:count] and len({*first[:count]}) > 1
        are_distinct = count >= 8 and all(len({*x}) == len(x) for x in (first, second))
        if is_copy or (are_distinct and 2 * len({*first} & {*second}) > count):
            who = f"workers {a[1]} and {b[1]} of rank {a[0]}"
            yield Finding(
                "repeated-samples",
                f"In the loader at {key[0]}, {who if a[0] == b[0] else f'ranks {a[0]} and {b[0]}'} "
                "get the same samples.",
            )


def _missing(ranks: Sequence[Record], alone: Record | None, key: PassKey) -> Iterator[Finding]:
    passes, whole = list(readers(ranks, key).values()), alone and alone.passes.get(key)
    if not whole or not all(each.is_order_whole for each in [*passes, whole]):
        return
    due = Counter(_flat(whole.order))
    if whole.has_replacement or len(due) < due.total():
        return
    dealt = sum(len(_flat(each.order)) for each in passes)
    step = len(ranks) * max(len(batch) for each in passes for batch in each.order)
    if len(due) - dealt >= step > 0:  # drop_last leaves out less than a step
        yield Finding(
            "missing-samples",
            f"In one epoch of the loader at {key[0]}, the ranks get {dealt} samples, and one "
            f"process gets {len(due)}.",
        )


def _repeated_shuffle(record: Record) -> Iterator[Finding]:
    def is_shuffled(own: Pass) -> bool:
        indices = _flat(own.order[:-1] or own.order)
        return own.may_shuffle and len(indices) > 3 and indices != sorted(indices)

    for (line, dataset, number), first in record.passes.items():
        second = record.passes.get((line, dataset, number + 1))
        is_over = first.has_ended or len(first.batches) == first.length
        if second and is_over and is_shuffled(first) and first.order == second.order:
            yield Finding(
                "repeated-shuffle", f"The loader at {line} has the same shuffle in two epochs."
            )


def _same_noise(ranks: Sequence[Record], alone: Record | None) -> Iterator[Finding]:
    """Only of draws that have a row for each sample. All ranks may rightly share others."""
    for a, b in _data_parallel_pairs(ranks):
        sizes = {len(batch.digests) for own in ranks[a].passes.values() for batch in own.batches}
        steps = list(zip(ranks[a].steps, ranks[b].steps, strict=False))
        for place in dict.fromkeys(place for step, _ in steps for place in step.draws):
            same = [
                x.values
                for first, second in steps
                for x, y in zip(
                    first.draws.get(place, ()), second.draws.get(place, ()), strict=False
                )
                if x.state == y.state
            ]
            has_rows = place in alone.joined if alone else any(sizes & {*x.shape[:1]} for x in same)
            if has_rows and len({value for x in same for value in x.flatten()[:100].tolist()}) > 1:
                yield Finding(
                    "same-noise", f"Ranks {a} and {b} draw from the same state in {place}."
                )


def _flat(batches: list[list[int]]) -> list[int]:
    return list(itertools.chain(*batches))
