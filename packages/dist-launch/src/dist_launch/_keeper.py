"""The keeper: the process that starts one launch's ranks, watches them, and outlives them all.

It does this in place of the caller, which can be killed at any moment, and so needs no signal
handler of ours.
"""

from __future__ import annotations

import functools
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait

import psutil

from . import _processes
from ._child import Child
from ._errors import LaunchError
from ._messages import Channel, Failure, Output, Plan, Returned, Signal, Start
from ._nodes import Link
from ._rank import DUMP_STACK
from ._relay import relay

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

_TICK = 0.05
_SETTLE = 0.05  # for a death to show that came before a report
_SETTLE_ECHO = 3.0  # for the cause of a broken connection to show
_EXIT = 10.0  # for the threads and exit handlers of a rank that has returned
_TELL = 6.0  # for the other nodes to hear of a failure
_ORPHAN_GRACE = 2.0  # from SIGTERM to SIGKILL, when the caller no longer waits for a result


def keep(channel_fd: int, *stdio: int, fork: bool = False) -> None:
    """The keeper's main function. Only a forked rank comes out of it, by SystemExit."""
    os.set_inheritable(channel_fd, False)
    caller = Channel(socket.socket(fileno=channel_fd))
    for target, fd in enumerate(stdio):
        os.dup2(fd, target)
        os.close(fd)
    caller.send(os.getpid())
    caller_pid, plan = caller.receive(), caller.receive()
    if not isinstance(caller_pid, int) or not isinstance(plan, Plan):
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _processes.adopt_orphans()
    children: list[Child] = []
    verdict: Failure | list[Returned]
    keeper_pid = os.getpid()
    try:
        os.chdir(plan.cwd)
        for _ in range(plan.nodes.nprocs):
            children.append(Child(plan, fork, children, caller))
        watch = _Watch(plan, caller, psutil.Process(caller_pid), children)
        verdict = watch.run()
    except Exception as error:
        if os.getpid() != keeper_pid:
            raise
        known = isinstance(error, LaunchError)
        verdict = Failure("launch", str(error) if known else traceback.format_exc())
        _processes.sweep(())
    caller.send(verdict)
    os.killpg(0, signal.SIGKILL)  # itself, and where orphans cannot be adopted, those too


