"""The command's own process: it makes a plan, runs it, and forwards signals."""

import argparse
import os
import shutil
import signal
import sys
from typing import NoReturn
from urllib.parse import urlsplit

from .._errors import LaunchError
from .._join import devices
from .._run import caller
from .._run.messages import STOP_SIGNALS, USER_SIGNALS, Failure, Nodes, Plan
from .._run.platform import cpu_count
from . import script
from .options import build_parser, parse

_JOIN_TIMEOUT = 900.0  # as long as torchrun waits for the other nodes


def main() -> int:
    """Run the command, and return its exit status."""
    parser = build_parser()
    options = parse(parser, sys.argv[1:])
    try:
        caller.check_platform()
        if options.elastic:
            _exec_torchrun(options)
        plan, signals = _plan(options), _signals(options.signals_to_handle)
        method = "forkserver" if options.start_method == "fork" else options.start_method
        outcome = caller.launch(plan, method, caller.Forwarder(signals))
    except ValueError as error:
        parser.error(str(error))
    except LaunchError as error:
        outcome = Failure("launch", str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `dist-launch ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    if not isinstance(outcome, Failure):
        return 0
    print(f"\ndist-launch: the job failed. {outcome.message}", file=sys.stderr)
    code = outcome.exitcode or 1
    return code if code > 0 else 128 - code


def _plan(options: argparse.Namespace) -> Plan:
    address, port = options.master_addr, options.master_port
    if options.rdzv_endpoint:
        endpoint = urlsplit(f"//{options.rdzv_endpoint}")
        address, port = endpoint.hostname, endpoint.port
    nprocs = _count_ranks(options.nproc_per_node)
    nodes = Nodes(nprocs, options.nnodes, options.node_rank, address, port, _JOIN_TIMEOUT)
    caller.check_nodes(nodes)
    if not options.shutdown_timeout >= 0:
        raise ValueError("--shutdown-timeout is not a length of time. Pass 0 or more seconds.")

    argv, target = options.program, options.program[0]
    as_executable = options.no_python and not options.run_path
    if as_executable and not shutil.which(target):
        raise ValueError(f"{target!r} is not an executable. Check its path and its permissions.")
    if not as_executable and not options.module and not os.path.exists(target):
        raise ValueError(f"{target!r} does not exist. Check the path, or put -m before a module.")
    task = script.run_module if options.module else script.run_script
    if as_executable:
        task = script.run_executable
    elif python := os.environ.get("PYTHON_EXEC"):
        task, argv = script.run_executable, [python, "-u", *["-m"] * options.module, *argv]

    names = {"TORCHELASTIC_RUN_ID": options.rdzv_id, "ROLE_NAME": options.role}
    return Plan(
        task,
        nodes,
        caller.inherited_environment(nodes),
        {name: value for name, value in names.items() if value},
        # Without this command's own directory, in whose place the program's will go.
        sys.path[0 if getattr(sys.flags, "safe_path", False) else 1 :],
        argv,
        relayed=(1, 2) if options.rank_prefix else (),
        prefix=options.rank_prefix,
        grace=options.shutdown_timeout,
        shutdown_timeout=options.shutdown_timeout,
        program=True,
    )


def _count_ranks(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    if text == "cpu":
        return cpu_count()
    if text in ("auto", "gpu"):
        gpus = devices.count_gpus()
    elif text in devices.own_backends():
        gpus = devices.count_devices(text)
    else:
        raise ValueError(
            f"--nproc-per-node {text} is not a count. "
            "Pass 1 or more, gpu, cpu, auto, or a type of device such as xpu."
        )
    if text != "auto" and not gpus:
        raise ValueError(
            f"--nproc-per-node {text} found no {text.upper()}. Pass a number, or auto."
        )
    return gpus or cpu_count()


def _signals(extra: str | None) -> set[int]:
    names = [name.strip() for name in (extra or "").split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(f"{name} cannot be forwarded. Name signals such as SIGALRM.")
    numbers = {*STOP_SIGNALS, *USER_SIGNALS, *(signal.Signals[name] for name in names)}
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return numbers - {signal.SIGHUP} if under_nohup else numbers


def _exec_torchrun(options: argparse.Namespace) -> NoReturn:
    flags = [flag for flag in options.flags if flag not in ("--rank-prefix", "--rank_prefix")]
    # As variables, since a torchrun that does not know these options would refuse them.
    if options.rank_prefix:
        os.environ.setdefault("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "[rank ${rank}] ")
        os.environ.setdefault("PET_TEE", "3")
    command = [sys.executable, "-m", f"{__package__}.elastic", *flags, *options.program]
    os.execv(sys.executable, command)
