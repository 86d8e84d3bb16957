"""Values that backends or hand-written helpers get wrong."""

import collections
import dataclasses
import enum
import math
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DistributedSampler

import dist_collectives as dc
from dist_collectives import compat, operations
from dist_collectives._ops import buckets
from routes import HOST, on_ranks, place, run_examples


@on_ranks(2, routes=HOST)
def test_docstring_examples():
    for module in (dc, compat, dc.lowlevel, operations):
        run_examples(module)


@on_ranks(3)
def test_known_answers():
    rank, _ = place()
    assert dc.all_gather(torch.ones([1, 4, 2][rank], 3)).shape == (7, 3)
    assert dc.all_gather(torch.ones(2, 4 + rank), pad=0).sum(1).tolist() == [4, 4, 5, 5, 6, 6]
    mine = [{"a": 1, "b": 100}, {"b": 100, "a": 1}][rank % 2]
    assert list(dc.all_reduce(mine, "mean").items()) == list(mine.items())
    number = torch.tensor([1, 2, 3][rank])
    assert (dc.all_reduce(number**2, "mean").item(), number.item()) == (14 / 3, 1 + rank)
    assert dc.all_reduce([1, 3, 2][rank], dist.ReduceOp.MAX) == 3
    assert dc.all_reduce(torch.arange(6).view(2, 3)[:, 1]).tolist() == [3, 12]
    assert dc.all_reduce([math.nan, 5.0, 2.0][rank], "mean", weight=torch.tensor(rank)) == 3
    got = dc.reduce_scatter(torch.arange(4), sizes=[0, 3, 1])
    assert got.tolist() == [[], [0, 3, 6], [9]][rank]
    got = dc.all_gather(torch.arange([1, 3, 2][rank]), sizes=[1, 3, 2], check=False)
    assert got.tolist() == [0, 0, 1, 2, 0, 1]
    assert dc.all_gather(None) is None
    assert dc.all_gather_list([None, 4, 5][rank]) == [None, 4, 5]
    table = [[None, 1, 2], [3, None, 4], [5, 6, None]]
    assert dc.all_to_all(table[rank]) == [row[rank] for row in table]


@pytest.mark.parametrize("length", [3, 50_000])  # in the handshake, and by the backend's own ops
@on_ranks(3)
def test_extreme_values(length):
    rank, size = place()
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        rows = torch.tensor([[math.nan, -2, 3], [1, -math.inf, 0.5], [1, -1, -math.nan]]).to(dtype)
        rows = rows.repeat(1, length)
        assert_close(dc.all_reduce(rows[rank], "max"), rows.amax(0), equal_nan=True)
        assert_close(dc.all_reduce(rows[rank], "min"), rows.amin(0), equal_nan=True)
    for dtype in (torch.float16, torch.bfloat16):
        for extreme in (torch.finfo(dtype).max, torch.finfo(dtype).tiny):
            x = torch.full((length,), extreme, dtype=dtype)
            assert torch.equal(dc.all_reduce(x, "mean"), x)
            assert torch.equal(dc.all_reduce(x, "mean", weight=1000), x)
    unsigned = np.array([[2**64 - 1], [5], [2**63]], dtype=np.uint64).repeat(length, 1)
    assert (dc.all_reduce(unsigned[rank], "max") == 2**64 - 1).all()
    assert (dc.all_reduce(unsigned[rank], "min") == 5).all()
    integers = [2**64 - 1, -(2**63), 2**62 + 1]
    assert dc.all_gather(integers[rank]) == integers
    for op, exact in [("sum", sum), ("prod", math.prod), ("min", min), ("max", max)]:
        assert dc.all_reduce([integers[rank]] * min(length, 200), op)[-1] == exact(integers)
    assert dc.all_reduce(torch.ones(length, dtype=torch.bool)).tolist() == [size] * length


