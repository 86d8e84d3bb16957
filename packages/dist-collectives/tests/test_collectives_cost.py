"""What calls cost, in backend calls and in memory."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dist_collectives as dc
from routes import BackendCalls, on_ranks, place


def backend_calls(function, *args, **kwargs):
    with BackendCalls() as seen:
        function(*args, **kwargs)
    assert not any("barrier" in name for name, _ in seen.calls)
    return seen.calls


@on_ranks(3, routes=["unlinked"])
def test_a_small_reduce_is_one_round():
    dc.barrier()
    for dtype in (torch.bool, torch.float16, torch.float64, torch.complex128):
        scalars = {f"metric {i}": torch.ones((), dtype=dtype) for i in range(64)}
        assert len(backend_calls(dc.all_reduce, scalars)) == 1
        assert len(backend_calls(dc.all_reduce, scalars, "mean", weight=2)) == 1
    mixed = [1, 2.0, True, torch.tensor(1, dtype=torch.int8)] * 16
    assert len(backend_calls(dc.all_reduce, mixed)) == 1
    assert len(backend_calls(dc.barrier)) == 1


@pytest.mark.slow
@on_ranks(3, routes=["unlinked"])
def test_many_leaves_take_the_transfers_of_one():
    dc.barrier()
    rank, size = place()
    one, many = [torch.ones(6000).long()], [torch.ones(6).long() for _ in range(1000)]
    functions = [dc.all_reduce, dc.all_reduce_, dc.reduce, dc.reduce_scatter, dc.all_gather]
    functions += [dc.gather, dc.all_gather_list, dc.broadcast, dc.ring_shift]
    functions += [lambda x, **k: dc.all_to_all([x] * size, **k)]
    functions += [lambda x, **k: dc.scatter([x] * size, **k)]
    for function in functions:
        assert [len(backend_calls(function, x)) for x in (one, many)] == [2, 2]
        assert [len(backend_calls(function, x, check=False)) for x in (one, many)] == [1, 1]
    ragged = [torch.ones((i * 7 + rank) % 11).long() for i in range(1000)]
    assert len(backend_calls(dc.all_gather, ragged)) == 2


@on_ranks(3, routes=["shm"])
def test_shared_memory_needs_no_backend():
    dc.barrier()
    for function in (dc.all_reduce, dc.all_gather, dc.broadcast, dc.reduce_scatter):
        assert backend_calls(function, torch.ones(500_000)) == []


@pytest.mark.slow
@pytest.mark.parametrize("longest", [50_000, 2_000_000])
@on_ranks(5, routes=["gloo_only"])
def test_one_long_rank_does_not_pad_the_others(longest):
    rank, _ = place()
    calls = backend_calls(dc.all_gather, torch.ones(longest if rank == 2 else 1))
    if rank != 2:
        assert sum(sum(sizes) for _, sizes in calls) < 1.2 * 4 * longest


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in storages that were allocated under it."""

    def __init__(self, existing):
        super().__init__()
        self.known = {tensor.untyped_storage().data_ptr() for tensor in existing}
        self.live = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            storage = result.untyped_storage()
            if storage.data_ptr() not in self.known:
                self.known.add(storage.data_ptr())
                self.live += storage.nbytes()
                self.peak = max(self.peak, self.live)
                weakref.finalize(storage, self.free, storage.data_ptr(), storage.nbytes())
        return result

    def free(self, address, nbytes):
        self.known.discard(address)
        self.live -= nbytes


@pytest.mark.slow
@pytest.mark.parametrize(("op", "dtype"), [("mean", torch.bfloat16), ("max", torch.float32)])
@on_ranks(3, routes=["gloo_only", "hosts", "shm"])
def test_reducing_in_place_needs_little_memory(op, dtype):
    rank, _ = place()
    gradients = [torch.full((1 << 18,), rank, dtype=dtype) for _ in range(40)]
    gradients.append(torch.full((5000, 4000), rank, dtype=dtype).T)
    with PeakMemory(gradients) as memory:
        dc.all_reduce_(gradients, op)
    assert 0 < memory.peak <= 64 << 20
    assert all((gradient == (1 if op == "mean" else 2)).all() for gradient in gradients)
