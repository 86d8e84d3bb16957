"""How long it takes to start ranks, beside torch's own launchers. Run: python benchmarks/launch.py

Every rank joins a Gloo group and completes one all-reduce. The contenders take turns.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# Each of mp.spawn's ranks imports the caller's script again, so both spawners are timed from this
# small one, and not from whichever program imports this module.
SPAWNERS = """
import sys, tempfile, time
import torch, torch.distributed as dist

def work():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    assert total == 3

def join_and_work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    work()
    dist.destroy_process_group()

if __name__ == "__main__":
    import dist_launch

    dist_launch.spawn(work, nprocs=2, backend="gloo")  # starts the fork server
    for _ in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            torch.multiprocessing.spawn(join_and_work, (folder,), nprocs=2)
            middle = time.perf_counter()
        again = time.perf_counter()
        dist_launch.spawn(work, nprocs=2, backend="gloo")
        print(time.perf_counter() - again, middle - start)
"""

SCRIPT = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
assert total == 36
dist.destroy_process_group()
"""


def _python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    return result.stdout


def _seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def measure(spawns: int = 7, commands: int = 3) -> dict[str, dict[str, list[float]]]:
    """Samples in seconds, by row and by contender. Ours comes first in each row."""
    modules = {"dist-launch": "dist_launch", "torchrun": "torch.distributed.run"}
    launchers: dict[str, list[float]] = {name: [] for name in modules}
    with tempfile.TemporaryDirectory() as folder:
        spawners, script = Path(folder, "spawners.py"), Path(folder, "script.py")
        spawners.write_text(SPAWNERS)
        script.write_text(SCRIPT)
        pairs = [line.split() for line in _python(spawners, spawns).splitlines()]
        for _ in range(commands):
            for name, module in modules.items():
                flags = "-m", module, "--standalone", "--nproc-per-node=8", script
                launchers[name].append(_seconds(_python, *flags))
    return {
        "repeated spawn, 2 ranks": {
            "dist_launch.spawn": [float(ours) for ours, _ in pairs],
            "mp.spawn": [float(theirs) for _, theirs in pairs],
        },
        "command, 8 ranks": launchers,
    }


if __name__ == "__main__":
    for row, contenders in measure().items():
        medians = {name: statistics.median(samples) for name, samples in contenders.items()}
        ours, theirs = medians.values()
        times = ", ".join(f"{name} {median:.3f} s" for name, median in medians.items())
        print(f"{row}: {times} ({theirs / ours:.1f}x)")
