"""Backward on a GPU: its threads, what it waits for, and what it launches."""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dist_autograd as da
import dist_collectives as dc
import dist_rankzero
import dist_world
import simulated_gpus
from dist_autograd import losses
from dist_autograd.testing import assert_same_as_one_process
from routes import CUDA, NCCL, needs_simulator, on_ranks, place

EVERYWHERE = ["shm", *CUDA]


def squared_sum(x):
    return da.all_reduce(x).square()


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3, routes=EVERYWHERE)
def test_standalone_holds_in_a_checkpoints_backward(reentrant):
    x = torch.tensor(1.0 + place()[0], requires_grad=True)
    with dist_world.standalone():
        checkpoint(squared_sum, x, use_reentrant=reentrant).backward()
    assert x.grad == 2 * x
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3, routes=["shm", "cuda_mixed"])
def test_a_checkpoint_is_not_repeated_in_another_world(reentrant):
    x = torch.tensor(1.0 + place()[0], requires_grad=True)
    alone, together = dist_world.standalone(), contextlib.nullcontext()

    def nested(x):
        return checkpoint(squared_sum, x, use_reentrant=reentrant).sin()

    def loss(x):
        eye = torch.eye(2, device=x.device)
        return losses.clip_loss(x * eye, eye, 1.0).square()

    for function in (squared_sum, nested, loss, lambda x: (x * dc.all_reduce(1.0)).square()):
        for forward, backward, where in [(alone, together, "inside"), (together, alone, "outside")]:
            with forward:
                y = checkpoint(function, x, use_reentrant=reentrant)
            with backward, pytest.raises(da.GroupError, match=rf"Call backward\(\) {where}"):
                y.backward()
    assert x.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3, routes=["shm", "cuda_mixed"])
def test_a_checkpoint_may_have_a_standalone_block_of_its_own(reentrant):
    def function(x):
        y = squared_sum(x)
        with dist_world.standalone():
            return squared_sum(y)

    x = torch.tensor(1.0 + place()[0], requires_grad=True)
    y = checkpoint(function, x, use_reentrant=reentrant)
    with dist_world.standalone():  # an evaluation between forward and backward
        checkpoint(function, x, use_reentrant=reentrant)
    y.backward()
    assert x.grad == 3 * 4 * 6**3


