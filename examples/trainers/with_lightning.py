"""`clip_loss` in Lightning: dist-launch --nproc-per-node 3 examples/trainers/with_lightning.py"""

from functools import partial

import lightning
import torch
from torch.nn.functional import cosine_similarity
from torch.utils.data import DataLoader
from toy import make_model, make_pairs

import dist_collectives
import dist_world
from dist_autograd.losses import clip_loss
from dist_rankzero import rank_zero_print


class Clip(lightning.LightningModule):
    def __init__(self, model, data):
        super().__init__()
        self.model, self.data, self.meter = model, data, dist_collectives.Meter()

    def train_dataloader(self):
        batches = dist_world.BatchSampler(self.data, global_batch_size=8, shuffle=True)
        batches.set_epoch(self.current_epoch)
        return DataLoader(self.data, batch_sampler=batches)

    def training_step(self, batch):
        loss = clip_loss(*self.model(**batch))
        self.log("loss", loss)  # equal on all ranks, so it needs no sync_dist
        return loss

    def val_dataloader(self):
        return DataLoader(self.data, batch_size=4, sampler=dist_world.Sampler(self.data))

    def validation_step(self, batch):
        images, texts, _ = self.model(**batch)
        similarity = cosine_similarity(images, texts).mean()
        self.meter.update({"similarity": similarity}, weight=len(images))

    def on_validation_epoch_end(self):
        self.log_dict(self.meter.compute())
        self.meter.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


DISTRIBUTED = {
    "strategy": "ddp",
    "devices": dist_world.get_local_world_size(),
    "use_distributed_sampler": False,  # our samplers shard the data
    "reload_dataloaders_every_n_epochs": 1,  # so that set_epoch runs before each epoch
}
make_trainer = partial(
    lightning.Trainer,
    **DISTRIBUTED,
    accelerator="cpu",
    precision="64-true",
    max_epochs=2,
    logger=False,
    enable_checkpointing=False,
    enable_model_summary=False,
    enable_progress_bar=False,
)

if __name__ == "__main__":
    trainer = make_trainer()
    trainer.fit(Clip(make_model(), make_pairs()))
    rank_zero_print(f"similarity {trainer.callback_metrics['similarity']:.5f}")
