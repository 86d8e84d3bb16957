"""Start ranks from a script, a notebook, a test or a cluster, and stop them cleanly."""

import sys as _sys

from ._errors import LaunchError, LaunchTimeout, RankDied, RankFailed
from ._job import Job
from ._join.group import init
from ._spawn.api import spawn
from ._stop.api import Stop, stop_on_signal
from ._watch.watcher import watch

_sys.modules[f"{__name__}._watch.api"] = _sys.modules[__name__]  # where pickles of 0.2 look

__all__ = [
    "Job",
    "LaunchError",
    "LaunchTimeout",
    "RankDied",
    "RankFailed",
    "Stop",
    "init",
    "spawn",
    "stop_on_signal",
    "watch",
]
