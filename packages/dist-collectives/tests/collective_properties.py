"""Every collective against one process's computation. Each body draws its values from `rng`."""

import copy

import numpy as np
import pytest
import torch
from random_values import (
    DTYPES,
    REAL,
    assert_same,
    concatenated,
    draw,
    each,
    random_form,
    reduced,
)

import dist_collectives as dc
from routes import place

OPS = ["sum", "mean", "min", "max", "prod", "any", "all"]


def gathers(rng, group):
    rank, size = place(group)
    dim, stack, pad = rng.choice([0, -1]), rng.random() < 0.3, rng.choice([None, None, 1])
    form = random_form(rng, text=True)
    ragged = "all" if pad else None if stack else dim
    values = [draw(rng, form, ragged) for _ in range(size)]
    before = copy.deepcopy(values[rank])
    got = dc.all_gather(values[rank], dim=dim, stack=stack, pad=pad, group=group)
    assert_same(got, concatenated(form, values, dim, stack, pad))
    assert_same(values[rank], before)

    values = [draw(rng, form, dim) for _ in range(size)]
    root, absent = rng.randrange(size), rng.randrange(size)
    got = dc.gather(values[rank], group_dst=root, dim=dim, group=group)
    assert_same(got, concatenated(form, values, dim) if rank == root else None)
    if size > 1:
        got = dc.all_gather(None if rank == absent else values[rank], dim=dim, group=group)
        assert_same(got, concatenated(form, values[:absent] + values[absent + 1 :], dim))

    values = [draw(rng, form) for _ in range(size)]
    got = dc.all_gather(values[rank], dim=dim, stack=stack, check=False, group=group)
    assert_same(got, concatenated(form, values, dim, stack))
    got = dc.gather(values[rank], group_dst=root, check=False, group=group)
    assert_same(got, concatenated(form, values) if rank == root else None)


def reductions(rng, group):
    rank, size = place(group)
    op, root = rng.choice(OPS), rng.randrange(size)
    options = {"group": group, "check": rng.random() < 0.7}
    dtypes = REAL if op in ("min", "max") else DTYPES
    tolerance = 1e-6 if op == "mean" else 0
    form = random_form(rng, dtypes)
    values = [draw(rng, form) for _ in range(size)]
    before, expected = copy.deepcopy(values[rank]), reduced(form, values, op)
    assert_same(dc.all_reduce(values[rank], op, **options), expected, tolerance)
    got = dc.reduce(values[rank], op, group_dst=root, **options)
    assert_same(got, expected if rank == root else None, tolerance)
    weights = [rng.choice([0, 1, 2.5]) for _ in range(size - 1)] + [3]
    got = dc.all_reduce(values[rank], "mean", weight=weights[rank], **options)
    assert_same(got, reduced(form, values, "mean", weights), 1e-6)
    assert_same(values[rank], before)
    present = sorted(rng.sample(range(size), max(size - 2, 1)))
    mine = values[rank] if rank in present else None
    expected = reduced(form, [values[r] for r in present], op)
    assert_same(dc.all_reduce(mine, op, group=group), expected, tolerance)
    got = dc.all_reduce(mine, "mean", weight=1 + rank, group=group)
    expected = reduced(form, [values[r] for r in present], "mean", [1 + r for r in present])
    assert_same(got, expected, 1e-6)

    form, dim = random_form(rng, dtypes, least_dims=1), rng.choice([0, -1])
    values = [draw(rng, form) for _ in range(size)]

    def part(x):
        return np.array_split(x, size, dim)[rank]

    expected = reduced(form, values, op, part=part)
    assert_same(dc.reduce_scatter(values[rank], op, dim=dim, **options), expected, tolerance)
    expected = reduced(form, [values[r] for r in present], op, part=part)
    got = dc.reduce_scatter(values[rank] if rank in present else None, op, dim=dim, group=group)
    assert_same(got, expected, tolerance)

    op = rng.choice(["sum", "prod", "min", "max"])
    form = random_form(rng, [dtype for dtype in REAL if dtype != torch.bool], least_dims=1)
    values = [draw(rng, form) for _ in range(size)]
    expected = reduced(form, values, op)
    assert dc.all_reduce_(values[rank], op, **options) is values[rank]
    assert_same(values[rank], expected)


