"""Runs on each rank for test_on_fsdp2.py. The arguments name the trainers."""

import os
import sys

import torch
from one_process import make_sentences, make_tagger
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from toy import token_loss

import dist_autograd
import dist_collectives
import dist_world

ON_GPUS = torch.cuda.is_available()


def loader_for(epoch):
    data = make_sentences()
    batches = dist_world.BatchSampler(data, 8, shuffle=True)
    batches.set_epoch(epoch)
    return DataLoader(data, batch_sampler=batches)


def loss_of(model, batch):
    device = next(model.parameters()).device
    return token_loss(model(batch["tokens"].to(device)), batch["labels"].to(device))


def clip(model):
    dist_autograd.clip_grad_norm_(model.parameters(), 0.2)


def lightning():
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Tagging(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_tagger()

        def configure_model(self):
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def on_before_optimizer_step(self, optimizer):
            clip(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    size, module = dist_world.get_world_size(), Tagging()
    quiet = ["logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"]
    Trainer(
        strategy=ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1),
        accelerator="cuda" if ON_GPUS else "cpu",
        devices=size,
        max_epochs=1,
        use_distributed_sampler=False,
        **dict.fromkeys(quiet, False),
    ).fit(module, loader_for(0))
    return module.model


def accelerate():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    model = make_tagger()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for batch in loader_for(0):
        accelerator.backward(loss_of(model, batch))
        clip(model)
        optimizer.step()
        optimizer.zero_grad()
    return model


def transformers():
    from transformers import Trainer, TrainerCallback
    from with_transformers import make_arguments

    class Tagging(Trainer):
        def get_train_dataloader(self):
            return loader_for(0)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss_of(model, inputs)

    class Clipping(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            clip(model)

    options = {"use_cpu": False, "num_train_epochs": 1, "fsdp": True, "fsdp_config": {"version": 2}}
    data, callbacks = make_sentences(), [Clipping()]
    trainer = Tagging(
        make_tagger(), make_arguments(**options), train_dataset=data, callbacks=callbacks
    )
    trainer.train()
    return trainer.model


if __name__ == "__main__":
    for name in sys.argv[1:]:
        model = globals()[name]()
        dist_collectives.assert_in_sync(model)
        state = {key: shard.full_tensor().cpu() for key, shard in model.state_dict().items()}
        torch.save(state, f"{name}{dist_world.get_rank()}.pt")
    dist_collectives.barrier()
    os._exit(0)  # as in trainer_runs.py
