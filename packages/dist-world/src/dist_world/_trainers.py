"""Notice a trainer that would shard a rank's share a second time, and so drop most data."""

from __future__ import annotations

import sys
from types import FrameType

_PREPARED = (
    "Keep this loader out of Accelerate's prepare(). "
    "In Hugging Face's Trainer, return it from get_train_dataloader."
)
# Classes that iterate over a sampler or a stream in order to share its items among the ranks.
_FIXES = {
    "BatchSamplerShard": _PREPARED,
    "DataLoaderDispatcher": _PREPARED,
    "IterableDatasetShard": _PREPARED,
    "_DatasetSamplerWrapper": "Pass use_distributed_sampler=False to Lightning.",
}
_LIBRARIES = ("dist_world", "torch", "accelerate", "lightning", "lightning_fabric")


def refuse_second_sharding(*, is_stream: bool = False) -> None:
    """A trainer calls a sampler itself, but reaches a stream through the program's own dataset."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            if not is_stream:  # the program's own code may use a sampler freely
                return
        elif fix := _fix_for(frame.f_locals.get("self")):
            raise ValueError(
                f"{'dist_world.shard' if is_stream else 'This sampler'} gives each rank its share "
                "already. The trainer would shard that again, and leave most of the data out. "
                + fix
            )
        frame = frame.f_back


def _fix_for(trainers: object) -> str | None:
    """By name, since these classes are not ours to import. tests/trainers pins the names."""
    return next((_FIXES[c.__name__] for c in type(trainers).__mro__ if c.__name__ in _FIXES), None)
