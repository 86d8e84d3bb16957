"""Correct losses and planted faults. Each takes a `Model` and a batch from `make_batch`."""

import random
import re

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dist_autograd as da
import dist_collectives as dc
import dist_world
from dist_autograd import losses
from dist_autograd.compat import FullGatherLayer
from dist_autograd.nn import SyncBatchNorm
from routes import place

# How a report names each cause. It must name the planted one, and no other.
CAUSES = {
    "dropout": "dropout",
    "randomness": "randomness",
    "no repeat": "does not repeat",
    "batch norm": "batch norm",
    "padding": "padding",
    "outside": "outside the model|no rows to join",
    "buffer": "unsynchronised",
    "offset": "offset",
    "ragged": "ragged",
    "nothing": "mean over nothing",
    "gather": "forgotten gather|local rows",
    "detached": "detached",
    "averages": "backward averages",
    "share": "share of a sum",
    "summed": "times the right",
    "unknown": "cannot tell",
}


def named(report):
    return {cause for cause, words in CAUSES.items() if re.search(words, report)}


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6))
        self.words = nn.Embedding(11, 6)
        self.norm, self.drop = nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.synced = SyncBatchNorm(6)
        self.scale = nn.Parameter(torch.tensor(3.0))
        self.register_buffer("centre", torch.randn(6))
        self.register_buffer("queue", torch.randn(17, 6))
        self.register_buffer("seen", torch.tensor(0))
        self.to(dtype)

    def forward(self, x):
        return self.net(x)


def make_batch(lengths, dtype=torch.float64):
    """Its tokens are padded to a length of the rank's own."""
    rank, _ = place()
    rows, width = lengths[rank], 3 + 2 * rank
    a = torch.randn(rows, 5, dtype=dtype)
    mask = torch.arange(width) < torch.randint(1, width + 1, (rows, 1))
    tokens = torch.randint(1, 11, (rows, width)) * mask
    labels = torch.randint(6, (rows, width)).masked_fill(~mask, -100)
    b = a + torch.randn_like(a) / 2
    return {"a": a, "b": b, "tokens": tokens, "mask": mask, "labels": labels}


def same(x):
    return x


def local_gather(x):
    return da.all_gather(x, grad="local")


def true_mean(terms):
    return da.global_mean(terms.sum(), terms.numel())


def views(model, batch, gather=same):
    return gather(model(batch["a"])), gather(model(batch["b"]))


def span_start(rows):
    return da.batch_span(rows).start


def info_nce(gather=da.all_gather, start=span_start, mean=true_mean):
    def loss_fn(model, batch):
        a, b = (F.normalize(z) for z in views(model, batch))
        labels = torch.arange(len(a)) + start(len(a))
        return mean(F.cross_entropy(model.scale * a @ gather(b).T, labels, reduction="none"))

    return loss_fn


def diagonal_without_offset(model, batch):
    a, b = views(model, batch)
    return -true_mean((a @ da.all_gather(b).T).log_softmax(1).diagonal())


def distances_without_offset(model, batch):
    a, b = views(model, batch)
    logits = -(a[:, None] - da.all_gather(b)).square().sum(2)
    return true_mean(F.cross_entropy(logits, torch.arange(len(a)), reduction="none"))


