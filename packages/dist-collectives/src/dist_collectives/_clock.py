"""The time by which a wait counts as long or over, and a rank as late, so that tests can set it."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic
