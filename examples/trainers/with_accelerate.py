"""`clip_loss` in Accelerate: dist-launch --nproc-per-node 3 examples/trainers/with_accelerate.py"""

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from toy import evaluate, make_model, make_pairs

import dist_world
from dist_autograd.losses import clip_loss
from dist_rankzero import rank_zero_print


def train(accelerator, model, data):
    batches = dist_world.BatchSampler(data, global_batch_size=8, shuffle=True)
    loader = DataLoader(data, batch_sampler=batches)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = accelerator.prepare(model, optimizer)  # not the loader
    losses = []
    for epoch in range(2):
        batches.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                loss = clip_loss(*model(**send_to_device(batch, accelerator.device)))
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())  # equal on all ranks
    return losses


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True)
    model, data = make_model(), make_pairs()
    train(accelerator, model, data)
    rank_zero_print(f"similarity {evaluate(model, data, accelerator.device):.5f}")
