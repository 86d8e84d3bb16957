"""`cached_backward` on one process: nestings, what it repeats, its memory and its refusals."""

import copy
import functools
import itertools
import random
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dist_autograd as da
from dist_autograd._cached import modules
from in_memory import in_memory


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), *middle, nn.Tanh(), nn.Linear(6, 4)).double()


def rows(count=7):
    return torch.arange(3.0 * count).view(count, 3).sin().double()


def coupled(z):
    """A loss that is no sum over rows."""
    return (z @ z.T).logsumexp(1).mean()


def take_gradients(tensors):
    gradients = [x.grad for x in tensors]
    for x in tensors:
        x.grad = None
    return gradients


def compare(encoder, make_inputs, loss_fn, tensors):
    tensors = list(tensors)
    expected = loss_fn(encoder(make_inputs()))
    expected.backward()
    gradients = take_gradients(tensors)
    for chunk_size in (1, 3, 100):
        got = da.cached_backward(encoder, make_inputs(), loss_fn, chunk_size=chunk_size)
        assert not got.requires_grad
        assert_close([got, take_gradients(tensors)], [expected, gradients], rtol=1e-12, atol=1e-12)


class Output(NamedTuple):
    features: dict
    lengths: torch.Tensor
    scale: torch.Tensor
    name: str


def test_nested_inputs_and_outputs():
    model, unused, x = mlp(), nn.Linear(3, 1).double(), rows()
    log_scale, gain = (torch.tensor(v).double().requires_grad_() for v in (0.3, 1.5))

    def inputs():
        text = ["a" * length for length in range(7)]
        return {"x": (x.clone(), x.numpy().copy()), "text": text, "gain": gain, "size": (2, 9)}

    def encoder(batch):
        lengths = torch.tensor([len(text) for text in batch.pop("text")])
        both = batch["x"][0].mul_(2) + torch.from_numpy(batch["x"][1]).add_(batch["size"][1])
        features = {"z": model(both * batch["gain"]), "unused": unused(both), "none": None}
        return Output(features, lengths, log_scale.exp(), "first")

    def loss_fn(output):
        assert (output.lengths.tolist(), output.name) == (list(range(7)), "first")
        return coupled(output.features["z"].mul_(output.lengths[:, None]) * output.scale)

    compare(encoder, inputs, loss_fn, [*model.parameters(), *unused.parameters(), log_scale, gain])


def test_inputs_with_a_graph_that_the_loss_shares():
    model, x, hidden = mlp(), rows().requires_grad_(), []

    def inputs():
        hidden[:] = [x.exp()]
        return [hidden[0], hidden[0]]

    def encoder(pair):
        return checkpoint(model, pair[0] * pair[1], use_reentrant=True)

    compare(encoder, inputs, lambda z: coupled(z) * hidden[0].mean(), [x, *model.parameters()])


@pytest.mark.slow
def test_the_containers_of_transformers():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    model = mlp()
    compare(
        lambda batch: BaseModelOutput(model(batch.x), hidden_states=(model[0](batch["x"]),)),
        lambda: BatchEncoding({"x": rows()}),
        lambda output: coupled(output.last_hidden_state) * coupled(output[1][0]),
        model.parameters(),
    )
    with pytest.raises(da.ArgumentError, match="plain dict"):
        da.cached_backward(model, BatchEncoding({"x": [[1], [2]]}), coupled, chunk_size=1)


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(2)

    def forward(self, x):
        shift = np.random.rand() + torch.rand((), generator=self.generator)
        return nn.functional.dropout(x) * (1 + random.random()) + shift


@pytest.mark.parametrize("autocast", [False, True])
def test_it_repeats_random_numbers_buffers_and_autocast(autocast, caplog):
    layers = Noise(), nn.BatchNorm1d(6), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    first, x, results = mlp(*layers).float(), rows(8).float(), []
    modules._warn_once.cache_clear()
    for cached in (False, True):
        model = copy.deepcopy(first)
        buffers = list(model.buffers())
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)

        def loss_fn(a, b, model=model):
            assert a.dtype == (torch.bfloat16 if autocast else torch.float32)
            model[2].num_batches_tracked += 10  # as a queue or a centre is updated
            return coupled(Noise()(torch.cat([a, b]))).float()

        # With its cache, autocast would add up the chunks' gradients in bfloat16.
        with torch.autocast("cpu", torch.bfloat16, autocast, cache_enabled=cached):
            if cached:
                loss = da.cached_backward([model] * 2, [x, -x], loss_fn, chunk_size=[3, 4])
            else:
                chunks = x.split(3), (-x).split(4)
                loss = loss_fn(*[torch.cat([model(c) for c in each]) for each in chunks])
        if not cached:
            loss.backward()
        assert all(old is new for old, new in zip(buffers, model.buffers(), strict=True))
        results.append([loss, take_gradients(list(model.parameters())), buffers, model[1](x)])
    assert_close(*results)
    assert model[2].num_batches_tracked == 15
    assert caplog.text.count("batch norm normalises each chunk separately") == 1


