"""`clip_loss` in Hugging Face's Trainer.

dist-launch --nproc-per-node 3 examples/trainers/with_transformers.py
"""

from functools import partial

from torch.utils.data import DataLoader
from toy import evaluate, make_model, make_pairs
from transformers import Trainer, TrainingArguments

import dist_world
from dist_autograd.losses import clip_loss
from dist_rankzero import rank_zero_print


class EpochLoader(DataLoader):
    def set_epoch(self, epoch):  # the Trainer calls this
        self.batch_sampler.set_epoch(epoch)


class ClipTrainer(Trainer):
    loss_is_scaled_for_ga = False  # so the Trainer averages the micro-batches' losses

    def get_train_dataloader(self):
        batches = dist_world.BatchSampler(self.train_dataset, global_batch_size=8, shuffle=True)
        return EpochLoader(self.train_dataset, batch_sampler=batches)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        images, texts, scale = model(inputs["image"], inputs["text"])
        loss = clip_loss(images, texts, scale)
        return (loss, {"images": images, "texts": texts}) if return_outputs else loss


make_arguments = partial(
    TrainingArguments,
    use_cpu=True,
    num_train_epochs=2,
    optim="sgd",
    learning_rate=0.1,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)

if __name__ == "__main__":
    model, data = make_model(), make_pairs()
    trainer = ClipTrainer(model, make_arguments(), train_dataset=data)
    trainer.train()
    rank_zero_print(f"similarity {evaluate(model, data, trainer.args.device):.5f}")
