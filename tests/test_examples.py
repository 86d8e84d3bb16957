"""The examples, as a user runs them, and the promise that they show."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import dist_compare
import dist_launch
import simulated_gpus
from dist_collectives.operations import AllGather, ReduceScatter
from full_run import FULL, only_in_full
from meshes import needs_fsdp2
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


def language_model(runs):
    sys.path.insert(0, str(EXAMPLES))
    import train_language_model as example

    return [
        example.train(example.parser.parse_args(f"--dtype=float64 {run}".split())) for run in runs
    ]


@pytest.mark.slow
@needs_fsdp2
@pytest.mark.usefixtures("four_simulated_gpus")
@pytest.mark.parametrize(
    "backend", ["gloo", pytest.param(None, marks=gpu_marks(1 if simulated_gpus.ACTIVE else 4))]
)
def test_the_language_model_matches_one_process_on_each_layout(backend, tmp_path):
    """An epoch's last batch has 7 rows, and three ranks are a batch short in evaluation."""

    def results(ranks, runs):
        return dist_launch.spawn(language_model, (runs,), nprocs=ranks, backend=backend)[0]

    layouts = ["ddp", "fsdp2", "hsdp", "tp"]
    alone = pytest.approx(results(1, ["--steps=8"])[0], rel=1e-9)
    # Each layout takes two of the steps.
    relay = [
        f"--layout={x} --steps={2 + 2 * i} --checkpoints={tmp_path}" for i, x in enumerate(layouts)
    ]
    assert results(4, relay)[-1] == alone
    for layout in layouts if FULL else ():
        assert results(4, [f"--layout={layout} --steps=8"])[0] == alone
        run = f"--layout={layout} --dropout=0.3"
        resumed = [f"{run} --steps={n} --checkpoints={tmp_path / layout}" for n in (3, 6, 8)]
        unbroken, *_, last = results(4, [f"{run} --steps=8", *resumed])
        assert last == pytest.approx(unbroken, rel=1e-12)


@pytest.mark.slow
@needs_fsdp2
@pytest.mark.parametrize(
    "command",
    [
        "train_language_model.py --layout=hsdp --dropout=0.1",
        *[
            pytest.param(command, marks=only_in_full)
            for command in ["train_digits.py", "preempt_and_resume.py", "stream_lockstep.py"]
            + [f"train_language_model.py --layout={x}" for x in ("ddp", "fsdp2", "tp")]
        ],
    ],
)
def test_the_examples_pass_dist_compare(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, *arguments = command.split()
    assert dist_compare.compare([EXAMPLES / script, *arguments], nprocs=4)
