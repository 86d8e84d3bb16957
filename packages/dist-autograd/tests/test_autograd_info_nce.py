"""`info_nce_loss` against the full matrix on one process."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import dist_autograd as da
import simulated_gpus
from dist_autograd._losses import kernels
from dist_autograd.losses import info_nce_loss
from in_memory import in_memory
from routes import needs_simulator, on_ranks, place

# Neighbours that no float tells apart, and the values that could serve as a mark for "no id".
IDS = [2**63 - 1, 2**63 - 2, -(2**63), -1, 0]


def textbook(queries, positives, negatives, scale, ids=None, negative_ids=None):
    logits = scale * queries @ torch.cat([positives, negatives]).T
    if ids is not None:
        others = ids if negative_ids is None else torch.cat([ids, negative_ids])
        for row, own in enumerate(ids.tolist()):
            for column, other in enumerate(others.tolist()):
                if own == other and row != column:
                    logits[row, column] = -torch.inf
    return F.cross_entropy(logits, torch.arange(len(queries)))


def compare(ns, ms, ids=None, negative_ids=None, frozen=(), normalize=True, **options):
    """An `m` of None stands for `negatives=None` on that rank."""
    rank, size = place(options.get("group"))
    lengths = [ns, ns, [m or 0 for m in ms]]
    torch.manual_seed(0)
    whole = [*(torch.randn(sum(each), 5).double() for each in lengths), torch.tensor(5.0).double()]
    mine = [x.split(each)[rank] for x, each in zip(whole, lengths, strict=False)] + whole[3:]
    whole, mine = (
        [x.clone().requires_grad_(i not in frozen) for i, x in enumerate(xs)]
        for xs in (whole, mine)
    )
    features = [F.normalize(x) if normalize else x for x in whole[:3]]
    expected = textbook(*features, whole[3], ids, negative_ids)
    expected.backward()

    if ids is not None:
        options["ids"] = ids.split(ns)[rank]
    if ms[rank] is not None:
        options["negatives"] = mine[2]
        if negative_ids is not None:
            options["negative_ids"] = negative_ids.split(lengths[2])[rank]
    with torch.autocast(mine[0].device.type, torch.bfloat16):
        got = info_nce_loss(*mine[:2], mine[3], normalize=normalize, **options)
    got.backward()
    close = {"rtol": 1e-10, "atol": 1e-10}
    assert_close([got, mine[3].grad], [expected, whole[3].grad], **close)
    for own, x, each in zip(mine, whole, lengths, strict=False):
        if x.requires_grad and len(own):
            assert_close(own.grad / size, x.grad.split(each)[rank], **close)


def some_ids(count):
    return torch.tensor([IDS[i * i % 7 % 5] if i % 4 else IDS[3] for i in range(count)])


@on_ranks(1, 3)
def test_values_and_gradients():
    rank, size = place()
    ns, ms = [9, 0, 5][:size], [6, 3, None][:size]
    n, m = sum(ns), sum(filter(None, ms))
    ids, negative_ids = some_ids(n), some_ids(m).flip(0)
    for side in (4, 512):
        with mock.patch.multiple(kernels, _CPU_SIDE=side, _DEVICE_SIDE=side):
            compare(ns, ms, normalize=False)
            compare(ns, [None] * size, ids)
            compare(ns, ms, ids)
            compare(ns, ms, ids, negative_ids)
            # Whole tiles are left out, and then everything but the positives.
            compare(ns, ms, ids * 0)
            compare(ns, ms, ids * 0, negative_ids * 0)
    for frozen in [(0,), (1,), (2,), (1, 2), (0, 1, 3), (0, 1, 2)]:
        compare(ns, [0, 3, 2][-size:], ids.int(), frozen=frozen)
    compare([3] * size, [2] * size, some_ids(3 * size), some_ids(2 * size), check=False)
    pair = dist.new_group([1, 2]) if size > 2 else None
    if rank:
        compare([2, 3], [None, 4], some_ids(5), some_ids(4), group=pair)

    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 4).double(), torch.randn(3, n, 3).double()
    scale = model.bias.sum().exp()
    expected = textbook(*F.normalize(model(x), dim=2), scale, ids)
    expected = torch.autograd.grad(expected, model.parameters())
    wrapped = DistributedDataParallel(model)
    queries, positives, negatives = wrapped(x.split(ns, 1)[rank])
    own = ids.split(ns)[rank]
    info_nce_loss(
        queries, positives, model.bias.sum().exp(), negatives=negatives, ids=own
    ).backward()
    assert_close(tuple(p.grad for p in model.parameters()), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_products_with_tiles_left_out(dtype):
    torch.manual_seed(0)
    features, ids = torch.randn(3, 40, 32, requires_grad=True), torch.arange(40) // 20
    results = []
    for products in (None, dtype):
        with mock.patch.object(kernels, "_CPU_SIDE", 8):
            loss = info_nce_loss(*features[:2], 5, negatives=features[2], ids=ids, dtype=products)
            results.append([loss, *torch.autograd.grad(loss, features)])
    for exact, got in zip(*results, strict=True):
        assert 0 < (got - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()


def test_no_tensor_is_larger_than_a_tile():
    features, ids, sizes = torch.randn(3, 1100, 4, requires_grad=True), torch.arange(1100) % 9, []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        info_nce_loss(*features[:2], 5, negatives=features[2], ids=ids, negative_ids=ids).backward()
    assert max(sizes) == kernels._CPU_SIDE**2


def test_bad_arguments_on_one_rank_or_on_all():
    x, ids = torch.arange(6.0).view(3, 2), torch.arange(3)
    good = {"queries": x, "positives": x, "scale": 2.0, "negatives": -x, "ids": ids}
    bad = [
        ({"positives": x[:2]}, "one row of positives for each row of queries"),
        ({"negatives": x[None]}, r"negatives is torch.float32 \[1, 3, 2\]"),
        ({"negatives": x[:, :1]}, "as many features"),
        ({"ids": ids.double()}, "integer tensor"),
        ({"ids": ["a", "b", "c"]}, "ids is list"),
        ({"ids": ids[:1]}, r"shape \[3\]"),
        ({"negative_ids": ids, "negatives": None}, r"shape \[0\]"),
        ({"negative_ids": ids, "ids": None}, "Pass ids too"),
    ]
    unlike = [
        ({"ids": None}, "on every rank or on none"),
        ({"negatives": x.clone().requires_grad_()}, "require gradients on every rank"),
    ]

    def body(group):
        def call(changes):
            return info_nce_loss(**good | changes, group=group)

        expected = call({})
        for changes, message in bad:
            with pytest.raises(da.ArgumentError, match=message):
                call(changes)
        for changes, message in bad + unlike:
            with pytest.raises(da.MismatchError, match=message):
                call(changes if group.rank() == 1 else {})
        with pytest.raises(da.ArgumentError, match="No rank has any rows"):
            call({"queries": x[:0], "positives": x[:0], "ids": torch.tensor([])})
        assert call({}) == expected

    in_memory(3, body)


@needs_simulator
@on_ranks(3, routes=["cuda_shm", "cuda_mixed"])
def test_it_never_waits_for_the_device_and_can_be_captured():
    rank, _ = place()
    torch.manual_seed(rank)
    x, scale = torch.randn(3, 4, 5, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    ids = torch.arange(4) + rank

    def step(ids, n=4, check=True):
        options = {"negatives": x[2, :n], "ids": ids[:n], "negative_ids": ids[:n] + 1}
        loss = info_nce_loss(*x[:2, :n], scale, check=check, **options)
        return loss, torch.autograd.grad(loss, [x, scale])

    expected = step(ids)
    for given, n in itertools.product([ids, ids.cpu()], [4, rank]):
        with simulated_gpus.without_float64(), simulated_gpus.trace() as seen:
            step(given, n)
        assert not seen.syncs
    with simulated_gpus.capture():
        got = step(ids, check=False)
    assert_close(got, expected)