class _Watch:
    def __init__(
        self, plan: Plan, caller: Channel, owner: psutil.Process, children: list[Child]
    ) -> None:
        self.plan, self.caller, self.owner, self.children = plan, caller, owner, children
        self.failures: list[Failure] = []
        self.abandoned = False
        self.stop_by = math.inf  # set by a forwarded signal
        self.relays: list[threading.Thread] = []
        self.over = threading.Event()
        self.wakeup, self._wakeup_end = socket.socketpair()
        self._wakeup_end.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_end.fileno(), warn_on_full_buffer=False)
        # A scheduler signals every process of a job, and the keeper must be the last to go.
        for number in (signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS):
            signal.signal(number, lambda *_: None)
        env = {**plan.env, **plan.overrides}
        self.link = Link(plan.nodes, bool(env.get("GLOO_SOCKET_IFNAME")))

    def run(self) -> Failure | list[Returned]:
        deadline = time.monotonic() + (math.inf if self.plan.timeout is None else self.plan.timeout)
        failure = self._work(deadline)
        self.link.report(failure)
        # Ranks that have returned may still be serving those of other nodes, as RPC workers do.
        if not failure and not self._until(self.link.closed.is_set, deadline):
            failure = self._interruption("the other nodes had not finished")
            self.link.report(failure)
        self._stop(failure)
        if self.link.variables:
            self.link.closed.wait(_TELL)
        self.over.set()
        for thread in self.relays:
            # Only a caller that is slow to read can keep these long.
            while thread.is_alive() and not self.abandoned:
                thread.join(_TICK)
                self._poll(0)
        if not failure or failure.secondary:
            failure = self.link.failure or failure
        outcomes = [child.outcome for child in self.children]
        return failure or [outcome for outcome in outcomes if isinstance(outcome, Returned)]

    def _work(self, deadline: float) -> Failure | None:
        """Run the ranks until all are done, or there is a reason to stop them."""
        if not self._until(lambda: self.link.variables or self.failures, deadline):
            return self._interruption("not every node had joined")
        if self.failures:
            return self.failures[0]
        for child, variables in zip(self.children, self.link.variables or (), strict=True):
            self._start(child, variables)

        def done() -> bool:
            return not any(child.working for child in self.children)

        def explained() -> bool:
            return not self._culprit().secondary or (done() and self.plan.nodes.nnodes == 1)

        # Once a signal has been forwarded, a rank that has ended must not cut short another's save.
        if not self._until(
            lambda: done() or (self.failures and self.stop_by == math.inf), deadline
        ):
            return self.failures[0] if self.failures else self._interruption(None)
        if self.failures:
            self._until(explained, time.monotonic() + _SETTLE_ECHO)
            self._until(done, time.monotonic() + _SETTLE)
            return self._culprit()
        return None

    def _culprit(self) -> Failure:
        """The first failure. A rank that dies is noticed later than the errors that it causes."""
        return min(self.failures, key=lambda failure: (failure.secondary, failure.kind != "died"))

    def _start(self, child: Child, variables: dict[str, str]) -> None:
        child.rank = int(variables["RANK"])
        prefix = f"[rank {child.rank}] " if self.plan.prefix else ""

        def brief() -> None:
            child.channel.send(self.plan)
            child.channel.send(Start(variables))

        threading.Thread(target=brief, daemon=True).start()  # a large plan blocks until it is read
        for fd, source in child.outputs.items():
            emit = functools.partial(self._emit, fd)
            arguments = source, prefix, emit, self.over
            self.relays.append(threading.Thread(target=relay, args=arguments))
            self.relays[-1].start()

    def _emit(self, fd: int, text: str) -> None:
        self.caller.send(Output(fd, text))

    def _until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Attend to events until the condition holds. False if something else ends the wait."""
        while not condition():
            left = min(deadline, self.stop_by) - time.monotonic()
            if left <= 0 or self.abandoned or self.link.check():
                return False
            self._poll(min(left, _TICK))
        return True

    def _poll(self, seconds: float) -> None:
        sources = [child.channel.socket for child in self.children if child.connected]
        ready = wait(
            [self.wakeup, *sources, *([self.caller.socket] * (not self.abandoned))], seconds
        )
        if self.wakeup in ready:
            self.wakeup.recv(4096)
        if self.caller.socket in ready:
            self._obey(self.caller.receive())
        # A process that the caller forked may be holding the channel open.
        self.abandoned = self.abandoned or not _processes.is_alive(self.owner)
        codes = _processes.reap()
        for child in self.children:
            # After reaping, so that the last words of a rank are heard before its exit is judged.
            while child.connected and wait([child.channel.socket], 0):
                message = child.channel.receive()
                child.connected = message is not None
                if isinstance(message, Returned | Failure):
                    child.outcome = message
                    if isinstance(message, Failure):
                        self.failures.append(message)
            if child.pid in codes:
                child.exitcode = codes[child.pid]
                if not child.outcome and (child.exitcode or not self.plan.program):
                    self.failures.append(child.death())

    def _obey(self, message: object) -> None:
        if not isinstance(message, Signal):
            self.abandoned = True
            return
        if message.number in STOP_SIGNALS:
            again = message.number == signal.SIGINT and self.stop_by < math.inf
            self.stop_by = min(self.stop_by, time.monotonic() + (0 if again else self.plan.grace))
            if not self.link.variables:
                self.stop_by = 0  # no rank has begun
        for child in self.children:
            child.signal(message.number)

    def _interruption(self, situation: str | None) -> Failure:
        """Why `_until` gave up."""
        if self.link.failure:
            return self.link.failure
        if self.abandoned:
            return Failure("launch", "The launcher was interrupted or killed.")
        if self.stop_by <= time.monotonic():
            situation = situation or "ranks that did not exit in time were killed"
            return Failure("launch", f"The job was stopped by a signal, and {situation}.")
        expired = f"The launch timed out after {self.plan.timeout:g} s"
        if situation:
            fix = "Check that all nodes run with the same nnodes and master, or raise the timeout."
            return Failure("timeout", f"{expired}: {situation}. {fix}")
        stacks = self._stacks()
        report = "\n\n".join(
            f"Rank {child.rank}:\n{stacks.get(child.rank, 'It had returned.')}"
            for child in self.children
        )
        fix = "Look for the rank that is not where the others are, or raise the timeout."
        return Failure("timeout", f"{expired}.\n\n{report}\n\n{fix}", stacks=stacks)

    def _stacks(self) -> dict[int, str]:
        working = [child for child in self.children if child.working]
        for child in working:
            child.signal(DUMP_STACK)
        stacks: dict[int, str] = {}
        for _ in range(60):
            time.sleep(_TICK)
            previous, stacks = stacks, {child.rank: child.stack() for child in working}
            if stacks == previous and all(stacks.values()):
                break
        return {rank: stack or "It did not answer." for rank, stack in stacks.items()}

    def _stop(self, failure: Failure | None) -> None:
        """End the ranks, and then whatever they started."""
        # Where orphans are not adopted, this is the last chance to find them.
        known = _processes.descendants() if sys.platform != "linux" else []
        for child in self.children:
            if child.working and self.stop_by == math.inf:
                child.signal(signal.SIGTERM)
        for child in self.children:
            with suppress(OSError):
                child.channel.socket.shutdown(socket.SHUT_WR)  # its leave to exit
        start = time.monotonic()
        while left := [child for child in self.children if child.exitcode is None]:
            grace = self.plan.grace if failure else _EXIT
            grace = min(grace, _ORPHAN_GRACE) if self.abandoned else grace
            if time.monotonic() > min(start + grace, self.stop_by):
                break
            self._poll(_TICK)
        for child in left:
            child.signal(signal.SIGKILL)
            if not failure and not self.abandoned:
                self._emit(
                    2,
                    f"dist-launch: rank {child.rank} was killed, as a thread, a process or an exit "
                    f"handler of its own kept it alive for {_EXIT:g} s after it had returned.\n",
                )
        _processes.sweep(known)
        for child in left:
            child.exitcode = -signal.SIGKILL
