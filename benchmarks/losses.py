"""`clip_loss` beside open_clip's ClipLoss in its best mode. These functions run in ranks."""

import importlib.metadata
import sys
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import extra_megabytes, race, seconds

import dist_collectives
from dist_autograd.losses import clip_loss

FEATURES = 256


def _step(loss_of, batch):
    """Forward and backward from raw features; returns the loss and the gradients."""
    torch.manual_seed(dist.get_rank())
    rows = batch // dist.get_world_size()
    inputs = [torch.randn(rows, FEATURES), torch.randn(rows, FEATURES), torch.tensor(14.3)]
    inputs = [x.requires_grad_() for x in inputs]

    def step():
        loss = loss_of(*inputs)
        return loss.detach(), *torch.autograd.grad(loss, inputs)

    return step


def open_clip_loss(rank: int, size: int):
    """Its loss module, unchanged, without the models and torchvision that its package loads."""
    package = sys.modules["open_clip"] = types.ModuleType("open_clip")
    folder = importlib.metadata.distribution("open_clip_torch").locate_file("open_clip")
    package.__path__ = [str(folder)]
    sys.modules["torchvision.ops.misc"] = mock.Mock(FrozenBatchNorm2d=torch.nn.Module)
    return importlib.import_module("open_clip.loss").ClipLoss(
        local_loss=True, gather_with_grad=True, cache_labels=True, rank=rank, world_size=size
    )


def beside_open_clip(batch: int, rounds: int) -> dict[str, tuple[list[float], float]]:
    """Samples and extra megabytes by contender, after checking that the results agree."""
    warnings.simplefilter("ignore")  # it uses a deprecated gather
    peer = open_clip_loss(dist.get_rank(), dist.get_world_size())
    contenders = {
        "clip_loss": _step(clip_loss, batch),
        "open_clip": _step(lambda a, b, scale: peer(F.normalize(a), F.normalize(b), scale), batch),
    }
    # Its loss and scale gradient are per rank, and match ours once DDP has averaged them.
    ours, (loss, d_a, d_b, d_scale) = (step() for step in contenders.values())
    loss, d_scale = dist_collectives.all_reduce((loss, d_scale), "mean")
    torch.testing.assert_close(ours, (loss, d_a, d_b, d_scale), rtol=1e-3, atol=1e-7)
    samples = race(contenders, rounds)
    return {name: (samples[name], extra_megabytes(step)) for name, step in contenders.items()}


def alone(batch: int) -> dict[str, tuple[list[float], float]]:
    """One step at a size that open_clip cannot hold here."""
    step, samples = _step(clip_loss, batch), []
    megabytes = extra_megabytes(lambda: samples.extend(seconds(step, 1)))
    return {"clip_loss": (samples, megabytes)}
