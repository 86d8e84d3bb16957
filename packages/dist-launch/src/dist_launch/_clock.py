"""The time by which the supervisor and the watcher decide, so that tests can set it."""

import time


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def real_seconds(self, seconds: float) -> float:
        """How long to block, in a loop that looks at the time again after so many seconds."""
        return seconds


# A launch takes its caller's along, to the supervisor and the ranks.
current = Clock()
