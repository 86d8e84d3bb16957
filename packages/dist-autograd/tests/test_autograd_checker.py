"""The checker passes right losses, and names the fault in wrong ones."""

import contextlib
import copy
import dataclasses
import random
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checker_cases import RAGGED, Model, make_batch, named, regression, true_mean, vicreg
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
import dist_world
from dist_autograd.compat import FullGatherLayer
from dist_autograd.testing import assert_same_as_one_process
from meshes import needs_fsdp2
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


@pytest.mark.versions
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


@on_ranks(3, routes=["shm"])
def test_a_number_that_every_rank_draws_alike_is_not_the_cause():
    model, batch = problem(1 + 3 * place()[0])
    torch.manual_seed(0), random.seed(0)
    with mock.patch.dict(sys.modules, {"numpy.random": None}):
        report = report_on(model, lambda *x: mean_of_means(*x) * torch.rand(()), batch)
    assert "mean of ragged means" in report


ROUTES = ["shm", "cuda_nccl"]


def report_on(*args, **options):
    with pytest.raises(AssertionError) as caught:
        assert_same_as_one_process(*args, **options)
    return str(caught.value)


def meddle(model, batch):
    """Change everything that a loss can reach."""
    loss = regression(model, batch)
    model.centre = model.centre[:2] + dist_world.get_rank()
    model.queue.add_(model.scale)  # which gives the buffer a graph
    model.seen.data = model.seen + 1
    model.words.weight.data.mul_(2)
    model.words.requires_grad_(False)
    model.register_buffer("late", torch.ones(1))
    model.calls += 1
    model.history["losses"].append(loss)
    model.plain.zero_()
    model.eval()
    batch["a"].data.zero_()
    del batch["mask"]
    torch.rand(1), torch.rand(1, generator=model.generator), random.random()
    return loss


@pytest.mark.versions
@on_ranks(3, routes=ROUTES)
def test_everything_is_left_as_it_was():
    rank, _ = place()
    torch.manual_seed(rank)
    model, batch = Model(), make_batch(RAGGED)
    model.calls, model.history, model.plain = 0, {"losses": []}, torch.ones(2)
    model.generator = torch.Generator()
    model.drop.eval()
    model.scale.grad = torch.ones_like(model.scale)

    def state():
        tensors = model.state_dict(keep_vars=True)
        values = [{name: x.detach() for name, x in tensors.items()}, batch, model.plain]
        values += [model.scale.grad, torch.get_rng_state(), model.generator.get_state()]
        facts = [(id(x), x.data_ptr(), x.requires_grad, id(x.grad)) for x in tensors.values()]
        facts += [[module.training for module in model.modules()], list(vars(model))]
        return copy.deepcopy((values, [*facts, model.calls, model.history, random.getstate()]))

    def meddle_and_raise(model, batch):
        raise KeyError(len(meddle(model, batch).shape))

    def meddle_alike(model, batch):
        loss = meddle(model, batch)
        model.centre.zero_()
        return loss

    values, facts = state()
    assert_same_as_one_process(model, meddle_alike, batch)
    assert "centre  on ranks 1, 2\n" in report_on(model, meddle, batch)
    with pytest.raises(KeyError):
        assert_same_as_one_process(model, meddle_and_raise, batch)
    assert_close(state()[0], values, rtol=0, atol=0)
    assert state()[1] == facts


