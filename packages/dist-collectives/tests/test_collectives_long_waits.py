"""Without dist-launch's report, a long wait says whom it waits for."""

import logging
import os
import re
import time

import pytest

import dist_collectives as dc
import dist_launch
from routes import on_ranks, place


@pytest.mark.slow
@on_ranks(3, routes=["hosts"])
def test_one_rank_names_the_absent_once_per_line(tmp_path):
    log, rank = tmp_path / "log", place()[0]
    dist_launch.watch(0)
    dc.barrier()
    handler = logging.FileHandler(log)
    logging.getLogger("dist_collectives").addHandler(handler)
    os.environ["DIST_LAUNCH_WATCH"] = "2"
    for seconds in (0, 3):
        while rank == 1 and not log.read_text():
            time.sleep(0.02)
        time.sleep(seconds * (rank == 1))
        assert dc.all_reduce(1) == 3
    handler.close()
    (line,) = log.read_text().splitlines()
    assert re.match(
        r"Rank [02] has waited \d+ s for rank 1 at test_collectives_long_waits.py", line
    )
