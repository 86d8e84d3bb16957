"""When it cannot tell, what `allow` does, and what the command leaves behind."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from compare_cases import SCRIPTS, Case

from clocks import wait_until
from dist_compare import compare
from full_run import only_in_full

TRAINING = """
import os, sys, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data, model = torch.randn(60, 4), torch.nn.Linear(4, 6)
model = torch.nn.parallel.DistributedDataParallel(model)
parameters, sampler = list(model.parameters()), DistributedSampler(data)
{before}
optimizer = torch.optim.SGD(parameters, 0.1)
for step, x in enumerate(DataLoader(data, 3, sampler=sampler)):
    print("the script's own output")
    loss = model(x).square().mean()
{in_step}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def script(tmp_path):
    def write(before="", in_step=""):
        path = tmp_path / "train.py"
        path.write_text(TRAINING.format(before=before, in_step=textwrap.indent(in_step, "    ")))
        return path

    return write


def causes(report):
    return [each.cause for each in report.findings]


OBSTACLES = {
    "no step": ("", "continue", "took no step"),
    "a crash on one rank": ("", "assert rank != 1 or step < 2, 'oh'", "rank 1 in train.py:16 with"),
    "a crash on one process": ("assert size > 1", "", "--one-process-args"),
    "shards by hand": (
        "parameters = [p.detach().chunk(size)[rank].requires_grad_() for p in parameters]",
        "loss = loss + sum(p.sum() for p in parameters)",
        "shards cannot be read",
    ),
    "a draw without rows": (
        "torch.manual_seed(rank)",
        "loss = loss * torch.rand(())",
        "rand at train.py:16 cannot be replayed",
    ),
    "a reduction of copies": (
        "model = model.module\n"
        "def step(self):\n"
        "    for p in parameters: dist.all_reduce(g := p.grad.clone()); p.data -= g / size\n"
        "torch.optim.SGD.step = step",
        "",
        "reduction cannot be read",
    ),
    "no gradient": ("", "loss = 0 * loss", "Every gradient is zero"),
    "its own ranks": ("torch.multiprocessing.spawn(print)", "", "starts its own ranks"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OBSTACLES)
def test_it_says_why_it_cannot_tell(name, script):
    before, in_step, reason = OBSTACLES[name]
    report = compare([script(before, in_step)], nprocs=2)
    assert (report.status, causes(report), bool(report)) == (2, [], False), report
    assert reason in report.reason
    assert ("own output" in report.output) == name.startswith(("no step", "a crash on one rank"))


@pytest.mark.slow
def test_a_fault_that_needs_no_replay_is_reported_beside_a_crash(script):
    report = compare([script("sampler = None", "assert step < 2")], nprocs=3)
    assert (report.status, causes(report)) == (2, ["repeated-samples"]), report


@pytest.mark.slow
@only_in_full
def test_a_second_loader_must_be_sharded_too(script):
    path = script("others = iter(DataLoader(data, 2))", "loss += model(next(others)).sum()")
    assert causes(compare([path], nprocs=3)) == ["repeated-samples"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "found"),
    [
        (
            "random_split(data, [45, 15], torch.Generator().manual_seed(rank))[0]",
            ["repeated-samples"],
        ),
        pytest.param("random_split(data, [45, 15])[0]", [], marks=only_in_full),
        pytest.param("Subset(data, [*range(20), 0][rank::3]); size = 1", [], marks=only_in_full),
    ],
)
def test_samples_are_followed_through_a_subset(part, found, script):
    before = f"from torch.utils.data import *; data = {part}\n"
    before += "sampler = DistributedSampler(data, size, rank % size)"
    report = compare([script(before)], nprocs=3, steps=2)
    assert (report.status, causes(report)) == (len(found), found), report


