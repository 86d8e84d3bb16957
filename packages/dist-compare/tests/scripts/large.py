"""Four steps under DDP, of a model with as many million parameters as the argument says."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(48, 1000)
layers = nn.ModuleList(nn.Linear(1000, 1000) for _ in range(int(sys.argv[1])))


class Residual(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = x + layer(x).tanh() / len(self)
        return x


model = nn.parallel.DistributedDataParallel(Residual(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in DataLoader(data, 4, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