@on_ranks(1, 3, routes=HOST)
def test_a_few_floats_reduce_as_many_do():
    rank, _ = place()
    torch.manual_seed(rank)
    for dtype in (torch.float32, torch.float64):
        x = torch.randn(60, dtype=dtype, device="cpu")
        x[:3] = torch.tensor([math.nan, math.inf, torch.finfo(dtype).max], dtype=dtype)
        for op in ("sum", "mean"):
            expected = dc.all_reduce(x, op).unbind()
            for count in (1, 60):
                got = dc.all_reduce(x.unbind()[:count], op)
                assert_close(got, expected[:count], rtol=0, atol=0, equal_nan=True)
            # The second of two equal calls follows a plan, which must not serve another shape.
            for part in 2 * [slice(4, 5), 4, slice(16), slice(17), slice(0, 8, 2), slice(0)]:
                got = dc.all_reduce(x[part], op)
                assert_close(got, torch.stack(expected)[part], rtol=0, atol=0, equal_nan=True)
    assert dc.all_reduce(x.tolist(), "mean")[1:] == dc.all_reduce(x, "mean").tolist()[1:]


@on_ranks(3, routes=HOST)
def test_short_vectors_with_a_plan_are_still_compared():
    rank, _ = place()
    for length in (2, 3, 2):
        total = dc.all_reduce(torch.full((length,), rank + 1.0))
        assert total.tolist() == [6] * length
        total.resize_(100)  # it owns its memory
    with pytest.raises(dc.MismatchError, match=r"float32\[3\]"):
        dc.all_reduce(torch.ones(2 + (rank == 1)))
    others = [None, torch.ones(2, requires_grad=True), torch.full((2,), 4.0)]
    assert dc.all_reduce(others[rank], "mean").tolist() == [2.5, 2.5]


@on_ranks(2, 3)
def test_large_values_stream_through():
    rank, size = place()
    parts = [torch.arange(700_001 * r + 5, dtype=torch.float64) + r for r in range(size)]
    assert torch.equal(dc.all_gather(parts[rank]), torch.cat(parts))
    assert torch.equal(dc.ring_shift(parts[rank]), parts[rank - 1])
    assert torch.equal(dc.all_to_all([part + rank for part in parts])[-1], parts[rank] + size - 1)
    whole, ranks = parts[-1], sum(range(size))
    assert torch.equal(dc.all_reduce(whole + rank), whole * size + ranks)
    sizes = [len(whole) - 2 * (size - 1)] + [2] * (size - 1)
    expected = (whole * size + ranks).split(sizes)[rank]
    assert torch.equal(dc.reduce_scatter(whole + rank, sizes=sizes), expected)
    # So many lengths that they do not fit in the handshake.
    many = [[torch.arange((i * i + r) % 13) for i in range(600)] for r in range(size)]
    assert_close(dc.all_gather(many[rank]), [torch.cat(leaf) for leaf in zip(*many, strict=True)])
    assert_close(dc.broadcast(None if rank else many[0]), many[0])


@on_ranks(1, 3)
def test_leaves_that_span_buckets():
    rank, size = place()
    images = torch.arange(2 * 3 * 40 * 50.0).view(2, 3, 40, 50)
    base = [images.contiguous(memory_format=torch.channels_last), torch.ones(3), images.double().mT]
    base += [torch.arange(3000, dtype=torch.int16), images.flatten()]
    mine = [leaf + rank for leaf in base]
    expected = [leaf * size + sum(range(size)) for leaf in base]
    with mock.patch.object(buckets, "BUCKET_BYTES", 4096):
        assert_close(dc.all_reduce(mine), expected)
        dc.all_reduce_([*mine, mine[0], mine[-1]])  # tied tensors are reduced once
    assert_close(mine, expected)


@on_ranks(1, 3)
def test_results_own_their_memory():
    x = {"a": torch.ones(2, 2), "b": torch.ones(2), "c": torch.ones(())}
    for value in (x, {"a": x["a"]}, {"c": x["c"], "d": x["c"]}):
        for function in (dc.all_gather, dc.all_reduce, dc.broadcast, dc.ring_shift):
            for result in function(value).values():
                assert result.untyped_storage().nbytes() == result.nbytes
                assert not result._is_view()
                result.zero_()
    assert all(leaf.all() for leaf in x.values())


