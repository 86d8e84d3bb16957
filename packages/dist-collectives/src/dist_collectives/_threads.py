"""Threads for calls that may never return. Python 3.12 starts none in an exit handler."""

import threading
from collections.abc import Callable


def started(target: Callable[[], object]) -> threading.Thread | None:
    """None if there can be no thread. The caller then has to wait for the call itself."""
    thread = threading.Thread(target=target, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
