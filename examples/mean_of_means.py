"""A script with a common fault: dist-compare --nproc-per-node 3 examples/mean_of_means.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
lengths = torch.randint(1, 16, (96, 1))
texts = torch.randint(1, 10, (96, 16)) * (torch.arange(16) <= lengths)  # 0 is padding
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10)))
optimizer = torch.optim.AdamW(model.parameters())

sampler = DistributedSampler(texts)
for epoch in range(10):
    sampler.set_epoch(epoch)
    for text in DataLoader(texts, batch_size=4, sampler=sampler):
        # The fault: each rank divides by its own number of tokens.
        loss = nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:], ignore_index=0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