def numbers_of_any_kind(rng, group):
    rank, size = place(group)
    dtype, op = rng.choice(REAL), rng.choice(OPS)
    kinds = [bool, int, float, np.bool_, np.uint8, np.int16, np.uint64, np.float16, np.float32]
    kinds += [np.array, lambda number: torch.tensor(number).to(dtype)] * 2
    numbers = [rng.choice(kinds)(rng.choice([0, 1, 2, 1.5])) for _ in range(size)]
    exact = [float(number) for number in numbers]
    got = dc.all_gather({"n": numbers[rank]}, group=group)["n"]
    assert [float(number) for number in got] == exact
    got = dc.all_reduce([numbers[rank], True], op, group=group)[0]
    assert float(got) == pytest.approx(
        float(getattr(np, op)(exact)), 0.13 if dtype.itemsize < 4 else 1e-3
    )
    assert len(set(dc.all_gather(f"{type(got)} {float(got)}", group=group))) == 1


def moves(rng, group):
    rank, size = place(group)
    check, root, shift = rng.random() < 0.7, rng.randrange(size), rng.randint(-5, 5)
    options = {"group": group, "check": check}
    form = random_form(rng, text=True)
    ragged = "all" if check else None
    values = [draw(rng, form, ragged) for _ in range(size)]
    assert_same(dc.all_gather_list(values[rank], **options), values)
    unlike = [{r: draw(rng, random_form(rng, text=True), "all")} for r in range(size)]
    assert_same(dc.all_gather_list(unlike[rank], group=group), unlike)
    assert_same(dc.ring_shift(values[rank], shift, **options), values[(rank - shift) % size])
    mine = None if check and rank != root else values[rank]
    assert_same(dc.broadcast(mine, group_src=root, **options), values[root])

    if check:
        table = [[draw(rng, form, "all") for _ in range(size)] for _ in range(size)]
    else:  # one shape per receiver
        forms = [each(copy.copy, form) for _ in range(size)]
        for length, own in enumerate(forms):
            each(lambda leaf, n=length: setattr(leaf, "shape", [n] * len(leaf.shape)), own)
        table = [[draw(rng, own) for own in forms] for _ in range(size)]
    assert_same(dc.all_to_all(table[rank], **options), [row[rank] for row in table])
    mine = None if check and rank != root else table[rank]
    assert_same(dc.scatter(mine, group_src=root, **options), table[root][rank])


def objects(rng, group):
    rank, size = place(group)
    form, root = random_form(rng), rng.randrange(size)
    values = [draw(rng, form, "all") for _ in range(size)]
    assert_same(dc.all_gather_object(values[rank], group=group), values)
    assert_same(dc.broadcast_object(values[rank], group_src=root, group=group), values[root])
    got = dc.gather_object(values[rank], group_dst=root, group=group)
    assert_same(got, values if rank == root else None)


def samples(rng, group):
    rank, size = place(group)
    indices = [[rng.randrange(9) for _ in range(rng.randint(0, 5))] for _ in range(size)]
    distinct = sorted({index for row in indices for index in row})
    table = torch.arange(27).view(9, 3).to(rng.choice(DTYPES[:4] + DTYPES[6:10]))
    got = dc.all_gather_samples({"rows": table[indices[rank]]}, indices[rank], group=group)
    assert_same(got, {"rows": table[distinct]})
    items = [f"item {index}" for index in indices[rank]]
    got = dc.all_gather_samples_object(items, torch.tensor(indices[rank]), group=group)
    assert got == [f"item {index}" for index in distinct]
    start = sum(map(len, indices[:rank]))
    expected = (start, start + len(indices[rank]), sum(map(len, indices)))
    assert dc.batch_span(len(indices[rank]), group=group) == expected
    steps = list(dc.lockstep(indices[rank], group=group))
    assert steps == indices[rank][: min(map(len, indices))]


BODIES = [gathers, reductions, numbers_of_any_kind, moves, objects, samples]
