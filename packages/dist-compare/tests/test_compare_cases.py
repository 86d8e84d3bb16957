"""The benchmark's scripts. A few of them run by default, and the rest in the full run."""

from importlib.util import find_spec

import pytest
from compare_cases import FAULTS, RIGHT, Case

from full_run import only_in_full
from meshes import needs_fsdp2
from routes import gpu_marks

BY_DEFAULT = {
    "no seed, augmentation, persistent workers",
    "a GAN with two optimizers",
    "dp x tp",
    "Accelerate",
    "the same under FSDP2, clipped",
    "the loss times the world size, behind clipping",
    "DDP bypassed",
    "a stream that is not sharded by rank",
    "no set_epoch",
}
ON_EACH_TORCH = {"no seed, augmentation, persistent workers", "the same under FSDP2, clipped"}
pytestmark = pytest.mark.slow


def marks(case):
    if case.what not in BY_DEFAULT:
        yield only_in_full
    if case.what in ON_EACH_TORCH:
        yield pytest.mark.versions
    if {"fsdp2", "hsdp", "tp"} & {*case.command.split()}:
        yield needs_fsdp2


def judge(case):
    trainers = "accelerate", "lightning", "transformers"
    if "with_trainers" in case.command and not all(map(find_spec, trainers)):
        pytest.skip("needs the trainers")
    report = case.run()
    causes = [each.cause for each in report.findings]
    status = 1 if case.cause else 2 if "numpy-noise" in case.command else 0
    assert (report.status, causes) == (status, [case.cause] * bool(case.cause)), report


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.what, marks=[*marks(case)]) for case in RIGHT + FAULTS]
)
def test_the_verdict_and_the_cause(case):
    judge(case)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.what, marks=gpu_marks(3))
        for case in [
            Case("DDP under autocast", "classifier.py cuda bfloat16 clip"),
            Case("FSDP2", "language_model.py --layout fsdp2 --device cuda no-size", "scale"),
        ]
    ],
)
def test_on_gpus(case):
    judge(case)
