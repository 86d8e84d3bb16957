"""Runs on each rank for test_inside_lightning.py."""

from functools import partial

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from one_process import make_sentences, make_tagger
from torch.utils.data import DataLoader
from toy import make_model, make_pairs, token_loss
from trainer_runs import Recorded, refusal, run_scenarios
from with_lightning import Clip, make_trainer

import dist_collectives
import dist_world
from dist_rankzero import rank_zero_only


class Notes(lightning.Callback):
    def __init__(self):
        self.losses, self.epochs_on_rank_zero = [], []

    def on_train_batch_end(self, trainer, *_):
        self.losses.append(trainer.callback_metrics["loss"].item())

    @rank_zero_only
    def on_train_epoch_end(self, trainer, module):
        self.epochs_on_rank_zero.append(trainer.current_epoch)


class Tagging(Clip):
    def training_step(self, batch):
        loss = token_loss(self.model(batch["tokens"]), batch["labels"])
        self.log("loss", loss)
        return loss


class WithoutSetEpoch(Clip):
    def train_dataloader(self):
        self.batches = dist_world.BatchSampler(self.data, 8, shuffle=True)
        return DataLoader(self.data, batch_sampler=self.batches)


class SetEpochInAHook(WithoutSetEpoch):
    def on_train_epoch_start(self):
        self.batches.set_epoch(self.current_epoch)


class WithSampler(Clip):
    def train_dataloader(self):
        sampler = dist_world.Sampler(self.data, shuffle=True, drop_last=True)
        return DataLoader(self.data, batch_size=4, sampler=sampler)


class MeanIndex(lightning.LightningModule):
    def validation_step(self, batch):
        mean = batch.double().mean()
        self.log("synced", mean, batch_size=len(batch), sync_dist=True)
        self.log("not synced", mean, batch_size=len(batch))


def fit(module=Clip, model=make_model, items=make_pairs, resume=None, callbacks=(), **options):
    module, notes = module(model(), Recorded(items())), Notes()
    trainer = make_trainer(callbacks=[notes, *callbacks], **options)
    trainer.fit(module, ckpt_path=resume)
    dist_collectives.assert_in_sync(module.model)
    return {
        "state": module.model.state_dict(),
        "batch_losses": notes.losses,
        "similarity": float(trainer.callback_metrics.get("similarity", torch.nan)),
        "read": module.data.read,
        "epochs_on_rank_zero": notes.epochs_on_rank_zero,
    }


fit_only = partial(fit, limit_val_batches=0)
fit_tagger = partial(fit_only, Tagging, make_tagger, make_sentences)


def resumed(module, **options):
    saver = ModelCheckpoint(module.__name__, "first")
    fit_only(module, max_epochs=1, callbacks=[saver], enable_checkpointing=True, **options)
    return fit_only(module, resume=f"{module.__name__}/first.ckpt", **options)


def validate(our_sampler, **options):
    data = Recorded(range(37))
    loader = DataLoader(data, 4, sampler=dist_world.Sampler(data) if our_sampler else None)
    (metrics,) = make_trainer(**options).validate(MeanIndex(), loader, verbose=False)
    return metrics | {"read": data.read}


run_scenarios(
    "with_lightning.py",
    {
        "clip": fit,
        "clip, accumulated": partial(fit, accumulate_grad_batches=2),
        "no validation": fit_only,
        "tokens": fit_tagger,
        "tokens, accumulated": partial(fit_tagger, accumulate_grad_batches=2),
        "no set_epoch": partial(fit_only, WithoutSetEpoch),
        "Sampler": partial(fit_only, WithSampler, reload_dataloaders_every_n_epochs=0),
        "resumed": partial(resumed, Clip),
        "resumed, hook": partial(resumed, SetEpochInAHook, reload_dataloaders_every_n_epochs=0),
        "our validation": partial(validate, True),
        "their validation": partial(validate, False, use_distributed_sampler=True),
        "both shard": partial(refusal, ValueError, validate, True, use_distributed_sampler=True),
        "both shard batches": partial(refusal, TypeError, fit_only, use_distributed_sampler=True),
    },
)
