"""`spawn` in a real Jupyter kernel."""

import signal
import sys

import psutil
import pytest
from launch_helpers import DEADLINE, alive, noted_pids

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    from jupyter_client import KernelManager

    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(DEADLINE)
        yield manager, client, folder
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run_cell(client, source, on_output=None):
    """What the cell shows, by stream, and its error."""
    shown = {"stdout": "", "stderr": "", "error": ""}

    def collect(message):
        content = message["content"]
        if message["msg_type"] == "stream":
            shown[content["name"]] += content["text"]
            if on_output:
                on_output(shown["stdout"])
        elif message["msg_type"] == "error":
            shown["error"] = "\n".join([content["ename"], *content["traceback"]])

    client.execute_interactive(source, output_hook=collect, timeout=DEADLINE, stop_on_error=False)
    return shown


DEFINITIONS = """
import os, pathlib, sys, time, torch, dist_launch, dist_world

class Multiples(torch.utils.data.Dataset):
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return index * factor + dist_world.get_rank()

def work():
    print("hello from", dist_world.get_rank())
    print("warning from", dist_world.get_rank(), file=sys.stderr)
    return [int(x) for x in torch.utils.data.DataLoader(Multiples(), num_workers=1)]

def fail():
    return {}["quoted" + " line"]
"""


def test_cells_define_the_work_and_show_the_output(kernel):
    _, client, _ = kernel
    assert run_cell(client, DEFINITIONS)["error"] == ""
    for factor in (10, 100):
        shown = run_cell(client, f"factor = {factor}\nprint(dist_launch.spawn(work, nprocs=2))")
        assert shown["error"] == ""
        *greetings, result = shown["stdout"].splitlines()
        assert sorted(greetings) == ["hello from 0", "hello from 1"]
        assert result == str([[i * factor + rank for i in range(3)] for rank in range(2)])
        assert "warning from 1" in shown["stderr"]
    error = run_cell(client, "dist_launch.spawn(fail, nprocs=2)")["error"]
    assert error.startswith("KeyError")
    assert 'return {}["quoted" + " line"]' in error


def test_interrupting_the_kernel_stops_the_ranks_and_keeps_the_server(kernel):
    manager, client, folder = kernel
    run_cell(client, DEFINITIONS)
    source = """
def wait():
    pathlib.Path(f"{os.getpid()}.pid").touch()
    print("waiting")
    time.sleep(600)
dist_launch.spawn(wait, nprocs=2)
"""

    def interrupt(text):
        if text.count("waiting") == 2:
            servers.extend(psutil.Process(manager.provisioner.pid).children())
            manager.signal_kernel(signal.SIGINT)

    servers = []
    assert run_cell(client, source, interrupt)["error"].startswith("KeyboardInterrupt")
    assert (len(noted_pids(folder)), alive(noted_pids(folder))) == (2, [])
    again = run_cell(client, "print(dist_launch.spawn(dist_world.get_rank, nprocs=2))")
    assert again["stdout"] == "[0, 1]\n"
    assert [server.is_running() for server in servers] == [True]
