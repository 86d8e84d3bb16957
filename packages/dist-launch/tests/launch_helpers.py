"""Running programs with a deadline, and checking on the processes that they leave."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import dist_world

DEADLINE = 90
SUPPORT = Path(__file__).parents[3] / "tests/support"
COMMAND = [sys.executable, "-m", "dist_launch"]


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


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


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
    """A port below the ephemeral range, so that no connection takes it before the test does."""
    for offset in range(2000):
        port = 10000 + (os.getpid() * 37 + time.monotonic_ns() // 1000 + offset) % 9000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no free port")


def total(value):
    """The sum over the ranks, by torch's own all-reduce."""
    import torch

    tensor = torch.tensor(value)
    torch.distributed.all_reduce(tensor)
    return tensor.item()
