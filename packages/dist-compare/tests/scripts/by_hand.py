"""Regression with no DDP and no DataLoader: it slices one batch, and reduces by hand."""

import sys

import torch
import torch.distributed as dist

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
generator = torch.Generator().manual_seed(3)
inputs = torch.randn(600, 5, generator=generator)
targets = inputs.sin().sum(1, keepdim=True)
torch.manual_seed(rank if "rank-init" in on or "random-rows" in on else 0)
model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
if "rank-init" not in on:
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
optimizer = torch.optim.Adam(model.parameters(), 0.01)


def reduce(*_):
    for name, parameter in model.named_parameters():
        if "weights-only" in on and "bias" in name:
            continue
        if "broadcast" in on:
            dist.broadcast(parameter.grad, 0)
        else:
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if "sum" in on else size


if "in-step" in on:
    optimizer.register_step_pre_hook(reduce)
for step in range(20):
    rows = torch.arange(12 * step, 12 * step + 12)
    if "random-rows" in on:
        rows = torch.randint(len(inputs), (12 // size,))
    elif "uneven" in on:
        rows = rows.tensor_split([2, 5][: size - 1])[rank]
    else:
        rows = rows.chunk(size)[0 if "first-slice" in on else rank]
    optimizer.zero_grad()
    (model(inputs[rows]) - targets[rows]).square().mean().backward()
    if "clip-first" in on:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    if "in-step" not in on:
        reduce()
    optimizer.step()
