"""Timing and peak memory inside ranks, with the contenders taking turns."""

import ctypes
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

import dist_launch

Contenders = Mapping[str, Callable[[], object]]
Samples = dict[str, list[float]]


def on_ranks(ranks: int, function: Callable[..., object], *args: object) -> list:
    """Run `function` on ranks of one thread each."""
    env = {"OMP_NUM_THREADS": "1"}
    return dist_launch.spawn(function, args, nprocs=ranks, backend="gloo", env=env, timeout=3600)


def race(contenders: Contenders, rounds: int = 15, turn: float = 0.03) -> Samples:
    """The seconds of each call. In each round, each contender runs for about `turn` seconds."""
    assert torch.get_num_threads() == 1
    repeats = {}
    for name, call in contenders.items():
        call()
        once = seconds(call, 1)[0]
        if once < turn:  # one slow call must not leave a contender with only cold ones
            once = min(seconds(call, 5))
        repeats[name] = max(1, int(turn / once))
    samples: Samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name] += seconds(call, repeats[name])
    return samples


def seconds(call: Callable[[], object], repeats: int) -> list[float]:
    """Calls back to back, each timed on the rank where it took longest."""
    dist.barrier()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return _largest(times)


def extra_megabytes(call: Callable[[], object]) -> float:
    """How far resident memory rises during a call, results included, on the worst rank."""
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    call()
    return _largest([(_status("VmHWM") - before) * 1024 / 1e6])[0]


def gpu_megabytes(call: Callable[[], object]) -> float:
    """The same for the tensors on this rank's GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _largest(numbers: list[float]) -> list[float]:
    tensor = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()
