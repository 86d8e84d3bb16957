"""A transformer on ragged text, under DDP, FSDP2, HSDP or tensor parallelism."""

import argparse
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--layout", default="ddp")
parser.add_argument("--micro-batches", type=int, default=1)
parser.add_argument("--device", default="cpu")
parser.add_argument("on", nargs="*")
args = parser.parse_args()
on = set(args.on)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, 16), nn.LayerNorm(16)
        self.attention, self.dropout = nn.Linear(16, 48), nn.Dropout(0.1)
        self.up, self.down, self.head = nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 20)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.attention(self.norm(x)).unsqueeze(1).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)[:, 0]
        return self.head(x + self.dropout(self.down(F.gelu(self.up(x))))).clone()


def collate(texts):
    return nn.utils.rnn.pad_sequence(texts, batch_first=True)


dist.init_process_group("gloo" if args.device == "cpu" else "nccl")
size = dist.get_world_size()
if args.device == "cuda":
    torch.cuda.set_device(dist.get_rank())
inner = math.gcd(size, 2) if args.layout in ("hsdp", "tp") else 1
mesh = dist.init_device_mesh(args.device, (size // inner, inner), mesh_dim_names=("dp", "inner"))
group = mesh["dp"].get_group() if args.layout == "tp" else dist.group.WORLD
torch.manual_seed(0)
lengths = torch.randint(23 if "one-length" in on else 2, 24, (200,))
texts = [torch.randint(1, 20, (length,)) for length in lengths]
model = Model().to(args.device)
if args.layout == "tp":
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["inner"], plan)
if args.layout == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    policy = MixedPrecisionPolicy(torch.bfloat16 if "bfloat16" in on else None, torch.float32)
    fully_shard(model, mesh=mesh if args.layout == "hsdp" else mesh["dp"], mp_policy=policy)
if "summing" in on:
    model.set_gradient_divide_factor(1)
    model.set_force_sum_reduction_for_comms(True)
torch.manual_seed(1 + (dist.get_rank() if "global-seed" in on else group.rank()))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
data_group = dist.group.WORLD if "global-sampler" in on else group
sampler = DistributedSampler(texts, data_group.size(), data_group.rank())
batches = iter(DataLoader(texts, 3, sampler=sampler, collate_fn=collate))

for _ in range(6):
    step = [next(batches).to(args.device) for _ in range(args.micro_batches)]
    count = sum((text[:, 1:] != 0).sum() for text in step).float()
    if "local-count" not in on:
        dist.all_reduce(count, group=dist.group.WORLD if "world-count" in on else group)
        count /= 1 if "no-size" in on else group.size()
    for text in step:
        logits = model(text[:, :-1]).float().flatten(0, 1)
        total = F.cross_entropy(logits, text[:, 1:].flatten(), ignore_index=0, reduction="sum")
        if "micro-means" in on:
            count = (text[:, 1:] != 0).sum().float() * len(step)
            dist.all_reduce(count, group=group)
            count /= group.size()
        if "zero-each" in on and size > 1:
            optimizer.zero_grad()
        (total / count).backward()
    if "clip" in on:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
    elif on & {"own-clip", "shard-norm", "replica-norm"}:
        shards = [parameter.grad.to_local() for parameter in model.parameters()]
        square = sum(shard.square().sum() for shard in shards)
        if "shard-norm" not in on:
            dist.all_reduce(square)
        for shard in shards:
            shard *= (0.1 / square.sqrt()).clamp(max=1)
    optimizer.step()
    optimizer.zero_grad()
