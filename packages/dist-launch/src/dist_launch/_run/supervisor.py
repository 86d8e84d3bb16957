"""The supervisor: the process that starts one launch's ranks, watches them, and exits last.

It does this in place of the caller, which can be killed at any moment, and so needs no signal
handler of ours.
"""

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

from .._errors import LaunchError
from . import platform
from .messages import Channel, Failure, Output, Plan, Returned, Signal, Start
from .nodes import NodeLink
from .rank import DUMP_STACK
from .rank_process import RankProcess

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

_POLL_INTERVAL = 0.05
_DEATH_WAIT = 0.05  # for a death to show that came before a report
_CAUSE_WAIT = 3.0  # for the cause of a broken connection to show
_EXIT_WAIT = 10.0  # for the threads and exit handlers of a rank that has returned
_REPORT_WAIT = 6.0  # for the other nodes to learn of a failure
_ORPHAN_GRACE = 2.0  # from SIGTERM to SIGKILL, when the caller no longer waits for a result


def run_supervisor(channel_fd: int, *stdio: int, fork: bool = False) -> None:
    """The supervisor's main function. Only a forked rank comes out of it, by SystemExit."""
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
    platform.adopt_orphans()
    ranks: list[RankProcess] = []
    outcome: Failure | list[Returned]
    supervisor_pid = os.getpid()
    try:
        os.chdir(plan.cwd)
        for _ in range(plan.nodes.nprocs):
            ranks.append(RankProcess(plan, fork, ranks, caller))
        outcome = _Supervisor(plan, caller, caller_pid, ranks).run()
    except Exception as error:
        if os.getpid() != supervisor_pid:
            raise
        known = isinstance(error, LaunchError)
        outcome = Failure("launch", str(error) if known else traceback.format_exc())
        platform.end_descendants(())
    caller.send(outcome)
    os.killpg(0, signal.SIGKILL)  # itself, and where orphans cannot be adopted, those too


