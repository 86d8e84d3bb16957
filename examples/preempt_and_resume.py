"""Save when a scheduler sends a signal, and resume on another number of ranks.

    python preempt_and_resume.py   # preempts three ranks, resumes on two, and compares with one

Under a launcher it trains until it is done or a rank gets SIGTERM or SIGUSR1. Start it again, on
any number of ranks, to go on.
"""

import os
import signal
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import dist_autograd
import dist_launch
import dist_world
from dist_rankzero import rank_zero_only, rank_zero_print

STEPS = 100
BATCH = 32


@rank_zero_only
def save(state: dict[str, object], path: Path) -> None:
    torch.save(state, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)  # a kill during the save leaves the older checkpoint


def train(checkpoint: Path, preempt_at: int | None = None) -> Tensor:
    with dist_launch.init() as job, dist_launch.stop_on_signal() as stop:
        dist_world.seed_everything(0)
        inputs = torch.randn(STEPS * BATCH, 4, dtype=torch.float64).to(job.device)
        model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
        model.to(job.device, torch.float64)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        step = 0
        if checkpoint.exists():
            state = torch.load(checkpoint, map_location=job.device)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            step = state["step"]
        first, parallel = step, DistributedDataParallel(model)

        batches = dist_world.BatchSampler(inputs, BATCH, shuffle=True)
        batches.set_epoch(0, skip=step * BATCH)
        for rows in batches:
            if stop.requested():
                break
            errors = parallel(inputs[rows]) - inputs[rows].sin().sum(1, keepdim=True)
            loss = dist_autograd.global_mean(errors.square().sum(), len(rows))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step == preempt_at and job.world.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)  # in the place of a scheduler

        # Inside the block, where a second signal cannot end the process.
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        save(state, checkpoint)
        rank_zero_print(f"world of {job.world.world_size}: from step {first} to step {step}")
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def demonstrate(folder: Path) -> None:
    alone = dist_launch.spawn(train, (folder / "alone.pt",), nprocs=1)[0]
    dist_launch.spawn(train, (folder / "resumed.pt", 40), nprocs=3)
    resumed = dist_launch.spawn(train, (folder / "resumed.pt",), nprocs=2)[0]
    print(f"the parameters differ by at most {(resumed - alone).abs().max():.1e}")


if __name__ == "__main__":
    if dist_world.get_world_info().launcher:
        train(Path("checkpoint.pt"))
    else:
        with tempfile.TemporaryDirectory() as folder:
            demonstrate(Path(folder))
