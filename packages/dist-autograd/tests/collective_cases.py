"""Each differentiable collective with random arguments, beside what one process would compute.

A case gives every rank's input shape, the call on a dict of such inputs, and a function from all
ranks' inputs to all their outputs.
"""

import torch

import dist_autograd as da


def lengths(rng, size, ragged):
    return [rng.choice([0, 1, 3]) for _ in range(size)] if ragged else [2] * size


def shaped(dim, length):
    shape = [2, 3, 2]
    shape[dim] = length
    return shape


def all_gather(rng, rank, size, options):
    dim, stack = rng.randrange(-3, 3), rng.random() < 0.3
    sizes = lengths(rng, size, not stack)
    extra = {} if stack or options["check"] else {"sizes": sizes}
    join = torch.stack if stack else torch.cat
    return (
        [shaped(dim, n) for n in sizes],
        lambda x: da.all_gather(x, dim=dim, stack=stack, **extra, **options),
        lambda xs: [join(xs, dim)] * size,
    )


def gather_scalars(rng, rank, size, options):
    return [[]] * size, lambda x: da.all_gather(x, **options), lambda xs: [torch.stack(xs)] * size


def reduce_scatter(rng, rank, size, options):
    dim, op = rng.randrange(-3, 3), rng.choice(["sum", "mean"])
    sizes = rng.choice([None, lengths(rng, size, True)])

    def alone(xs):
        total = getattr(torch.stack(xs), op)(0)
        return total.split(sizes, dim) if sizes else total.tensor_split(size, dim)

    return (
        [shaped(dim, sum(sizes) if sizes else 5)] * size,
        lambda x: da.reduce_scatter(x, op, dim=dim, sizes=sizes, **options),
        alone,
    )


def all_reduce(rng, rank, size, options):
    op = rng.choice(["sum", "mean"])
    return (
        [[3, 2]] * size,
        lambda x: da.all_reduce(x, op, **options),
        lambda xs: [getattr(torch.stack(xs), op)(0)] * size,
    )


def extreme(rng, rank, size, options):
    op = rng.choice(["min", "max"])  # the inputs are whole numbers, so ranks tie
    return (
        [[3, 4]] * size,
        lambda x: da.all_reduce(x, op, **options),
        lambda xs: [getattr(torch.stack(xs), f"a{op}")(0)] * size,
    )


def weighted_mean(rng, rank, size, options):
    weights = [2, *lengths(rng, size - 1, True)]
    return (
        [[3]] * size,
        lambda x: da.all_reduce(x, "mean", weight=weights[rank], **options),
        lambda xs: [sum(w * x for w, x in zip(weights, xs, strict=True)) / sum(weights)] * size,
    )


def broadcast(rng, rank, size, options):
    src = rng.randrange(size)
    return (
        [[2, 3]] * size,
        lambda x: da.broadcast(x, group_src=src, **options),
        lambda xs: [xs[src]] * size,
    )


def ring_shift(rng, rank, size, options):
    shift = rng.randint(-3, 3)
    return (
        [[n, 2] for n in lengths(rng, size, options["check"])],
        lambda x: da.ring_shift(x, shift, **options),
        lambda xs: [xs[(r - shift) % size] for r in range(size)],
    )


def all_to_all(rng, rank, size, options):
    table = [lengths(rng, size, True) for _ in range(size)]
    table = table if options["check"] else table[:1] * size

    def call(x):
        chunks = [{k: v.split(table[rank])[r] for k, v in x.items()} for r in range(size)]
        received = da.all_to_all(chunks, **options)
        return {key: torch.cat([chunk[key] for chunk in received]) for key in x}

    def alone(xs):
        chunks = [x.split(sizes) for x, sizes in zip(xs, table, strict=True)]
        return [torch.cat(column) for column in zip(*chunks, strict=True)]

    return [[sum(sizes), 2] for sizes in table], call, alone


def padded_gather(rng, rank, size, options):
    rows, widths = lengths(rng, size, True), [rng.choice([1, 2, 4]) for _ in range(size)]
    options = {**options, "check": True}

    def alone(xs):
        parts = [torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]), value=0.5) for x in xs]
        return [torch.cat(parts)] * size

    return (
        [[n, width] for n, width in zip(rows, widths, strict=True)],
        lambda x: da.all_gather(x, pad=0.5, **options),
        alone,
    )


def gather(rng, rank, size, options):
    dim, dst = rng.randrange(-3, 3), rng.randrange(size)

    def alone(xs):
        whole = torch.cat(xs, dim)
        return [whole if r == dst else whole.narrow(dim, 0, 0) for r in range(size)]

    return (
        [shaped(dim, n) for n in lengths(rng, size, options["check"])],
        lambda x: da.gather(x, group_dst=dst, dim=dim, **options),
        alone,
    )


def reduce(rng, rank, size, options):
    op, dst = rng.choice(["sum", "mean"]), rng.randrange(size)

    def alone(xs):
        total = getattr(torch.stack(xs), op)(0)
        return [total if r == dst else total[None][:0] for r in range(size)]

    return [[3, 2]] * size, lambda x: da.reduce(x, op, group_dst=dst, **options), alone


def reduce_extreme(rng, rank, size, options):
    op, dst = rng.choice(["min", "max"]), rng.randrange(size)

    def alone(xs):
        best = getattr(torch.stack(xs), f"a{op}")(0)
        return [best if r == dst else best[None][:0] for r in range(size)]

    return [[3, 2]] * size, lambda x: da.reduce(x, op, group_dst=dst, **options), alone


def scatter(rng, rank, size, options):
    src, sizes = rng.randrange(size), lengths(rng, size, True)

    def call(x):
        chunks = [{key: leaf.split(sizes)[r] for key, leaf in x.items()} for r in range(size)]
        return da.scatter(chunks, group_src=src, **options)

    return [[sum(sizes), 2]] * size, call, lambda xs: xs[src].split(sizes)


REAL_ONLY = [extreme, reduce_extreme]
CASES = [all_gather, gather_scalars, padded_gather, reduce_scatter, all_reduce, weighted_mean]
CASES += [broadcast, ring_shift, all_to_all, gather, reduce, scatter, *REAL_ONLY]
