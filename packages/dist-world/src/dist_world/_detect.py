"""Choosing among the launchers whose variables are set, and reading the chosen one."""

from __future__ import annotations

from collections.abc import Iterator

from ._errors import WorldError
from ._launchers import FORCE, LAUNCHERS, Derived, Launcher
from ._variables import Env, bad, host, number, text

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
        self.rank = rank = self._number("rank")
        self.world_size = size = self._number("world_size")
        if size is None:
            return
        if size == 0:
            raise bad(env, self.source("world_size"), "leaves no rank", "Set it to 1 or more")
        if rank is None and size == 1:
            self.rank = 0
        elif rank is not None and rank >= size:
            raise self._conflict("rank", "must be below", "world_size")

    @property
    def name(self) -> str | None:
        return None if self.launcher is _NO_LAUNCHER else self.launcher.name

    def fields(self) -> dict[str, int | None]:
        """The ranks and sizes, checked against each other."""
        values = {"rank": self.rank, "world_size": self.world_size}
        values.update({field: self._number(field) for field in NODE_FIELDS})
        for index, count in (("local_rank", "local_world_size"), ("node_rank", "num_nodes")):
            if values[count] == 0:
                raise bad(self.env, self.source(count), "leaves no rank", "Set it to 1 or more")
            for low, high in ((index, count), (index, "world_size"), (count, "world_size")):
                value, limit = values[low], values[high]
                if value is not None and limit is not None and value + (low == index) > limit:
                    rule = "must be below" if low == index else "cannot be above"
                    raise self._conflict(low, rule, high)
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
        return addr, self._number("master_port") if port is None else port

    def require(self, field: str) -> int:
        """A field's value, or an error that says how to supply it."""
        value: int | None = self.fields()[field] if field in NODE_FIELDS else getattr(self, field)
        if value is not None:
            return value
        found = " ".join(f"{name}={text(self.env, name)!r}" for name in self.evidence())
        names = self.launcher.variables(field)
        if field in NODE_FIELDS and not names:
            fix = "Export RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE for each process"
        elif field in NODE_FIELDS:
            fix = f"Export {names[0]} for each process"
        else:
            name = "RANK" if self.name == "lightning" and field == "rank" else names[0]
            fix = f"Export {name} for each process, or initialise the process group first"
        raise WorldError(
            f"{field} is not given by the variables of launcher {self.name!r} "
            f"({found or 'none is set'}). {fix}. If this process is meant to run alone, "
            f"set {FORCE}=none."
        )

    def source(self, field: str) -> str:
        """The variable that a field is read from."""
        names = self.launcher.variables(field)
        return next((name for name in names if text(self.env, name)), "")

    def evidence(self) -> list[str]:
        """The launcher's variables that are set."""
        return [name for name in dict.fromkeys(map(self.source, self.launcher.numbers)) if name]

    def _number(self, field: str) -> int | None:
        source = self.launcher.numbers.get(field, ())
        if isinstance(source, Derived):
            return source.read(self.env)
        for name in source:
            value = number(self.env, name)
            if value is not None:
                return value
        return None

    def _conflict(self, field: str, rule: str, limit: str) -> WorldError:
        name = self.source(limit)
        problem = f"{rule} {name}={text(self.env, name)!r}"
        return bad(self.env, self.source(field), problem, f"Correct one of them. {_LEFT_OVER}")


def candidates(env: Env) -> Iterator[Launcher]:
    """The forced launcher, or else each one whose variables are set, in order of precedence."""
    forced = text(env, FORCE).lower()
    if not forced:
        for launcher in LAUNCHERS:
            if launcher.present(env):
                yield launcher
    elif forced != "none":
        known = {launcher.name: launcher for launcher in LAUNCHERS}
        if forced not in known:
            raise bad(env, FORCE, "is not a launcher", f"Use one of {', '.join(known)} or none")
        yield known[forced]


def choose(env: Env) -> Reading:
    """Read the launcher that started this process."""
    partial = None
    for launcher in candidates(env):
        reading = Reading(launcher, env)
        if launcher.name == "lightning" or reading.world_size is None:
            partial = partial or reading
        elif partial is None or _only_copies(partial, reading):
            return reading
        else:
            break
    return partial or Reading(_NO_LAUNCHER, env)


def _only_copies(partial: Reading, outer: Reading) -> bool:
    """Whether an incomplete set of variables was exported by a job script, not by a launcher.

    ``LOCAL_RANK=$SLURM_LOCALID`` looks like Lightning, but believing that would make one process
    of every node rank zero. A real inner launcher shows a size or a local rank of its own.
    """
    if outer.world_size == 1 or partial.name not in ("torchrun", "lightning"):
        return False
    local_rank = number(partial.env, "LOCAL_RANK")
    return local_rank is None or (
        partial.world_size in (None, outer.world_size)
        and local_rank in (0, outer.fields()["local_rank"])
    )


def matching(env: Env, rank: int, world_size: int) -> Reading | None:
    """Read the first launcher that does not contradict a live group's rank and size.

    One that does describes some other process, such as the parent that spawned this one.
    """
    first = choose(env)
    for launcher in (first.launcher, *candidates(env)):
        reading = Reading(launcher, env)
        # Lightning's rank is only an inference, which assumes node 0 if NODE_RANK is unset.
        same_rank = launcher.name == "lightning" or reading.rank in (None, rank)
        if same_rank and reading.world_size in (None, world_size):
            return reading
    return None