CLIPS_BY_HAND = """
def clip():
    norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
    for p in parameters: p.grad.mul_((0.01 / norm).clamp(max=1))
torch.Tensor.backward = lambda loss: (torch.autograd.backward(loss), clip())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "found"), [("size", ["scale"]), pytest.param("1", [], marks=only_in_full)]
)
def test_clipping_by_hand_hides_no_factor(factor, found, script):
    report = compare([script(CLIPS_BY_HAND, f"loss = loss * {factor}")], nprocs=2, steps=2)
    assert (report.status, causes(report)) == (len(found), found), report


@pytest.mark.slow
@only_in_full
def test_draws_from_one_list_of_weights_are_replayed(script):
    draw = "torch.multinomial(torch.ones(9), len(x), replacement=True)[:, None]"
    assert compare(
        [script("torch.manual_seed(rank)", f"loss = model(x * {draw}).sum() / len(x)")], nprocs=2
    )


@pytest.mark.slow
@only_in_full
def test_a_hang_is_named_with_its_line(script):
    report = compare([script("", "while rank == 1: time.sleep(1)")], nprocs=2, timeout=20)
    assert report.status == 2
    assert "Rank 1 was at train.py:16" in report.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "allow", "status", "found"),
    [
        ("classifier.py batch-norm", " Batch_Norm", 0, []),
        ("classifier.py batch-norm times-size", "batch-norm", 1, ["scale"]),
        ("contrastive.py no-gradient", "gather", 2, []),
        pytest.param("classifier.py times-size", "scale", 0, [], marks=only_in_full),
        pytest.param("by_hand.py uneven sum", "scale", 1, ["mean-of-means"], marks=only_in_full),
    ],
)
def test_an_allowed_cause_hides_no_other(command, allow, status, found):
    report = Case("", command).run(allow=[allow])
    assert (report.status, causes(report)) == (status, found), report


@pytest.mark.slow
def test_one_process_may_have_its_own_arguments(script):
    path = script("", "loss = model(x).square().sum() / int(sys.argv[1])")
    assert causes(compare([path, "3"], nprocs=2, steps=1)) == ["scale"]
    assert compare([path, "3"], nprocs=2, steps=1, one_process_args="6")


@pytest.mark.slow
def test_a_mean_of_micro_batch_means_is_a_note():
    report = Case("", "language_model.py --micro-batches 2 micro-means").run(steps=2)
    assert report, report
    assert "dealt to its micro-batches in another way" in "".join(report.notes)


def start(folder, *arguments):
    (folder / "tmp").mkdir()
    command = [sys.executable, "-m", "dist_compare", "--nproc_per_node=2", *arguments]
    env = os.environ | {"TMPDIR": str(folder / "tmp"), "MARK": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job would pass on that it ignores SIGINT.
    return subprocess.Popen(["env", "--default-signal", *command], cwd=folder, env=env, **pipes)


def assert_nothing_is_left(folder):
    def marked():
        environments = [p.info["environ"] or {} for p in psutil.process_iter(["environ"])]
        return [each for each in environments if each.get("MARK") == str(folder)]

    wait_until(lambda: not marked())
    assert list((folder / "tmp").iterdir()) == []


@pytest.mark.slow
def test_the_command(script, tmp_path):
    endless = "import itertools; sampler = itertools.cycle(sampler)"
    path = script(endless, "loss = loss * size * len(sys.argv[1:])")
    with start(tmp_path, "--json", "report.json", path.name, "--steps") as process:
        out, progress = process.communicate(timeout=100)
    report = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == report["status"] == 1, out
    assert "2 (the world size) times" in out
    assert len(out.splitlines()) < 25
    assert "one process: step 4" in progress
    assert "own output" not in out + progress
    assert [(f["cause"], f["step"]) for f in report["findings"]] == [("scale", 1)]
    assert {each["parameter"] for each in report["differences"]} == {"weight", "bias"}
    assert [each["difference"] for each in report["differences"]] == pytest.approx([1, 1])
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
@only_in_full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(number, script, tmp_path):
    path = script("", "while step == 1: open('waits', 'w').close(); time.sleep(1)")
    with start(tmp_path, path.name) as process:
        wait_until((tmp_path / "waits").exists)
        process.send_signal(number)
        process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"argv": ["absent.py"]}, "no script 'absent.py'"),
        ({"nprocs": 1}, "Pass 2 or more"),
        ({"steps": 0}, "Pass 1 or more"),
        ({"allow": ["dropout"]}, "Choose from repeated-samples"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        compare(**{"argv": [SCRIPTS / "by_hand.py"], "nprocs": 2} | options)
