"""A job that runs until it is asked to stop, and what the tests that signal it need.

Run it with a folder. Each rank leaves its process id there when it is ready for a signal, and a
checkpoint with the number of its steps when it has stopped.
"""

import itertools
import os
import sys
import time
from pathlib import Path


def work(folder):
    import torch

    import dist_launch

    with dist_launch.stop_on_signal() as stop:
        rank = torch.distributed.get_rank()
        loader = torch.utils.data.DataLoader(
            range(10**9), num_workers=1, multiprocessing_context="fork"
        )
        for step, batch in zip(itertools.count(), loader):
            if stop.requested():
                break
            torch.distributed.all_reduce(batch)
            time.sleep(0.05 if step > 10 else 0)  # it may be long until the signal
            if step == 10:
                Path(folder, f"ready-{rank}-{os.getpid()}").touch()
        # As a sharded checkpoint would, saving needs the store and the other ranks.
        torch.distributed.barrier(torch.distributed.new_group())
        torch.save(step, Path(folder, f"stopped-{rank}-{step}"))
        torch.distributed.barrier()


def marks(folder, kind):
    """The number that each rank has left, in rank order."""
    return [int(path.name.split("-")[2]) for path in sorted(Path(folder).glob(f"{kind}-*"))]


def wait_for_pids(folder, ranks, running):
    deadline = time.monotonic() + 90
    while len(pids := marks(folder, "ready")) < ranks:
        assert running(), "the job ended before it was signalled"
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return pids


def assert_stopped_together(folder, ranks):
    steps = marks(folder, "stopped")
    assert len(steps) == ranks
    assert len(set(steps)) == 1
    assert steps[0] > 10


if __name__ == "__main__":
    import dist_launch

    with dist_launch.init("gloo"):
        work(sys.argv[1])