def test_a_grad_scaler_and_a_frozen_encoder():
    model, frozen, x, calls = mlp().float(), mlp().float().requires_grad_(False), rows().float(), []
    coupled(model(x) * frozen(x)).backward()
    expected = take_gradients(list(model.parameters()))
    frozen.register_forward_hook(lambda *_: calls.append(1))
    scaler = torch.amp.GradScaler("cpu")
    da.cached_backward(
        (model, frozen), (x, x), lambda a, b: scaler.scale(coupled(a * b)), chunk_size=4
    )
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_close([p.grad for p in model.parameters()], expected)
    assert len(calls) == 2


def test_only_one_chunk_has_activations():
    model, alive, counts = mlp(), weakref.WeakSet(), []

    def encoder(x):
        counts.append(len(alive))
        hidden = model(x).exp()  # it saves its result, and the output is a view of that
        alive.add(hidden)
        return hidden[:, :2]

    da.cached_backward(encoder, rows(), coupled, chunk_size=2)
    assert counts == [0] * 8


GLOBAL_MODEL = nn.Identity()


def test_it_finds_the_modules_that_a_function_refers_to():
    model = nn.Identity()

    class Trainer:
        def __init__(self):
            self.parts = types.SimpleNamespace(towers={"text": model})

        def __call__(self, x):
            return self.parts.towers["text"](x)

    def helper(x, module):
        return module(x)

    for encoder in [
        model.forward,
        lambda x: model(x),
        lambda x, m=model: m(x),
        functools.partial(helper, module=model),
        torch.no_grad()(lambda x: model(x)),
        [Trainer().__call__],
    ]:
        assert modules.modules_of([encoder], None) == [[model]]
    assert modules.modules_of([lambda xs: [GLOBAL_MODEL(x) for x in xs]], None) == [[GLOBAL_MODEL]]


def test_errors_on_one_rank_or_on_all():
    x, weight = rows(), torch.ones((), requires_grad=True)
    good = {"encoder": weight.mul, "inputs": x, "loss_fn": coupled, "chunk_size": 3}
    counter = itertools.count()
    bad = [
        ({"chunk_size": 0}, "positive integer"),
        ({"chunk_size": 2.0}, "positive integer"),
        ({"chunk_size": [1, 2]}, "one item for each"),
        ({"encoder": [weight.mul] * 7}, "one item for each"),
        ({"encoder": None}, "Pass a module"),
        ({"encoder": nn.LazyLinear(2)}, "Call the encoder once"),
        ({"inputs": (x, x[:2])}, "2 or 7 rows"),
        ({"inputs": "text"}, "no dim of rows"),
        ({"encoder": lambda x: x[:1]}, r"shape \[1, 3\] where \[3, 3\] is due"),
        ({"encoder": lambda x: x[:, : len(x)]}, r"shape \[1, 1\] where \[1, 3\] is due"),
        ({"encoder": lambda x: (x, x.mean())}, r"output\[1\] has no rows, and differs"),
        ({"encoder": lambda x: [x] * len(x)}, "the same nesting"),
        ({"encoder": lambda x: weight * x + next(counter)}, "encoded again"),
        ({"loss_fn": torch.sin}, "one element"),
        ({"loss_fn": 1.0}, "Pass a function"),
    ]

    def body(group):
        def call(changes):
            return da.cached_backward(**good | changes, group=group)

        for changes, message in bad:
            with pytest.raises(da.ArgumentError, match=message):
                call(changes)
        raising = [({name: lambda _: 1 / 0}, "ZeroDivision") for name in ("encoder", "loss_fn")]
        for changes, message in bad + raising:
            with pytest.raises(da.MismatchError, match=message):
                call(changes if group.rank() == 1 else {})
        with torch.no_grad(), pytest.raises(da.ArgumentError, match="outside no_grad"):
            call({})
        assert call({}) == coupled(x)

    in_memory(3, body)


@pytest.mark.parametrize("share", [0.02, 0.5])
def test_an_output_that_changes_is_refused_under_autocast_too(share):
    layer, rng = nn.Linear(8, 8), np.random.default_rng(0)

    def encoder(x):
        return x + share * layer(x) * torch.from_numpy(rng.random((len(x), 8)) > 0.2)

    with torch.autocast("cpu"), pytest.raises(da.ArgumentError, match="changed when its chunk"):
        da.cached_backward(encoder, torch.randn(32, 8), torch.sum, chunk_size=16)


def test_an_output_that_only_rounds_in_another_way_from_now_on_is_accepted():
    layer, calls = nn.Linear(8, 8), []

    def encoder(x):
        calls.append(None)
        return layer(x) * (1 if len(calls) == 1 else 1.01)

    with torch.autocast("cpu"):
        da.cached_backward(encoder, torch.ones(4, 8), torch.sum, chunk_size=4)
    assert_close(layer.bias.grad, torch.full((8,), 4.0), rtol=0.02, atol=0)
