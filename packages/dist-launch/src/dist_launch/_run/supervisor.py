"""The supervisor: the process that starts one launch's ranks, watches them, and exits last.

It does this in place of the caller, which can be killed at any moment.
"""

import math
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from multiprocessing.connection import wait

import psutil

from .._errors import LaunchError
from . import platform
from .messages import (
    ASK_HANDLING,
    STOP_SIGNALS,
    USER_SIGNALS,
    Channel,
    Failure,
    Handling,
    Logged,
    Output,
    Plan,
    Returned,
    Secondary,
    Signal,
)
from .nodes import NodeLink
from .platform import OwnTime
from .rank_process import RankProcess, dump_stacks, merge_stacks

_POLL_INTERVAL = 0.05
_DEATH_WAIT = 0.05  # for a death to show that came before a report
_CAUSE_WAIT = 3  # for the cause of a secondary error to show
_CLEANUP_WAIT = 30  # the same, while a rank is handling an exception
_EXIT_WAIT = 10.0  # for the threads and exit handlers of a rank that has returned
_REPORT_WAIT = 6.0  # for the other nodes to learn of a failure
_ORPHAN_GRACE = 2.0  # from SIGTERM to SIGKILL, when the caller no longer waits for a result
_LONGEST_SHUTDOWN = 1e9  # since infinity stands for no signal


def run_supervisor(channel_fd: int, *stdio: int, fork: bool = False) -> None:
    """The supervisor's main function. Only a forked rank comes out of it, by SystemExit."""
    os.set_inheritable(channel_fd, False)
    caller = Channel(socket.socket(fileno=channel_fd))
    for target, fd in enumerate(stdio):
        os.dup2(fd, target)
        os.close(fd)
    caller.send(os.getpid())
    if not isinstance(plan := caller.receive(), Plan):
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    platform.adopt_orphans()
    ranks: list[RankProcess] = []
    outcome: Failure | list[Returned]
    supervisor_pid, folder = os.getpid(), None
    try:
        os.chdir(plan.cwd)
        # The fork server's temporary directory may have been given up, and removed.
        os.environ.clear()
        os.environ.update(plan.rank_env)
        tempfile.tempdir = None
        for _ in range(plan.nodes.nprocs):
            ranks.append(RankProcess(plan, fork, ranks, caller))
        folder = tempfile.mkdtemp(prefix="dist-launch-errors-")
        supervisor = _Supervisor(plan, caller, ranks, folder)
        outcome = supervisor.run()  # it stays, since a late signal still writes to its socket
    except Exception as error:
        if os.getpid() != supervisor_pid:
            raise
        known = isinstance(error, LaunchError)
        outcome = Failure("launch", str(error) if known else traceback.format_exc())
        platform.end_descendants(())
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    caller.send(outcome)
    os.killpg(0, signal.SIGKILL)  # itself, and where orphans cannot be adopted, those too