@on_ranks(1, 3, routes=HOST)
def test_modes_of_the_caller_do_not_matter():
    _, size = place()
    x = [torch.ones(500, dtype=torch.float16), torch.ones(2, 2, dtype=torch.float16)]
    for mode in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
        with mode:
            results = [dc.all_reduce(x), dc.all_gather(x), dc.all_reduce(0.5, "mean", weight=2)]
            results.append(dc.all_gather_samples(x[1], [1, 0]))
        assert_close(results[:3], [[t * size for t in x], [torch.cat([t] * size) for t in x], 0.5])
        assert_close(results[3], x[1])


@on_ranks(3)
def test_containers_keep_their_types():
    rank, _ = place()

    @dataclasses.dataclass(slots=True)
    class Local:
        loss: object

        def __post_init__(self):
            self.loss += 1

    point = collections.namedtuple("Point", "x y")
    x = collections.OrderedDict(z=Local(0), a=point(1.0, [True]))
    got = dc.broadcast(None if rank else x)
    assert (got, type(got), type(got["a"])) == (x, collections.OrderedDict, point)
    counts = dc.all_reduce(collections.defaultdict(int, {np.int64(1) if rank else 1: 2}))
    assert (counts[1], counts["new"]) == (6, 0)
    assert dc.all_reduce(collections.UserDict(a=1)) == collections.UserDict(a=3)
    assert dc.all_reduce(torch.ones(2, 2).max(0)).values.tolist() == [3, 3]

    colour = enum.Enum("Colour", "RED")
    assert dc.broadcast({colour.RED: rank}) == {colour.RED: 0}
    with pytest.raises(dc.ArgumentError, match="cannot be sent to a rank that passed None"):
        dc.broadcast(None if rank else {colour.RED: 1})


def test_arrays_that_torch_cannot_share():
    base = np.arange(6).reshape(2, 3)
    awkward = [base[::-1], base.astype(">i4"), np.broadcast_to(base, (2, 2, 3))]
    for array in [*awkward, base.astype(np.longlong), base.astype(np.ulonglong)]:
        assert (dc.all_reduce(array) == array).all()
    for array in awkward:
        with pytest.raises(dc.ArgumentError, match="in place"):
            dc.all_reduce_(array)


@on_ranks(3, routes=HOST)
def test_dtypes_without_arithmetic_still_move():
    rank, _ = place()
    for name in ("bits8", "bits16", "uint4", "float4_e2m1fn_x2", "float8_e8m0fnu"):
        if dtype := getattr(torch, name, None):
            carrier = torch.int16 if dtype.itemsize == 2 else torch.uint8
            data = torch.arange(18, dtype=carrier).view(3, 2, 3)
            got = dc.all_gather(data[rank].view(dtype).T, dim=1)
            assert torch.equal(got.view(carrier), torch.cat([part.T for part in data], 1))


@on_ranks(3)
def test_distributed_sampler_is_undone():
    with torch.device("cpu"):  # where its generator is
        index = list(DistributedSampler(range(10)))
    rows = torch.ones(len(index), 1 + place()[0]) * torch.tensor(index)[:, None]
    assert dc.all_gather_samples(rows, index, pad=-1)[:, 0].tolist() == list(range(10))
    mine = (None, []) if place()[0] else (torch.tensor([7, 5]), np.array([1, 0]))
    assert dc.all_gather_samples(*mine).tolist() == [5, 7]


