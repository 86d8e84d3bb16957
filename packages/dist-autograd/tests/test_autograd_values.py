"""Gradients through the values that real programs pass."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

import dist_autograd as da
import dist_collectives as dc
from in_memory import in_memory
from routes import on_ranks, place


@dataclasses.dataclass
class Features:
    z: torch.Tensor

    def __post_init__(self):
        self.energy = self.z.square().sum()


def test_text_and_derived_attributes_beside_tensors_with_gradients():
    def body(group):
        rank = group.rank()
        z = torch.full((rank + 1,), 1.0 + rank, requires_grad=True)
        x = {"a task": "q" * rank, "features": Features(z), "n": [0, 2.5, True][rank]}
        got = da.all_gather(x, group=group)
        assert (got["a task"], got["n"]) == (["", "q", "qq"], [0, 2.5, 1])
        assert got["features"].energy == 1 + 2 * 4 + 3 * 9
        got["features"].energy.backward()
        assert_close(z.grad, 3 * 2 * z.detach())

        z.grad = None
        got = da.broadcast(x if rank == 1 else None, group_src=1, group=group)
        assert got["a task"] == "q"
        got["features"].energy.backward()
        assert z.grad is None if rank != 1 else z.grad.tolist() == [12, 12]

    in_memory(3, body)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_tensordict_and_a_model_output():
    from tensordict import TensorDict
    from transformers.modeling_outputs import SequenceClassifierOutput

    def body(group):
        rank = group.rank()
        x = torch.ones(rank + 1, 2, requires_grad=True)
        rows = da.all_gather(TensorDict({"x": x, "id": x[:, 0].long()}, [rank + 1]), group=group)
        out = da.all_reduce(SequenceClassifierOutput(loss=x.sum()), "mean", group=group)
        assert (rows.batch_size, out.loss) == ((6,), 4)
        (rows[rank]["x"].sum() + out.loss).backward()
        return x.grad[:, 0].tolist()

    assert in_memory(3, body) == [[2], [2, 2], [1, 1, 1]]


def test_a_rank_without_a_tensor_is_refused_only_if_others_have_gradients():
    def body(group):
        rank, loss = group.rank(), torch.tensor(2.0, requires_grad=True)
        for nothing in (None, 0.0):
            assert da.all_reduce(nothing if rank else loss.detach(), group=group) == 2
            for grad in ("sum", "local"):
                with pytest.raises(dc.MismatchError):
                    da.all_reduce(nothing if rank else loss, grad=grad, group=group)
            options = {"weight": 1 - rank, "group": group}
            assert da.all_reduce(nothing if rank else loss.detach(), "mean", **options) == 2
            with pytest.raises(dc.MismatchError, match="require gradients on every rank"):
                da.all_reduce(nothing if rank else loss, "mean", **options)
        # The gradient would go to another leaf, since "a" becomes a tensor.
        x = {"a": 0 if rank else torch.tensor(1), "b": torch.ones(()), "loss": loss}
        with pytest.raises(dc.MismatchError):
            da.all_reduce(x, group=group)

    in_memory(2, body)


@on_ranks(3)
def test_means_of_large_values_and_weights():
    rank, _ = place()
    for weight, share in [
        (None, 1 / 3),
        (1e39 * (1 + 2 * rank), (1 + 2 * rank) / 9),
        (1e-60, 1 / 3),
    ]:
        x = torch.tensor([3e38, 1.0], requires_grad=True)
        mean = da.all_reduce(x, "mean", weight=weight)
        assert_close(mean, x)
        mean.backward(torch.ones(2))
        assert_close(x.grad, torch.full((2,), 3 * share))
