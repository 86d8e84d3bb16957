"""rank_zero_first and rank_zero_broadcast in processes that have no group, and no torch."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from datetime import timedelta

import pytest

from dist_rankzero import rank_zero_broadcast, rank_zero_first
from dist_world import DistributedError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

START = """
import os, pathlib, signal, subprocess, sys, time
import dist_world
from dist_rankzero import rank_zero_broadcast, rank_zero_first

signal.signal(signal.SIGINT, signal.default_int_handler)
rank = int(os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK", 0))
echo = rank_zero_broadcast(lambda value: value)

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


@pytest.fixture
def start(tmp_path):
    """Starts a script with these variables. Whatever still runs at the end is killed."""
    processes = []

    def run(source, variables, *args):
        script = tmp_path / f"script{len(processes)}.py"
        script.write_text(START + source)
        process = subprocess.Popen(
            [sys.executable, "-W", "error", script, *args],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=tmp_path,
            text=True,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        processes.append(process)
        return process

    yield run
    for process in processes:
        with process, suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def output(process):
    out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (0, "")
    return out


def error(process):
    err = process.communicate(timeout=60)[1]
    assert process.returncode
    return err.splitlines()[-1]


def step(size):
    """Each rank's variables in a new SLURM step on one host, where rank 0 hosts the store."""
    job = {"SLURM_JOB_ID": uuid.uuid4().int >> 70, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1}
    job |= {"SLURM_STEP_NUM_TASKS": size, "SLURM_NODEID": 0}
    return [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(size)]


@pytest.fixture(params=["rank 0", "agent"])
def job(request, monkeypatch):
    """Gives each rank's variables, for a store on rank 0 or for torch's own in a launcher."""
    if request.param == "rank 0":
        yield step
        return
    dist = pytest.importorskip("torch.distributed")
    if request.param == "agent with TLS":  # torch before 2.16 ignores it
        monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", uuid.uuid4().hex)
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    if sys.modules["torch"].__version__ < "2.9":  # whose libuv server refuses a socket
        options["use_libuv"] = False
    store = dist.TCPStore(host, port, None, True, timedelta(seconds=60), **options)
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    yield lambda size: [
        shared | {"WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": rank} for rank in range(size)
    ]
    del store


IN_ORDER = """
for step in range(3):
    with rank_zero_first(local=step == 1):
        if rank == 0:
            pathlib.Path(f"{step}").touch()
        assert pathlib.Path(f"{step}").exists()
        assert echo((step, rank)) == (step, 0)
assert echo(bytes([rank]) * 9_000_000) == bytes(9_000_000)
try:
    with rank_zero_first():
        raise KeyError(rank)
except KeyError as error:
    say(error, "torch" in sys.modules)
"""


def test_rank_zero_goes_first(start, job):
    ranks = [start(IN_ORDER, variables) for variables in reversed(job(3))]
    assert [output(rank) for rank in ranks] == ["0 False\n"] * 3


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("job", ["agent"], indirect=True)
def test_torchs_client_and_ours_meet(start, job):
    first, second = job(2)
    imports = "import warnings; warnings.simplefilter('ignore'); import torch.distributed\n"
    ranks = [start(imports + IN_ORDER, first), start("\n" + IN_ORDER, second)]  # on equal lines
    assert [output(rank) for rank in ranks] == ["0 True\n", "0 False\n"]


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("job", ["agent with TLS"], indirect=True)
def test_a_store_that_wants_tls(start, job):
    source = "import warnings; warnings.simplefilter('ignore'); say(echo(rank + 7))"
    assert [output(rank) for rank in [start(source, v) for v in job(2)]] == ["7\n"] * 2


def test_two_jobs_at_once(start):
    jobs = {name: [start("say(echo(sys.argv[1]))", v, name) for v in step(2)] for name in "ab"}
    for name, ranks in jobs.items():
        assert [output(rank) for rank in ranks] == [f"{name}\n"] * 2


def test_ranks_that_were_started_by_hand(start):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        master = {"MASTER_ADDR": "localhost", "MASTER_PORT": reserved.getsockname()[1]}
        ranks = [
            start("say(echo(rank))", master | {"LOCAL_RANK": n, "WORLD_SIZE": 3}) for n in range(3)
        ]
        assert [output(rank) for rank in ranks] == ["0\n"] * 3


GIVE_UP = """
try:
    with rank_zero_first(timeout=0.2):
        say("entered")
except TimeoutError:
    say("timed out")
"""


def test_an_earlier_attempt_is_never_read(start, job):
    zero, one = job(2)
    assert output(start(GIVE_UP, zero)) == "entered\n"  # and nobody has taken its message
    assert output(start(GIVE_UP, one)) == "timed out\n"
    ranks = [start("say(echo(rank))", variables) for variables in (one, zero)]
    assert [output(rank) for rank in ranks] == ["0\n"] * 2


def test_the_next_program_does_not_read_from_a_rank_zero_that_still_runs(start, job):
    zero, one, two = job(3)
    first = start("say(echo('old'))", zero)
    assert output(start("say(echo(None))", one)) == "old\n"
    assert output(start(GIVE_UP, one)) == "timed out\n"
    waiting = start("say(echo(None))", one)
    assert [output(start("say(echo(None))", two)), output(first)] == ["old\n"] * 2
    others = [start("say(echo('new'))", variables) for variables in (zero, two)]
    assert [output(rank) for rank in (waiting, *others)] == ["new\n"] * 3


def test_a_late_rank_still_finds_its_message(start, job):
    zero, one = job(2)
    first = start(GIVE_UP + "say('went on'); sys.stdin.read()", zero)
    assert [first.stdout.readline() for _ in range(2)] == ["entered\n", "went on\n"]
    assert output(start("with rank_zero_first(): say('entered')", one)) == "entered\n"
    output(first)


HELD = """
echo(0)
say("met")
sys.stdin.readline()
say("waiting")
with rank_zero_first(timeout=float(sys.argv[1])):
    pass
"""


@pytest.mark.parametrize(
    ("stop", "timeout", "message"),
    [
        (signal.SIGSTOP, "0.1", "timed out after 0.1 s"),
        (signal.SIGSTOP, "inf", "KeyboardInterrupt"),
        (signal.SIGKILL, "inf", "store does not answer"),
    ],
)
def test_a_host_that_is_stopped_or_killed(start, stop, timeout, message):
    zero, one = ranks = [start(HELD, variables, timeout) for variables in step(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["met\n"] * 2
    zero.send_signal(stop)
    os.waitid(os.P_PID, zero.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    print(file=one.stdin, flush=True)
    assert one.stdout.readline() == "waiting\n"
    if message == "KeyboardInterrupt":
        with suppress(subprocess.TimeoutExpired):
            one.wait(0.3)
        one.send_signal(signal.SIGINT)
    assert message in error(one)


WORKER = """
import multiprocessing, warnings
warnings.simplefilter("ignore")  # about forking beside threads

def work():
    echo(0)

work()
if __name__ == "__main__" and rank == 1:
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_that_a_rank_has_started_is_refused(start, method):
    zero, one = (start(WORKER, variables, method) for variables in step(2))
    assert "in a process that a rank has started" in error(one)
    output(zero)


# What Lightning's launcher does. tests/launchers has the real one.
LAUNCH = """
if "LOCAL_RANK" not in os.environ:
    os.environ.setdefault("NODE_RANK", "0")
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE="6", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    for child in "12":
        command = [sys.executable, "-W", "error", *sys.argv]
        if subprocess.run(command, env=os.environ | {"LOCAL_RANK": child}).returncode:
            os._exit(1)
"""
IMPORT = "sys.modules['lightning'] = sys\n"


@pytest.mark.parametrize(
    "variables",
    [{}, {"RANK": 0}, {"RANK": 0, "WORLD_SIZE": 2}, {"NODE_RANK": 0, "WORLD_SIZE": 6}],
    ids=["alone", "pod", "first pod", "first node"],
)
def test_lightnings_children_get_what_their_parent_got(start, variables):
    only_first = "if rank == 0:\n    with dist_world.only_ranks([0]): echo('not for them')\n"
    assert output(start(IMPORT + only_first + IN_ORDER + LAUNCH, variables)) == "0 False\n" * 3


def test_a_path_is_kept_even_before_lightning_is_imported(start):
    source = "with rank_zero_first(): say(echo(pathlib.Path(str(rank))))"
    assert output(start(source + LAUNCH, {})) == "0\n" * 3


def test_lightning_on_a_later_node(start):
    node = {"NODE_RANK": 1, "WORLD_SIZE": 6}
    block = "with rank_zero_first(local={}), rank_zero_first(local=True): say(rank)\n"
    assert output(start(block.format(True) + LAUNCH, node)) == "0\n1\n2\n"
    message = error(start(block.format(False) + LAUNCH, node))
    assert "after fabric.launch()" in message
    assert "init_process_group" not in message


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("assert echo('kept') == 'kept'; echo([1])", "Import Lightning before the call"),
        (IMPORT + "echo(sys.stdout)", "cannot be pickled"),
        (IMPORT + "echo(bytes(70 << 20)); echo(1)", "64 MiB"),
        (IMPORT + "if rank: echo(1)\nelse: rank_zero_broadcast(int)()", "but rank 0 reached"),
    ],
)
def test_what_was_not_kept_fails_only_in_lightnings_children(start, source, message):
    process = start(f"{source}\nsay(rank)\n{LAUNCH}", {})
    assert process.stdout.readline() == "0\n"
    assert message in error(process)


@pytest.mark.parametrize("lightning", [False, True])
def test_several_hosts_without_a_store_need_a_group(launched, monkeypatch, lightning):
    launched(**step(2)[1] | {"SLURM_STEP_NUM_NODES": 2})
    if lightning:
        monkeypatch.setitem(sys.modules, "lightning", sys)
    for call in (rank_zero_first().__enter__, rank_zero_broadcast(int)):
        with pytest.raises(DistributedError, match="several hosts") as caught:
            call()
        assert ("dist_launch.init()" in str(caught.value)) != lightning
