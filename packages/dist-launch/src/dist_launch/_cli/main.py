"""The command's own process: it reads torchrun's options, makes a plan of them, and runs it."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import urlsplit

from .._errors import LaunchError
from .._join import devices
from .._run import caller
from .._run.messages import STOP_SIGNALS, USER_SIGNALS, Failure, Nodes, Plan
from .._run.platform import cpu_count
from . import script

_JOIN_TIMEOUT = 900.0  # as long as torchrun waits for the other nodes

_EPILOG = """\
Each option may be spelt with underscores, or set by a variable: PET_NPROC_PER_NODE=4.
A range of nodes, restarts, a rendezvous back end other than static, and any other option of
torchrun's (--log-dir, --tee, ...) hand the job to torchelastic. See `torchrun --help` for those."""

# Options of torchrun's that a fixed-size job does without, and the values that leave them unused.
_ELASTIC = {
    "max-restarts": "0",
    "rdzv-backend": "static",
    "rdzv-conf": "",
    "log-dir": "",
    "redirects": "0",
    "tee": "0",
    "local-ranks-filter": "",
    "duplicate-stdout-filters": "",
    "duplicate-stderr-filters": "",
    "event-log-handler": "null",
    "logs-specs": "",
    "numa-binding": "",
    "log-line-prefix-template": "",
    "exit-barrier-timeout": "",
}
_SHORT = {"module": ["-m"], "redirects": ["-r"], "tee": ["-t"]}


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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dist-launch",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [arguments]",
        description="Run a script on several ranks, as torchrun does.",
        epilog=_EPILOG,
        allow_abbrev=False,  # or a script's own --n or --log would be refused as ambiguous
    )

    def add(name: str, text: str = "", **options: object) -> None:
        variable = f"PET_{name.replace('-', '_').upper()}"
        value = os.environ.get(variable, "").strip()
        if options.get("action") == "store_true":
            if value.lower() not in ("", "0", "1", "false", "true"):
                parser.error(f"{variable}={value!r} is not a switch. Set it to 0 or 1.")
            options["default"] = value.lower() in ("1", "true")
        elif value:
            options["default"] = value
        flags = [*_SHORT.get(name, ()), f"--{name}"]
        action = parser.add_argument(*flags, help=text or argparse.SUPPRESS, **options)  # type: ignore[arg-type]
        if "-" in name:
            options.update(dest=action.dest, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
            parser.add_argument(f"--{name.replace('-', '_')}", **options)  # type: ignore[arg-type]

    switch = {"action": "store_true"}
    add(
        "nproc-per-node",
        "ranks here: a number, gpu, cpu, auto, xpu, ... (1)",
        default="1",
        metavar="N",
    )
    add("nnodes", "nodes in the job (1)", default="1", metavar="N")
    add("node-rank", "this node's number (0)", type=int, default=0, metavar="N")
    add("master-addr", "node 0's name or address (127.0.0.1)", default="127.0.0.1", metavar="HOST")
    add("master-port", "a port there (a free one; 29500 for several nodes)", type=int, metavar="N")
    add("rdzv-endpoint", "both of those in one", metavar="HOST:PORT")
    add("standalone", "meet on this host, on a free port", **switch)
    add("module", "run a module, as python -m does", **switch)
    add("no-python", "run any executable", **switch)
    add("rank-prefix", "start each line of output with [rank N]", **switch)
    add(
        "shutdown-timeout",
        "time for ranks to exit once they are told to stop (30)",
        type=float,
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or caller.SHUTDOWN_TIMEOUT,
        metavar="SECONDS",
    )
    add("start-method", "spawn starts fresh interpreters", choices=["spawn", "fork", "forkserver"])
    add("rdzv-id", "the value of TORCHELASTIC_RUN_ID", metavar="NAME")
    add("role", "the value of ROLE_NAME", metavar="NAME")
    for name in ("monitor-interval", "local-addr", "signals-to-handle"):
        add(name)
    for name in ("run-path", "virtual-local-rank"):
        add(name, **switch)
    for name, unused in _ELASTIC.items():
        add(name, default=unused)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _spelt_out(parser: argparse.ArgumentParser, word: str) -> str:
    """The word with its flag in full, if that is the beginning of exactly one option."""
    start, equals, value = word.partition("=")
    flags = {
        action.dest: flag
        for action in parser._actions
        for flag in action.option_strings
        if start.startswith("--") and flag.startswith(start)
    }
    return flags.popitem()[1] + equals + value if len(flags) == 1 else word


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse, and say in ``elastic`` whether the job is one for torchelastic."""
    argv = list(argv)
    options, unknown = parser.parse_known_args(argv)
    # One by one, since the value of an unknown flag is taken for the script.
    while short := next((word for word in unknown if _spelt_out(parser, word) != word), None):
        argv[argv.index(short)] = _spelt_out(parser, short)
        options, unknown = parser.parse_known_args(argv)
    options.flags = list(argv[: len(argv) - len(options.program)])
    if options.program[:1] == ["--"]:
        del options.program[0]
    # The same for torchrun, if we know where the script begins.
    options.flags += ["--"] * (not unknown)
    if not options.program:
        parser.error("there is nothing to run. Name a script, or a module after -m.")
    if options.module and options.no_python:
        parser.error("-m needs Python. Leave out -m or --no-python.")
    low, _, high = options.nnodes.partition(":")
    if not (low.isdecimal() and (high or low).isdecimal() and 0 < int(low) <= int(high or low)):
        parser.error(f"--nnodes {options.nnodes} is not a count. Pass a number, or MIN:MAX.")
    options.nnodes = int(low)
    if options.standalone:  # as in torchrun, it overrides the other ways to meet
        options.rdzv_backend, options.rdzv_endpoint, options.rdzv_id = "static", None, None
        options.master_addr, options.master_port = "127.0.0.1", None
    used = any(vars(options)[name.replace("-", "_")] != idle for name, idle in _ELASTIC.items())
    options.elastic = bool(
        used or unknown or int(high or low) != int(low) or options.virtual_local_rank
    )
    return options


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
