"""A tagger in Accelerate, Hugging Face's Trainer or Lightning, each used in its own usual way."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

on = set(sys.argv[1:])
torch.manual_seed(0)
lengths = torch.randint(1, 9, (200,)) if "ragged" in on else torch.full((200,), 8)
tokens = torch.randint(1, 12, (200, 8)) * (torch.arange(8) < lengths[:, None])
data = [{"input_ids": row, "labels": row.masked_fill(row == 0, -100)} for row in tokens]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(12, 6), nn.Dropout(), nn.Linear(6, 12))

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.layers(input_ids).mT, labels)}


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Tagger()
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(data, 4, shuffle=True)
    model, optimizer, prepared = accelerator.prepare(model, optimizer, loader)
    for batch in loader if "unprepared" in on else prepared:
        with accelerator.accumulate(model):
            forward = accelerator.unwrap_model(model) if "unwrapped" in on else model
            accelerator.backward(forward(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def trainer():
    import transformers

    options = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "max_steps": 9}
    options |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    if "causal" in on:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=12, num_hidden_layers=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
        options["average_tokens_across_devices"] = "own-count" not in on
    else:
        model = Tagger()
    arguments = transformers.TrainingArguments(os.environ.get("TMPDIR", "out"), **options)
    transformers.Trainer(
        model, arguments, train_dataset=Stream() if "stream" in on else data
    ).train()


def lightning():
    import lightning

    class Tagging(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.tagger = Tagger()

        def training_step(self, batch):
            return self.tagger(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.tagger(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["WORLD_SIZE"]),
        max_epochs=4,
        gradient_clip_val=0.1,
        logger=False,
        enable_checkpointing=False,
    ).fit(Tagging(), DataLoader(data[:30], 4, shuffle=True), DataLoader(data[30:40], 4))


globals()[sys.argv[1]]()
