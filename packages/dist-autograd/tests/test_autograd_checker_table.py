"""The checker passes each correct loss, and names each planted fault and no other."""

import random

import torch
from checker_cases import ALL, CORRECT, FAULTS, Model, make_batch, named

import dist_collectives as dc
from dist_autograd.testing import assert_same_as_one_process
from routes import on_ranks, place

ROUTES = ["shm", "cuda_nccl"]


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


@on_ranks(3, routes=ROUTES)
def test_correct_losses_pass():
    reports = {(name, rows): report_on(CORRECT[name], rows) for name in CORRECT for rows in ALL}
    assert not {case: report for case, report in reports.items() if report}


@on_ranks(3, routes=ROUTES)
def test_each_fault_is_named_and_no_other():
    wrong = []
    for name, (loss_fn, cause, layouts) in FAULTS.items():
        for lengths in layouts:
            report = report_on(loss_fn, lengths)
            if named(report) != {cause}:
                wrong.append(f"{name} on {lengths}: {report or 'it passed'}")
    assert not wrong, "\n\n".join(wrong)
