"""A classifier under DDP, with a DistributedSampler. Each argument turns on a style or a fault."""

import contextlib
import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

on = set(sys.argv[1:])
dist.init_process_group("nccl" if "cuda" in on else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", rank) if "cuda" in on else torch.device("cpu")
if "cuda" in on:
    torch.cuda.set_device(device)


class Images(Dataset):
    def __init__(self, length):
        generator = torch.Generator().manual_seed(1)
        self.images = torch.randn(length, 1, 6, 6, generator=generator)
        if "equal-rows" in on:
            self.images = self.images[:2].repeat(length // 2 + 1, 1, 1, 1)[:length]
        self.labels = self.images.flatten(1)[:, :3].argmax(1)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        noise = 0.1 * torch.randn(6, 6) + random.random() if "augment" in on else 0
        return self.images[index] + noise, self.labels[index]


if "unseeded" not in on:
    torch.manual_seed(0)
norm = nn.BatchNorm2d(4) if "batch-norm" in on else nn.GroupNorm(2, 4)
model = nn.Sequential(nn.Conv2d(1, 4, 3), norm, nn.ReLU(), nn.Flatten(), nn.Dropout(0.2))
model = model.append(nn.Linear(64, 3)).to(device)
if "sync-batch-norm" in on:
    import dist_autograd

    dist_autograd.nn.convert_sync_batchnorm(model)
if "late-unfreezing" in on:
    model[0].requires_grad_(False)
ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters="new-head" in on)
model.requires_grad_(True)
if "new-head" in on:
    model[5] = nn.Linear(64, 3).to(device)  # a new head, which DDP does not know
forward = model if "bypass" in on else torch.compile(ddp) if "compile" in on else ddp
rate = 0.1 * (size if "scaled-rate" in on else 1 + rank if "rank-rate" in on else 1)
if "zero" in on:
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=rate / 10)
else:
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)

data = Images(23 if "short-epochs" in on else 200)
if "subset" in on:
    data = torch.utils.data.Subset(data, range(rank, len(data), size))
sampler = DistributedSampler(
    data,
    num_replicas=size * size if "sharded-twice" in on else size,
    shuffle="unshuffled" not in on,
    seed=rank if "rank-seed" in on else 0,
)
options = {"shuffle": True} if "no-sampler" in on else {"sampler": sampler}
workers = {"num_workers": 2, "persistent_workers": True} if "workers" in on else {}
loader = DataLoader(data, 4, **options, **workers)
micro_batches = 6 // size if "fixed-global-batch" in on else 2 if "accumulate" in on else 1
half = torch.bfloat16 if "bfloat16" in on else torch.float16 if "float16" in on else None
scaler = torch.amp.GradScaler(device.type, enabled=half is torch.float16)

for epoch in range(3):
    if "no-set-epoch" not in on:
        sampler.set_epoch(epoch)
    for number, (images, labels) in enumerate(loader, start=1):
        is_last = number % micro_batches == 0
        waits = is_last if "no-sync-last" in on else not is_last
        with ddp.no_sync() if waits else contextlib.nullcontext():
            with torch.autocast(device.type, half, enabled=half is not None):
                loss = nn.functional.cross_entropy(forward(images.to(device)), labels.to(device))
            loss = loss * (size if "times-size" in on else 1 / size if "over-size" in on else 1)
            scaler.scale(loss / micro_batches).backward()
        if "clip-each" in on:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        if is_last:
            scaler.unscale_(optimizer)
            if "clip" in on:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    if rank == 0 and "evaluate" in on:
        model.eval()
        correct = sum(
            (model(x.to(device)).argmax(1).cpu() == y).sum() for x, y in DataLoader(data, 8)
        )
        print("correct:", correct.item())
        model.train()
dist.destroy_process_group()
