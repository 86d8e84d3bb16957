"""SLURM's notations for host lists and task counts, and what a step's variables imply."""

from __future__ import annotations

import math
import re

from ._environment import Env, bad, number, text, typed_at_a_prompt, with_values

MAX_HOSTS = 1_000_000

# Ids from here up are those of the batch script, an interactive shell and the like.
_FIRST_RESERVED_STEP = 0xFFFFFFF0

# A prime number of ports, below both torchrun's default and Linux's ephemeral range. The stride
# is their golden section, which keeps the steps of neighbouring jobs far apart.
_FIRST_PORT, _PORTS, _JOB_STRIDE = 20_000, 9_497, 5_869


def first_host(hostlist: str) -> str:
    """The first host of a list such as ``c[042-043],login``. The whole list is checked."""
    if not re.fullmatch(r"([\w.,\s-]|\[[^\[\]]*\])*", hostlist):
        raise ValueError("it has an unmatched bracket, or a character that no host name has")
    patterns = re.findall(r"(?:\[[^\]]*\]|[^,\s\[])+", hostlist)
    if not patterns:
        raise ValueError("it names no host")
    if sum(map(_count_hosts, patterns)) > MAX_HOSTS:
        raise ValueError(f"it names more than the limit of {MAX_HOSTS:,} hosts")
    # Each bracket gives way to its first number, with any leading zeros.
    return re.sub(r"\[\s*([0-9]+)[^\]]*\]", r"\1", patterns[0])


def _count_hosts(pattern: str) -> int:
    """How many hosts a pattern such as ``rack[1-2]_blade[1,3-5]`` names."""
    brackets = re.findall(r"\[([^\]]*)\]", pattern)
    return math.prod(sum(map(_range_length, bracket.split(","))) for bracket in brackets)


def _range_length(item: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20})(?:-([0-9]{1,20}))?", item.strip())
    if not match:
        raise ValueError(f"{item!r} is neither a number nor a range of numbers")
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise ValueError(f"the range {item} runs backwards")
    return last - first + 1


def tasks_on_node(counts: str, node: int) -> int:
    """This node's entry of a list such as ``2(x3),1``, found without expanding the list."""
    runs = []
    for item in counts.split(","):
        match = re.fullmatch(r"([0-9]{1,20})(?:\(x([1-9][0-9]{0,19})\))?", item.strip())
        if not match:
            raise ValueError(f"{item!r} is neither N nor N(xREPEATS)")
        runs.append((int(match[1]), int(match[2] or 1)))
    nodes = 0
    for tasks, repeats in runs:
        nodes += repeats
        if node < nodes:
            return tasks
    raise ValueError(f"it has no entry for node {node}")


def in_step(env: Env) -> bool:
    """Whether srun started this process. sbatch and salloc also set ``SLURM_PROCID``."""
    if not text(env, "SLURM_STEP_NUM_TASKS"):
        return False
    step = number(env, "SLURM_STEP_ID", signed=True)
    return (step is None or 0 <= step < _FIRST_RESERVED_STEP) and not at_a_prompt(env)


def at_a_prompt(env: Env) -> bool:
    """Whether this command was typed into ``srun --pty bash``, so that no other task runs it.

    The variables cannot tell: ``srun --pty python`` has the same, and later steps inherit them.
    """
    if not text(env, "SLURM_PTY_PORT") or text(env, "SLURM_STEP_NUM_TASKS") in ("", "1"):
        return False
    task = with_values(env, "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_PTY_PORT")
    return typed_at_a_prompt(task, number(env, "SLURM_TASK_PID"))


def local_world_size(env: Env) -> int | None:
    """The number of the step's tasks on this node."""
    name = "SLURM_STEP_TASKS_PER_NODE"
    counts, node = text(env, name), number(env, "SLURM_NODEID")
    if not counts or node is None:
        return None
    try:
        return tasks_on_node(counts, node)
    except ValueError as error:
        problem = f"gives no task count for SLURM_NODEID={node}: {error}"
        raise bad(env, name, problem, "Leave both as srun sets them") from None


def master_addr(env: Env) -> str | None:
    """The step's first host."""
    name = "SLURM_STEP_NODELIST"
    hostlist = text(env, name)
    try:
        return first_host(hostlist) if hostlist else None
    except ValueError as error:
        fix = "Leave it as srun sets it, or set MASTER_ADDR to the host of rank 0"
        raise bad(env, name, f"is not a usable host list: {error}", fix) from None


def master_port(env: Env) -> int | None:
    """A port that a step's tasks agree on, and that other steps and nearby jobs do not share."""
    job = number(env, "SLURM_JOB_ID")
    if job is None:
        return None
    step = number(env, "SLURM_STEP_ID", signed=True) or 0
    return _FIRST_PORT + (job * _JOB_STRIDE + step) % _PORTS