class _Supervisor:
    def __init__(
        self, plan: Plan, caller: Channel, caller_pid: int, ranks: list[RankProcess]
    ) -> None:
        self.plan, self.caller, self.ranks = plan, caller, ranks
        self.caller_process = psutil.Process(caller_pid)
        self.failures: list[Failure] = []
        self.caller_gone = False
        self.stop_by = math.inf  # set by a forwarded signal
        self.relays: list[threading.Thread] = []
        self.finished = threading.Event()
        self.wakeup, self._wakeup_end = socket.socketpair()
        self._wakeup_end.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_end.fileno(), warn_on_full_buffer=False)
        # A scheduler signals every process of a job, and the supervisor must exit last.
        for number in (signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS):
            signal.signal(number, lambda *_: None)
        self.link = NodeLink(plan.nodes, bool(plan.rank_env.get("GLOO_SOCKET_IFNAME")))

    def run(self) -> Failure | list[Returned]:
        deadline = time.monotonic() + (math.inf if self.plan.timeout is None else self.plan.timeout)
        failure = self._run_ranks(deadline)
        self.link.report(failure)
        # Ranks that have returned may still be serving those of other nodes, as RPC workers do.
        if not failure and not self._until(self.link.closed.is_set, deadline):
            failure = self._why_interrupted("the other nodes had not finished")
            self.link.report(failure)
        self._stop(failure)
        if self.link.variables:
            self.link.closed.wait(_REPORT_WAIT)
        self.finished.set()
        for thread in self.relays:
            # Only a caller that is slow to read can keep these long.
            while thread.is_alive() and not self.caller_gone:
                thread.join(_POLL_INTERVAL)
                self._poll(0)
        if not failure or failure.secondary:
            failure = self.link.failure or failure
        outcomes = [rank.outcome for rank in self.ranks]
        return failure or [outcome for outcome in outcomes if isinstance(outcome, Returned)]

    def _run_ranks(self, deadline: float) -> Failure | None:
        """Run the ranks until all are done, or there is a reason to stop them."""
        if not self._until(lambda: self.link.variables or self.failures, deadline):
            return self._why_interrupted("not every node had joined")
        if self.failures:
            return self.failures[0]
        for rank, variables in zip(self.ranks, self.link.variables or (), strict=True):
            self.relays += rank.start(self.plan, Start(variables), self.caller, self.finished)

        def done() -> bool:
            return not any(rank.working for rank in self.ranks)

        def cause_known() -> bool:
            return not self._first_failure().secondary or (done() and self.plan.nodes.nnodes == 1)

        # Once a signal has been forwarded, a rank that has ended must not cut short another's save.
        if not self._until(
            lambda: done() or (self.failures and self.stop_by == math.inf), deadline
        ):
            return self.failures[0] if self.failures else self._why_interrupted(None)
        if self.failures:
            self._until(cause_known, time.monotonic() + _CAUSE_WAIT)
            self._until(done, time.monotonic() + _DEATH_WAIT)
            return self._first_failure()
        return None

    def _first_failure(self) -> Failure:
        """A rank that dies is noticed later than the errors that it causes."""
        return min(self.failures, key=lambda failure: (failure.secondary, failure.kind != "died"))

    def _until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Handle events until the condition holds. False if something else ends the wait."""
        while not condition():
            left = min(deadline, self.stop_by) - time.monotonic()
            if left <= 0 or self.caller_gone or self.link.check():
                return False
            self._poll(min(left, _POLL_INTERVAL))
        return True

    def _poll(self, seconds: float) -> None:
        sources = [rank.channel.socket for rank in self.ranks if rank.connected]
        ready = wait(
            [self.wakeup, *sources, *([self.caller.socket] * (not self.caller_gone))], seconds
        )
        if self.wakeup in ready:
            self.wakeup.recv(4096)
        if self.caller.socket in ready:
            self._on_caller_message(self.caller.receive())
        # A process that the caller forked may be holding the channel open.
        self.caller_gone |= not platform.is_alive(self.caller_process)
        codes = platform.reap()
        for rank in self.ranks:
            # After reaping, so that a rank's last message is read before its exit is judged.
            while rank.connected and wait([rank.channel.socket], 0):
                message = rank.channel.receive()
                rank.connected = message is not None
                if isinstance(message, Returned | Failure):
                    rank.outcome = message
                    if isinstance(message, Failure):
                        self.failures.append(message)
            if rank.pid in codes:
                rank.exitcode = codes[rank.pid]
                if not rank.outcome and (rank.exitcode or not self.plan.program):
                    self.failures.append(rank.exit_failure())

    def _on_caller_message(self, message: object) -> None:
        if not isinstance(message, Signal):
            self.caller_gone = True
            return
        if message.number in STOP_SIGNALS:
            again = message.number == signal.SIGINT and self.stop_by < math.inf
            self.stop_by = min(self.stop_by, time.monotonic() + (0 if again else self.plan.grace))
            if not self.link.variables:
                self.stop_by = 0  # no rank has begun
        for rank in self.ranks:
            rank.signal(message.number)

    def _why_interrupted(self, situation: str | None) -> Failure:
        """Why `_until` gave up."""
        if self.link.failure:
            return self.link.failure
        if self.caller_gone:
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
            f"Rank {rank.number}:\n{stacks.get(rank.number, 'It had returned.')}"
            for rank in self.ranks
        )
        fix = "Look for the rank that is not where the others are, or raise the timeout."
        return Failure("timeout", f"{expired}.\n\n{report}\n\n{fix}", stacks=stacks)

    def _stacks(self) -> dict[int, str]:
        working = [rank for rank in self.ranks if rank.working]
        for rank in working:
            rank.signal(DUMP_STACK)
        stacks: dict[int, str] = {}
        for _ in range(60):
            time.sleep(_POLL_INTERVAL)
            previous, stacks = stacks, {rank.number: rank.stack() for rank in working}
            if stacks == previous and all(stacks.values()):
                break
        return {number: stack or "It did not answer." for number, stack in stacks.items()}

    def _stop(self, failure: Failure | None) -> None:
        """End the ranks, and then whatever they started."""
        # Where orphans are not adopted, this is the last chance to find them.
        known = platform.descendants() if sys.platform != "linux" else []
        for rank in self.ranks:
            if rank.working and self.stop_by == math.inf:
                rank.signal(signal.SIGTERM)
        for rank in self.ranks:
            with suppress(OSError):
                rank.channel.socket.shutdown(socket.SHUT_WR)  # tells it that it may exit
        start = time.monotonic()
        while left := [rank for rank in self.ranks if rank.exitcode is None]:
            grace = self.plan.grace if failure else _EXIT_WAIT
            grace = min(grace, _ORPHAN_GRACE) if self.caller_gone else grace
            if time.monotonic() > min(start + grace, self.stop_by):
                break
            self._poll(_POLL_INTERVAL)
        for rank in left:
            rank.signal(signal.SIGKILL)
            if not failure and not self.caller_gone:
                note = (
                    f"dist-launch: rank {rank.number} was killed, as a thread, a process or an "
                    f"exit handler of its own kept it alive for {_EXIT_WAIT:g} s after it had "
                    "returned.\n"
                )
                self.caller.send(Output(2, note))
        platform.end_descendants(known)
        for rank in left:
            rank.exitcode = -signal.SIGKILL
