"""`stop_on_signal` with the signal that SLURM sends, and on groups that frameworks made."""

import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_frameworks import ACCELERATE, FABRIC

import stopping

pytestmark = [pytest.mark.launchers, pytest.mark.timeout(240)]


def test_the_signal_before_the_time_limit(slurm, tmp_path):
    step = shlex.join(["srun", sys.executable, stopping.__file__, str(tmp_path)])
    script = f"echo $SLURM_JOB_ID > {tmp_path}/id\n{step}"
    with ThreadPoolExecutor() as pool:
        flags = "-N2 -n3 --time=60 --signal=USR1@600"
        job = pool.submit(slurm.sbatch, flags, script, timeout=200)
        stopping.wait_for_pids(tmp_path, 3, lambda: not job.done())
        # The signal becomes due only now that the ranks are ready. SLURM looks every 30 s.
        job_id = (tmp_path / "id").read_text().strip()
        slurm.run(["scontrol", "update", f"JobId={job_id}", "TimeLimit=9"])
        job.result()
    stopping.assert_stopped_together(tmp_path, 3)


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
