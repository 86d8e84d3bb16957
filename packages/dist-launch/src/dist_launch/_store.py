"""Hosting and reaching a TCPStore, and the roll call with which its users meet."""

from __future__ import annotations

import json
import math
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ._errors import LaunchTimeout

if TYPE_CHECKING:
    from torch.distributed import Store as Store  # type: ignore[attr-defined]

_NOTE_AFTER = 30.0


class Patience:
    """Paces a polling loop. Polling, since Ctrl-C cannot interrupt a store's own waits."""

    def __init__(self, seconds: float | None) -> None:
        self._start = time.monotonic()
        self._limit = math.inf if seconds is None else seconds
        self._noted = False

    def pause(self, awaited: Callable[[], str]) -> None:
        waited = time.monotonic() - self._start
        if waited > self._limit:
            raise LaunchTimeout(
                f"Gave up after {self._limit:g} s of waiting for {awaited()}. Check that every "
                "process was started with the same master and size, or allow more time."
            )
        if waited > _NOTE_AFTER and not self._noted:
            self._noted = True
            print(f"dist-launch: still waiting for {awaited()}", file=sys.stderr, flush=True)
        time.sleep(min(0.001 + waited / 20, 0.25))


def new_store(kind: str, *args: object, **options: object) -> Store:
    """Make one of torch's stores. Torch is imported late, and its stubs do not export them."""
    import torch.distributed as dist

    store: Store = getattr(dist, kind)(*args, **options)
    return store


def host_store(listener: socket.socket, address: str) -> Store:
    """Serve on a socket that is already bound: TCPStore's own would be on every interface."""
    import torch

    # The libuv server of early versions refuses a socket, and late ones warn about the other.
    options = {"use_libuv": False} if torch.__version__ < "2.9" else {}
    return new_store(
        "TCPStore",
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,  # a later env:// rendezvous in this process shares the server
        master_listen_fd=listener.detach(),
        **options,
    )


def reach_store(address: str, port: Callable[[], int | None], patience: Patience) -> Store:
    """Connect as soon as the store is up. ``port`` is asked anew for each attempt."""
    problem = "it has not published its port"
    while True:
        if (number := port()) is not None:
            try:
                # TCPStore's own retries are slow, noisy and deaf to Ctrl-C.
                with socket.create_connection((address, number), timeout=5) as probe:
                    # A port in the ephemeral range can be given to the probe itself.
                    if probe.getsockname() == probe.getpeername():
                        raise ConnectionRefusedError
            except OSError as error:
                problem = f"port {number}: {error}"
            else:
                return new_store("TCPStore", address, number)
        patience.pause(lambda: f"the master at {address} ({problem})")  # noqa: B023


def roll_call(
    store: Store, noun: str, index: int, size: int, entry: object, patience: Patience
) -> tuple[Store, list[Any]]:
    """Meet the other members. Returns a namespace for this meeting, and everybody's entries.

    A store outlives restarts and earlier meetings, so member 0 numbers each meeting and is the
    only one to close it. Entries are JSON: anybody who can reach the port can write one.
    """
    counter = f"dist_launch/{noun}s/{size}"
    keys = [f"entry/{member}" for member in range(size)]

    def absent() -> str:
        missing = [str(member) for member, key in enumerate(keys) if not room.check([key])]
        return f"{noun} {', '.join(missing) or 0} of {size}"

    number = None
    while True:
        current = store.add(counter, int(index == 0 and number is None))
        if current != number:
            number, room = current, new_store("PrefixStore", f"{counter}/{current}", store)
            # A seat that is taken shows a meeting of the past.
            if seated := room.add(f"seat/{index}", 1) == 1:
                room.set(keys[index], json.dumps(entry))
        if index == 0 and room.check(keys):
            room.set("all", json.dumps([json.loads(room.get(key)) for key in keys]))
        if seated and room.check(["all"]):
            return room, json.loads(room.get("all"))
        patience.pause(absent)


def wait_for_count(store: Store, key: str, count: int, seconds: float) -> None:
    """Give a counter this long to reach ``count``. A store that has gone ends the wait."""
    patience = Patience(seconds)
    with suppress(LaunchTimeout, RuntimeError):
        while store.add(key, 0) < count:
            patience.pause(lambda: "the other processes")