@on_ranks(3, routes=HOST)
def test_total_names_what_is_missing():
    rank, _ = place()
    for gather in (dc.all_gather_samples, dc.all_gather_samples_object):
        rows, index = torch.arange(4) * 3 + rank, range(4)  # each rank's own positions
        with pytest.raises(dc.ArgumentError, match="8 of 12 samples are missing: 4-11"):
            gather(rows, index, total=12)
        with pytest.raises(dc.ArgumentError, match=r"missing: 0, 4-6, 10-12, 16-18, 22\. "):
            gather(rows, rows + torch.arange(4) * 3 + 1, total=23)
        with pytest.raises(dc.ArgumentError, match="index holds 10, 11, which"):
            gather(rows, rows, total=10)
        with pytest.raises(dc.ArgumentError, match="2 of 2 samples are missing: 0-1"):
            gather(None, None, total=2)
        with pytest.raises(dc.MismatchError, match="total=13"):
            gather(rows, rows, total=12 + rank)
        assert list(gather(rows, rows, total=12)) == list(range(12))


@on_ranks(2, 3)
def test_text_travels_beside_tensors_without_pickle():
    rank, size = place()

    def batch(r):
        return {"ids": torch.tensor(r), "task": "qu\udc80ery€" * r, "raw": b"\0\xff" * 4000 * r}

    def plain(x):
        return x | {"ids": x["ids"].tolist()}

    everyone = [batch(r) for r in range(size)]
    expected, last = list(map(plain, everyone)), size - 1
    with mock.patch.multiple(pickle, loads=None, dumps=None, Pickler=None, Unpickler=None):
        assert plain(dc.broadcast(batch(rank) if rank == last else None, last)) == expected[last]
        for check in (True, False):
            assert plain(dc.broadcast(batch(rank), last, check=check)) == expected[last]
            assert list(map(plain, dc.all_gather_list(batch(rank), check=check))) == expected
            assert plain(dc.scatter(everyone, check=check)) == expected[rank]
            assert plain(dc.all_to_all(everyone, check=check)[0]) == expected[rank]
            got = plain(dc.all_gather(batch(rank), check=check))
            assert got == {key: [each[key] for each in expected] for key in got}
        assert dc.all_gather(None if rank == 1 else "") == [""] * (size - 1)
        assert dc.ring_shift([np.str_("a"), bytearray(b"b")]) == ["a", bytearray(b"b")]
        assert dc.all_gather_list(list(range(5 - 2 * rank)))[:2] == [[0, 1, 2, 3, 4], [0, 1, 2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dc.all_reduce(1, "avrage"), "sum, mean, min, max, prod, any and all"),
        (lambda: dc.all_reduce(1, dist.ReduceOp.BAND), "Unknown op"),
        (lambda: dc.all_reduce({"a": [1, "two"]}), r'x\["a"\]\[1\] is a str.*all_gather_object'),
        (lambda: dc.all_gather([torch.eye(2).to_sparse()]), r"x\[0\] is a sparse.*to_dense"),
        (lambda: dc.all_gather(torch.ones(1, device="meta")), "meta"),
        (lambda: dc.all_gather(np.array([None])), "NumPy dtype"),
        (lambda: dc.all_reduce(np.array(["a"])), "array of strings"),
        (lambda: dc.all_gather(enum.Enum("Task", {"A": "a"}, type=str).A), "is a Task"),
        (lambda: dc.all_gather(range(10**12)), "is a range"),
        (lambda: dc.all_gather_samples(torch.ones(1), [0], total=-1), "negative"),
        (lambda: dc.all_gather(2**64), "64 bits"),
        (lambda: dc.all_gather(torch.ones(1, requires_grad=True)), "dist_autograd.*detach"),
        (lambda: dc.all_gather(torch.ones(1), dim=1), "has no dim 1"),
        (lambda: dc.all_gather(torch.ones(1), sizes=[2]), "sizes gives this rank 2"),
        (lambda: dc.all_gather(torch.ones(1), sizes=[1, 1]), "group of 1"),
        (lambda: dc.all_gather(1, pad="0"), "not a number"),
        (lambda: dc.all_gather_samples(torch.ones(2), [0]), "index has 1 entries"),
        (lambda: dc.all_gather_samples(torch.ones(1), [0.5]), "integers"),
        (lambda: dc.all_gather_samples_object(["a"], [0, 1]), "1 items"),
        (lambda: dc.all_gather_object(lambda: 0), "cannot be pickled"),
        (lambda: dc.all_reduce(1j, "max"), "complex"),
        (lambda: dc.all_reduce(1, "sum", weight=2), 'op="mean"'),
        (lambda: dc.all_reduce(1, "mean", weight=-1), "0 or more"),
        (lambda: dc.all_reduce(1, timeout=-1), "timeout"),
        (lambda: dc.all_reduce(1, group="world"), "ProcessGroup"),
        (lambda: dc.all_reduce_(1.0), "in place"),
        (lambda: dc.all_reduce_(torch.ones(1).expand(2)), "in place"),
        (lambda: dc.all_reduce_(torch.ones(1).long(), "mean"), "its mean is float64"),
        (lambda: dc.reduce_scatter(torch.ones(())), "cannot be split"),
        (lambda: dc.reduce_scatter(torch.ones(2), sizes=[1]), "add up to 1"),
        (lambda: dc.broadcast(1, src=1), "not in the group"),
        (lambda: dc.broadcast(1, 0, group_src=0), "only one"),
        (lambda: dc.scatter([1, 2]), "one per rank"),
        (lambda: dc.all_to_all(torch.ones(1)), "Pass a list"),
        (lambda: dc.batch_span(-1), "negative"),
    ],
)
def test_bad_arguments_are_refused_on_one_process_too(call, message):
    with pytest.raises(dc.ArgumentError, match=message):
        call()


