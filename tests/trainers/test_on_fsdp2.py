"""The three trainers with FSDP2, against one process. Only Lightning allows that on CPUs."""

from pathlib import Path

import pytest
import torch
from one_process import make_sentences, make_tagger, masked_loss, steps
from torch.utils.data import default_collate
from trainer_runs import DEADLINE, run_python

from full_run import only_in_full
from routes import gpu_marks

ALL = ["lightning", "accelerate", "transformers"]


@pytest.mark.timeout(DEADLINE + 20)
@pytest.mark.parametrize(
    ("trainers", "on_gpus"),
    [
        pytest.param(ALL[:1], False, marks=[pytest.mark.trainers, only_in_full], id="cpus"),
        pytest.param(ALL, True, marks=gpu_marks(3), id="gpus"),
    ],
)
def test_a_masked_loss_with_clipping(trainers, on_gpus, tmp_path):
    pytest.importorskip("lightning_utilities", reason="needs the trainers")
    model, data = make_tagger(), make_sentences()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for (batch,) in steps(epochs=[0]):
        optimizer.zero_grad()
        masked_loss(model, default_collate([data[i] for i in batch])).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        optimizer.step()
    script = Path(__file__).with_name("fsdp2_scenarios.py")
    command = "-m", "dist_launch", "--nproc-per-node=3", script
    run_python(*command, *trainers, cwd=tmp_path, on_gpus=on_gpus)
    for name in trainers:
        state = torch.load(tmp_path / f"{name}2.pt")
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-11, msg=name)
