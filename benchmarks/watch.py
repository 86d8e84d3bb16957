"""What the hang report costs a healthy job. It is run 100 times as often as usual, to be seen."""

import statistics
import time

import torch
from measuring import seconds

import dist_launch

SPEED_UP = 100


def overhead() -> dict[str, float]:
    """In per cent, at the usual rate. No step takes 0.6 s, so there is nothing to report."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    batch = torch.ones(256, 256)
    steps: dict[float, list[float]] = {0: [], 60 / SPEED_UP: []}
    idle: dict[float, list[float]] = {0: [], 60 / SPEED_UP: []}
    for _ in range(9):
        for limit in steps:
            with dist_launch.watch(limit):
                times = seconds(lambda: model(batch).sum().backward(), 200)
                steps[limit].append(statistics.mean(times))
                before = time.process_time()
                time.sleep(0.5)
                idle[limit].append((time.process_time() - before) / 0.5)
    (off, on), (idle_off, idle_on) = (
        map(statistics.median, each.values()) for each in (steps, idle)
    )
    return {
        "a DDP step is slower by": 100 * (on / off - 1) / SPEED_UP,
        "share of a core that it uses": 100 * (idle_on - idle_off) / SPEED_UP,
    }