@on_ranks(3)
def test_a_pad_that_the_dtype_cannot_hold():
    with pytest.raises(dc.ArgumentError, match="is bool, which cannot hold pad=-100"):
        dc.all_gather(torch.ones(1, 1 + place()[0], dtype=torch.bool), pad=-100)
    assert dc.all_reduce(1) == 3


def test_import_has_no_side_effects_and_needs_no_numpy():
    program = """
import os, sys, threading
sys.modules["numpy"] = None
import torch
before = dict(os.environ), threading.active_count()
import dist_collectives as dc
assert before == (dict(os.environ), threading.active_count())
assert "torch._dynamo" not in sys.modules
assert dc.all_gather({"a": 1, "b": torch.ones(2)})["a"] == [1]
assert dc.all_reduce(2.5, "mean") == 2.5
assert dc.all_gather_object([torch.ones(1), "text"])[0][1] == "text"
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, timeout=100)


@pytest.mark.parametrize("dtype", [str, bytes, object])
@on_ranks(3)
def test_an_array_of_strings_travels_beside_tensors(dtype):
    rank, _ = place()
    parts = [np.array(names, dtype=dtype) for names in (["a", ""], [], ["long name"])]
    mine = {"names": parts[rank], "x": torch.ones(len(parts[rank])) * rank}
    got = dc.all_gather(mine)
    assert (got["names"].tolist(), got["x"].tolist()) == (np.concatenate(parts).tolist(), [0, 0, 2])
    assert got["names"].dtype.kind == parts[0].dtype.kind
    got = dc.all_gather_samples(mine, [[2, 0], [], [1]][rank])
    assert got["names"].tolist() == np.concatenate(parts)[[1, 2, 0]].tolist()
    assert dc.broadcast(mine if rank == 2 else None, 2)["names"].tolist() == parts[2].tolist()
    assert dc.ring_shift(mine)["names"].tolist() == parts[rank - 1].tolist()
    rows = [np.array([["é" * (dtype is not bytes) + str(r), "b"]], dtype=dtype) for r in range(3)]
    assert dc.all_gather(rows[rank], dim=1).tolist() == np.concatenate(rows, 1).tolist()
    assert dc.all_gather(rows[rank], stack=True).tolist() == np.stack(rows).tolist()
    with pytest.raises(dc.MismatchError):
        dc.all_gather(rows[rank], dim=rank % 2)
    with pytest.raises(dc.ArgumentError, match="cannot be joined"):
        dc.all_gather(parts[rank], stack=True)
