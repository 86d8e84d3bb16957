"""Runs on each rank for test_inside_accelerate.py."""

from functools import partial

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from one_process import make_sentences, make_tagger
from torch.utils.data import DataLoader, IterableDataset
from toy import evaluate, make_model, make_pairs, token_loss
from trainer_runs import Recorded, refusal, run_scenarios
from with_accelerate import train

import dist_collectives
import dist_world

INDICES = range(37)


def train_towers(accumulate):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    model, data = make_model(), Recorded(make_pairs())
    losses = train(accelerator, model, data)
    dist_collectives.assert_in_sync(model)
    return {
        "state": model.state_dict(),
        "batch_losses": losses,
        "similarity": evaluate(model, data.items, accelerator.device),
        "read": data.read,
    }


def train_tagger(accumulate):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    tagger, data, losses = make_tagger(), make_sentences(), []
    model, optimizer = accelerator.prepare(tagger, torch.optim.SGD(tagger.parameters(), lr=0.1))
    batches = dist_world.BatchSampler(data, 8, shuffle=True)
    for epoch in range(2):
        batches.set_epoch(epoch)
        for batch in DataLoader(data, batch_sampler=batches):
            with accelerator.accumulate(model):
                loss = token_loss(model(batch["tokens"]), batch["labels"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
    return {"state": tagger.state_dict(), "batch_losses": losses}


class Stream(IterableDataset):
    def __iter__(self):
        return dist_world.shard(INDICES)


class GeneratedStream(IterableDataset):
    def __init__(self):
        self.world = dist_world.get_world_info()

    def __iter__(self):
        yield from dist_world.shard(INDICES, world=self.world)


def read_beside_prepared():
    """A stream of our own, inside a loop over a loader that the trainer shards."""
    for _ in Accelerator(cpu=True).prepare(DataLoader(INDICES, batch_size=37)):
        read = torch.cat(list(DataLoader(Stream(), batch_size=2, num_workers=1))).tolist()
    return {"read": read}


def read_prepared(data, dispatch=None, **options):
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    loader = Accelerator(cpu=True, dataloader_config=config).prepare(DataLoader(data, **options))
    return {"read": torch.cat(list(loader)).tolist()}


def gather_padded():
    read = torch.tensor(read_prepared(INDICES, batch_size=4)["read"])
    return dist_collectives.all_gather_samples(10 * read, read, total=len(INDICES)).tolist()


def scheduler_steps(prepare):
    """How far a scheduler has come after two optimizer steps of two micro-batches each."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.SGD(make_tagger().parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer = accelerator.prepare(optimizer)
    if prepare:
        scheduler = accelerator.prepare(scheduler)
    for _ in range(4):
        with accelerator.accumulate():
            optimizer.step()
            if accelerator.sync_gradients:
                scheduler.step()
    return scheduler.state_dict()["last_epoch"]


run_scenarios(
    "with_accelerate.py",
    {
        "clip": partial(train_towers, 1),
        "clip, accumulated": partial(train_towers, 2),
        "tokens": partial(train_tagger, 1),
        "tokens, accumulated": partial(train_tagger, 2),
        "tokens, one left over": partial(train_tagger, 3),
        "Sampler": partial(
            refusal,
            ValueError,
            read_prepared,
            INDICES,
            batch_size=2,
            sampler=dist_world.Sampler(INDICES),
        ),
        "BatchSampler": partial(
            refusal,
            ValueError,
            read_prepared,
            INDICES,
            batch_sampler=dist_world.BatchSampler(INDICES, 6),
        ),
        "shard": partial(refusal, ValueError, read_prepared, Stream(), batch_size=2),
        "shard in a worker": lambda: refusal(
            ValueError, read_prepared, GeneratedStream(), False, batch_size=2, num_workers=1
        ),
        "shard, not prepared": read_beside_prepared,
        "their sampler": partial(read_prepared, INDICES, batch_size=4),
        "their sampler, gathered": gather_padded,
        "prepared scheduler": partial(scheduler_steps, True),
        "plain scheduler": partial(scheduler_steps, False),
    },
)
