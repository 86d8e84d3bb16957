"""The containers of tensordict and transformers."""

import pytest
import torch
from torch.testing import assert_close

import dist_collectives as dc
from in_memory import in_memory

# Their imports warn about the torch that they find.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_a_tensorclass_holds_the_result_everywhere():
    from tensordict import tensorclass

    @tensorclass
    class Step:
        reward: torch.Tensor
        task: str
        value: torch.Tensor = None

    def body(group):
        rank = group.rank()
        mine = Step(torch.full((2,), 1.0 + rank), "walk", batch_size=[2])
        out = dc.all_reduce(mine, group=group)
        assert (type(out), out.task, out.value) == (Step, "walk", None)
        assert out.reward[0] == out[0].reward == out.clone().reward[1] == 3
        assert mine.reward[0] == 1 + rank
        assert dc.all_gather(mine[: 1 + rank], group=group)[1:].reward.tolist() == [2, 2]
        got = dc.broadcast(None if rank else mine, group=group)
        assert (type(got), got[1].reward, got[1].task) == (Step, 1, "walk")
        assert dc.all_reduce_(mine, group=group)[0].reward == 3

    in_memory(2, body)


def test_a_tensordict_gets_the_batch_size_of_the_result():
    import tensordict
    from tensordict import TensorDict

    def make(rank, rows=2):
        entries = {"obs": torch.full((rows, 2), 1.0 + rank), "next": {"n": torch.arange(rows)}}
        made = TensorDict(dict(sorted(entries.items(), reverse=bool(rank))), [rows], device="cpu")
        return made.refine_names("time").set_non_tensor("env", "maze")

    def assert_equal(got, expected):
        assert (type(got), got.batch_size) == (TensorDict, expected.batch_size)
        assert (got["env"], got.device, got.names[-1]) == ("maze", expected.device, "time")
        assert got["next"].batch_size == got.batch_size
        assert_close(got.exclude("env").to_dict(), expected.exclude("env").to_dict())

    def body(group):
        rank, equal, ragged = group.rank(), [*map(make, range(3))], [make(r, r) for r in range(3)]
        assert_equal(dc.all_gather(ragged[rank], group=group), torch.cat(ragged))
        assert_equal(
            dc.all_gather(equal[rank] if rank else None, group=group), torch.cat(equal[1:])
        )
        assert_equal(dc.all_gather(equal[rank], stack=True, group=group), torch.stack(equal))
        assert_equal(dc.ring_shift(ragged[rank], group=group), ragged[rank - 1])
        assert_equal(dc.broadcast(None if rank else equal[0], group=group), equal[0])
        assert dc.all_reduce(equal[rank], group=group)[1]["obs"].tolist() == [6, 6]
        assert dc.reduce_scatter(make(rank, 4), group=group).batch_size == ([2, 1, 1][rank],)
        index = [[2, 0], [1, 0], [3, 1]][rank]
        samples = dc.all_gather_samples(equal[rank], index, total=4, group=group)
        assert samples[:, None]["obs"][:, 0, 0].tolist() == [1, 2, 1, 3]

        with pytest.raises(dc.MismatchError, match="env='1'"):
            dc.all_gather(make(rank).set_non_tensor("env", str(rank)), group=group)
        with pytest.raises(dc.ArgumentError, match="to_tensordict"):
            dc.all_gather(tensordict.lazy_stack(equal), group=group)
        rows = torch.stack([TensorDict({"prompt": text, "n": 1}) for text in "ab"])
        with pytest.raises(dc.ArgumentError, match="objects in its rows"):
            dc.all_gather(rows, group=group)

    in_memory(3, body)


def test_a_model_output_and_a_tokenizers_batch():
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import BatchEncoding, BatchFeature, PreTrainedTokenizerFast
    from transformers.modeling_outputs import BaseModelOutput, SequenceClassifierOutput

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"a": 0, "b": 1})))
    batches = [tokenizer([word], return_tensors="pt") for word in "ab"]

    def body(group):
        rank = group.rank()
        x = torch.full((1, 2), 1.0 + rank)
        mine = SequenceClassifierOutput(loss=x.sum(), logits=x, hidden_states=(x, x))
        out = dc.all_reduce(mine, group=group)
        assert out.loss == out["loss"] == out[0] == out.to_tuple()[0] == 6
        assert (out.hidden_states[1].tolist(), out.attentions) == ([[3, 3]], None)
        out = dc.broadcast(None if rank else BaseModelOutput(x), group=group)
        assert (type(out), out.last_hidden_state.tolist()) == (BaseModelOutput, [[1, 1]])

        batch = dc.all_gather(batches[rank], group=group)
        assert (type(batch), batch.input_ids.tolist()) == (BatchEncoding, [[0], [1]])
        assert batches[rank].encodings
        assert batch.encodings is None  # they would be this rank's alone
        assert dc.broadcast(None if rank else batches[0], group=group).input_ids == 0
        assert dc.all_gather(BatchFeature({"pixels": x}), group=group).pixels.shape == (2, 2)

    in_memory(2, body)
