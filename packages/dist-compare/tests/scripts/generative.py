"""A denoiser or a GAN on a stream, with noise that is drawn in the step."""

import copy
import os
import sys

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

on = set(sys.argv[1:])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        reader, readers = (0, 1) if "all-ranks" in on else (rank, size)
        if worker and "all-workers" not in on:
            reader, readers = reader * worker.num_workers + worker.id, readers * worker.num_workers
        for number in range(reader, 10_000, readers):
            yield torch.randn(4, generator=torch.Generator().manual_seed(number))


def network(inputs, outputs):
    layers = nn.Linear(inputs, 8), nn.SiLU(), nn.Linear(8, outputs)
    return DistributedDataParallel(nn.Sequential(*layers))


def denoise(loader):
    model = network(5, 4)
    average, optimizer = copy.deepcopy(model.module), torch.optim.AdamW(model.parameters())
    for x in loader:
        noise, time = torch.randn_like(x), torch.randint(1, 100, (len(x), 1)) / 100
        if "numpy-noise" in on:
            noise = torch.from_numpy(numpy.random.randn(*x.shape)).float()
        noisy = torch.cat([x.lerp(noise, time), time], 1)
        prediction = model(noisy)
        loss = F.mse_loss(prediction, noise) + F.mse_loss(prediction, average(noisy).detach())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)


def adversarial(loader):
    generator, critic = network(2, 4), network(4, 1)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
    for real in loader:
        fake = generator(torch.randn(len(real), 2))
        optimizers[1].zero_grad()
        scores = critic(torch.cat([real, fake.detach()])).chunk(2)
        (F.softplus(-scores[0]) + F.softplus(scores[1])).mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[0].step()


dist.init_process_group("gloo")
torch.manual_seed(0 if "one-seed" in on else rank)
(adversarial if "gan" in on else denoise)(
    DataLoader(Stream(), 4, num_workers=2 * ("workers" in on))
)
