"""How the supervisors of a job's nodes find each other, and report failures to each other."""

from __future__ import annotations

import json
import threading
import time
import uuid
from contextlib import suppress

from dist_world import WorldInfo

from .._errors import LaunchError, LaunchTimeout, is_torch_timeout
from .._join import network, rendezvous, variables
from .messages import Failure, Nodes, Secondary

HEARTBEAT_TIMEOUT = 60.0  # after this long without a heartbeat, a node counts as lost
_HEARTBEAT_INTERVAL = 0.1
_LONGEST_MESSAGE = 100_000  # a large value breaks the store's connection


class NodeLink:
    """This node's connection to the job. It has a thread, since a call to a lost host can block.

    Attributes:
        variables: For each local rank, once all nodes have met.
        failure: Another node's, or that of the link itself.
        closed: Whether the job is over on all nodes, or the store is lost.
    """

    def __init__(self, nodes: Nodes, chosen_interface: bool) -> None:
        self.variables: list[dict[str, str]] | None = None
        self.failure: Failure | None = None
        self.closed = threading.Event()
        self._nodes = nodes
        self._chosen_interface = chosen_interface
        self._reports: list[Failure | None] = []
        self._last_heartbeat = time.monotonic()
        self._address = (nodes.master_addr or "").strip("[]")
        self._port = nodes.master_port or rendezvous.DEFAULT_PORT
        if nodes.nnodes > 1:
            threading.Thread(target=self._run, daemon=True).start()
            return
        if not network.is_loopback(self._address):
            self._address = network.LOOPBACK
        listener = network.listen(network.resolve(self._address), nodes.master_port or 0)
        address, self._port = listener.getsockname()[:2]
        self._store = rendezvous.host_store(listener, address)
        self._assign([nodes.nprocs], uuid.uuid4().hex, network.loopback_variables())
        self.closed.set()

    def report(self, failure: Failure | None) -> None:
        """Tell the other nodes how this one ended. A success can yet be followed by a failure."""
        self._reports.append(failure)

    def check(self) -> Failure | None:
        """The failure that this node must stop for, if there is one."""
        overdue = time.monotonic() > self._last_heartbeat + HEARTBEAT_TIMEOUT
        if self.variables and not self.closed.is_set() and overdue:
            silence = f"has been silent for {HEARTBEAT_TIMEOUT:g} s"
            self._record_loss(f"node {self._neighbour}, or node 0, {silence}", timed_out=True)
        return self.failure

    @property
    def _neighbour(self) -> int:
        return (self._nodes.node_rank + 1) % self._nodes.nnodes

    def _record_loss(self, reason: str, *, timed_out: bool) -> None:
        message = f"Lost touch with the job: {reason}. Look for the cause in that node's output."
        self.failure = self.failure or Failure("timeout" if timed_out else "launch", message)

    def _run(self) -> None:
        try:
            self._watch(self._join())
        except LaunchError as error:
            timed_out = isinstance(error, LaunchTimeout)
            self.failure = Failure("timeout" if timed_out else "launch", str(error))
        except Exception as error:
            reason = f"the store on node 0 failed ({str(error).splitlines()[0]})"
            self._record_loss(reason, timed_out=is_torch_timeout(error))
        finally:
            self.closed.set()

    def _join(self) -> rendezvous.Store:
        nodes, poller = self._nodes, rendezvous.Poller(self._nodes.join_timeout)
        while True:
            if nodes.node_rank == 0:
                self._store = rendezvous.host_store_at(self._address, self._port)
            else:
                self._store = rendezvous.connect_store(self._address, lambda: self._port, poller)
            ip = network.resolve(self._address)
            entry = nodes.nprocs, ip, uuid.uuid4().hex
            try:
                meeting, entries = rendezvous.exchange(
                    self._store, "node", nodes.node_rank, nodes.nnodes, entry, poller
                )
                break
            except RuntimeError as error:
                # That was the store of an earlier launch on this port, about to close.
                if nodes.node_rank == 0 or isinstance(error, LaunchError):
                    raise
        sizes, ips, names = zip(*entries, strict=True)
        interfaces = {} if self._chosen_interface else network.interface_variables(ip, ips)
        self._last_heartbeat = time.monotonic()
        self._assign(list(sizes), names[0], interfaces)
        return meeting

    def _assign(self, sizes: list[int], name: str, interfaces: dict[str, str]) -> None:
        nodes = self._nodes
        first = sum(sizes[: nodes.node_rank])
        shared = {
            **interfaces,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": name,
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        worlds = [
            WorldInfo(
                first + local_rank,
                sum(sizes),
                local_rank=local_rank,
                local_world_size=nodes.nprocs,
                node_rank=nodes.node_rank,
                num_nodes=nodes.nnodes,
                master_addr=self._address,
                master_port=self._port,
            )
            for local_rank in range(nodes.nprocs)
        ]
        self.variables = [{**shared, **variables.for_world(world)} for world in worlds]

    def _watch(self, meeting: rendezvous.Store) -> None:
        nodes, beats = self._nodes, 0
        while True:
            meeting.add(f"beat/{nodes.node_rank}", 1)
            if (count := meeting.add(f"beat/{self._neighbour}", 0)) != beats:
                beats, self._last_heartbeat = count, time.monotonic()
            while self._reports:
                if failure := self._reports.pop(0):
                    meeting.compare_set("failure", "", self._encode(failure))
                else:
                    meeting.add("succeeded", 1)
            if meeting.check(["failure"]):
                node, kind, message, rank, exitcode, secondary = json.loads(meeting.get("failure"))
                if node != nodes.node_rank:
                    message = f"On node {node}: {message}"
                    self.failure = Failure(kind, message, rank, exitcode, Secondary(secondary))
                break
            if meeting.add("succeeded", 0) == nodes.nnodes:
                break
            time.sleep(_HEARTBEAT_INTERVAL)
        # The store must stay up until every node has read the outcome.
        with suppress(RuntimeError):
            meeting.add("informed", 1)
        if nodes.node_rank == 0:
            rendezvous.wait_for_count(meeting, "informed", nodes.nnodes, 5)

    def _encode(self, failure: Failure) -> str:
        """As text only: what comes over the network is never unpickled."""
        message, half = failure.message, _LONGEST_MESSAGE // 2
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[:half]}\n[...]\n{message[-half:]}"
        node = self._nodes.node_rank
        return json.dumps(
            [node, failure.kind, message, failure.rank, failure.exitcode, failure.secondary]
        )
