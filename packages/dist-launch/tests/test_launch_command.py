"""The ``dist-launch`` command."""

import json
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from launch_helpers import (
    COMMAND,
    alive,
    command_going_by,
    finish,
    free_port,
    noted_pids,
    run,
    started,
    wait_until,
    write,
)

from dist_launch._cli.main import build_parser, main, parse

REPORT = """
    import atexit, ctypes, json, os, sys
    import torch.distributed as dist
    from launch_helpers import total
    from leaving import destroy_all_groups

    def at_exit():
        assert sys.modules["__main__"].at_exit is at_exit
        unclosed.write(json.dumps(facts))

    dist.init_process_group("gloo")
    unclosed = open(f"{dist.get_rank()}.json", "w")
    facts = dict(name=__name__, argv=sys.argv, path=sys.path[0], total=total(dist.get_rank() + 1))
    facts.update(package=__package__, run=os.environ["TORCHELASTIC_RUN_ID"])
    dist.barrier()
    destroy_all_groups()
    atexit.register(at_exit)
    ctypes.CDLL(None).printf(b"from C;")
"""


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def test_the_installed_command_runs_a_script_as_python_would(tmp_path):
    script = write(tmp_path / "code", "train.py", REPORT)
    command = Path(sys.executable).with_name("dist-launch")
    argv = ["code/train.py", "--nnodes", "7", "--n", "-m", "--", "-h"]
    out, _ = run([command, "--nproc_per_node", "3", "--rdzv-id=mine", *argv], cwd=tmp_path)
    assert out == "from C;" * 3
    facts = {"name": "__main__", "argv": argv, "path": str(script.parent), "total": 6}
    assert reports(tmp_path) == [{**facts, "package": None, "run": "mine"}] * 3


@pytest.mark.slow
def test_a_module_on_two_nodes_set_up_by_variables(tmp_path):
    module = write(tmp_path / "project", "train.py", REPORT)
    env = {"PET_NNODES": 2, "PET_RDZV_ENDPOINT": f"127.0.0.1:{free_port()}", "PET_RDZV_ID": "x"}
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(
                    [*COMMAND, "-m", "project.train", "a"],
                    {**env, "PET_NODE_RANK": node, "PET_NPROC_PER_NODE": node + 1},
                    cwd=tmp_path,
                )
            )
            for node in range(2)
        ]
        for node in nodes:
            finish(node)
    facts = {"name": "__main__", "argv": [str(module), "a"], "path": str(tmp_path), "total": 6}
    assert reports(tmp_path) == [{**facts, "package": "project", "run": "x"}] * 3


def test_prefixed_lines_of_any_executable():
    shell = r'printf "a\n\nbar\rend $LOCAL_RANK"; echo problem >&2'
    flags = ["--nproc-per-node=2", "--rank-prefix", "--no-python"]
    out, err = run([*COMMAND, *flags, "sh", "-c", shell])
    for rank in range(2):
        own = [line for line in out.splitlines() if line.startswith(f"[rank {rank}] ")]
        assert [line[9:] for line in own] == ["a", "", "bar", f"end {rank}"]
    assert len(out.splitlines()) == 8
    assert sorted(err.splitlines()) == ["[rank 0] problem", "[rank 1] problem"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "status", "last_line"),
    [
        ("raise KeyError('the cause')", 1, "KeyError: 'the cause'"),
        ("raise SystemExit(7)", 7, "dist-launch: the job failed. Rank 1 exited with code 7."),
        ("os.kill(os.getpid(), 9)", 137, "ran out of memory."),
    ],
)
def test_a_failure_ends_with_its_cause(end, status, last_line, tmp_path):
    source = f"""
        import os, torch, dist_launch
        with dist_launch.init() as job:
            if job.world.rank == 1:
                {end}
            torch.distributed.all_reduce(torch.ones(1))
    """
    script = write(tmp_path, "fails.py", source)
    _, err = run([*COMMAND, "--nproc-per-node", "3", script], expected=status)
    summary = err[err.index("dist-launch: the job failed. Rank 1") :]
    assert summary.rstrip().endswith(last_line)
    assert "Connection" not in summary
    assert status != 1 or f'File "{script}", line 5, in <module>\n    {end}' in summary


