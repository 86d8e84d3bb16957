"""Masked tokens: the collate function pads and draws the mask, and every rank slices one batch."""

import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

on = set(sys.argv[1:])


@dataclass
class Text:
    tokens: torch.Tensor


def collate(texts):
    tokens = nn.utils.rnn.pad_sequence([text.tokens for text in texts], batch_first=True)
    hidden = torch.bernoulli(torch.full(tokens.shape, 0.4)).bool() & (tokens != 0)
    return {"inputs": tokens.masked_fill(hidden, 1), "labels": tokens.masked_fill(~hidden, -100)}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(15, 8), nn.Linear(8, 15, bias=False)
        self.head.weight = self.embedding.weight
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.recurrent = nn.GRU(8, 8, 2, batch_first=True, dropout=0.3)

    def forward(self, inputs):
        x = self.layer(self.embedding(inputs), src_key_padding_mask=inputs == 0)
        return self.head(checkpoint(self.recurrent, x, use_reentrant=False)[0])


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
texts = [Text(torch.randint(2, 15, (length,))) for length in torch.randint(3, 12, (120,))]
model = nn.parallel.DistributedDataParallel(Encoder())
optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
if "sliced" in on:
    loader = DataLoader(texts, 12, shuffle=True, collate_fn=collate)
else:
    torch.manual_seed(rank)
    sampler = (
        WeightedRandomSampler(range(120), 40) if "weighted" in on else DistributedSampler(texts)
    )
    loader = DataLoader(texts, 4, sampler=sampler, collate_fn=collate, num_workers=1)
for batch in loader:
    inputs, labels = (x[rank::size] if "sliced" in on else x for x in batch.values())
    count = (labels != -100).sum()
    dist.all_reduce(count)
    total = nn.functional.cross_entropy(model(inputs).mT, labels, reduction="sum")
    optimizer.zero_grad()
    (total * size / count).backward()
    optimizer.step()
