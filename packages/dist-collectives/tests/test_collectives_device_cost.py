"""What calls cost on a GPU: waits for the device, kinds of NCCL call, and memory."""

import pytest
import torch
from torch.testing import assert_close

import dist_collectives as dc
from routes import needs_simulator, on_each_route, on_ranks, place
from simulated_gpus import trace


def every_tensor_collective():
    rank, size = place()
    x, ragged = torch.ones(2 * size, 3), torch.ones(rank, 3)
    mixed = {"x": x, "half": x.half(), "int": x.long(), "number": 2, "cpu": torch.ones(2).cpu()}
    weights = [2, torch.tensor(2.0), torch.tensor(2.0, device="cpu")]
    calls = {
        "ragged": lambda: dc.all_gather([ragged, ragged.int()]),
        "skewed": lambda: dc.all_gather(x if rank else x.repeat(9000, 1)),
        "None": lambda: dc.all_gather(x if rank else None),
        "padded": lambda: dc.all_gather(torch.ones(2, rank + 1), pad=-1.5),
        "samples": lambda: dc.all_gather_samples(ragged, range(rank)),
        "on the CPU": lambda: dc.all_reduce(torch.ones(9000, device="cpu")),
        "ragged gather": lambda: dc.gather(ragged, dst=1),
        "ragged ring": lambda: dc.ring_shift(ragged),
        "ragged parts": lambda: dc.reduce_scatter(x[1:]),
        "ragged max": lambda: dc.reduce_scatter(x[1:], "max"),
        "complex": lambda: dc.all_reduce(x.cfloat(), "prod"),
        "weights": lambda: [dc.all_reduce(x, "mean", weight=weight) for weight in weights],
        "weights by rank": lambda: dc.all_reduce(x, "mean", weight=weights[rank]),
        "weighted mixture": lambda: dc.all_reduce(mixed, "mean", weight=2),
    }
    functions = [dc.all_reduce, dc.reduce, dc.all_gather, dc.gather, dc.all_gather_list]
    for check in (True, False):
        for function in (*functions, dc.broadcast, dc.ring_shift):
            calls[f"{function.__name__}, {check=}"] = lambda f=function, c=check: f(mixed, check=c)
        for function in (dc.all_reduce_, dc.reduce_scatter):
            calls[f"{function.__name__}, {check=}"] = lambda f=function, c=check: f(x, check=c)
        for function in (dc.scatter, dc.all_to_all):
            calls[f"{function.__name__}, {check=}"] = lambda f=function, c=check: f(
                [mixed] * size, check=c
            )
    return calls


@pytest.mark.parametrize("first", ["ragged gather", "weights"])
@on_each_route(3, routes=["cuda_shm", "cuda_mixed", "cuda_hosts"])
def test_no_call_waits_for_the_device(first):
    calls = every_tensor_collective()
    torch.cuda.set_sync_debug_mode("error")
    for call in (calls[first], *calls.values()):  # a group's first call is no exception
        call()
    with pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones(1).item()


@needs_simulator
@on_each_route(3, routes=["cuda_nccl", "cuda_mixed"])
def test_only_all_to_all_connects_every_pair():
    calls = every_tensor_collective()
    calls["objects"] = lambda: (dc.gather_object("x" * 5000), dc.all_gather_object("x" * 5000))
    for name, call in calls.items():
        with trace() as seen:
            call()
        assert ("alltoall_base_" in seen.nccl) == name.startswith("all_to_all"), name


@on_ranks(3, routes=["cuda_mixed"])
def test_parts_of_very_different_lengths():
    rank, _ = place()
    for lengths in ([100_000, 1, 0], [0, 0, 50_000], [30_000, 20_000, 25_001], [1, 0, 2]):
        whole = torch.arange(float(sum(lengths)))
        assert_close(dc.all_gather(whole.split(lengths)[rank]), whole)
        for op, factor in (("sum", 6), ("max", 3)):
            part = dc.reduce_scatter(whole * (rank + 1), op, sizes=lengths)
            assert_close(part, factor * whole.split(lengths)[rank])


@needs_simulator
@on_ranks(3, routes=["cuda_mixed"])
def test_a_large_reduction_is_one_transfer():
    rank, _ = place()
    x = torch.full((20 << 20,), [0.0, 3.0, 3.0][rank])
    pieces = list(x.clone().split(1 << 20))
    for function, value in [
        (dc.all_reduce, x.bfloat16()),
        (dc.all_reduce, pieces),
        (dc.all_reduce, x),
        (dc.all_reduce_, x),
    ]:
        with trace() as seen:
            result = function(value, "mean")
        assert seen.nccl == ["allreduce_"]
        assert (result[-1] == 2).all()
    assert seen.extra_bytes == 0


@needs_simulator
@pytest.mark.parametrize(
    ("op", "dtype", "check"),
    [
        ("mean", torch.bfloat16, True),
        ("max", torch.float32, False),
        ("mean", torch.float32, True),
        ("mean", torch.float32, False),
    ],
)
@on_ranks(2, routes=["cuda_mixed"])
def test_reducing_in_place_needs_little_memory(op, dtype, check):
    rank, _ = place()
    gradients = [torch.full((1 << 18,), 2 * rank, dtype=dtype) for _ in range(40)]
    large = torch.full((4500, 4500), 2 * rank, dtype=dtype)
    gradients.append(large.T if rank else large)
    with trace() as seen:
        dc.all_reduce_(gradients, op, check=check)
    assert 0 < seen.extra_bytes <= 64 << 20
    assert all((gradient == (1 if op == "mean" else 2)).all() for gradient in gradients)
