"""Start ranks from a script, a notebook, a test or a cluster, and stop them cleanly."""

from ._errors import LaunchError, LaunchTimeout, RankDied, RankFailed
from ._job import Job
from ._join.group import init
from ._spawn.api import spawn
from ._stop.api import Stop, stop_on_signal
from ._watch.watcher import watch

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
