"""How the keepers of a job's nodes find each other, and share their fate."""

from __future__ import annotations

import itertools
import json
import threading
import time
import uuid
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import _network
from ._errors import LaunchError, LaunchTimeout
from ._master import DEFAULT_PORT, serve
from ._messages import Failure, Nodes
from ._store import Patience, host_store, reach_store, roll_call, wait_for_count

if TYPE_CHECKING:
    from ._store import Store

SILENCE = 60.0  # after this long without a sign of life, a node counts as lost
_BEAT = 0.1
_LONGEST_MESSAGE = 100_000  # a large value breaks the store's connection


class Link:
    """This node's tie to the job. A thread tends it, since a call to a lost host can block.

    Attributes:
        variables: For each local rank, once all nodes have met.
        failure: Another node's, or that of the link itself.
        closed: Whether the job is over on all nodes, or can no longer be heard.
    """

    def __init__(self, nodes: Nodes, chosen_interface: bool) -> None:
        self.variables: list[dict[str, str]] | None = None
        self.failure: Failure | None = None
        self.closed = threading.Event()
        self._nodes = nodes
        self._chosen_interface = chosen_interface
        self._verdicts: list[Failure | None] = []
        self._heard = time.monotonic()
        self._address = (nodes.master_addr or "").strip("[]")
        self._port = nodes.master_port or DEFAULT_PORT
        if nodes.nnodes > 1:
            threading.Thread(target=self._run, daemon=True).start()
            return
        if not _network.is_loopback(self._address):
            self._address = _network.LOOPBACK
        listener = _network.listen(_network.resolve(self._address), nodes.master_port or 0)
        address, self._port = listener.getsockname()[:2]
        self._store = host_store(listener, address)
        self._assign([nodes.nprocs], uuid.uuid4().hex, _network.loopback_variables())
        self.closed.set()

    def report(self, failure: Failure | None) -> None:
        """Tell the other nodes how this one ended. A success can yet be followed by a failure."""
        self._verdicts.append(failure)

    def check(self) -> Failure | None:
        """The failure that this node must stop for, if there is one."""
        if self.variables and not self.closed.is_set() and time.monotonic() > self._heard + SILENCE:
            self._lose(f"node {self._neighbour}, or node 0, has been silent for {SILENCE:g} s")
        return self.failure

    @property
    def _neighbour(self) -> int:
        return (self._nodes.node_rank + 1) % self._nodes.nnodes

    def _lose(self, reason: str) -> None:
        message = f"Lost touch with the job: {reason}. Look for the cause in that node's output."
        self.failure = self.failure or Failure("launch", message)

    def _run(self) -> None:
        try:
            self._watch(self._join())
        except LaunchError as error:
            kind: Any = "timeout" if isinstance(error, LaunchTimeout) else "launch"
            self.failure = Failure(kind, str(error))
        except Exception as error:
            self._lose(f"the store on node 0 failed ({str(error).splitlines()[0]})")
        finally:
            self.closed.set()

    def _join(self) -> Store:
        nodes, patience = self._nodes, Patience(self._nodes.join_timeout)
        while True:
            if nodes.node_rank == 0:
                self._store = serve(self._address, self._port)
            else:
                self._store = reach_store(self._address, lambda: self._port, patience)
            view = _network.resolve(self._address)
            entry = nodes.nprocs, view, uuid.uuid4().hex
            try:
                room, entries = roll_call(
                    self._store, "node", nodes.node_rank, nodes.nnodes, entry, patience
                )
                break
            except RuntimeError as error:
                # That was the store of an earlier launch on this port, about to close.
                if nodes.node_rank == 0 or isinstance(error, LaunchError):
                    raise
        sizes, views, names = zip(*entries, strict=True)
        interfaces = {} if self._chosen_interface else _network.interface_variables(view, views)
        self._heard = time.monotonic()
        self._assign(list(sizes), names[0], interfaces)
        return room

    def _assign(self, sizes: list[int], name: str, interfaces: dict[str, str]) -> None:
        nodes = self._nodes
        first = [0, *itertools.accumulate(sizes)][nodes.node_rank]
        shared = {
            **interfaces,
            "WORLD_SIZE": sum(sizes),
            "LOCAL_WORLD_SIZE": nodes.nprocs,
            "GROUP_RANK": nodes.node_rank,
            "GROUP_WORLD_SIZE": nodes.nnodes,
            "ROLE_NAME": "default",
            "ROLE_WORLD_SIZE": sum(sizes),
            "MASTER_ADDR": self._address,
            "MASTER_PORT": self._port,
            "TORCHELASTIC_RUN_ID": name,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        each = (
            {**shared, "RANK": first + local, "ROLE_RANK": first + local, "LOCAL_RANK": local}
            for local in range(nodes.nprocs)
        )
        self.variables = [{key: str(value) for key, value in own.items()} for own in each]

    def _watch(self, room: Store) -> None:
        nodes, beats = self._nodes, 0
        while True:
            room.add(f"beat/{nodes.node_rank}", 1)
            if (count := room.add(f"beat/{self._neighbour}", 0)) != beats:
                beats, self._heard = count, time.monotonic()
            while self._verdicts:
                if failure := self._verdicts.pop(0):
                    room.compare_set("failure", "", self._encode(failure))
                else:
                    room.add("succeeded", 1)
            if room.check(["failure"]):
                node, kind, message, rank, exitcode = json.loads(room.get("failure"))
                if node != nodes.node_rank:
                    self.failure = Failure(kind, f"On node {node}: {message}", rank, exitcode)
                break
            if room.add("succeeded", 0) == nodes.nnodes:
                break
            time.sleep(_BEAT)
        # The store must stay up until every node has read the outcome.
        with suppress(RuntimeError):
            room.add("informed", 1)
        if nodes.node_rank == 0:
            wait_for_count(room, "informed", nodes.nnodes, 5)

    def _encode(self, failure: Failure) -> str:
        """As text only: what comes over the network is never unpickled."""
        message, half = failure.message, _LONGEST_MESSAGE // 2
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[:half]}\n[...]\n{message[-half:]}"
        node = self._nodes.node_rank
        return json.dumps([node, failure.kind, message, failure.rank, failure.exitcode])
