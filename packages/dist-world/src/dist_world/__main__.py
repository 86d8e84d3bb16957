"""``python -m dist_world [--json]``: each field, its source, and what looks wrong."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import TypedDict

from ._detect import Reading, candidates, choose
from ._environment import Env, text
from ._errors import WorldError
from ._info import WorldInfo, detect
from ._launchers import FORCE, Derived, launcher_variables
from ._slurm import at_a_prompt

_FIELDS = [field.name for field in fields(WorldInfo)]


class Report(TypedDict):
    values: dict[str, object]
    sources: dict[str, str | None]
    remarks: list[str]
    error: str | None
    variables: dict[str, str]


def main(env: Env, argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dist_world",
        description="Show this process's place in its job, and the variables that say so.",
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    as_json = parser.parse_args(argv).json
    report = examine(env)
    if as_json:
        rest = {key: value for key, value in report.items() if key != "values"}
        output = json.dumps({**report["values"], **rest})
    else:
        output = _table(report)
    # One write, so that the ranks' reports do not interleave.
    print(output + "\n", end="", flush=True)
    return 0 if report["error"] is None else 1


def examine(env: Env) -> Report:
    """Gather whatever can be read. An error is part of the report, and does not replace it."""
    names = sorted(launcher_variables() | {"SLURM_NTASKS"})
    report = Report(
        values=dict.fromkeys(_FIELDS),
        sources=dict.fromkeys(_FIELDS),
        remarks=[],
        error=None,
        variables={name: env[name] for name in names if name in env},
    )
    values = report["values"]
    try:
        reading = choose(env)
        values.update(launcher=reading.name, rank=reading.rank, world_size=reading.world_size)
        try:
            values.update(reading.fields())
            values["master_addr"], values["master_port"] = reading.master()
            report["remarks"] += _remarks(reading)
            detect(env)
        finally:
            known = (field for field in _FIELDS if values[field] is not None)
            report["sources"].update({field: _source(reading, field) for field in known})
    except WorldError as error:
        report["error"] = str(error)
    return report


def _source(reading: Reading, field: str) -> str:
    env, launcher = reading.env, reading.launcher
    if field == "launcher":
        return FORCE if text(env, FORCE) else reading.evidence()[0]
    if field.startswith("master_") and text(env, field.upper()):
        return field.upper()
    if isinstance(launcher.numbers.get(field), Derived):
        names = ", ".join(name for name in launcher.variables(field) if text(env, name))
    else:
        names = reading.source(field)
    return names or "a world of one"


def _remarks(reading: Reading) -> Iterator[str]:
    env = reading.env
    if text(env, FORCE):
        yield f"{FORCE}={text(env, FORCE)} is set, so no other launcher's variables count."
    yield from _disagreements(reading)
    if reading.name is None and not text(env, FORCE):
        if at_a_prompt(env):
            yield (
                "This command was typed into the terminal of an srun --pty step. The other tasks "
                "do not run it, so it is a world of one. Put srun in front of it to run them."
            )
        elif text(env, "SLURM_JOB_ID") or text(env, "SLURM_NTASKS"):
            yield (
                "This process is in a SLURM job, but srun did not start it as a task (sbatch or "
                "salloc without srun), so it is a world of one whatever SLURM_NTASKS says. "
                "Put srun in front of the command to run one process per task."
            )
        else:
            yield "No launcher's variables are set, so this process is a world of one."
    if reading.name == "slurm" and reading.world_size != 1 and text(env, "SLURM_PTY_PORT"):
        yield (
            "This step is, or was started from, an srun --pty step. If its other tasks do not run "
            f"this command, set {FORCE}=none to run alone."
        )
    addr, port = reading.master()
    if reading.world_size != 1 and None in (addr, port):
        yield "The launcher does not say where the ranks meet. Set MASTER_ADDR and MASTER_PORT."
    loopback = addr is not None and (addr in ("localhost", "::1") or addr.startswith("127."))
    if loopback and (reading.fields()["num_nodes"] or 1) > 1:
        yield (
            f"The job has several nodes, but the master address {addr} is each node's own. "
            "Set MASTER_ADDR to the host of rank 0."
        )
    for name in sorted(launcher_variables()):
        if env.get(name, "") != env.get(name, "").strip():
            yield f"{name}={env[name]!r} has space or a line ending around it, which is ignored."


def _disagreements(chosen: Reading) -> Iterator[str]:
    unforced = {name: value for name, value in chosen.env.items() if name != FORCE}
    try:
        for launcher in candidates(unforced):
            other = Reading(launcher, unforced)
            if (other.rank, other.world_size) != (chosen.rank, chosen.world_size):
                yield (
                    f"Two launchers disagree: {_claim(chosen)}, but {_claim(other)}. The first "
                    f"is used. If the second started this process, set {FORCE}={launcher.name}."
                )
    except WorldError as error:
        yield f"A launcher that is not used has an unusable variable: {error}"


def _claim(reading: Reading) -> str:
    rank, size = ("?" if n is None else n for n in (reading.rank, reading.world_size))
    return f"{reading.launcher.name} says rank {rank} of {size}"


def _table(report: Report) -> str:
    shown = {
        field: "-" if value is None else str(value) for field, value in report["values"].items()
    }
    width = max(map(len, shown.values()))
    lines = [
        f"{field:<17} {value:<{width}}  {report['sources'][field] or 'not given'}"
        for field, value in shown.items()
    ]
    lines += [f"note: {remark}" for remark in report["remarks"]]
    if report["error"] is not None:
        lines.append(f"error: {report['error']}")
    if report["variables"]:
        variables = (f"{name}={value!a}" for name, value in report["variables"].items())
        lines.append(f"variables: {' '.join(variables)}")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main(os.environ))
