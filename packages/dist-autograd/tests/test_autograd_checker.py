"""The checker passes right losses, and names the fault in wrong ones."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
from dist_autograd.compat import FullGatherLayer
from dist_autograd.testing import assert_same_as_one_process
from routes import on_ranks, place


def problem(rows):
    torch.manual_seed(place()[0])  # so the ranks' parameters differ, as they do before DDP
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(rows, 3)


def spread(features):
    return features.var(0).sum()  # its gradient by the last bias is zero, up to noise


def right(model, batch):
    return spread(da.all_gather(model(batch)))


def averaging(model, batch):
    return spread(FullGatherLayer.apply(model(batch)).flatten(0, 1))


def detached(model, batch):
    return spread(dc.all_gather(model(batch).detach()))


def detached_columns(model, batch):
    features = model(batch)
    return (features @ dc.all_gather(features.detach()).T).logsumexp(1).mean()


def mean_of_means(model, batch):
    return model(batch).square().mean()


@on_ranks(1, 3)
def test_right_losses_pass_and_the_model_is_untouched():
    model, batch = problem(2 + place()[0])
    model.append(nn.BatchNorm1d(2).eval())
    model[0].weight.grad = marker = torch.ones(4, 3)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert_same_as_one_process(model, right, batch)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [p.grad for p in model.parameters()] == [marker] + [None] * 5
    assert torch.equal(torch.get_rng_state(), random_state)

    def weighted(model, batch):
        local = mean_of_means(model, batch["x"]) * batch["scale"]
        return da.all_reduce(local, "mean", weight=len(batch["x"]))

    ddp = DistributedDataParallel(model)
    assert_same_as_one_process(ddp, weighted, {"x": batch, "scale": 2.0})


@on_ranks(3)
def test_wrong_losses_are_named():
    rank, _ = place()
    for loss_fn, reference, rows, message in [
        (averaging, None, 4, r"(?s)0\.weight +factor 0\.3333\n.*backward averages"),
        (detached, right, 4, r"(?s)factor -?0\n.*a detached gather"),
        (
            detached_columns,
            lambda model, batch: (model(batch) @ model(batch).T).logsumexp(1).mean(),
            4,
            r"(?s)another direction.*a detached gather",
        ),
        (mean_of_means, None, 1 + 3 * rank, r"(?s)factor.*mean of ragged means.*1 to 7 rows"),
        (lambda *x: da.all_reduce(mean_of_means(*x)), None, 4, r"(?s)factor 3\n.*3 times"),
        (lambda model, batch: spread(model(batch)), None, 4, "only local rows"),
    ]:
        model, batch = problem(rows)
        with pytest.raises(AssertionError, match=message):
            assert_same_as_one_process(model, loss_fn, batch, reference=reference)
    with pytest.raises(AssertionError, match="detached"):
        assert_same_as_one_process(model, detached, batch)
