"""Runs on each rank for test_inside_transformers.py."""

from functools import partial

import torch
from one_process import make_sentences, make_tagger
from torch.utils.data import DataLoader
from toy import Towers, evaluate, make_model, make_pairs, token_loss
from trainer_runs import Recorded, refusal, run_scenarios
from transformers import Trainer
from with_transformers import ClipTrainer, make_arguments

import dist_collectives
import dist_world
from dist_autograd.losses import clip_loss
from dist_autograd.nn import convert_sync_batchnorm


class OwnLoader(Trainer):
    """The example's data, with the Trainer's own handling of the loss."""

    get_train_dataloader = ClipTrainer.get_train_dataloader


class PlainLoader(ClipTrainer):
    def get_train_dataloader(self):
        batches = super().get_train_dataloader().batch_sampler
        return DataLoader(self.train_dataset, batch_sampler=batches)


class SamplerHook(ClipTrainer):
    get_train_dataloader = Trainer.get_train_dataloader

    def _get_train_sampler(self, train_dataset=None):
        return dist_world.Sampler(self.train_dataset, drop_last=True)


class TowersWithLoss(Towers):
    def forward(self, image, text, **kwargs):
        return {"loss": clip_loss(*super().forward(image, text))}


class TowersWithKeywords(Towers):
    def forward(self, image, text, **kwargs):
        return super().forward(image, text)


def make_subclass(kind):
    dist_world.seed_everything(0)
    return convert_sync_batchnorm(kind().double())


def make_labelled_pairs():
    return [pair | {"labels": index} for index, pair in enumerate(make_pairs())]


def clip_loss_func(outputs, labels, num_items_in_batch):
    return clip_loss(*outputs)


def micro_batch_token_loss(logits, labels, num_items_in_batch):
    return token_loss(logits, labels)


def train(kind, model=make_model, items=make_labelled_pairs, loss=None, resume=None, **options):
    model, data = model(), Recorded(items())
    arguments = make_arguments(logging_steps=1, **options)
    trainer = kind(model, arguments, train_dataset=data, compute_loss_func=loss)
    trainer.train(resume)
    dist_collectives.assert_in_sync(model)
    result = {
        "state": model.state_dict(),
        "step_losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "read": data.read,
    }
    if type(model) is Towers:
        result["similarity"] = evaluate(model, make_pairs(), arguments.device)
    return result


def resumed():
    train(ClipTrainer, output_dir="saved", save_strategy="steps", save_steps=7)
    return train(ClipTrainer, resume="saved/checkpoint-7")


def predicted_similarity():
    arguments = make_arguments(per_device_eval_batch_size=4, label_names=["labels"])
    predictions = ClipTrainer(make_model(), arguments).predict(make_labelled_pairs()).predictions
    return torch.cosine_similarity(*map(torch.from_numpy, predictions)).mean().item()


def own_evaluation():
    def keep_labels(prediction):
        return {"labels": prediction.label_ids.tolist()}

    arguments = make_arguments(per_device_eval_batch_size=4, label_names=["labels"])
    model = make_tagger()
    model.register_forward_hook(lambda module, inputs, logits: {"logits": logits})
    trainer = Trainer(
        model,
        arguments,
        compute_loss_func=lambda out, labels, **count: token_loss(out["logits"], labels, **count),
        compute_metrics=keep_labels,
    )
    metrics = trainer.predict(make_sentences()).metrics
    return {"labels": metrics["test_labels"], "loss": metrics["test_loss"]}


train_with_func = partial(train, OwnLoader, loss=clip_loss_func)
train_tagger = partial(train, OwnLoader, make_tagger, make_sentences)
ACCUMULATED = {"gradient_accumulation_steps": 3}
NO_AVERAGING = {"average_tokens_across_devices": False}

run_scenarios(
    "with_transformers.py",
    {
        "clip": partial(train, ClipTrainer),
        "clip, accumulated": partial(train, ClipTrainer, **ACCUMULATED),
        "clip, accumulated, **kwargs": partial(
            train, ClipTrainer, partial(make_subclass, TowersWithKeywords), **ACCUMULATED
        ),
        "func": train_with_func,
        "func, no labels": partial(train_with_func, items=make_pairs),
        "func, no averaging": partial(train_with_func, **NO_AVERAGING),
        "func, no averaging, accumulated": partial(train_with_func, **NO_AVERAGING, **ACCUMULATED),
        "loss in the model": partial(train, OwnLoader, partial(make_subclass, TowersWithLoss)),
        "tokens": partial(train_tagger, token_loss, **ACCUMULATED),
        "tokens, no averaging": partial(train_tagger, token_loss, **ACCUMULATED, **NO_AVERAGING),
        "tokens, own count": partial(train_tagger, micro_batch_token_loss),
        "plain loader": partial(train, PlainLoader),
        "sampler hook": partial(
            refusal, ValueError, train, SamplerHook, per_device_train_batch_size=3
        ),
        "resumed": resumed,
        "predict": predicted_similarity,
        "own evaluation": own_evaluation,
    },
)
