"""Run a program as plain processes, with no launcher that would tidy up after them."""

import os
import subprocess
import sys
import time

_START = f"""
import sys
import torch.distributed as dist

sys.path.append({os.path.dirname(__file__)!r})
from leaving import destroy_all_groups

rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://" + sys.argv[3], rank=rank, world_size=int(sys.argv[2]))
"""


def run_in_a_group(source, envs, folder):
    """What each rank prints, with one of `envs` each.

    `source` finds `rank`, `dist` and `destroy_all_groups` defined.
    """
    common = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _START + source, str(rank), str(len(envs)), folder / "store"],
            env=common | env,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, env in enumerate(envs)
    ]
    deadline = time.monotonic() + 90
    try:
        outputs = [p.communicate(timeout=deadline - time.monotonic())[0] for p in processes]
    finally:
        for process in processes:
            if process.returncode is None:
                process.kill()
                process.communicate(timeout=20)
    assert [process.returncode for process in processes] == [0] * len(envs)
    return outputs
