"""What the trainers must match: a plain loop in one process, with torch's own layers and losses."""

import runpy

import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize
from torch.utils.data import default_collate
from trainer_runs import EXAMPLES

import dist_world

TOY = runpy.run_path(str(EXAMPLES / "toy.py"))
SIZE = len(TOY["make_pairs"]())


class Tagger(nn.Module):
    """Returns logits for each token."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4, dtype=torch.float64)

    def forward(self, tokens):
        return self.linear(tokens)


def make_tagger():
    torch.manual_seed(0)
    return Tagger()


def make_sentences():
    """Sentences with 1 to 5 labelled tokens, so that the ranks' counts differ."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(SIZE, 5, 3, dtype=torch.float64, generator=generator)
    labels = torch.randint(4, (SIZE, 5), generator=generator)
    labels[torch.arange(5) > torch.randint(5, (SIZE, 1), generator=generator)] = -100
    return [{"tokens": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def global_batches(epoch):
    batches = dist_world.BatchSampler(SIZE, 8, shuffle=True, world=dist_world.WorldInfo(0, 1))
    batches.set_epoch(epoch)
    return list(batches)


def steps(accumulate=1, epochs=(0, 1), across_epochs=False):
    """The micro-batches of each optimizer step."""
    runs = [global_batches(epoch) for epoch in epochs]
    if across_epochs:
        runs = [[batch for run in runs for batch in run]]
    return [run[at : at + accumulate] for run in runs for at in range(0, len(run), accumulate)]


def contrastive_loss(model, batch):
    images, texts, scale = model(**batch)
    logits = scale * normalize(images) @ normalize(texts).T
    targets = torch.arange(len(logits))
    return (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2


def masked_loss(model, batch):
    return cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())


def train(model, data, loss_of, steps, divide_by=None):
    """A step's loss is the sum of its micro-batches' over `divide_by`, by default their number."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch_losses, step_losses = [], []
    for step in steps:
        losses = [loss_of(model, default_collate([data[i] for i in batch])) for batch in step]
        loss = sum(losses) / (divide_by or len(step))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        batch_losses += [each.item() for each in losses]
        step_losses.append(loss.item())
    return {"state": model.state_dict(), "batch_losses": batch_losses, "step_losses": step_losses}


def train_towers(steps, divide_by=None):
    torch.manual_seed(0)
    model, data = TOY["Towers"]().double(), TOY["make_pairs"]()
    result = train(model, data, contrastive_loss, steps, divide_by)
    images, texts, _ = model.eval()(**default_collate(data))
    return result | {"similarity": cosine_similarity(images, texts).mean().item()}


def train_tagger(steps, divide_by=None):
    return train(make_tagger(), make_sentences(), masked_loss, steps, divide_by)


def assert_matches(results, expected, *names):
    """Every rank has the expected state, and the expected values under `names`."""
    for result in results:
        torch.testing.assert_close(result["state"], expected["state"], rtol=0, atol=1e-11)
        for name in names:  # the trainers keep logged values in float32
            torch.testing.assert_close(result[name], expected[name], rtol=1e-6, atol=0)


def all_read(results):
    """The indices that the ranks have read, sorted and with their repeats."""
    return sorted(index for result in results for index in result["read"])


def example_line():
    return f"similarity {train_towers(steps())['similarity']:.5f}"