class _Supervisor:
    def __init__(self, plan: Plan, caller: Channel, ranks: list[RankProcess], folder: str) -> None:
        self.plan, self.caller, self.ranks, self.folder = plan, caller, ranks, folder
        self.now = plan.clock.now
        self.caller_process = psutil.Process(plan.caller_pid)
        self.failures: list[Failure] = []
        self.caller_gone = False
        # A caller that forwards no SIGTERM may die of one, and the ranks then need their time.
        self.orphan_grace = _ORPHAN_GRACE if plan.forwards_sigterm else math.inf
        self.stop_by = math.inf  # set by a forwarded signal
        self.relays: list[threading.Thread] = []
        self.finished = threading.Event()
        self.wakeup, self._wakeup_end = socket.socketpair()
        self._wakeup_end.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_end.fileno(), warn_on_full_buffer=False)
        # A scheduler signals every process of a job, and the supervisor must exit last.
        for number in (signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS):
            signal.signal(number, lambda *_: None)
        self.payload = caller.receive()
        self.link = NodeLink(plan.nodes, bool(plan.rank_env.get("GLOO_SOCKET_IFNAME")))

    def run(self) -> Failure | list[Returned]:
        deadline = self.now() + (math.inf if self.plan.timeout is None else self.plan.timeout)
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
        if self.link.failure and (not failure or self.link.failure.secondary < failure.secondary):
            failure = self.link.failure
        outcomes = [rank.outcome for rank in self.ranks]
        return failure or [outcome for outcome in outcomes if isinstance(outcome, Returned)]

    def _run_ranks(self, deadline: float) -> Failure | None:
        """Run the ranks until all are done, or there is a reason to stop them."""
        if not self._until(lambda: self.link.variables or self.failures, deadline):
            return self._why_interrupted("not every node had joined")
        if self.failures:
            return self.failures[0]
        for rank, variables in zip(self.ranks, self.link.variables or (), strict=True):
            error_file = os.path.join(self.folder, f"{variables['RANK']}.json")
            env = {**self.plan.env, **variables, "TORCHELASTIC_ERROR_FILE": error_file}
            plan = replace(self.plan, env=env)
            self.relays += rank.start(plan, self.payload, self.caller, self.finished)
        self.payload = None

        # Once a signal has been forwarded, a rank that has ended must not cut short another's save.
        if not self._until(
            lambda: self._done() or (self.failures and self.stop_by == math.inf), deadline
        ):
            return self._first_failure() if self.failures else self._why_interrupted(None)
        return self._find_cause(deadline) if self.failures else None

    def _done(self) -> bool:
        return not any(rank.working for rank in self.ranks)

    def _find_cause(self, deadline: float) -> Failure:
        """A rank that has raised can take long to clean up, while the others notice at once."""

        def known() -> bool:
            return not self._first_failure().secondary or (
                self._done() and self.plan.nodes.nnodes == 1
            )

        def cleaning_up() -> list[RankProcess]:
            return [rank for rank in self.ranks if rank.working and rank.handling]

        def needs_stacks() -> bool:
            return stacks is None and self._first_failure().secondary == Secondary.TIMEOUT

        stacks: dict[int, str] | None = None
        for seconds in range(1, _CLEANUP_WAIT + 1):
            self._until(lambda: known() or needs_stacks(), self.now() + 1)
            if needs_stacks():  # at once, since the absent ranks may move on
                stacks = dump_stacks(self.ranks)
            if known():
                break
            if seconds >= _CAUSE_WAIT and (not cleaning_up() or self.now() > deadline):
                break
            for rank in self.ranks:
                if rank.working:
                    rank.signal(ASK_HANDLING)
        shown_by = time.monotonic() + _DEATH_WAIT  # the kernel's delay, which no clock changes
        self._until(lambda: self._done() or time.monotonic() > shown_by, math.inf)
        failure = self._first_failure()
        if failure.secondary and (late := cleaning_up()):
            note = f"Rank {late[0].number} was still handling this, which may be the cause:"
            message = f"{failure.message}\n\n{note}\n\n{late[0].handling}"
            return replace(failure, message=message.rstrip())
        if stacks and failure.secondary == Secondary.TIMEOUT:
            waiters = {
                other.rank for other in self.failures if other.secondary == Secondary.TIMEOUT
            }
            absent = merge_stacks({r: stack for r, stack in stacks.items() if r not in waiters})
            return replace(failure, message=f"{failure.message}\n\n{absent}".rstrip())
        return failure

    def _first_failure(self) -> Failure:
        """A rank that dies is noticed later than the errors that it causes."""
        return min(self.failures, key=lambda failure: (failure.secondary, failure.kind != "died"))

    def _until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Handle events until the condition holds. False if something else ends the wait."""
        while not condition():
            left = min(deadline, self.stop_by) - self.now()
            remote = self.link.check()
            if left <= 0 or self.caller_gone or (remote and not remote.secondary):
                return False
            if remote and remote not in self.failures:
                self.failures.append(remote)  # secondary: its cause may yet show on this node
            self._poll(min(left, _POLL_INTERVAL))
        return True

    def _poll(self, seconds: float) -> None:
        sources = [rank.channel.socket for rank in self.ranks if not rank.channel.ended]
        sources += [self.wakeup] if self.caller_gone else [self.wakeup, self.caller.socket]
        ready = wait(sources, self.plan.clock.real_seconds(seconds))
        if self.wakeup in ready:
            self.wakeup.recv(4096)
        if self.caller.socket in ready:
            self._on_caller_message(self.caller.receive())
        # A process that the caller forked may be holding the channel open.
        self.caller_gone |= not platform.is_alive(self.caller_process)
        codes = platform.reap()
        for rank in self.ranks:
            # After reaping, so that a rank's last message is read before its exit is judged.
            # A live rank gets only a turn, or one that logs without pause would keep us here.
            for message in islice(rank.channel.arrived(), None if rank.pid in codes else 100):
                self._on_rank_message(rank, message)
            if rank.pid in codes:
                rank.exitcode = codes[rank.pid]
                if not rank.outcome and (rank.exitcode or not self.plan.program):
                    self.failures.append(rank.exit_failure())

    def _on_rank_message(self, rank: RankProcess, message: object) -> None:
        if isinstance(message, Logged):
            self.caller.send(message)
        elif isinstance(message, Handling):
            rank.handling = message.traceback
        elif isinstance(message, Returned | Failure):
            rank.outcome = message
            if isinstance(message, Failure):
                self.failures.append(message)

    def _on_caller_message(self, message: object) -> None:
        if not isinstance(message, Signal):
            self.caller_gone = True
            return
        if message.number in STOP_SIGNALS:
            self.orphan_grace = _ORPHAN_GRACE
            again = message.number == signal.SIGINT and self.stop_by < math.inf
            self._stop_in(0 if again else self.plan.shutdown_timeout)
            if not self.link.variables:
                self.stop_by = 0  # no rank has begun
        for rank in self.ranks:
            rank.signal(message.number)

    def _stop_in(self, seconds: float) -> None:
        self.stop_by = min(self.stop_by, self.now() + min(seconds, _LONGEST_SHUTDOWN))

    def _why_interrupted(self, situation: str | None) -> Failure:
        """Why `_until` gave up."""
        if self.link.failure:
            return self.link.failure
        if self.caller_gone:
            return Failure("launch", "The launcher was interrupted or killed.")
        if self.stop_by <= self.now():
            situation = situation or "ranks that did not exit in time were killed"
            return Failure("launch", f"The job was stopped by a signal, and {situation}.")
        expired = f"The launch timed out after {self.plan.timeout:g} s"
        if situation:
            fix = "Check that all nodes run with the same nnodes and master, or raise the timeout."
            return Failure("timeout", f"{expired}: {situation}. {fix}")
        stacks = dump_stacks(self.ranks)
        report = "\n\n".join(
            f"Rank {rank.number}:\n{stacks.get(rank.number, 'It had returned.')}"
            for rank in self.ranks
        )
        fix = "Look for the rank that is not where the others are, or raise the timeout."
        return Failure("timeout", f"{expired}.\n\n{report}\n\n{fix}", stacks=stacks)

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
        left = self._wait_for_exits(failure)
        for rank in left:
            rank.signal(signal.SIGKILL)
            if not failure and self.stop_by == math.inf:
                note = (
                    f"dist-launch: rank {rank.number} was killed, as a thread, a process or an "
                    f"exit handler of its own kept it alive for {_EXIT_WAIT:g} s after it had "
                    "returned.\n"
                )
                self.caller.send(Output(2, note))
        platform.end_descendants(known)
        for rank in left:
            rank.exitcode = -signal.SIGKILL

    def _wait_for_exits(self, failure: Failure | None) -> list[RankProcess]:
        """Returns the ranks whose time has run out."""
        start = self.now()
        own_times: list[OwnTime] = []
        while left := [rank for rank in self.ranks if rank.exitcode is None]:
            if self.caller_gone:
                self._stop_in(min(self.plan.shutdown_timeout, self.orphan_grace))
            if len(own_times) != len(left):  # while ranks are exiting, the rest may be in a queue
                own_times = [OwnTime(rank.pid) for rank in left]
            if self.stop_by < math.inf:
                is_late = self.now() >= self.stop_by
            elif failure:
                is_late = self.now() >= start + self.plan.grace
            else:
                is_late = min(each.read() for each in own_times) > _EXIT_WAIT
            if is_late:
                break
            self._poll(_POLL_INTERVAL)
        return left
