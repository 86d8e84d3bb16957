"""The class `Job`. Its pickles name this module, so it stays here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dist_world import WorldInfo

from ._errors import is_failure

if TYPE_CHECKING:
    import torch


class Job:
    """This process's part in a job, as `init` returns it.

    Leaving it as a context manager destroys the group, if that call of `init` created it.

    Attributes:
        device: Where this rank's model and data belong.
        world: This process's rank, and the rest of its place in the job.
    """

    def __init__(
        self, device: torch.device, world: WorldInfo, _leave: Callable[[bool], None] | None = None
    ) -> None:
        self.device = device
        self.world = world
        self._leave = _leave

    def __repr__(self) -> str:
        return f"Job(device={self.device!r}, world={self.world!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self.device, self.world) == (other.device, other.world)

    def __hash__(self) -> int:
        return hash((self.device, self.world))

    def __reduce__(self) -> tuple[type[Job], tuple[torch.device, WorldInfo]]:
        return Job, (self.device, self.world)

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._leave:
            self._leave(is_failure(error))
