"""Running programs with a deadline, and checking on the processes that they leave."""

import atexit
import os
import random
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

import dist_world
from clocks import DEADLINE, wait_until
from dist_launch._run import rank
from dist_launch._run.messages import Failure

SUPPORT = Path(__file__).parents[3] / "tests/support"
COMMAND = [sys.executable, "-m", "dist_launch"]

_reserved = ExitStack()
atexit.register(_reserved.close)


def python_going_by(clock, source):
    """The command for a program whose launches go by a set clock."""
    setting = f"dist_launch._clock.current = clocks.SetClock({str(clock.folder)!r})"
    return [sys.executable, "-c", f"import clocks, dist_launch._clock; {setting}\n{source}"]


def command_going_by(clock):
    return python_going_by(clock, "import runpy; runpy.run_module('dist_launch', None, '__main__')")


def note_reports(folder):
    """In a rank: leave a file there once this rank has told its supervisor that it has failed."""
    send = rank.supervisor.send

    def noting(message):
        send(message)
        if isinstance(message, Failure):
            Path(folder, f"{message.rank}.reported").touch()

    rank.supervisor.send = noting


def wait_for_reports(folder, count, clock):
    """In a rank: until the supervisor has acted on so many other ranks' failures."""
    wait_until(lambda: len(list(Path(folder).glob("*.reported"))) == count)
    clock.wait_for_turns(os.getppid())


def write(folder, name, source):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


@contextmanager
def started(command, env=None, **options):
    """A process that no launcher has touched. It and its descendants are gone afterwards."""
    outer = dist_world.launcher_variables() | {"OMP_NUM_THREADS"}
    base = {k: v for k, v in os.environ.items() if k not in outer and not k.startswith("PYTEST_")}
    paths = [str(Path(__file__).parent), str(SUPPORT), base.get("PYTHONPATH")]
    base["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with subprocess.Popen(
        [str(part) for part in command],
        env={**base, **{name: str(value) for name, value in (env or {}).items()}},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.Error):
                        member.kill()


def finish(process, expected=0):
    """Wait, check the exit status unless ``expected`` is None, and return stdout and stderr."""
    out, err = process.communicate(timeout=DEADLINE)
    assert expected in (None, process.returncode), f"exit {process.returncode}\n{out}\n{err}"
    return out, err


def run(command, env=None, expected=0, **options):
    with started(command, env, **options) as process:
        return finish(process, expected)


def note_pid(folder, pid=None):
    Path(folder, f"{pid or os.getpid()}.pid").touch()


def noted_pids(folder):
    return [int(path.stem) for path in Path(folder).glob("*.pid")]


def alive(pids):
    def running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    return [pid for pid in pids if running(pid)]


def listening(*processes):
    """The addresses on which these processes accept TCP connections."""
    sockets = [c for process in processes for c in process.net_connections("tcp")]
    return {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}


def free_port():
    """A port that neither a connection nor another test can take before this test does.

    It is below the ephemeral range, and this process holds the UDP port of that number as a lock.
    """
    for port in random.SystemRandom().sample(range(10_000, 19_000), 2000):
        with suppress(OSError), ExitStack() as stack:
            lock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            lock.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            _reserved.push(stack.pop_all())
            return port
    raise AssertionError("no free port")


def total(value):
    """The sum over the ranks, by torch's own all-reduce."""
    import torch

    tensor = torch.tensor(value)
    torch.distributed.all_reduce(tensor)
    return tensor.item()
