"""What dist-world and dist-rankzero cost a program: at start-up, and in a call that is skipped.

Needs torch. Lightning's rank-zero module is measured too if lightning-utilities is installed.
"""

from __future__ import annotations

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

STARTS = 31
CALLS = 20_000

IMPORTS = {
    "import_both_ms": "import dist_world, dist_rankzero",
    # Some names load their standard-library modules on first use, which this one pays for.
    "import_every_name_ms": "from dist_world import *; from dist_rankzero import *",
}
LIGHTNING = {"import_lightning_ms": "import lightning_utilities.core.rank_zero"}


def measure() -> dict[str, float]:
    """Milliseconds added to Python's start, and microseconds per skipped call, as medians."""
    return {**_import_costs(), **_skipped_call_costs()}


def _import_costs() -> dict[str, float]:
    programs = {"bare": "pass", **IMPORTS}
    if importlib.util.find_spec("lightning_utilities"):
        programs |= LIGHTNING
    samples: dict[str, list[float]] = {name: [] for name in programs}
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode, so the first round writes it and is not counted.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(1 + STARTS):
            for name, code in programs.items():  # in turn, so that a busy moment hits them all
                start = time.perf_counter()
                # No timeout: with one, subprocess polls for the exit in steps of up to 50 ms.
                subprocess.run([sys.executable, "-c", code], env=env, check=True)
                samples[name].append(1e3 * (time.perf_counter() - start))
    medians = {name: statistics.median(times[1:]) for name, times in samples.items()}
    bare = medians.pop("bare")
    return {name: median - bare for name, median in medians.items()}


def _skipped_call_costs() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
        subprocess.run([*torchrun, *local, __file__, result], env=env, check=True, timeout=300)
        return json.loads(result.read_text())


def _under_torchrun(result: Path) -> None:
    import torch.distributed as dist

    from dist_rankzero import rank_zero_only

    skipped = rank_zero_only(sys.exit)

    def cost() -> float:
        return 1e6 * statistics.median(timeit.repeat(skipped, number=CALLS, repeat=15)) / CALLS

    measures = os.environ["RANK"] == "1"
    before = cost() if measures else None
    dist.init_process_group("gloo")
    if measures:
        costs = {"skipped_call_no_group_us": before, "skipped_call_live_group_us": cost()}
        result.write_text(json.dumps(costs))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _under_torchrun(Path(sys.argv[1]))
    else:
        for name, value in measure().items():
            print(f"{name:<28}{value:8.2f}")