@pytest.mark.versions
@on_ranks(3, routes=ROUTES)
def test_ddp_trains_as_if_there_had_been_no_check(route):
    def train(check, **options):
        model, batch = problem(2 + place()[0])
        model.insert(1, nn.BatchNorm1d(4))
        ddp = DistributedDataParallel(model, **options)
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
        for _ in range(3):
            if check:
                assert named(report_on(ddp, right, batch)) == {"batch norm"}
            optimizer.zero_grad(set_to_none=False)
            right(ddp, batch).backward()
            optimizer.step()
        return model.state_dict()

    options = ["gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
    for option in options if route == "shm" else options[:1]:  # simulated GPUs cannot pin memory
        assert_close(train(True, **{option: True}), train(False, **{option: True}))


@on_ranks(3, routes=ROUTES)
def test_an_error_on_some_ranks_reaches_all():
    rank, _ = place()
    model, batch = problem(2 + rank)

    def fail(*_):
        if rank == 1:
            raise OSError("no disk")

    def in_backward(model, batch):
        loss = right(model, batch)
        loss.register_hook(fail)
        return loss

    for loss_fn, reference in [
        (lambda *x: fail() or right(*x), right),
        (lambda *x: (right(*x), fail())[0], right),
        (in_backward, right),
        (right, lambda *x: fail() or right(*x)),
    ]:
        with pytest.raises(dc.MismatchError, match=r"on rank 1 of the group:\n  OSError: no disk"):
            assert_same_as_one_process(model, loss_fn, batch, reference=reference)

    runs = []

    def only_twice(model, batch):  # so every experiment fails
        runs.append(None)
        if len(runs) > 2:
            fail()
        return spread(da.all_gather(model(batch), grad="local") * 2) + len(batch)

    assert named(report_on(model, only_twice, batch)) == {"unknown"}
    with pytest.raises(dc.ArgumentError, match="not a single number"):
        assert_same_as_one_process(model, lambda model, batch: model(batch), batch)
    assert dc.all_reduce(rank) == 3


@on_ranks(3, routes=ROUTES)
def test_what_cannot_be_compared_is_refused():
    rank, _ = place()
    model, batch = problem(2 + rank)

    def raw(model, batch):
        count = torch.tensor(len(batch))
        dist.all_reduce(count)
        return model(batch).square().sum() / (2 * count) * dist.get_world_size()

    with pytest.raises(dc.ArgumentError, match="Pass reference="):
        assert_same_as_one_process(model, raw, batch)
    assert_same_as_one_process(model, raw, batch, reference=mean_of_means)
    for factor, words in [(0, "is zero even"), (torch.nan, "is not finite even")]:
        report = report_on(model, lambda *x, factor=factor: right(*x) * factor, batch)
        assert words in report
        assert not named(report)

    def normalised(model, batch):
        rows = da.all_gather(model(batch))
        return nn.functional.batch_norm(rows, None, None, training=True)[0, 0]

    report = report_on(model, lambda *x: normalised(*x) * torch.nan, batch, reference=normalised)
    assert re.search(r"0\.weight +not finite", report)
    assert named(report) == {"unknown"}
    assert named(report_on(model, lambda *x: right(*x) * (1 + rank), batch)) == {"outside"}
    scaled = report_on(model, lambda model, x: right(model, x[0]) * x[1], (batch, 1.0 + rank))
    assert "uses batch[1], which differs" in scaled
    for bad, options, words in [
        ({"x": batch, "task": f"task {rank}"}, {}, r"batch\['task'\] is text that differs"),
        ({"x": batch}, {"pad": {"y": 1}}, "pad names 'y'"),
        (batch, {"dim": 2}, "has no dim 2"),
    ]:
        with pytest.raises(dc.ArgumentError, match=words):
            assert_same_as_one_process(model, right, bad, **options)


@dataclasses.dataclass(frozen=True)
class Record:
    texts: tuple
    extra: dict


@on_ranks(3, routes=ROUTES)
def test_one_process_gets_the_joined_batch():
    rank, _ = place()
    model = nn.Linear(1, 1)

    def joined(batch, **options):
        seen = []

        def loss_fn(model, batch):
            seen.append(batch)
            return model.bias.sum()

        assert_same_as_one_process(model, loss_fn, batch, **options)
        return seen[1]

    for texts in ([["a", "b"], [], ["c"]], [["a"], ["b"], ["c"]], [["a"]] * 3):
        own, whole = texts[rank], [text for part in texts for text in part]
        extra = {"task": "qa", "classes": ["x", "y", "z", "w"], "size": [8, 8], "none": None}
        batch = Record(tuple(own), {**extra, "rows": torch.full((len(own),), rank)})
        found = joined(batch)
        assert len(found.extra.pop("rows")) == 3
        assert found == Record(tuple(whole), extra)
    assert [len(x) for x in joined((torch.ones(4), torch.ones(rank)))] == [4, 3]
    assert joined(([str(rank)], [[rank] * rank])) == (["0", "1", "2"], [[], [1], [2, 2]])
    images = joined([torch.ones(1 + rank)] * rank)
    assert [(len(x), x.device) for x in images] == [(n, model.bias.device) for n in (2, 3, 3)]

    ids = torch.full((1, 1 + rank), 5)
    batch = {"ids": ids, "labels": ids.index_fill(1, torch.tensor(0), -100)}
    found = joined(batch)
    assert found["ids"].tolist() == [[5, 0, 0], [5, 5, 0], [5, 5, 5]]
    assert found["labels"][1].tolist() == [-100, 5, -100]
    assert joined(batch, pad={"ids": 1})["ids"][0].tolist() == [5, 1, 1]
    found = joined({"ids": ids.T, "y": torch.tensor([rank])}, dim=1, pad=9)
    assert found["ids"].tolist() == [[5, 5, 5], [9, 5, 5], [9, 9, 5]]
    assert found["y"].tolist() == [0, 1, 2]
    found = joined({"ids": ids, "other": ids}, dim={"ids": -1})
    assert (found["ids"].shape, found["other"].shape) == ((1, 6), (3, 3))


@on_ranks(3, routes=ROUTES)
def test_time_major_batches_and_compiled_models():
    torch.manual_seed(place()[0])
    model, batch = Model(), make_batch(RAGGED)
    steps = {"tokens": batch["tokens"].T, "mask": batch["mask"].T}

    def terms(model, batch):
        return model.words(batch["tokens"]).square().sum(2)[batch["mask"]]

    assert_same_as_one_process(model, lambda *x: true_mean(terms(*x)), steps, dim=1)
    assert named(report_on(model, lambda *x: terms(*x).mean(), steps, dim=1)) == {"ragged"}
    compiled = torch.compile(nn.Sequential(model, model.norm), backend="eager", fullgraph=True)
    assert named(report_on(compiled, vicreg(da.all_gather), batch)) == {"batch norm"}


@on_ranks(3, routes=ROUTES)
def test_it_says_when_it_cannot_judge():
    model, batch = problem(3)
    assert "cannot judge this batch" in report_on(model, mean_of_means, dc.broadcast(batch))


@pytest.mark.versions
@needs_fsdp2
@on_ranks(3, routes=["shm"])
def test_it_cannot_judge_a_sharded_model():
    from torch.distributed.fsdp import fully_shard

    model, batch = problem(3)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (3,)))
    assert "cannot judge a sharded model" in report_on(model, right, batch)


