"""A clock that stands still until a test moves it, and ways to wait without racing it."""

import os
import sys
import threading
import time
import traceback
from pathlib import Path

DEADLINE = 90


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def once_inside(function, action):
    """Call `action` on another thread, once this thread is in a function of that name."""
    ours = threading.get_ident()

    def is_inside():
        frames = traceback.walk_stack(sys._current_frames()[ours])
        return any(frame.f_code.co_name == function for frame, _ in frames)

    threading.Thread(target=lambda: wait_until(is_inside) and action(), daemon=True).start()


class SetClock:
    """Its time is the length of a file, so that its copies in all processes agree.

    It can replace `dist_launch._clock.current`, and its `now` that of `dist_collectives._clock`.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self._time = self.folder / "time"
        self._time.touch()

    def now(self):
        return 1000.0 + self._time.stat().st_size

    def advance(self, seconds):
        """By whole seconds, and from one thread at a time."""
        os.truncate(self._time, self._time.stat().st_size + seconds)

    def real_seconds(self, seconds):
        with (self.folder / str(os.getpid())).open("ab") as turns:
            turns.write(b".")
        return min(seconds, 0.02)

    def wait_for_turns(self, *pids):
        """Until the supervisor or watcher in each process has acted on all that is so now."""

        def turns(pid):
            path = self.folder / str(pid)
            return path.stat().st_size if path.exists() else 0

        for pid, before in [(pid, turns(pid)) for pid in pids]:
            wait_until(lambda pid=pid, before=before: turns(pid) >= before + 2)

    def let_pass(self, seconds, *pids, step=1):
        """Advance in steps, none of which those processes miss."""
        self.wait_for_turns(*pids)
        for _ in range(seconds // step):
            self.advance(step)
            self.wait_for_turns(*pids)
