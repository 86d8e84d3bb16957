"""Ranks that are late by a set clock, so that no other rank is, however slow the machine."""

from unittest import mock

from clocks import wait_until
from dist_collectives import _clock

TIMEOUT = 100_000  # only `run_out_the_time` gets this far


def going_by(clock):
    return mock.patch.object(_clock, "now", clock.now)


def run_out_the_time(clock, store, waiting, call):
    """Let TIMEOUT pass, once these ranks have told the group's store that they wait in `call`."""
    waiting = list(waiting)

    def all_wait():
        clock.advance(1)
        while waiting and store.add(f"dist_collectives/at/{waiting[-1]}", 0) == call:
            waiting.pop()
        return not waiting

    wait_until(all_wait, 300)
    clock.advance(TIMEOUT)
