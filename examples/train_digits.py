"""Train a small CLIP on handwritten digits, with the same result on any number of ranks.

    python train_digits.py                        # starts three ranks itself
    torchrun --nproc-per-node 2 train_digits.py   # or dist-launch, mpirun, srun

It needs scikit-learn, for the UCI digit images that it ships, and matplotlib and tqdm.
"""

import argparse
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import dist_autograd
import dist_collectives
import dist_launch
import dist_world
from dist_rankzero import get_logger, rank_zero_only

BATCH = 101  # over all ranks; neither this nor HELD_OUT divides by 2 or 3
HELD_OUT = 359

log = get_logger("digits")
log.setLevel(logging.INFO)


class Clip(nn.Module):
    """Embeds images and the names of the digits in one space."""

    def __init__(self) -> None:
        super().__init__()
        self.images = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32))
        self.names = nn.Embedding(10, 32)

    def forward(self, images: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        return F.normalize(self.images(images), dim=1), F.normalize(self.names(digits), dim=1)


def contrastive_loss(images: Tensor, names: Tensor) -> Tensor:
    # The only distributed line. For large batches, see dist_autograd.losses.clip_loss.
    images, names = dist_autograd.all_gather((images, names))
    logits = 10 * images @ names.T
    pairs = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def set_up(dtype: torch.dtype, device: torch.device) -> tuple[Clip, TensorDataset, TensorDataset]:
    dist_world.seed_everything(0)
    pixels, digits = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(digits))
    columns = [(pixels[order] / 16).to(device, dtype), digits[order].to(device)]
    training = TensorDataset(*(column[HELD_OUT:] for column in columns))
    held_out = TensorDataset(*(column[:HELD_OUT] for column in columns))
    return Clip().to(device, dtype), training, held_out


def my_batches(data: TensorDataset) -> Iterator[list[Tensor]]:
    batches = dist_world.BatchSampler(data, BATCH, shuffle=True, drop_last=True)
    for epoch in itertools.count():
        batches.set_epoch(epoch)
        yield from DataLoader(data, batch_sampler=batches)


def fit(model: nn.Module, data: TensorDataset, steps: int, show_progress: bool) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    batches = itertools.islice(my_batches(data), steps)
    losses = []
    for images, digits in tqdm(batches, "training", steps, disable=not show_progress):
        loss = contrastive_loss(*model(images, digits))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def evaluate(model: Clip, data: TensorDataset, when: str) -> None:
    meter = dist_collectives.Meter()
    for images, digits in DataLoader(data, 64, sampler=dist_world.Sampler(data)):
        embedded, names = model(images, torch.arange(10, device=images.device))
        correct = (embedded @ names.T).argmax(1) == digits
        meter.update({"accuracy": 100 * correct.float().mean()}, weight=len(correct))
    log.info("held-out accuracy %s training: %.1f%%", when, meter.compute()["accuracy"])


@rank_zero_only
def save(model: Clip, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model.state_dict()}, path)
    log.info("saved %s", path)


def train(steps: int, out: Path, dtype: torch.dtype) -> list[float]:
    """What every rank runs. Returns the loss of each step."""
    logging.basicConfig(format="%(message)s")
    with dist_launch.init() as job:
        log.info("%d ranks share batches of %d", job.world.world_size, BATCH)
        model, training, held_out = set_up(dtype, job.device)
        evaluate(model, held_out, "before")
        losses = fit(DistributedDataParallel(model), training, steps, dist_world.is_rank_zero())
        dist_collectives.assert_in_sync(model)
        evaluate(model, held_out, "after")
        save(model, out / "checkpoint.pt")
    return losses


@rank_zero_only
def compare_with_one_process(
    losses: list[float], ranks: int, out: Path, dtype: torch.dtype
) -> None:
    from matplotlib.figure import Figure

    with dist_world.standalone():
        model, training, _ = set_up(dtype, torch.device("cpu"))
        alone = fit(model, training, len(losses), show_progress=False)
    gap = max((abs(a - b) for a, b in zip(alone, losses, strict=True)), default=0)

    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(alone, linewidth=4, color="#f4b183", label="one process")
    axes.plot(losses, linewidth=1, color="#1f3864", label=f"{ranks} ranks")
    axes.set(xlabel="step", ylabel="contrastive loss", title=f"Largest difference: {gap:.1e}")
    axes.legend()
    figure.savefig(out / "loss.png", dpi=110)
    print(f"the loss is within {gap:.1e} of one process's at every step: {out / 'loss.png'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nprocs", type=int, default=3, help="ranks to start without a launcher")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("outputs"))
    args = parser.parse_args()
    dtype = torch.float64 if args.float64 else torch.float32

    if dist_world.get_world_info().launcher or args.nprocs == 1:
        ranks = dist_world.get_world_size()
        losses = train(args.steps, args.out, dtype)
    else:
        ranks = args.nprocs
        losses = dist_launch.spawn(train, (args.steps, args.out, dtype), nprocs=ranks)[0]
    compare_with_one_process(losses, ranks, args.out, dtype)


if __name__ == "__main__":
    main()
