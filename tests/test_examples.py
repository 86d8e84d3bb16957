"""The examples, as a user runs them, and the promise that they show."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import dist_launch
from dist_collectives.operations import AllGather, ReduceScatter
from full_run import only_in_full
from routes import gpu_marks

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*arguments, cwd):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def train(out, averaging):
    sys.path.insert(0, str(EXAMPLES))
    import train_digits

    def transpose(self):
        return ReduceScatter("mean" if averaging else "sum", axes=self.axes)

    with mock.patch.object(AllGather, "transpose", transpose):
        train_digits.train(20, out, torch.float64)


def parameters(folder, ranks, averaging=False):
    dist_launch.spawn(train, (folder, averaging), nprocs=ranks, backend="gloo", timeout=100)
    return flat_checkpoint(folder)


def flat_checkpoint(folder):
    return torch.cat([x.flatten() for x in torch.load(folder / "checkpoint.pt")["model"].values()])


@pytest.mark.slow
def test_one_two_and_three_ranks_train_the_same_model(tmp_path):
    alone = parameters(tmp_path / "1", 1)
    for ranks in (2, 3):
        assert (parameters(tmp_path / str(ranks), ranks) - alone).abs().max() < 1e-9
    # The comparison has teeth: a gather whose backward averages is far off.
    assert (parameters(tmp_path / "wrong", 2, averaging=True) - alone).abs().max() > 1e-3


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        pytest.param([], 3, id="plain"),
        pytest.param(TORCHRUN, 2, id="torchrun", marks=only_in_full),
        pytest.param([], 3, id="gpus", marks=[*gpu_marks(1), only_in_full]),
    ],
)
def test_the_demo(launcher, ranks, tmp_path):
    output = run(*launcher, EXAMPLES / "train_digits.py", "--steps=60", cwd=tmp_path)
    assert output.count("ranks share batches") == output.count(f"{ranks} ranks share") == 1
    before, after = map(float, re.findall(r"accuracy \w+ training: ([\d.]+)%", output))
    assert before < 30
    assert after > 85
    assert output.count(" 0/60 ") == 1
    assert float(re.search(r"within (\S+) of one process", output)[1]) < 1e-3
    assert len(flat_checkpoint(tmp_path / "outputs")) > 0
    assert (tmp_path / "outputs/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_evaluating_text(tmp_path):
    output = run(EXAMPLES / "evaluate_text.py", cwd=tmp_path)
    assert "5 of 10 outputs equal their prompt\n49 tokens in 10 outputs" in output


@pytest.mark.slow
def test_streaming_in_lockstep(tmp_path):
    output = run(EXAMPLES / "stream_lockstep.py", cwd=tmp_path)
    assert float(re.search(r"slope (\S+) from 1149 readings", output)[1]) == pytest.approx(
        3, abs=0.01
    )


@pytest.mark.slow
def test_a_preempted_job_resumes_on_fewer_ranks_to_the_same_result(tmp_path):
    output = run(EXAMPLES / "preempt_and_resume.py", cwd=tmp_path)
    runs = re.findall(r"world of (\d): from step (\d+) to step (\d+)", output)
    stop = runs[1][2]
    assert stop in ("40", "41")  # another rank may have begun the next step before the signal
    assert runs == [("1", "0", "100"), ("3", "0", stop), ("2", stop, "100")]
    assert float(re.search(r"differ by at most (\S+)", output)[1]) < 1e-12
