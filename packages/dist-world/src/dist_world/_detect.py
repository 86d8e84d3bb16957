"""Choosing among the launchers whose variables are set, and reading the chosen one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ._environment import Env, bad, host, number, set_within, text, with_values
from ._errors import WorldError
from ._launchers import (
    FORCE,
    LAUNCHERS,
    LIGHTNING,
    NAMED,
    TORCHRUN,
    Derived,
    Launcher,
    set_by_a_launcher,
)

# The fields that describe the nodes, with their values in a world of one.
NODE_FIELDS = {"local_rank": 0, "local_world_size": 1, "node_rank": 0, "num_nodes": 1}

_LEFT_OVER = f"If it is left over from another job, unset it or set {FORCE}=none"

# Stands for "no launcher", so that every environment can be read in the same way.
_NO_LAUNCHER = Launcher("none")


class Reading:
    """What one launcher's variables say.

    Only the rank and the size are read at once: most callers want nothing else, and should neither
    pay for the rest nor fail on it.
    """

    def __init__(self, launcher: Launcher, env: Env) -> None:
        self.launcher = launcher
        self.env = env
        self.rank: int | None = 0
        self.world_size: int | None = 1
        if launcher is _NO_LAUNCHER:
            return
        self.rank = rank = self.number("rank")
        self.world_size = size = self.number("world_size")
        if size is None:
            return
        if size == 0:
            raise bad(env, self.source("world_size"), "leaves no rank", "Set it to 1 or more")
        if rank is None and size == 1:
            self.rank = 0
        elif rank is not None and rank >= size:
            raise self.conflict("rank", "must be below", "world_size")

    @property
    def name(self) -> str | None:
        return None if self.launcher is _NO_LAUNCHER else self.launcher.name

    def fields(self) -> dict[str, int | None]:
        """The ranks and sizes, checked against each other."""
        values = {"rank": self.rank, "world_size": self.world_size}
        values.update({field: self.number(field) for field in NODE_FIELDS})
        for index, count in (("local_rank", "local_world_size"), ("node_rank", "num_nodes")):
            if values[count] == 0:
                raise bad(self.env, self.source(count), "leaves no rank", "Set it to 1 or more")
            for low, high in ((index, count), (index, "world_size"), (count, "world_size")):
                value, limit = values[low], values[high]
                if value is not None and limit is not None and value + (low == index) > limit:
                    rule = "must be below" if low == index else "cannot be above"
                    raise self.conflict(low, rule, high)
        if self.world_size == 1:
            values.update(NODE_FIELDS)
        return values

    def master(self) -> tuple[str | None, int | None]:
        """Where the ranks meet. The user's own choice wins under any launcher."""
        if text(self.env, FORCE).lower() == "none":
            return None, None  # these processes must not meet
        addr, port = host(self.env, "MASTER_ADDR"), number(self.env, "MASTER_PORT")
        # Port 0 asks for any free port, which no second process could find.
        if port is not None and not (0 if self.world_size == 1 else 1) <= port <= 65535:
            raise bad(self.env, "MASTER_PORT", "is not a port", "Set it between 1 and 65535")
        if addr is None and self.launcher.master_addr is not None:
            addr = self.launcher.master_addr.read(self.env)
        return addr, self.number("master_port") if port is None else port

    def require(self, field: str) -> int:
        """A field's value, or an error that says how to supply it."""
        value: int | None = self.fields()[field] if field in NODE_FIELDS else getattr(self, field)
        if value is not None:
            return value
        names = self.launcher.variables(field)
        if field in NODE_FIELDS and not names:
            fix = "Export RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE for each process"
        elif field in NODE_FIELDS:
            fix = f"Export {names[0]} for each process"
        else:
            name = "RANK" if self.name == "lightning" and field == "rank" else names[0]
            fix = f"Export {name} for each process, or ask once the process group exists"
        raise WorldError(
            f"{field} is not given by the variables of launcher {self.name!r} "
            f"({self.shown() or 'none is set'}). {fix}. If this process is meant to run alone, "
            f"set {FORCE}=none."
        )

    def source(self, field: str) -> str:
        """The variable that a field is read from."""
        names = self.launcher.variables(field)
        return next((name for name in names if text(self.env, name)), "")

    def evidence(self) -> list[str]:
        """The launcher's variables that are set."""
        return [name for name in dict.fromkeys(map(self.source, self.launcher.numbers)) if name]

    def shown(self) -> str:
        """Those variables with their values, for an error."""
        variables = with_values(self.env, *self.evidence())
        return " ".join(f"{name}={value!r}" for name, value in variables)

    def number(self, field: str) -> int | None:
        source = self.launcher.numbers.get(field, ())
        if isinstance(source, Derived):
            return source.read(self.env)
        for name in source:
            value = number(self.env, name)
            if value is not None:
                return value
        return None

    def conflict(self, field: str, rule: str, limit: str) -> WorldError:
        name = self.source(limit)
        problem = f"{rule} {name}={text(self.env, name)!r}"
        return bad(self.env, self.source(field), problem, f"Correct one of them. {_LEFT_OVER}")


