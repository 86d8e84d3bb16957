"""The checker passes each correct loss, and names each planted fault and no other."""

import random

import pytest
import torch
from checker_cases import (
    ALL,
    CORRECT,
    EMPTY,
    FAULTS,
    RAGGED,
    Model,
    make_batch,
    named,
    off_by,
    views,
)

import dist_collectives as dc
from dist_autograd import losses
from dist_autograd.testing import assert_same_as_one_process
from full_run import FULL
from routes import on_ranks, place

ROUTES = ["shm", "cuda_nccl"]
TABLE_ROUTES = ROUTES if FULL else ROUTES[:1]

pytestmark = pytest.mark.timeout(480)  # a whole table takes over a minute on simulated GPUs


def report_on(loss_fn, lengths, dtype=torch.float64, **options):
    torch.manual_seed(place()[0])
    random.seed(place()[0])
    report = ""
    try:
        assert_same_as_one_process(Model(dtype), loss_fn, make_batch(lengths, dtype), **options)
    except AssertionError as error:
        report = str(error)
    assert set(dc.all_gather_object(report)) == {report}
    return report


@pytest.mark.slow
@pytest.mark.parametrize("lengths", ALL, ids=["ragged", "equal", "empty"])
@on_ranks(3, routes=TABLE_ROUTES)
def test_correct_losses_pass_and_each_fault_is_named_and_no_other(lengths):
    wrong = []
    for name, loss_fn in CORRECT.items():
        if report := report_on(loss_fn, lengths):
            wrong.append(f"{name}: {report}")
    for name, (loss_fn, cause, layouts) in FAULTS.items():
        if lengths in layouts and named(report := report_on(loss_fn, lengths)) != {cause}:
            wrong.append(f"{name}: {report or 'it passed'}")
    assert not wrong, "\n\n".join(wrong)


def autocast(dtype):
    return torch.autocast(torch.empty(0).device.type, dtype)


def clip_in(dtype):
    return lambda m, b: losses.clip_loss(*views(m, b), 5 * m.scale, dtype=dtype)


@pytest.mark.slow
@on_ranks(3, routes=TABLE_ROUTES)
def test_the_tolerance_follows_the_precision():
    correct = ["clip", "siglip", "info_nce", "barlow twins", "dino", "moco"]
    faults = ["batch norm in clip", "no offset", "vicreg, no gather", "info_nce, plain mean"]
    faults += ["info_nce, local gradient", "dino, own centre", "dropout"]
    for dtype in (torch.bfloat16, torch.float16):
        assert not report_on(clip_in(dtype), RAGGED, torch.float32)
        with autocast(dtype):
            for name in correct:
                assert not report_on(CORRECT[name], RAGGED, torch.float32), name
        assert not report_on(autocast(dtype)(CORRECT["clip"]), EMPTY, torch.float32)
    assert not report_on(CORRECT["clip"], RAGGED, torch.bfloat16)
    for name in faults:
        loss_fn, cause, _ = FAULTS[name]
        report = report_on(autocast(torch.bfloat16)(loss_fn), RAGGED, torch.float32)
        assert named(report) == {cause}, (name, report)
        assert "0.05, for bfloat16" in report

    def with_a_metric(model, batch):
        return off_by(1e-5)(model, batch) + 0 * batch["a"].bfloat16().sum()

    with autocast(torch.bfloat16):  # which leaves float64 alone
        assert "1e-06, for float64" in report_on(with_a_metric, RAGGED)
    assert "0.001, for float32" in report_on(off_by(3e-3), RAGGED, torch.float32)
    assert not report_on(off_by(3e-3), RAGGED, rtol=1e-2)


@on_ranks(3, routes=ROUTES)
def test_tf32_counts_only_on_a_gpu(route):
    torch.backends.cuda.matmul.allow_tf32 = True
    assert bool(report_on(off_by(3e-3), RAGGED, torch.float32)) == (route == "shm")
    assert report_on(off_by(3e-3), RAGGED)
