"""Scripts that are right, and faults planted in them. benchmarks/compare.py runs them all."""

from pathlib import Path
from typing import NamedTuple

import dist_compare

SCRIPTS = Path(__file__).with_name("scripts")


class Case(NamedTuple):
    what: str
    command: str
    cause: str | None = None  # None if the script is right

    def run(self, **options):
        script, *arguments = self.command.split()
        nprocs = 4 if {"hsdp", "tp"} & {*arguments} else 3
        return dist_compare.compare([SCRIPTS / script, *arguments], nprocs=nprocs, **options)


LM = "language_model.py --layout"
RIGHT = [
    Case("DDP", "classifier.py"),
    Case("no seed, augmentation, persistent workers", "classifier.py unseeded augment workers"),
    Case("accumulation and clipping", "classifier.py accumulate clip"),
    Case("accumulation that depends on the world size", "classifier.py fixed-global-batch"),
    Case("bfloat16 autocast, compiled", "classifier.py bfloat16 compile"),
    Case("float16 with GradScaler", "classifier.py float16 clip"),
    Case("padded epochs, rank 0 evaluates alone", "classifier.py short-epochs evaluate"),
    Case("equal rows, no shuffle", "classifier.py equal-rows unshuffled short-epochs"),
    Case(
        "SyncBatchNorm, a scaled learning rate",
        "classifier.py batch-norm sync-batch-norm scaled-rate",
    ),
    Case("ZeroRedundancyOptimizer", "classifier.py zero"),
    Case("reductions by hand, no DataLoader", "by_hand.py"),
    Case("a reduction inside the optimizer's step", "by_hand.py in-step"),
    Case("rows drawn in the step", "by_hand.py random-rows"),
    Case("FSDP2, accumulation, clipping by hand", f"{LM} fsdp2 --micro-batches 2 own-clip"),
    Case("FSDP2 in bfloat16", f"{LM} fsdp2 bfloat16"),
    Case("HSDP with clipping", f"{LM} hsdp clip"),
    Case("dp x tp", f"{LM} tp"),
    Case("our contrastive loss, sampler and clipping", "contrastive.py"),
    Case("advantages over all ranks", "contrastive.py advantages"),
    Case("a denoiser with a teacher, on a stream with workers", "generative.py workers"),
    Case("a GAN with two optimizers", "generative.py gan"),
    Case("noise from NumPy", "generative.py numpy-noise"),
    Case("masks drawn in collate_fn, tied weights, checkpointing", "masked.py"),
    Case("weighted sampling with replacement", "masked.py weighted"),
    Case("each rank slices one batch", "masked.py sliced"),
    Case("Accelerate", "with_trainers.py accelerate"),
    Case("Trainer with a Llama on ragged text", "with_trainers.py trainer causal ragged"),
    Case("Trainer on a stream", "with_trainers.py trainer stream"),
    Case("Lightning", "with_trainers.py lightning"),
]
FAULTS = [
    Case("a mean of the ranks' token means", f"{LM} ddp local-count", "mean-of-means"),
    Case("the same under FSDP2, clipped", f"{LM} fsdp2 local-count clip", "mean-of-means"),
    Case("the same with accumulation", f"{LM} hsdp --micro-batches 2 local-count", "mean-of-means"),
    Case("the same in bfloat16", f"{LM} fsdp2 bfloat16 local-count", "mean-of-means"),
    Case("the same in Lightning", "with_trainers.py lightning ragged", "mean-of-means"),
    Case(
        "the same in Trainer", "with_trainers.py trainer causal ragged own-count", "mean-of-means"
    ),
    Case("slices of unequal length", "by_hand.py uneven", "mean-of-means"),
    Case(
        "the loss times the world size, behind clipping", "classifier.py times-size clip", "scale"
    ),
    Case("the loss over the world size, in bfloat16", "classifier.py over-size bfloat16", "scale"),
    Case("a global count, and an average too", f"{LM} fsdp2 no-size", "scale"),
    Case("FSDP2 set to sum", f"{LM} fsdp2 summing", "scale"),
    Case("tokens counted over tensor-parallel ranks too", f"{LM} tp world-count", "scale"),
    Case("a sum by hand that is not divided", "by_hand.py sum", "scale"),
    Case("DDP bypassed", "classifier.py bypass", "unreduced"),
    Case("the same in Accelerate", "with_trainers.py accelerate unwrapped", "unreduced"),
    Case("a layer replaced after wrapping", "classifier.py new-head", "unreduced"),
    Case("a layer unfrozen after wrapping", "classifier.py late-unfreezing", "unreduced"),
    Case("no_sync on the last micro-batch", "classifier.py accumulate no-sync-last", "unreduced"),
    Case("biases left out of a reduction", "by_hand.py weights-only", "unreduced"),
    Case("a broadcast in place of a sum", "by_hand.py broadcast", "unreduced"),
    Case("a micro-batch lost", f"{LM} fsdp2 --micro-batches 2 zero-each", "unreduced"),
    Case("a norm of one shard", f"{LM} fsdp2 shard-norm", "clipping"),
    Case("a norm that counts replicas", f"{LM} hsdp replica-norm", "clipping"),
    Case("clipping before the reduction", "by_hand.py clip-first", "clipping"),
    Case("clipping each micro-batch", "classifier.py accumulate clip-each", "clipping"),
    Case("a gather without a gradient", "contrastive.py no-gradient", "gather"),
    Case("negatives from one rank", "contrastive.py local", "statistics"),
    Case("advantages normalised on each rank", "contrastive.py local-advantages", "statistics"),
    Case("plain batch norm", "classifier.py batch-norm", "batch-norm"),
    Case("another start on each rank", "by_hand.py rank-init", "replicas"),
    Case("another learning rate on each rank", "classifier.py rank-rate", "replicas"),
    Case("tensor-parallel ranks with other dropout seeds", f"{LM} tp global-seed", "replicas"),
    Case("tensor-parallel ranks with other data", f"{LM} tp global-sampler one-length", "replicas"),
    Case("no sampler", "classifier.py no-sampler", "repeated-samples"),
    Case(
        "no sampler, with augmentation",
        "classifier.py no-sampler unseeded augment",
        "repeated-samples",
    ),
    Case("a shuffle seeded by rank", "classifier.py rank-seed", "repeated-samples"),
    Case("the first slice on every rank", "by_hand.py first-slice", "repeated-samples"),
    Case("a stream that is not sharded by rank", "generative.py all-ranks", "repeated-samples"),
    Case(
        "a stream that is not sharded by worker",
        "generative.py workers all-workers",
        "repeated-samples",
    ),
    Case(
        "a loader that Accelerate has not prepared",
        "with_trainers.py accelerate unprepared",
        "repeated-samples",
    ),
    Case("data sharded twice", "classifier.py sharded-twice", "missing-samples"),
    Case("a Subset for each rank, and a sampler too", "classifier.py subset", "missing-samples"),
    Case("no set_epoch", "classifier.py short-epochs no-set-epoch", "repeated-shuffle"),
    Case("one seed for a denoiser's noise", "generative.py one-seed", "same-noise"),
]