def candidates(env: Env) -> Iterator[Launcher]:
    """The forced launcher, or else each one whose variables are set, in order of precedence."""
    forced = text(env, FORCE).lower()
    if not forced:
        if TORCHRUN.present(env):
            yield LIGHTNING if _rank_is_the_pods(env) else TORCHRUN
        elif LIGHTNING.present(env):
            yield LIGHTNING
        for launcher in NAMED:
            if launcher.present(env):
                yield launcher
    elif forced != "none":
        known = {launcher.name: launcher for launcher in LAUNCHERS}
        if forced not in known:
            raise bad(env, FORCE, "is not a launcher", f"Use one of {', '.join(known)} or none")
        yield known[forced]


def _rank_is_the_pods(env: Env) -> bool:
    """Whether ``RANK`` is too low to be this process's: Lightning leaves it as the pod set it."""
    if set_by_a_launcher(env):
        return False
    rank = number(env, "RANK") or 0
    local_rank, node = _number_or_zero(env, "LOCAL_RANK"), _number_or_zero(env, "NODE_RANK")
    # Each earlier rank of this node, and each earlier node, takes at least one lower rank.
    return rank in (0, node) and rank < local_rank + node


def _number_or_zero(env: Env, name: str) -> int:
    """The value, or 0. One that is unusable fails only the queries that need it."""
    try:
        return number(env, name) or 0
    except WorldError:
        return 0


def choose(env: Env) -> Reading:
    """Read the launcher that started this process."""
    bare = None
    for launcher in candidates(env):
        reading = Reading(launcher, env)
        if bare is not None:
            return _check_local_rank(_choose_between(bare, reading))
        if launcher.name not in ("torchrun", "lightning") or text(env, FORCE):
            return reading
        bare = reading
        if launcher is TORCHRUN and reading.world_size is not None and set_by_a_launcher(env):
            break
    return Reading(_NO_LAUNCHER, env) if bare is None else _check_local_rank(bare)


def _check_local_rank(reading: Reading) -> Reading:
    rank = reading.rank or 0
    if reading.name == "torchrun" and _number_or_zero(reading.env, "LOCAL_RANK") > rank:
        raise reading.conflict("local_rank", "cannot be above", "rank")
    return reading


def _choose_between(bare: Reading, outer: Reading) -> Reading:
    """Choose between bare variables and a launcher that has variables of its own."""
    if outer.world_size == 1:
        return bare
    env = bare.env
    if _exported_by_a_script(bare, outer):
        # With another rank they were set once for all tasks, and say nothing about this one.
        agree = bare.launcher is TORCHRUN and bare.rank == outer.rank
        fields = ("world_size", *(NODE_FIELDS if agree else ()))
        return Reading(outer.launcher.filled_in(bare.launcher, fields), env)
    if bare.rank == 0 and outer.rank:
        task = with_values(env, outer.source("rank"))
        if not set_within(task, with_values(env, *bare.evidence())):
            raise WorldError(
                f"{bare.shown()} would make this process rank 0, but launcher {outer.name!r} "
                f"started it as rank {outer.rank} ({outer.shown()}). Unset the former, or set "
                f"{FORCE}={outer.name}. If each task is a job of its own, set {FORCE}={bare.name}."
            )
    return bare


def _exported_by_a_script(bare: Reading, outer: Reading) -> bool:
    """Whether bare variables were exported by a job script, not by a launcher inside the other.

    Believing ``RANK=$SLURM_PROCID`` of a batch script would make every task rank zero. A real inner
    launcher shows a size or a local rank of its own.
    """
    local_rank = number(bare.env, "LOCAL_RANK")
    if outer.world_size is None:  # with one task on each node, the size may be an inner launcher's
        same_size = outer.number("local_world_size") != 1
    elif local_rank is None and bare.launcher is LIGHTNING:
        same_size = True  # Lightning has started no rank yet
    else:
        same_size = bare.world_size in (None, outer.world_size)
    same_rank = bare.launcher is TORCHRUN and bare.rank == outer.rank
    return same_size and (same_rank or local_rank in (None, 0, outer.number("local_rank")))


def matching(env: Env, rank: int, world_size: int) -> Reading | None:
    """Read the first launcher that does not contradict a live group's rank and size.

    One that does describes some other process, such as the parent that spawned this one.
    """
    launchers = list(candidates(env))
    with suppress(WorldError):  # the group settles what the variables cannot
        launchers.insert(0, choose(env).launcher)
    is_bare = TORCHRUN in launchers and not set_by_a_launcher(env)
    if is_bare and text(env, "RANK") == text(env, "NODE_RANK"):
        launchers.append(LIGHTNING)  # the first process of a later pod
    for launcher in launchers:
        reading = Reading(launcher, env)
        # Lightning's rank is only an inference, which assumes node 0 if NODE_RANK is unset.
        same_rank = launcher is LIGHTNING or reading.rank in (None, rank)
        if same_rank and reading.world_size in (None, world_size):
            return reading
    return None
