"""Train under DDP on a stream whose length no rank knows.

    python stream_lockstep.py   # starts three ranks itself; it also runs under any launcher

Filtering leaves the ranks different numbers of batches. Without `lockstep`, the longer ones would
wait for ever in DDP's backward.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import dist_autograd
import dist_collectives
import dist_launch
import dist_world
from dist_rankzero import rank_zero_print

FILES = 7


class Readings(IterableDataset[tuple[Tensor, Tensor]]):
    """Points on the line y = 3x, from several files, of which some records are unusable."""

    def __init__(self) -> None:
        self.world = dist_world.get_world_info()  # DataLoader workers may not see the group

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for file in dist_world.shard(range(FILES), world=self.world):
            for x in torch.randn(200, 1, generator=torch.Generator().manual_seed(file)):
                if x.abs() < 2:
                    yield x, 3 * x


def train() -> float:
    with dist_launch.init() as job:
        dist_world.seed_everything(0)
        model = DistributedDataParallel(nn.Linear(1, 1, bias=False).to(job.device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        seen = 0
        for x, y in dist_collectives.lockstep(DataLoader(Readings(), batch_size=16)):
            errors = model(x.to(job.device)) - y.to(job.device)
            loss = dist_autograd.global_mean(errors.square().sum(), len(x))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += len(x)
        slope = model.module.weight.item()
        rank_zero_print(f"slope {slope:.3f} from {dist_collectives.all_reduce(seen)} readings")
    return slope


if __name__ == "__main__":
    if dist_world.get_world_info().launcher:
        train()
    else:
        dist_launch.spawn(train, nprocs=3)
