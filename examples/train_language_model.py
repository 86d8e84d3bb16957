"""A small language model that trains alike on one process, DDP, FSDP2, HSDP and dp x tp.

    dist-launch --nproc-per-node 4 train_language_model.py --layout hsdp
    python train_language_model.py     # one process prints the same numbers

With --checkpoints it saves when it is done or gets SIGTERM, and goes on from there on any layout.
"""

import argparse
import contextlib
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dist_autograd
import dist_collectives
import dist_launch
import dist_world
from dist_rankzero import rank_zero_print

WIDTH, LONGEST, PADDING = 32, 48, 0
BATCH, MICRO_BATCHES = 24, 2


class LanguageModel(nn.Module):
    """One transformer block that predicts the next byte."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.attention, self.dropout = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Dropout(dropout)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        """The sum of the losses of the bytes that are not padding."""
        inputs, targets = text[:, :-1], text[:, 1:]
        x = self.bytes(inputs) + self.positions.weight[: inputs.shape[1]]
        queries, keys, values = self.attention(x).chunk(3, -1)
        x = x + self.dropout((queries @ keys.mT / WIDTH**0.5).sigmoid().tril() @ values) / 8
        logits = self.head(x + self.mlp(x)).flatten(0, 1)
        return nn.functional.cross_entropy(
            logits, targets.flatten(), ignore_index=PADDING, reduction="sum"
        )


def read_lines() -> list[Tensor]:
    """Lines of Python's own help, of 2 to 48 bytes."""
    lines = dict.fromkeys(line.strip() for line in topics["specialnames"].splitlines())
    return [torch.tensor(list(line.encode()[:LONGEST])) for line in lines if len(line) > 1]


def padded(lines: list[Tensor]) -> Tensor:
    return pad_sequence(lines, batch_first=True, padding_value=PADDING)


def count_targets(text: Tensor) -> Tensor:
    return (text[:, 1:] != PADDING).sum()


def parallelize(model: LanguageModel, layout: str, kind: str) -> tuple[nn.Module, DeviceMesh]:
    """The model on that layout, and the mesh of the ranks that have different data."""
    size = dist_world.get_world_size()
    inner = math.gcd(size, 2) if layout in ("hsdp", "tp") else size
    mesh = init_device_mesh(kind, (size // inner, inner), mesh_dim_names=("outer", "inner"))
    if layout == "ddp":
        return DistributedDataParallel(model), mesh
    if layout == "tp":
        parallelize_module(
            model.mlp, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
    dp = {"fsdp2": mesh["inner"], "hsdp": mesh, "tp": mesh["outer"]}[layout]
    fully_shard(model.mlp, mesh=dp)
    return fully_shard(model, mesh=dp), dp


def accumulate(model: nn.Module, text: Tensor, dp: DeviceMesh) -> Tensor:
    """Backward of the mean over all ranks' targets, which it returns."""
    count, losses = count_targets(text), []
    for number, rows in enumerate(text.tensor_split(MICRO_BATCHES), start=1):
        may_wait = isinstance(model, DistributedDataParallel) and number < MICRO_BATCHES
        with model.no_sync() if may_wait else contextlib.nullcontext():
            losses.append(dist_autograd.global_mean(model(rows), count, group=dp))
            losses[-1].backward()
    return sum(losses).detach()


@torch.no_grad()
def evaluate(model: nn.Module, lines: list[Tensor], dp: DeviceMesh, device: torch.device) -> float:
    """The mean loss of every target, once. A rank that has run out of lines keeps in step."""
    model.eval()
    meter, nothing = dist_collectives.Meter(), torch.full((1, 2), PADDING)
    loader = DataLoader(lines, 8, sampler=dist_world.Sampler(lines, group=dp), collate_fn=padded)
    for text in dist_collectives.lockstep(loader, fill=nothing):
        count = count_targets(text)
        meter.update({"loss": model(text.to(device)) / count}, weight=count)
    model.train()
    return meter.compute(group=dp)["loss"]


def epochs(loader: DataLoader, batches: dist_world.BatchSampler) -> Iterator[tuple[int, Tensor]]:
    """Each batch, with its number in this pass over the data."""
    while True:
        yield from enumerate(loader, start=1)
        batches.set_epoch(batches.state_dict()["epoch"] + 1)


def train(options: argparse.Namespace) -> dict[str, float]:
    with dist_launch.init() as job, dist_launch.stop_on_signal() as stop:
        lines = read_lines()
        held_out, data = lines[:33], lines[33:160]
        dist_world.seed_everything(0)  # the same weights on every rank
        model = LanguageModel(options.dropout).to(job.device, getattr(torch, options.dtype))
        model, dp = parallelize(model, options.layout, job.device.type)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        batches = dist_world.BatchSampler(data, BATCH, shuffle=True, group=dp)
        meter, step = dist_collectives.Meter(), 0

        def state(steps_of_pass: int) -> dict:
            weights, moments = get_state_dict(model, optimizer)
            return {
                "model": weights,
                "optimizer": moments,
                "batches": batches.state_dict(steps=steps_of_pass),
                "meter": meter.state_dict(group=dp),
                "step": step,
            }

        if saved := sorted(options.checkpoints.glob("*/.metadata") if options.checkpoints else ()):
            dcp.load(loaded := state(0), checkpoint_id=saved[-1].parent)
            weights, moments, step = loaded["model"], loaded["optimizer"], loaded["step"]
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            batches.load_state_dict(loaded["batches"])
            meter.load_state_dict(loaded["meter"])
            rank_zero_print(f"resuming after step {step}")

        steps_of_pass, loader = 0, DataLoader(data, batch_sampler=batches, collate_fn=padded)
        for steps_of_pass, text in islice(epochs(loader, batches), max(options.steps - step, 0)):  # noqa: B007
            dist_world.seed_everything(step, per_rank=True, group=dp)  # for dropout
            optimizer.zero_grad()
            loss = accumulate(model, text.to(job.device), dp)
            norm = dist_autograd.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            meter.update({"training loss": loss, "gradient norm": norm}, weight=count_targets(text))
            step += 1
            if stop.requested():
                break

        if options.checkpoints and steps_of_pass:
            dcp.save(state(steps_of_pass), checkpoint_id=options.checkpoints / f"{step:09}")
        results = meter.compute(group=dp) | {
            "held-out loss": evaluate(model, held_out, dp, job.device)
        }
        for name, value in results.items():
            rank_zero_print(f"{name}: {value:.4f}")
        return results


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--layout", choices=["ddp", "fsdp2", "hsdp", "tp"], default="ddp")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--dropout", type=float, default=0.0, help="its draws depend on the layout")
parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
parser.add_argument("--checkpoints", type=Path, help="a folder that every rank can reach")

if __name__ == "__main__":
    train(parser.parse_args())
