"""python -m dist_world."""

import json
import os
import re
import subprocess
import sys

import pytest

from dist_world.__main__ import main

STEP = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_ID=0 SLURM_JOB_ID=7 SLURM_STEP_NODELIST=n1"


@pytest.fixture
def report(capsys):
    def run(variables, **more):
        status = main(dict(pair.split("=") for pair in variables.split()) | more, ["--json"])
        found = json.loads(capsys.readouterr().out)
        assert status == (found["error"] is not None)
        return found

    return run


def test_the_command_shows_each_field_and_its_source(launched):
    launched(RANK=4, WORLD_SIZE=5, LOCAL_SIZE=3, MASTER_ADDR="n1", API_TOKEN="private")
    command = [sys.executable, "-m", "dist_world"]
    output = subprocess.check_output(command, env=os.environ, text=True, timeout=60)
    for row in ("rank 4 RANK", "local_world_size 3 LOCAL_SIZE", "node_rank - not given"):
        assert re.search(f"^{row.replace(' ', ' +')}$", output, re.MULTILINE)
    assert "Set MASTER_ADDR and MASTER_PORT" in output
    assert "private" not in output


def test_a_sound_step_has_no_remarks(report):
    found = report(STEP, LOCAL_RANK="-1")
    assert (found["rank"], found["master_addr"], found["remarks"]) == (1, "n1", [])
    assert found["sources"]["master_addr"] == "SLURM_STEP_NODELIST"
    assert found["sources"]["master_port"] == "SLURM_JOB_ID, SLURM_STEP_ID"
    assert report(STEP, MASTER_PORT="99")["sources"]["master_port"] == "MASTER_PORT"


@pytest.mark.parametrize(
    ("variables", "remark"),
    [
        ("", "No launcher's variables"),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", "without srun"),
        (f"{STEP} RANK=0 WORLD_SIZE=3", "slurm says rank 1 of 3, but torchrun says rank 0 of 3"),
        (f"{STEP} DIST_WORLD_LAUNCHER=none", "none says rank 0 of 1, but slurm says"),
        (f"{STEP} SLURM_PTY_PORT=1", "srun --pty"),
        (f"{STEP} SLURM_STEP_NUM_NODES=2 MASTER_ADDR=localhost", "each node's own"),
        (f"{STEP} PMI_RANK=x", "PMI_RANK='x'"),
    ],
)
def test_remarks(report, variables, remark):
    found = report(variables)
    assert found["error"] is None
    assert remark in " ".join(found["remarks"])


def test_a_carriage_return_is_pointed_out(report):
    assert report(STEP, MASTER_ADDR="n2\r")["remarks"][0].startswith(r"MASTER_ADDR='n2\r'")


def test_an_error_leaves_the_rest_of_the_report(report):
    found = report("RANK=abc WORLD_SIZE=2")
    assert "RANK='abc'" in found["error"]
    assert found["variables"] == {"RANK": "abc", "WORLD_SIZE": "2"}
    found = report("WORLD_SIZE=4 NODE_RANK=1 LOCAL_RANK=1")
    assert (found["rank"], found["local_rank"], found["launcher"]) == (None, 1, "lightning")
    assert "Export RANK" in found["error"]
    assert "none is set" in report("DIST_WORLD_LAUNCHER=flux")["error"]