def simclr(start):
    def loss_fn(model, batch):
        z = F.normalize(torch.cat(views(model, batch)))
        own = torch.arange(len(z)) + start(len(z))
        logits = (z @ da.all_gather(z).T).scatter(1, own[:, None], -1e4)
        return true_mean(F.cross_entropy(logits, own.roll(len(z) // 2), reduction="none"))

    return loss_fn


def vicreg(gather):
    def loss_fn(model, batch):
        a, b = views(model, batch, gather)
        centred = a - a.mean(0)
        covariance = centred.T @ centred / (len(a) - 1)
        spread = (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean()
        return F.mse_loss(a, b) + spread + covariance.triu(1).square().sum()

    return loss_fn


def barlow_twins(gather):
    """The last bias comes before a normalisation, so its gradient is zero."""

    def loss_fn(model, batch):
        a, b = (z - z.mean(0) for z in views(model, batch, gather))
        correlation = F.normalize(a, dim=0).T @ F.normalize(b, dim=0)
        return (correlation - torch.eye(6)).square().sum()

    return loss_fn


def swav(total):
    def loss_fn(model, batch):
        a, b = views(model, batch)
        codes = b.detach().mul(4).exp()
        for _ in range(3):
            codes = F.normalize(codes / total(codes.sum(0)), p=1)
        return true_mean(F.cross_entropy(a, codes, reduction="none"))

    return loss_fn


def regression(model, batch, change=same, mean=true_mean):
    return mean((change(model(batch["a"]))[:, :5] - batch["b"]).square().sum(1))


def through(change):
    return lambda model, batch: regression(model, batch, lambda z: change(model, z))


def averaged_by(mean):
    return lambda model, batch: regression(model, batch, mean=mean)


def updating(update):
    def loss_fn(model, batch):
        # Under no_grad, the autocast of torch 2.6 would cache the weights without their graph.
        update(model, model(batch["b"]).detach())
        return regression(model, batch)

    return loss_fn


def dino(gather):
    def update(model, z):
        model.centre = 0.999 * model.centre + 0.001 * gather(z).mean(0)

    return updating(update)


def moco(gather):
    def update(model, z):
        keys = gather(z)
        model.queue[: len(keys)] = keys

    return updating(update)


def cache_as_long_as_the_batch(model, z):
    model.register_buffer("positions", torch.arange(len(z)), persistent=False)


def token_terms(model, batch):
    logits = model.words(batch["tokens"]).transpose(1, 2)
    return F.cross_entropy(logits, batch["labels"], reduction="none")[batch["mask"]]


def token_mean(model, batch):
    return F.cross_entropy(model.words(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())


def masked_mean(model, batch):
    return token_terms(model, batch).sum() / batch["mask"].sum()


def pooled_variance(gather):
    def loss_fn(model, batch):
        z = gather((model.words(batch["tokens"]) * batch["mask"][..., None]).sum(1))
        return (z - z.mean(0)).square().mean(0).sqrt().sum()

    return loss_fn


def own_rows_put_back(x):
    """The usual gather of a script that knows only torch.distributed."""
    if not dist.is_initialized():
        return x
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.detach())
    parts[dist.get_rank()] = x
    return torch.cat(parts)


def reversed_backward(x):
    gathered = da.all_gather(x)
    if dist_world.get_world_size() > 1:
        gathered.register_hook(lambda grad: grad.flip(0))
    return gathered


def shared_projection(model, z):
    return z @ dc.broadcast(torch.randn(6, 6, dtype=z.dtype))


def seeded_noise(model, z):
    torch.manual_seed(0)
    return z + torch.randn_like(z)


def with_own_generator(model, batch, generator=random.Random(0)):  # noqa: B008
    return regression(model, batch) * generator.random()


def off_by(error):
    return lambda *x: regression(*x) * (1 + error * (dist_world.get_world_size() > 1))


CORRECT = {
    "clip": lambda m, b: losses.clip_loss(*views(m, b), m.scale),
    "siglip": lambda m, b: losses.siglip_loss(*views(m, b), m.scale, -1.0),
    "nt_xent": lambda m, b: losses.nt_xent_loss(*views(m, b), 0.5),
    "info_nce": info_nce(),
    "info_nce by rows": info_nce(mean=lambda x: da.all_reduce(x.mean(), "mean", weight=len(x))),
    "simclr": simclr(span_start),
    "vicreg": vicreg(da.all_gather),
    "barlow twins": barlow_twins(da.all_gather),
    "swav": swav(dc.all_reduce),
    "dino": dino(dc.all_gather),
    "moco": moco(dc.all_gather),
    "counter": updating(lambda m, z: m.seen.add_(dc.all_reduce(len(z)))),
    "cache": updating(cache_as_long_as_the_batch),
    "token mean": lambda m, b: true_mean(token_terms(m, b)),
    "pooled variance": pooled_variance(da.all_gather),
    "batch norm after the gather": lambda m, b: m.norm(da.all_gather(m(b["a"]))).sin().mean(),
    "synchronised batch norm": through(lambda m, z: m.synced(z)),
    "reentrant checkpoint": through(lambda m, z: checkpoint(m.synced, z, use_reentrant=True)),
    "shared projection": through(shared_projection),
}

RAGGED, EQUAL, EMPTY = (7, 4, 2), (4, 4, 4), (5, 0, 3)
UNEQUAL, FILLED, ALL = [RAGGED, EMPTY], [RAGGED, EQUAL], [RAGGED, EQUAL, EMPTY]

# The loss, its cause, and the ranks' numbers of rows on which it is wrong for that reason.
FAULTS = {
    "dropout": (through(lambda m, z: m.drop(z)), "dropout", ALL),
    "dropout and a ragged mean": (lambda m, b: m.drop(m(b["a"])).square().mean(), "dropout", ALL),
    "noise": (through(lambda m, z: z + torch.randn_like(z)), "randomness", ALL),
    "seeded noise": (through(seeded_noise), "randomness", [EQUAL]),
    "python's random": (through(lambda m, z: z * random.random()), "randomness", [RAGGED]),
    "a generator of its own": (with_own_generator, "no repeat", [RAGGED]),
    "batch norm": (through(lambda m, z: m.norm(z)), "batch norm", ALL),
    "batch norm in clip": (
        lambda m, b: losses.clip_loss(*map(m.norm, views(m, b)), m.scale),
        "batch norm",
        ALL,
    ),
    "checkpointed batch norm": (
        through(lambda m, z: checkpoint(m.norm, z, use_reentrant=False)),
        "batch norm",
        [RAGGED],
    ),
    "info_nce, no gather": (info_nce(same, lambda n: 0, torch.mean), "gather", ALL),
    "info_nce, no gather, true mean": (info_nce(same, lambda n: 0), "gather", ALL),
    "vicreg, no gather": (vicreg(same), "gather", ALL),
    "barlow twins, no gather": (barlow_twins(same), "gather", ALL),
    "swav, local sums": (swav(same), "gather", ALL),
    "pooled variance, no gather": (pooled_variance(same), "gather", FILLED),
    "no offset": (info_nce(start=lambda n: 0), "offset", ALL),
    "no offset, plain mean": (info_nce(start=lambda n: 0, mean=torch.mean), "offset", ALL),
    "no offset of a diagonal": (diagonal_without_offset, "offset", ALL),
    "no offset of distances": (distances_without_offset, "offset", [RAGGED]),
    "simclr, no offset": (simclr(lambda n: 0), "offset", ALL),
    "rank * rows": (info_nce(start=lambda n: dist_world.get_rank() * n), "offset", [RAGGED]),
    "plain mean": (averaged_by(torch.mean), "ragged", UNEQUAL),
    "sum / len": (averaged_by(lambda x: x.sum() / max(len(x), 1)), "ragged", UNEQUAL),
    "mean of means": (averaged_by(lambda x: da.all_reduce(x.mean(), "mean")), "ragged", UNEQUAL),
    "info_nce, plain mean": (info_nce(mean=torch.mean), "ragged", UNEQUAL),
    "plain mean beside harmless suspects": (
        lambda m, b: regression(m, b, lambda z: shared_projection(m, m.synced(z)), torch.mean),
        "ragged",
        UNEQUAL,
    ),
    "token mean": (token_mean, "ragged", ALL),
    "masked mean": (masked_mean, "ragged", ALL),
    "two means": (lambda m, b: token_mean(m, b) + m(b["a"]).square().mean(), "ragged", FILLED),
    "tokens weighted by rows": (
        lambda m, b: da.all_reduce(token_mean(m, b), "mean", weight=len(b["a"])),
        "ragged",
        ALL,
    ),
    "mean over nothing": (lambda m, b: masked_mean(m, b) * m.scale, "nothing", [EMPTY]),
    "padding counts": (lambda m, b: true_mean(m.words(b["tokens"]).square()), "padding", FILLED),
    "dino, own centre": (dino(same), "buffer", ALL),
    "moco, own keys": (moco(same), "buffer", ALL),
    "own counter": (updating(lambda m, z: m.seen.add_(len(z))), "buffer", ALL),
    "wrong on the last rank": (
        updating(lambda m, z: m.seen.add_(dist_world.get_rank() // 2)),
        "buffer",
        [EQUAL],
    ),
    "vicreg, local gradient": (vicreg(local_gather), "detached", ALL),
    "info_nce, local gradient": (info_nce(local_gather), "detached", ALL),
    "own rows put back": (barlow_twins(own_rows_put_back), "detached", [EQUAL]),
    "averaging": (vicreg(lambda z: FullGatherLayer.apply(z).flatten(0, 1)), "averages", [EQUAL]),
    "local sum": (averaged_by(torch.sum), "share", ALL),
    "sum of means": (averaged_by(lambda x: da.all_reduce(x.mean())), "summed", [EQUAL]),
    "times the world": (lambda *x: regression(*x) * dist_world.get_world_size(), "summed", ALL),
    "reversed backward": (vicreg(reversed_backward), "unknown", FILLED),
    "reversed queue": (moco(lambda z: dc.all_gather(z.flip(0))), "unknown", FILLED),
    "reversed keys": (info_nce(lambda z: da.all_gather(z.flip(0))), "unknown", FILLED),
    "a small factor": (off_by(1e-5), "unknown", ALL),
}