@pytest.mark.versions
@on_ranks(3, routes=ROUTES)
def test_a_parameter_that_ddp_does_not_know_of():
    model, batch = problem(2 + place()[0])
    model[0].bias.requires_grad_(False)
    ddp = DistributedDataParallel(model)
    model.scale = nn.Parameter(torch.tensor(2.0))
    assert_same_as_one_process(ddp, lambda m, x: right(m, x) * model.scale, batch)  # equal on all
    model[0].bias.requires_grad_(True)
    model.append(nn.Linear(2, 2, bias=False))
    report = report_on(ddp, right, batch)
    assert "does not average the gradients of module.0.bias, module.3.weight," in report


class Tagger(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(50, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 50))


def token_losses(model, tokens):
    return nn.functional.cross_entropy(model(tokens[:, 0]).float(), tokens[:, 1], reduction="none")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["autocast", "autocast inside", "parameters"])
@on_ranks(3, routes=["shm"])
def test_bfloat16_hides_no_mean_of_token_means(how):
    rank, _ = place()
    model = Tagger().to(torch.bfloat16 if how == "parameters" else torch.float32)
    autocast = torch.autocast("cpu", enabled=how != "parameters")
    wrap = autocast if how == "autocast inside" else lambda function: function
    for counts in ([44, 51, 47], [48, 50, 49], [100, 103, 102], [48, 48, 48]):
        torch.manual_seed(counts[0] + rank)
        tokens = torch.randint(50, (counts[rank], 2))
        with autocast if how == "autocast" else contextlib.nullcontext():
            assert_same_as_one_process(model, wrap(lambda *x: true_mean(token_losses(*x))), tokens)
            if len(set(counts)) > 1:
                report = report_on(model, wrap(lambda *x: token_losses(*x).mean()), tokens)
                assert named(report) == {"ragged"}, report


@pytest.mark.parametrize("shape", [(1, -1), (-1,)])
@on_ranks(3, routes=["shm"])
def test_one_unpadded_sequence_on_each_rank(shape):
    def loss_fn(model, tokens):
        logits = model(tokens[..., :-1]).flatten(0, -2)
        return true_mean(
            nn.functional.cross_entropy(logits, tokens[..., 1:].flatten(), reduction="none")
        )

    model = Tagger()
    tokens = torch.randint(1, 50, (3, 6))[place()[0], : [3, 6, 4][place()[0]]].view(shape)
    report = report_on(model, loss_fn, tokens)
    assert ("factor" in report) == (len(shape) == 1), report
    assert "pad=" in report

    def with_labels(model, batch):
        logits, labels = model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten()
        total = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return da.global_mean(total, (labels != -100).sum())

    batch = {"tokens": tokens.view(1, -1), "labels": tokens.view(1, -1).flip(1)}
    assert 'pad={"labels": -100}' in report_on(model, with_labels, batch)
    assert_same_as_one_process(model, with_labels, batch, pad={"labels": -100})