@on_ranks(3, routes=EVERYWHERE)
def test_a_rank_zero_guard_holds_in_backward():
    x = torch.ones(2, requires_grad=True)
    loss = da.all_gather(x).sum()
    if place()[0] == 0:
        with pytest.raises(da.GroupError, match="only rank 0 run"):
            dist_rankzero.rank_zero_only(loss.backward)(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [3, 3]


@on_ranks(3, routes=NCCL)
def test_a_tensor_from_rank_zero_lands_on_each_ranks_gpu():
    got = dist_rankzero.rank_zero_broadcast(lambda: torch.tensor([7]))()
    assert (got.device.index, got.item()) == (place()[0], 7)


@pytest.mark.parametrize("check", [True, False])
@on_ranks(3, routes=CUDA)
def test_collectives_on_the_cpu_and_the_gpu_in_one_graph(check):
    rank, _ = place()
    inputs = [torch.ones(3, device=kind, requires_grad=True) for kind in ("cpu", "cuda") * 2]
    visits = []
    results = [da.all_reduce(x, check=check) for x in inputs]
    for index, result in enumerate(results):
        result.register_hook(lambda _, i=index: visits.append((i, threading.get_ident())))
    loss = sum((rank + 1) * 10**index * y.sum().cpu() for index, y in enumerate(results))
    for keep in (True, False):
        grads = torch.autograd.grad(loss, inputs, retain_graph=keep)
        assert [grad[0].item() for grad in grads] == [6, 60, 600, 6000]
    assert visits == [(index, threading.get_ident()) for index in (3, 2, 1, 0)] * 2
    assert torch.autograd.is_multithreading_enabled()


@on_ranks(3, routes=["shm"])
def test_autograd_gets_its_threads_back():
    x = torch.ones(1, requires_grad=True)
    first = da.all_reduce(x)
    assert torch.autograd.is_multithreading_enabled()
    second = da.all_reduce(x)
    assert not torch.autograd.is_multithreading_enabled()
    del second
    assert torch.autograd.is_multithreading_enabled()
    loss = (first + da.all_reduce(x)).sum()
    loss.backward()
    assert torch.autograd.is_multithreading_enabled()
    with torch.autograd.set_multithreading_enabled(False):  # not ours to turn on
        with dist_world.standalone():
            pass
        (da.all_reduce(x) + da.all_reduce(x)).backward()
        assert not torch.autograd.is_multithreading_enabled()


def every_backward():
    rank, size = place()
    x = torch.randn(2 * size + 1, 4, requires_grad=True)
    knob, ragged = torch.tensor(2.0, requires_grad=True), x[:rank]
    on_host = torch.tensor(2.0, device="cpu")
    calls = {
        "all_gather": lambda: da.all_gather([ragged, x])[0],
        "reduce_scatter": lambda: da.reduce_scatter(x),
        "max": lambda: da.all_reduce(x, "max"),
        "ring_shift": lambda: da.ring_shift(ragged),
        "broadcast": lambda: da.broadcast(None if rank else x),
        "attach": lambda: da.attach(torch.zeros((), device="cpu"), da.all_gather(x)),
        "all_to_all": lambda: torch.cat(da.all_to_all(x.tensor_split(size))),
    }
    for name, value in {"number": 2.0, "learnable": knob, "on the host": on_host}.items():
        calls[f"mean, {name}"] = lambda v=value: da.all_reduce(x, "mean", weight=v)
        calls[f"clip, {name}"] = lambda v=value: losses.clip_loss(ragged, ragged.sin(), v)
        calls[f"siglip, {name}"] = lambda v=value: losses.siglip_loss(x, x.sin(), v, v)
        calls[f"nt_xent, {name}"] = lambda v=value: losses.nt_xent_loss(
            x, x.sin(), v, dtype=torch.bfloat16
        )
    return calls


@on_ranks(3, routes=["cuda_shm", "cuda_mixed", "cuda_hosts"])
def test_no_forward_or_backward_waits_for_the_device():
    calls = every_backward()
    torch.cuda.set_sync_debug_mode("error")
    for call in calls.values():
        call().sum().backward()
    with pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones(1).item()


@needs_simulator
@on_ranks(3, routes=NCCL)
def test_no_backward_needs_float64_or_connects_every_pair():
    for name, call in every_backward().items():
        with simulated_gpus.without_float64(), simulated_gpus.trace() as seen:
            call().sum().backward()
        assert ("alltoall_base_" in seen.nccl) == (name == "all_to_all"), name


@needs_simulator
@on_ranks(3, routes=["cuda_gloo"])
def test_training_on_a_device_like_mps():
    rank, _ = place()
    torch.manual_seed(rank)
    model = torch.nn.Linear(3, 4)
    model.scale = torch.nn.Parameter(torch.tensor(2.0))

    def loss_fn(model, batch):
        features = model(batch)
        mean, count = da.all_reduce([features.mean(), torch.tensor(3)], "mean", weight=len(batch))
        return losses.clip_loss(features, features.sin(), model.scale.exp()) + mean * count

    with simulated_gpus.without_float64():
        assert_same_as_one_process(model, loss_fn, torch.randn(3 + rank, 3))


@needs_simulator
@on_ranks(3, routes=["cuda_shm"])
def test_the_losses_can_be_captured():
    torch.manual_seed(dist.get_rank())
    inputs = [torch.randn(5, 3), torch.randn(5, 3), torch.tensor(2.0), torch.tensor(-1.0)]
    inputs = [x.requires_grad_() for x in inputs]
    for loss, count in [(losses.clip_loss, 3), (losses.nt_xent_loss, 3), (losses.siglip_loss, 4)]:

        def step(check, loss=loss, given=inputs[:count]):
            value = loss(*given, check=check)
            return value, torch.autograd.grad(value, given)

        expected = step(check=True)
        with simulated_gpus.capture():
            got = step(check=False)
            with pytest.raises(da.GroupError, match="check=False"):
                step(check=True)
            with dist_world.standalone():
                step(check=True)
        assert_close(got, expected)


@needs_simulator
@pytest.mark.parametrize(("normalize", "most"), [(True, 68), (False, 58)])
@on_ranks(2, routes=["cuda_mixed"])
def test_clip_loss_launches_few_kernels(normalize, most):
    a, b = (torch.randn(512, 64, requires_grad=True) for _ in "ab")
    scale = torch.tensor(14.3, requires_grad=True)
    with simulated_gpus.trace() as seen:
        losses.clip_loss(a, b, scale, normalize=normalize).backward()
    assert sum(name in ("mm", "addmm_") for name in seen.kernels) == 3  # nothing is computed twice
    assert len(seen.kernels) <= most


@on_ranks(3, routes=["shm"])
def test_marks_and_collectives_share_autograds_flag():
    x = torch.ones(1, requires_grad=True)
    with dist_world.only_ranks(range(3)):
        awaiting = [da.all_gather(x), da.all_gather(x)]
    assert not torch.autograd.is_multithreading_enabled()
    awaiting.clear()
    assert torch.autograd.is_multithreading_enabled()
    awaiting += [da.all_gather(x), da.all_gather(x)]
    with dist_world.standalone():
        awaiting.clear()
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()
