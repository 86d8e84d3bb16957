"""The losses and `cached_backward` beside what they replace. These functions run in ranks."""

import importlib.metadata
import sys
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.nn.functional
import torch.nn.functional as F
from measuring import extra_megabytes, gpu_megabytes, race, seconds
from torch import nn

import dist_collectives
from dist_autograd import cached_backward
from dist_autograd.losses import clip_loss, info_nce_loss

FEATURES = 256

Results = dict[str, tuple[list[float], float]]  # samples and extra megabytes, by contender


def _step(loss_of, batch, sides=2):
    """Forward and backward from raw features; returns the loss and the gradients."""
    torch.manual_seed(dist.get_rank())
    rows = batch // dist.get_world_size()
    inputs = [*(torch.randn(rows, FEATURES) for _ in range(sides)), torch.tensor(14.3)]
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


def _measure(contenders, rounds: int) -> Results:
    samples = race(contenders, rounds)
    return {name: (samples[name], extra_megabytes(step)) for name, step in contenders.items()}


def _assert_agree(contenders) -> None:
    # The peer's loss and scale gradient are per rank, and match ours once DDP has averaged them.
    ours, (loss, *d_features, d_scale) = (step() for step in contenders.values())
    loss, d_scale = dist_collectives.all_reduce((loss, d_scale), "mean")
    torch.testing.assert_close(ours, (loss, *d_features, d_scale), rtol=1e-3, atol=1e-7)


def _measure_losses(contenders, rounds: int) -> Results:
    _assert_agree(contenders)
    return _measure(contenders, rounds)


def _clip_steps(batch: int, wrap=lambda loss_of: loss_of):
    warnings.simplefilter("ignore")  # it uses a deprecated gather
    peer = open_clip_loss(dist.get_rank(), dist.get_world_size())

    def theirs(a, b, scale):
        return peer(F.normalize(a), F.normalize(b), scale)

    return {"clip_loss": _step(wrap(clip_loss), batch), "open_clip": _step(wrap(theirs), batch)}


def beside_open_clip(batch: int, rounds: int) -> Results:
    """`clip_loss` beside open_clip's ClipLoss in its best mode."""
    return _measure_losses(_clip_steps(batch), rounds)


def on_gpus(batch: int, rounds: int) -> dict[str, Results]:
    """The same on each rank's GPU, by precision. A step ends when the GPU has finished it."""
    with torch.device("cuda"):
        precisions = {
            "float32": _clip_steps(batch),
            "bfloat16 autocast": _clip_steps(batch, torch.autocast("cuda", torch.bfloat16)),
        }
    _assert_agree(precisions["float32"])
    results = {}
    for precision, steps in precisions.items():
        awaited = {
            name: lambda s=step: (s(), torch.cuda.synchronize()) for name, step in steps.items()
        }
        samples = race(awaited, rounds)
        results[precision] = {name: (samples[name], gpu_megabytes(steps[name])) for name in steps}
    return results


def alone(batch: int) -> Results:
    """One step at a size that open_clip cannot hold here."""
    step, samples = _step(clip_loss, batch), []
    megabytes = extra_megabytes(lambda: samples.extend(seconds(step, 1)))
    return {"clip_loss": (samples, megabytes)}


def beside_full_logits(batch: int, with_ids: bool, rounds: int) -> Results:
    """`info_nce_loss` beside a gather and this rank's whole logits, with one negative a query."""
    warnings.simplefilter("ignore")  # torch's gather is deprecated
    rank, size = dist.get_rank(), dist.get_world_size()
    rows = batch // size
    all_ids = torch.randint(batch, (size, 2, rows), generator=torch.Generator().manual_seed(0))
    ids, negative_ids = all_ids[rank] if with_ids else (None, None)
    labels = torch.arange(rows) + 2 * rows * rank

    def ours(queries, positives, negatives, scale):
        return info_nce_loss(
            queries, positives, scale, negatives=negatives, ids=ids, negative_ids=negative_ids
        )

    def usual(queries, positives, negatives, scale):
        own = F.normalize(torch.cat([positives, negatives]))
        candidates = torch.cat(torch.distributed.nn.functional.all_gather(own))
        logits = (scale * F.normalize(queries)) @ candidates.T
        if with_ids:
            repeats = ids[:, None] == all_ids.flatten()
            repeats[torch.arange(rows), labels] = False
            logits.masked_fill_(repeats, -torch.inf)
        return F.cross_entropy(logits, labels)

    contenders = {"info_nce_loss": _step(ours, batch, 3), "full logits": _step(usual, batch, 3)}
    return _measure_losses(contenders, rounds)


def beside_plain_backward(rows: int, chunks: int, rounds: int) -> Results:
    """`cached_backward` beside `backward()`, for a transformer of 4 layers under DDP."""
    torch.manual_seed(dist.get_rank())
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(nn.Embedding(1000, 128), nn.TransformerEncoder(layer, 4))
    wrapped, tokens = nn.parallel.DistributedDataParallel(model), torch.randint(1000, (rows, 64))

    def encoder(tokens):
        return wrapped(tokens).mean(1)

    def loss_fn(features):
        return info_nce_loss(features[::2], features[1::2], 20.0)

    # The gradients stay allocated from step to step, so the extra memory is the activations.
    contenders = {
        "cached_backward": lambda: cached_backward(
            encoder, tokens, loss_fn, chunk_size=rows // chunks
        ),
        "backward": lambda: loss_fn(encoder(tokens)).backward(),
    }
    return _measure(contenders, rounds)
