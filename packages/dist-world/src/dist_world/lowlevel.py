"""What the sibling packages share. A program has no need of these."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from ._scopes import keep_backward_on_this_thread

if TYPE_CHECKING:
    from ._info import WorldInfo

__all__ = ["BackgroundCall", "job_ids", "keep_backward_on_this_thread"]

_T = TypeVar("_T")

_JOB_VARIABLES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"),
    "flux": ("FLUX_JOB_ID",),
    "pals": ("PALS_APID",),
    "submitit": ("SUBMITIT_LOCAL_JOB_ID",),
}
# A Flux job's id is unique only within its instance, whose address differs between hosts.
_HOST_VARIABLES = {"flux": ("FLUX_URI",)}


def job_ids(world: WorldInfo, *, on_this_host: bool = False) -> list[str]:
    """What the launcher calls this job: equal on its ranks, and different in any other job.

    Args:
        world: This process's place in the job.
        on_this_host: Add what only the ranks of one host have in common.

    Returns:
        An empty list if the launcher does not name its jobs.

    Examples:
        >>> from dist_world import WorldInfo
        >>> job_ids(WorldInfo(0, 1))
        []
    """
    launcher = world.launcher or ""
    names = _JOB_VARIABLES.get(launcher, ()) + _HOST_VARIABLES.get(launcher, ()) * on_this_host
    return [os.environ[name] for name in names if os.environ.get(name)]


class BackgroundCall(Generic[_T]):
    """A call on a thread that can be left behind. A store's calls obey no timeout, nor Ctrl-C.

    Python 3.12 starts no thread in an exit handler, so there the constructor makes the call.

    Args:
        function: It is called at once, without arguments.

    Examples:
        >>> call = BackgroundCall(lambda: 7)
        >>> call.wait(60), call.result()
        (True, 7)
    """

    def __init__(self, function: Callable[[], _T]) -> None:
        self._results: list[_T] = []
        self._errors: list[Exception] = []
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._run(function)

    def _run(self, function: Callable[[], _T]) -> None:
        try:
            self._results.append(function())
        except Exception as error:
            self._errors.append(error)

    def wait(self, seconds: float) -> bool:
        """Wait up to so long, and say whether the call is over."""
        if self._thread.is_alive():
            self._thread.join(seconds)
        return bool(self._results or self._errors)

    def result(self) -> _T:
        """What the call returned, once it is over. If it raised, so does this."""
        if self._errors:
            raise self._errors[0]
        return self._results[0]
