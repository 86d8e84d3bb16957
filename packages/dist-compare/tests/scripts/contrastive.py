"""Two towers with a contrastive loss, or a policy gradient with normalised advantages."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dist_autograd
import dist_collectives
import dist_launch
import dist_world

on = set(sys.argv[1:])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.scale = nn.Linear(6, 4), nn.Linear(6, 4), nn.Parameter(torch.ones(()))

    def forward(self, a, b):
        return F.normalize(self.a(a)), F.normalize(self.b(b)), self.scale.exp()


def gather(x):
    if "local" in on:
        return x
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    parts[dist.get_rank()] = x
    return torch.cat(parts)


def loss_of(a, b, scale):
    if on & {"advantages", "local-advantages"}:
        rewards = (a * b).sum(1).detach()
        everyone = rewards if "local-advantages" in on else dist_collectives.all_gather(rewards)
        advantages = (rewards - everyone.mean()) / everyone.std()
        return dist_autograd.global_mean((advantages * scale * (a + b)[:, 0]).sum(), len(a))
    if on & {"local", "no-gradient"}:
        logits = scale * gather(a) @ gather(b).T
        return F.cross_entropy(logits, torch.arange(len(logits)))
    return dist_autograd.losses.clip_loss(a, b, scale)


with dist_launch.init("gloo"):
    dist_world.seed_everything(0)
    data = TensorDataset(torch.randn(100, 6), torch.randn(100, 6))
    model = nn.parallel.DistributedDataParallel(Towers())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = dist_world.BatchSampler(data, 12, shuffle=True)
    for a, b in dist_collectives.lockstep(DataLoader(data, batch_sampler=batches)):
        optimizer.zero_grad()
        loss_of(*model(a, b)).backward()
        dist_autograd.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
