"""`stop_on_signal` with the signal that SLURM sends, and on groups that frameworks made."""

import functools
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from test_frameworks import ACCELERATE, FABRIC

import stopping
from clocks import wait_until

pytestmark = [pytest.mark.launchers, pytest.mark.timeout(300)]

LAUNCHERS = ["python", "torchrun", "dist-launch", "dist-launch --max-restarts=1"]


def job_script(launcher):
    """The manual's, for this cluster: it has no GPUs, and four CPUs a node."""
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    scripts = re.findall(r"```sh\n(#!/bin/bash\n.*?)```", page, re.DOTALL)
    (script,) = [each for each in scripts if re.search(f"srun.* {launcher.split()[0]} ", each)]
    script = script.replace(launcher.split()[0], launcher).replace(" --gpus-per-node=8", "")
    script = script.replace("USR1@120", "USR1@600")  # so that a slow machine has time to save
    return script.replace("per-node=8", "per-node=1").replace("per-node gpu", "per-node 1")


def test_the_manuals_job_scripts_save_before_the_time_limit(slurm, tmp_path, request):
    """They run side by side, since SLURM looks for signals to send only every 30 s."""
    folders = {}
    for port, launcher in enumerate(LAUNCHERS, 21_000):
        (folder := tmp_path / str(port)).mkdir()
        program = shlex.join([stopping.__file__, str(folder)])
        (folder / "job.sh").write_text(job_script(launcher).replace("train.py", program))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        flags = ["--parsable", "--time=60", f"--output={folder}/out"]
        env = {"PATH": path, "PET_MASTER_PORT": str(port)}
        job = slurm.run(["sbatch", *flags, folder / "job.sh"], env=env).stdout.strip()
        request.addfinalizer(functools.partial(slurm.run, ["scancel", job], check=False))
        folders[job] = folder

    for folder in folders.values():
        wait_until(lambda folder=folder: len(stopping.marks(folder, "ready")) == 2, 180)
    for job in folders:  # the signal becomes due only now that the ranks are ready
        slurm.run(["scontrol", "update", f"JobId={job}", "TimeLimit=9"])
    for job, folder in folders.items():
        assert slurm.final_state(job) == "COMPLETED", (folder / "out").read_text()
        stopping.assert_stopped_together(folder, 2)


STOP = """
import os, signal, torch, dist_launch
with dist_launch.stop_on_signal() as stop:
    steps = 0
    while not stop.requested():
        theirs(torch.ones(1))
        steps += 1
        if (rank, steps) == (1, 5):
            signal.raise_signal(signal.SIGTERM)
    os.write(1, f"stopped after {steps}\\n".encode())
    torch.distributed.barrier()
"""


@pytest.mark.parametrize(
    ("launcher", "set_up"),
    [([], FABRIC), (["-m", "dist_launch", "--nproc-per-node=2"], ACCELERATE)],
    ids=["lightning", "accelerate"],
)
def test_a_frameworks_group(launcher, set_up, network, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(set_up + STOP)
    output = network.run([sys.executable, *launcher, script], timeout=200).stdout
    assert re.findall(r"stopped after (\d+)", output) in (["5", "5"], ["6", "6"])
