"""Notice a trainer that would shard a sampler's indices a second time, and so drop most data."""

from __future__ import annotations

import sys
from types import FrameType

_PREPARED = (
    "Keep this loader out of Accelerate's prepare(). "
    "In Hugging Face's Trainer, return it from get_train_dataloader."
)
# Classes that iterate over a sampler in order to share its indices among the ranks.
_FIXES = {
    "BatchSamplerShard": _PREPARED,
    "DataLoaderDispatcher": _PREPARED,
    "_DatasetSamplerWrapper": "Pass use_distributed_sampler=False to Lightning.",
}
_LIBRARIES = ("dist_world", "torch", "accelerate", "lightning", "lightning_fabric")


def refuse_second_sharding() -> None:
    """It looks at the callers only up to the program's own code, which may use a sampler freely."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        if fix := _FIXES.get(type(frame.f_locals.get("self")).__name__):
            raise ValueError(
                "This sampler gives each rank its share already. The trainer would shard that "
                f"again, and leave most of the data out. {fix}"
            )
        frame = frame.f_back
