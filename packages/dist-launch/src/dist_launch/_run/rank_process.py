"""The supervisor's handle on one rank: its process, its channel, its stacks and its output."""

from __future__ import annotations

import codecs
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from threading import Event, Thread

from .._watch.report import name_ranks
from .messages import DUMP_STACK, STOP_SIGNALS, Channel, Failure, Output, Plan, Returned
from .platform import python_command, skip_inherited_destructors
from .rank import run_rank

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")
_CHUNK = 1 << 16
_GIL_WAIT = 1.0


class RankProcess:
    """A rank's process, which waits to be told its rank once it has been started."""

    def __init__(
        self, plan: Plan, fork: bool, siblings: Sequence[RankProcess], caller: Channel
    ) -> None:
        self.number = len(siblings)  # the local rank, until the nodes have met
        self.outcome: Returned | Failure | None = None
        self.exitcode: int | None = None
        self.handling = ""  # as in its latest `Handling`
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the supervisor
        pipes = {fd: os.pipe() for fd in plan.relayed}
        self._outputs = {fd: source for fd, (source, _) in pipes.items()}
        sinks = {fd: sink for fd, (_, sink) in pipes.items()}
        requests, self._stack_requests = os.pipe()
        fds = theirs.detach(), requests, os.dup(self._stack.fileno())

        if not fork:
            command = python_command(run_rank, *fds)
            self._process = subprocess.Popen(
                command, env=plan.rank_env, pass_fds=fds, stdout=sinks.get(1), stderr=sinks.get(2)
            )
            self.pid = self._process.pid
        elif pid := os.fork():
            self.pid = pid
        else:
            caller.socket.close()
            for process in (*siblings, self):
                process._close()
            for fd, sink in sinks.items():
                os.dup2(sink, fd)
                os.close(sink)
            skip_inherited_destructors()
            run_rank(*fds)
        for fd in (*fds, *sinks.values()):
            os.close(fd)

    def start(self, plan: Plan, payload: object, caller: Channel, finished: Event) -> list[Thread]:
        """Send the rank its plan. Returns the threads that relay its output to the caller."""
        self.number = int(plan.env["RANK"])
        # In a thread, since a large payload blocks until it is read.
        Thread(target=self.channel.send, args=(plan, payload), daemon=True).start()
        prefix = f"[rank {self.number}] " if plan.prefix else ""
        relays = [
            Thread(target=_relay, args=(source, fd, prefix, caller, finished))
            for fd, source in self._outputs.items()
        ]
        for thread in relays:
            thread.start()
        return relays

    def _close(self) -> None:
        self.channel.socket.close()
        self._stack.close()
        os.close(self._stack_requests)
        for source in self._outputs.values():
            os.close(source)

    @property
    def working(self) -> bool:
        return self.exitcode is None and self.outcome is None

    def signal(self, number: int) -> None:
        if self.exitcode is None:  # until it is reaped, the id cannot be another process's
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
                if number in STOP_SIGNALS:
                    os.kill(self.pid, signal.SIGCONT)  # a stopped process would not act on it

    def ask_for_stacks(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._stack_requests, b"?")

    def stack(self) -> str:
        """What the rank has written, on request or at a crash."""
        fd = self._stack.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace").strip()

    def exit_failure(self) -> Failure:
        """Describe an exit that the rank did not report."""
        code = self.exitcode or 0
        if code > 0:
            message = f"exited with code {code}."
        elif code == 0:
            message = "exited with code 0 instead of returning."
        else:
            names = {number.value: number.name for number in signal.Signals}
            message = f"was killed by {names.get(-code, f'signal {-code}')}."
            if code == -signal.SIGKILL:
                message += " That usually means that the machine or the job ran out of memory."
        return Failure(
            "died", f"Rank {self.number} {message}\n\n{self.stack()}".rstrip(), self.number, code
        )


def dump_stacks(ranks: Sequence[RankProcess]) -> dict[int, str]:
    """Of the ranks that are still running. One that holds the GIL answers only the signal."""
    working = [rank for rank in ranks if rank.working]
    for rank in working:
        rank.ask_for_stacks()
    _wait_for_stacks(working, _GIL_WAIT)
    for rank in working:
        if not rank.stack():
            rank.signal(DUMP_STACK)
    _wait_for_stacks(working, 3)
    return {rank.number: rank.stack() or "It did not answer." for rank in working}


def _wait_for_stacks(ranks: Sequence[RankProcess], seconds: float) -> None:
    stacks: list[str] = []
    for _ in range(round(seconds / 0.05)):
        previous, stacks = stacks, [rank.stack() for rank in ranks]
        if stacks == previous and all(stacks):
            break
        time.sleep(0.05)


def merge_stacks(stacks: Mapping[int, str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        ranks.setdefault(re.sub(r"Thread 0x\w+", "Thread", stack), []).append(rank)
    return "\n\n".join(
        f"At the timeout, {name_ranks(same)} had this stack:\n{stack}"
        for stack, same in ranks.items()
    )


def _relay(source: int, fd: int, prefix: str, caller: Channel, finished: Event) -> None:
    """Send the caller what is written to a pipe, with the prefix before every line."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pending = ""
    while data := _read(source, finished):
        pending += decoder.decode(data)
        if prefix:
            # A carriage return counts, or a progress bar would not show until it was done.
            end = max(pending.rfind("\n"), pending.rfind("\r")) + 1
            text = "".join(prefix + line for line in _LINE.findall(pending[:end]))
        else:
            # A full read has probably cut a line in two.
            end = (len(data) == _CHUNK and pending.rfind("\n") + 1) or len(pending)
            text = pending[:end]
        pending = pending[end:]
        if text:
            caller.send(Output(fd, text))
    if pending := pending + decoder.decode(b"", final=True):
        caller.send(Output(fd, f"{prefix}{pending}\n" if prefix else pending))


def _read(source: int, finished: Event) -> bytes:
    """The next chunk. A process out of our reach may hold the pipe open after the launch."""
    while True:
        is_last = finished.is_set()
        if wait([source], 0 if is_last else 0.5):
            return os.read(source, _CHUNK)
        if is_last:
            return b""
