"""`clip_grad_norm_` beside torch's, on a model under FSDP2."""

import torch
import torch.distributed as dist
from measuring import Samples, race
from torch.distributed.fsdp import fully_shard

import dist_autograd


def beside_torch(width: int) -> Samples:
    model = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(150)])
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    clip = torch.nn.utils.clip_grad_norm_
    contenders = {
        "dist_autograd": lambda: dist_autograd.clip_grad_norm_(parameters, 1.0).item(),
        "torch": lambda: clip(parameters, 1.0).item(),
        "torch, foreach": lambda: clip(parameters, 1.0, foreach=True).item(),
    }
    return race(contenders)