CHECKPOINTS = """
    import os, pathlib, signal, sys, time
    from dist_launch._clock import current as clock
    from launch_helpers import alive, note_pid, noted_pids, wait_until

    rank = os.environ["RANK"]

    def save(number, _):
        name, stays = signal.Signals(number).name, sys.argv[1] == "stay"
        if (name, rank) == ("SIGTERM", "0"):  # the other rank's end must not cut this save short
            wait_until(lambda: os.path.exists("SIGTERM.1"))
            wait_until(lambda: stays or alive(noted_pids(".")) == [os.getpid()])
            clock.let_pass(5, os.getppid())
        pathlib.Path(f"{name}.{rank}").touch()
        if (name, rank) == ("SIGTERM", "0"):
            clock.advance(stays)
        if name == "SIGTERM" and not stays:
            sys.exit(int(sys.argv[1]))

    signal.signal(signal.SIGUSR1, save)
    signal.signal(signal.SIGTERM, save)
    note_pid(".")
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("reaction", "status"), [("0", 0), ("5", 5), ("stay", 1)])
def test_signals_are_forwarded_so_that_every_rank_can_save(reaction, status, tmp_path, clock):
    script = write(tmp_path, "saves.py", CHECKPOINTS)
    flags = ["--nproc-per-node=2", "--shutdown-timeout=6"]
    with started([*command_going_by(clock), *flags, script, reaction], cwd=tmp_path) as command:
        wait_until(lambda: len(noted_pids(tmp_path)) == 2)
        command.send_signal(signal.SIGUSR1)
        wait_until(lambda: len(list(tmp_path.glob("SIGUSR1.*"))) == 2)
        assert len(alive(noted_pids(tmp_path))) == 2
        command.send_signal(signal.SIGTERM)
        finish(command, status)
    assert len(list(tmp_path.glob("SIGTERM.*"))) == 2
    assert alive(noted_pids(tmp_path)) == []


IGNORES_SIGTERM = """
    import signal, time
    from launch_helpers import note_pid

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    note_pid(".")
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_rank_outlives_the_command(number, status, tmp_path):
    script = write(tmp_path, "stays.py", IGNORES_SIGTERM)
    with started([*COMMAND, "--nproc-per-node=2", script], cwd=tmp_path) as command:
        wait_until(lambda: len(noted_pids(tmp_path)) == 2)
        family = [process.pid for process in psutil.Process(command.pid).children(recursive=True)]
        command.send_signal(number)
        finish(command, status)
    wait_until(lambda: not alive(family), 20)


@pytest.mark.parametrize(
    ("flags", "elastic"),
    [
        ("", False),
        ("--standalone --rdzv_backend c10d --nnodes 1:1 --max_restarts 0", False),
        ("--nnodes=2 --node_rank 1 --master_addr a --master-port 5 --monitor-interval 1", False),
        ("--start-method spawn", False),
        ("--nnodes 1:4", True),
        ("--rdzv-backend c10d", True),
        ("--max-restarts 2", True),
        ("-t 3 --log_dir logs", True),
        ("--flag-of-the-future", True),
    ],
)
def test_which_jobs_go_to_torchelastic(flags, elastic):
    options = parse(build_parser(), [*flags.split(), "train.py", "--tee", "3"])
    assert options.elastic == elastic
    assert options.program == ["train.py", "--tee", "3"]


@pytest.mark.parametrize(
    "flags",
    ["--nnode=1 --nproc_per_node=2", "--nproc 2 --nn 1 --stand", "--nproc_per=2 --max_r 0"],
)
def test_a_flag_may_be_abbreviated_and_the_scripts_are_left_alone(flags):
    program = ["job.py", "--r=16", "--nnode=1", "--n", "--nproc", "3"]
    options = parse(build_parser(), [*flags.split(), *program])
    assert (options.nproc_per_node, options.elastic, options.program) == ("2", False, program)


def test_torchelastic_is_told_where_the_script_begins_after_an_abbreviation():
    options = parse(build_parser(), ["--max_r", "2", "job.py", "--r=16"])
    assert (options.elastic, options.flags) == (True, ["--max_restarts", "2", "--"])


def test_windows_gets_as_far_as_being_refused():
    source = """
import signal, pytest, psutil
del signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL
import dist_launch, dist_launch.compat, dist_launch._pytest_plugin, dist_launch._cli.main, sys
sys.platform, sys.argv[1:] = "win32", ["--max-restarts=1", "train.py"]
sys.exit(dist_launch._cli.main.main())
"""
    assert run([sys.executable, "-c", source], expected=1)[1].endswith("On Windows, use WSL.\n")


@pytest.mark.versions
def test_every_flag_of_the_installed_torchrun_is_understood():
    from torch.distributed.run import get_args_parser

    only_print = ("help", "print_completion")
    actions = [action for action in get_args_parser()._actions if action.dest not in only_print]
    assert len(actions) > 20
    for action in actions:
        value = [] if action.nargs == 0 else [next(iter(action.choices or "1"))]
        for flag in action.option_strings:
            options = parse(build_parser(), [flag, *value, "train.py"])
            assert options.elastic or options.program == ["train.py"]
            handed = get_args_parser().parse_args([*options.flags, *options.program])
            assert handed == get_args_parser().parse_args([flag, *value, "train.py"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to run"),
        ("missing.py", "does not exist"),
        ("--no-python no-such-program", "not an executable"),
        ("--no-python -m x", "-m needs Python"),
        ("--nproc-per-node 0 -m x", "not a count"),
        ("--nproc-per-node many -m x", "not a count"),
        ("--nnodes 3:2 -m x", "not a count"),
        ("--nnodes 2 --node-rank 2 -m x", "pass 0 to 1"),
        ("--master-port 99999 -m x", "1 to 65535"),
        ("--shutdown-timeout=-1 -m x", "not a length of time"),
        ("--signals-to-handle SIGKILL -m x", "cannot be forwarded"),
    ],
)
def test_bad_command_lines(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dist-launch", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err
