"""Start one script of scenarios on several ranks, and bring back what each rank saw."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
from pathlib import Path

import torch

import dist_collectives
import dist_launch
import dist_world
from leaving import destroy_all_groups

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "trainers"
DEADLINE = 280  # seconds; below the tests' own, so that a failure shows the ranks' output


def run_python(*arguments, cwd, on_gpus=False):
    paths = [EXAMPLES, Path(__file__).parent, ROOT / "tests" / "support"]
    paths += filter(None, [os.environ.get("PYTHONPATH")])  # which has any simulated GPUs
    env = os.environ | ({} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""})
    env |= {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=DEADLINE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def launch(script, ranks, folder):
    """For each of the script's scenarios, the ranks' results. The trainer makes the group."""
    path = Path(__file__).with_name(script)
    run_python("-m", "dist_launch", f"--nproc-per-node={ranks}", path, cwd=folder)
    saved = [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]
    return {name: [results[name] for results in saved] for name in saved[0]}


def run_scenarios(example, scenarios):
    """The ranks' side of `launch`. The example runs first, as the script that a user starts."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    results = {"example": output.getvalue()}
    with dist_launch.init() as job:
        size = job.world.world_size
    results["init"] = size, dist_world.is_initialized()
    results |= {name: scenario() for name, scenario in scenarios.items()}
    torch.save(results, f"rank{dist_world.get_rank()}.pt")
    dist_collectives.barrier()
    destroy_all_groups()
    # Under Accelerate, Gloo's threads outlive the group, and would race with Python's shutdown.
    os._exit(0)


def refusal(kind, scenario, *args, **options):
    """The text of the error that the scenario raises."""
    try:
        scenario(*args, **options)
    except kind as error:
        return str(error)
    return "no error"


class Recorded(torch.utils.data.Dataset):
    """A dataset that notes which indices this rank reads."""

    def __init__(self, items):
        self.items, self.read = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.read.append(index)
        return self.items[index]
