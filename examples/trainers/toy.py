"""A small model, its data, an exact evaluation and a masked loss, for any of the trainers."""

import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.utils.data import DataLoader

import dist_autograd
import dist_collectives
import dist_world


class Towers(nn.Module):
    """Returns the three arguments of `clip_loss`."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))
        self.text = nn.Linear(5, 4)
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, image, text):
        return self.image(image), self.text(text), self.log_scale.exp()


def make_model():
    dist_world.seed_everything(0)
    return dist_autograd.nn.convert_sync_batchnorm(Towers().double())


def make_pairs():
    """37 pairs, so that neither the batches nor the ranks' shares come out even."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(37, 6, dtype=torch.float64, generator=generator)
    texts = images @ torch.randn(6, 5, dtype=torch.float64, generator=generator)
    return [{"image": image, "text": text} for image, text in zip(images, texts, strict=True)]


@torch.no_grad()
def evaluate(model, data, device):
    model = dist_autograd.nn.unwrap(model).eval()
    meter = dist_collectives.Meter()
    for batch in DataLoader(data, batch_size=4, sampler=dist_world.Sampler(data)):
        images, texts, _ = model(batch["image"].to(device), batch["text"].to(device))
        meter.update({"similarity": cosine_similarity(images, texts).mean()}, weight=len(images))
    return meter.compute()["similarity"]


def token_loss(logits, labels, num_items_in_batch=None):
    total = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    count = (labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
    return dist_autograd.global_mean(total, count)
