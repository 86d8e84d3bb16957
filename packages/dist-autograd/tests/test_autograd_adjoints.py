"""First and second derivatives of each collective, against one process that plays every rank."""

import random

import pytest
import torch
import torch.distributed as dist
from collective_cases import CASES, REAL_ONLY
from torch.testing import assert_close

import dist_autograd as da
import dist_world
from in_memory import in_memory
from routes import HOST, on_ranks, place, run_examples


def loss(outputs, rank):
    """Different on each rank, and linear on rank 1, whose incoming gradients are constants."""
    y = torch.cat([outputs[key].flatten() for key in ("a", "b", "frozen")])
    y = y * torch.linspace(0.1, 0.2 + rank, len(y), dtype=torch.float64)
    return (y if rank == 1 else y.sin() * y.sum()).sum().real


def penalty(grads, rank):
    return sum((grad * grad.conj() + grad * (rank + 1)).sum().real for grad in grads)


def compare(case, seed, group):
    rng, (rank, size) = random.Random(seed), place(group)
    shapes, call, alone = case(rng, rank, size, {"group": group, "check": seed % 3 > 0})
    generator = torch.Generator("cpu").manual_seed(seed)  # ranks in memory share the global one

    def randn(shape, dtype):
        values = torch.randn(shape, dtype=dtype, generator=generator, device="cpu")
        return values.to(torch.get_default_device())

    second = torch.complex128 if seed % 2 and case not in REAL_ONLY else torch.float64
    inputs = [
        {
            "a": randn(shape, torch.float64).round().requires_grad_(),
            "b": randn(shape, second).div(3).requires_grad_(),
            "frozen": randn(shape, torch.float64),
        }
        for shape in shapes
    ]
    outputs = {key: alone([x[key] for x in inputs]) for key in inputs[0]}
    outputs = [{key: ys[r] for key, ys in outputs.items()} for r in range(size)]
    leaves = [x[key] for x in inputs for key in "ab"]
    options = {"create_graph": True, "materialize_grads": True}
    total = sum(loss(y, r) for r, y in enumerate(outputs))
    first = torch.autograd.grad(total, leaves, **options)
    total = sum(penalty(first[2 * r : 2 * r + 2], r) for r in range(size))
    second = torch.autograd.grad(total + 0 * leaves[0].sum(), leaves, **options)  # all may be empty

    mine = slice(2 * rank, 2 * rank + 2)
    got = call(inputs[rank])
    assert_close(got, outputs[rank], rtol=1e-12, atol=1e-12)
    assert not got["frozen"].requires_grad
    got = torch.autograd.grad(loss(got, rank), leaves[mine], create_graph=True)
    assert_close(got, first[mine], rtol=1e-10, atol=1e-10)
    got = torch.autograd.grad(penalty(got, rank), leaves[mine], materialize_grads=True)
    assert_close(got, second[mine], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_in_memory(case, size):
    for seed in range(6):
        in_memory(size, lambda group, seed=seed: compare(case, seed, group))


@pytest.mark.slow
@on_ranks(1, 3)
def test_on_the_world_and_a_subgroup():
    rank, size = place()
    without_rank_zero = dist.new_group(list(range(1, size))) if size > 1 else None
    for case in CASES:
        for seed in range(3):
            compare(case, seed, None)
        if rank:
            compare(case, 7, without_rank_zero)
        elif size > 1:
            with pytest.raises(da.GroupError, match="not a member"):
                da.all_gather(torch.ones(1), group=without_rank_zero)


@on_ranks(3)
def test_third_derivative():
    rank, _ = place()
    whole = torch.tensor([0.3, 0.5, 0.7], dtype=torch.float64, requires_grad=True)
    mine = whole.detach()[rank].requires_grad_()
    expected, got = whole.prod().exp(), da.all_gather(mine).prod().exp() / 3
    for _ in range(3):
        expected = torch.autograd.grad(expected.square().sum(), whole, create_graph=True)[0]
        got = torch.autograd.grad(got.square() * (3 if _ == 0 else 1), mine, create_graph=True)[0]
    assert_close(got, expected[rank])


@on_ranks(2)
def test_the_table_in_the_manual():
    rank, _ = place()
    for grad, squared, own in [("sum", 18, 9), ("local", 9, 7)]:
        w = torch.ones((), requires_grad=True)
        features = da.all_gather(w * (rank + 1), grad=grad)
        for value, right in [
            (features.sum() ** 2, squared),
            (features[rank] * features.sum(), own),
        ]:
            (gradient,) = torch.autograd.grad(value, w, retain_graph=True)
            assert da.all_reduce(gradient, "mean") == right


@on_ranks(3)
def test_local_gradients_need_no_other_rank():
    rank, _ = place()
    x = torch.tensor([1.0, rank], requires_grad=True)
    results = [da.all_reduce(x, op, grad="local") for op in ("sum", "mean", "max")]
    results.append(da.all_reduce(x, "mean", weight=rank, grad="local"))
    if rank == 2:
        grads = [torch.autograd.grad(result.sum(), x)[0] for result in results]
        expected = torch.tensor([[3.0, 3], [1, 1], [1, 3], [2, 2]]) / 3
        assert_close(torch.stack(grads), expected)


@on_ranks(3)
def test_a_weight_gets_its_gradient_and_an_empty_rank_does_not_count():
    rank, _ = place()
    rows = torch.tensor([[1.0, 2, 3], [6.0], []][rank], requires_grad=True)
    weight = torch.tensor(float(len(rows)), requires_grad=True)
    mean = da.all_reduce(rows.mean(), "mean", weight=weight)
    (mean / 3).backward()
    assert mean == 3
    assert_close(rows.grad, torch.full_like(rows, 0.25))
    if rank < 2:
        assert_close(weight.grad, (rows.mean() - 3) / 4)


@on_ranks(3)
def test_broadcast_to_ranks_that_pass_none_or_a_placeholder():
    rank, _ = place()
    x = {"w": torch.ones(2, requires_grad=True), "n": torch.tensor(5)}
    got = da.broadcast([None, x, {"w": torch.zeros(2), "n": torch.tensor(0)}][rank], src=1)
    (got["w"] * got["n"] * rank).sum().backward()
    assert_close(x["w"].grad, torch.full((2,), 15.0) if rank == 1 else None)


@on_ranks(3)
def test_backwards_cannot_cross():
    rank, _ = place()
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    both = [da.all_gather(x), da.all_gather(y)]
    with pytest.raises(da.MismatchError, match=r"(?s)backward of all_gather.*attach"):
        both[rank % 2].sum().backward()
    both = [da.all_gather(x), da.all_gather(y * torch.inf)]
    value = both[0].sum() * 3 if rank == 0 else torch.zeros(())
    attached = da.attach(value, both)
    assert attached == value
    attached.backward()
    assert x.grad.tolist() == [3, 3]


@on_ranks(3)
def test_disagreements_are_found_in_forward():
    rank = place()[0] % 2
    plain, recording = torch.ones(1), torch.ones(1, requires_grad=True)
    for call, message in [
        (lambda: da.all_gather([plain, recording][rank]), "requires_grad"),
        (lambda: da.all_reduce([[plain, recording], [recording, plain]][rank]), r"x\[1\]"),
        (lambda: da.all_gather(recording, grad=["sum", "local"][rank]), "grad=local"),
        (lambda: da.all_gather(recording, grad=["sum", "mean"][rank]), "no grad='mean'"),
        (lambda: da.all_reduce(recording, ["sum", "prod"][rank]), "no op='prod'"),
        (lambda: da.all_reduce(recording, "mean", weight=[1, -1][rank]), "weight=-1"),
        (lambda: da.all_to_all([recording, recording, [plain, None][rank]]), "one form"),
        (lambda: torch.set_grad_enabled(place()[0] == 0)(da.broadcast)(recording), "no_grad"),
    ]:
        with pytest.raises(da.MismatchError, match=message):
            call()
    assert da.all_reduce(plain) == 3


@on_ranks(3)
def test_backward_uses_the_group_of_its_forward():
    x = torch.ones(1, requires_grad=True)
    together = da.all_gather(x)
    with dist_world.standalone():
        alone = da.all_gather(x)
        assert torch.autograd.grad(together.sum(), x)[0] == 3
    assert torch.autograd.grad(alone.sum(), x)[0] == 1


@on_ranks(2, routes=HOST)
def test_docstring_examples():
    from dist_autograd import compat

    for module in (da, da.nn, da.model_parallel, da.losses, da.testing, compat):
        run_examples(module)
